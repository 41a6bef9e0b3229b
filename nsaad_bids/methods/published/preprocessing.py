"""The published methods' preprocessing. Registration and quality control are shared with all methods."""

from dataclasses import dataclass

import numpy as np

from nsaad_bids.imaging.filters import dilate_mask
from nsaad_bids.imaging.transforms import IDENTITY, Transform, resample_mask
from nsaad_bids.imaging.volume import Grid, Volume
from nsaad_bids.methods.published.hemispheres import get_cerebrum
from nsaad_bids.methods.published.intensity import standardize_intensities
from nsaad_bids.methods.published.midsagittal_plane import Plane, find_midsagittal_plane, get_template_plane
from nsaad_bids.preprocessing.atlas import Atlas, load_builtin_atlas
from nsaad_bids.preprocessing.pipeline import warp_scan
from nsaad_bids.preprocessing.scan import AlignedScan, PreprocessedScan
from nsaad_bids.preprocessing.screening import validate_control_scan
from nsaad_bids.registration.engines import DEFAULT_ENGINE, DeformableConfig

# In atlas voxels. The plane search includes the edges of the brain surface and the skull.
PLANE_MARGIN_VOXELS = 3


@dataclass(frozen=True, eq=False)
class StandardizedScan:
    preprocessed: PreprocessedScan
    atlas: Atlas
    image: Volume
    """On the grid of ``preprocessed.native``: after N4 and the median filter, in 0..4095."""

    def find_plane(self) -> Plane:
        to_scan = self.preprocessed.template_to_scan
        center_mm = self.atlas.grid.to_world(np.argwhere(self.atlas.brain).mean(axis=0))
        head = _to_scan_space(dilate_mask(self.atlas.brain, PLANE_MARGIN_VOXELS), self.atlas, to_scan)
        return find_midsagittal_plane(self.image, head, get_template_plane(to_scan, center_mm))

    def resample_valid_mask(self, grid: Grid, grid_to_template: Transform = IDENTITY) -> np.ndarray:
        """Return a mask on `grid` that is False where the brain or its mirror image is not covered."""
        missing = self.atlas.brain & ~self.preprocessed.covered
        if not missing.any():
            return np.ones(grid.shape, bool)
        return ~resample_mask(self.atlas.to_volume(dilate_mask(missing, 1)), grid, grid_to_template).data

    def warp_to_template(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the histogram-matched image and the valid mask, on the template cerebrum's grid."""
        cerebrum = get_cerebrum(self.atlas)
        valid_mask = self.resample_valid_mask(cerebrum.grid)
        return cerebrum.warp_scan(self.image, self.preprocessed.template_to_scan, valid_mask), valid_mask


def standardize_scan(
    scan: AlignedScan, atlas: Atlas, engine: str, deformation: DeformableConfig | None
) -> StandardizedScan:
    preprocessed = warp_scan(scan, atlas, engine, deformation)
    brain = _to_scan_space(atlas.brain, atlas, preprocessed.template_to_scan)
    return StandardizedScan(preprocessed, atlas, standardize_intensities(preprocessed.uncorrected, brain))


def standardize_control(
    scan: AlignedScan, atlas: Atlas, engine: str, deformation: DeformableConfig | None
) -> StandardizedScan:
    # Screening is always deformable: under an affine registration, a large ventricle resembles a lesion.
    validate_control_scan(
        warp_scan(scan, load_builtin_atlas(), DEFAULT_ENGINE, DeformableConfig()), load_builtin_atlas()
    )
    return standardize_scan(scan, atlas, engine, deformation)


def _to_scan_space(mask: np.ndarray, atlas: Atlas, template_to_scan: Transform) -> Volume:
    return Volume(mask, template_to_scan.affine @ atlas.affine)
