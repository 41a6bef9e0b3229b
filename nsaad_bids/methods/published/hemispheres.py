"""The cerebral hemispheres, of a scan in native space and of the template."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from nsaad_bids.imaging.filters import dilate_mask
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.transforms import IDENTITY, Transform, resample
from nsaad_bids.imaging.volume import Box, Grid, Volume, get_bounding_box
from nsaad_bids.methods.published.intensity import INTENSITY_COUNT, match_histogram, quantize_intensities
from nsaad_bids.methods.published.midsagittal_plane import Plane
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.registration.engines import DeformableConfig, load_engine

# The metric includes this much background around a hemisphere, so that the surfaces are aligned too.
REGISTRATION_MARGIN_MM = 4.0


RIGHT, LEFT = 1, 2
"""The hemispheres' labels in a structure label image."""


@dataclass(frozen=True, eq=False)
class Hemisphere:
    """One hemisphere, cropped from a scan without resampling."""

    image: Volume
    mask: Volume
    box: Box
    """Its bounding box in the scan."""

    @staticmethod
    def from_mask(image: Volume, mask: np.ndarray) -> Hemisphere:
        box = get_bounding_box(mask, 2 * _get_margin_voxels(image.grid))
        cropped = image.crop(box)
        return Hemisphere(cropped, cropped.with_data(mask[box]), box)

    @property
    def grid(self) -> Grid:
        return self.image.grid

    def reflect(self, plane: Plane) -> Hemisphere:
        """Return the same voxels with their affine reflected about `plane`, without interpolation."""
        affine = plane.reflection @ self.grid.affine
        return Hemisphere(Volume(self.image.data, affine), Volume(self.mask.data, affine), self.box)

    def register_to(self, other: Hemisphere, engine: str, deformation: DeformableConfig | None) -> Transform:
        """Return the transform from this hemisphere's space to `other`'s; affine if `deformation` is None."""
        fixed, moving = (
            hemisphere.image.with_data(hemisphere.image.data * hemisphere.mask.data.astype(np.float32))
            for hemisphere in (self, other)
        )
        mask = self.mask.with_data(dilate_mask(self.mask.data, _get_margin_voxels(self.grid)))
        backend = load_engine(engine)
        affine = backend.register_affine(fixed, moving, mask, IDENTITY)
        return (
            affine
            if deformation is None
            else backend.register_deformable(fixed, moving, mask, affine, deformation)
        )


def _get_margin_voxels(grid: Grid) -> np.ndarray:
    return np.ceil(REGISTRATION_MARGIN_MM / grid.spacing_mm).astype(int)


@dataclass(frozen=True, eq=False)
class TemplateCerebrum:
    """The template's two cerebral hemispheres at 1 mm, where scans are compared with the controls."""

    grid: Grid
    """Centered on the midline, like the atlas's."""
    right_mask: np.ndarray
    template_intensities: np.ndarray
    """The template's intensities inside both hemispheres, on 0..4095."""

    @cached_property
    def mask(self) -> np.ndarray:
        return self.right_mask | flip_left_right(self.right_mask)

    def to_volume(self, data: np.ndarray) -> Volume:
        return Volume(data, self.grid.affine)

    def warp_scan(self, image: Volume, template_to_scan: Transform, valid_mask: np.ndarray) -> np.ndarray:
        """Resample a scan onto this grid, and match its histogram to the template's inside `valid_mask`."""
        warped = quantize_intensities(resample(image, self.grid, template_to_scan).data)
        return match_histogram(warped, self.mask & valid_mask, self.template_intensities)


@lru_cache(maxsize=1)
def get_cerebrum(atlas: Atlas) -> TemplateCerebrum:
    right_percent = atlas.structures[RIGHT - 1]
    mask = (right_percent > 50) | flip_left_right(right_percent > 50)
    grid = atlas.grid.crop(get_bounding_box(mask, margin=3)).with_spacing(1.0)
    template = atlas.head[mask]
    right_mask = resample(atlas.to_volume(right_percent), grid).data > 50
    return TemplateCerebrum(
        grid, right_mask, quantize_intensities(template * ((INTENSITY_COUNT - 1) / template.max()))
    )
