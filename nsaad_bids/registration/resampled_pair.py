"""Two volumes resampled onto one axis-aligned grid, for the ITK backends, which reject sheared affines."""

from dataclasses import dataclass

import numpy as np

from nsaad_bids.imaging.filters import smooth_to_resolution
from nsaad_bids.imaging.transforms import Transform, resample, resample_mask, sample_voxels
from nsaad_bids.imaging.volume import Grid, Volume, build_translation, get_bounding_box

# Around the mask, so that the moving image still covers it after the registration.
MARGIN_MM = 16.0


@dataclass(frozen=True, eq=False)
class ResampledPair:
    """`moving` is resampled through `initial`, so a backend estimates only the residual transform."""

    fixed: Volume
    moving: Volume
    mask: Volume
    """uint8."""
    initial: Transform

    def compose_affine(self, residual_affine: np.ndarray) -> Transform:
        return Transform(self.initial.affine @ residual_affine)

    def compose_displacement(self, displacement_mm: np.ndarray, spacing_mm: float) -> Transform:
        """Return `initial` after a field of shape (3, x, y, z) on this grid, resampled to `spacing_mm`."""
        coarse = self.fixed.grid.with_spacing(spacing_mm)
        voxels = np.clip(
            self.fixed.grid.to_voxels(coarse.get_points_mm()), 0, np.array(displacement_mm.shape[1:]) - 1
        )
        field = sample_voxels(displacement_mm, np.moveaxis(voxels, -1, 0))
        return Transform(self.initial.affine, Volume(field, coarse.affine))


def resample_pair(
    fixed: Volume, moving: Volume, mask: Volume, initial: Transform, spacing_mm: float
) -> ResampledPair:
    corners_mm = mask.grid.crop(get_bounding_box(mask.data)).get_corners_mm()
    margin_mm = np.ceil(MARGIN_MM / spacing_mm) * spacing_mm
    shape = np.ceil((np.ptp(corners_mm, axis=0) + 2 * margin_mm) / spacing_mm).astype(int) + 1
    affine = build_translation(corners_mm.min(axis=0) - margin_mm) @ np.diag([*[spacing_mm] * 3, 1])
    grid = Grid(tuple(shape.tolist()), affine)
    return ResampledPair(
        fixed=resample(smooth_to_resolution(fixed, spacing_mm), grid),
        moving=resample(smooth_to_resolution(moving, spacing_mm), grid, initial),
        mask=Volume(resample_mask(mask, grid).data.astype(np.uint8), affine),
        initial=initial,
    )
