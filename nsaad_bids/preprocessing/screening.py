"""Screen a control for a gross lesion, on evidence that no model and no score affects."""

import numpy as np
from scipy import ndimage

from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.filters import apply_masked_gaussian
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.networks.encoding import CSF_INTENSITY
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.scan import PreprocessedScan

# Screening of controls for gross lesions: the smoothing, and the intensity deficit relative to WM.
SCREENING_SIGMA_MM = 3.2
MIN_INTENSITY_DEFICIT = 0.16
# About three times the largest such component in a healthy elderly brain.
MAX_CONTROL_HYPOINTENSITY_ML = 12.0


def validate_control_scan(preprocessed: PreprocessedScan, atlas: Atlas) -> None:
    """Raise `ScanRefused` for a gross unilateral lesion. The check needs no model."""
    images = np.stack([preprocessed.warped.data.clip(CSF_INTENSITY), atlas.head])
    scan, expected = apply_masked_gaussian(
        images, preprocessed.valid_mask, SCREENING_SIGMA_MM / atlas.grid.spacing_mm
    )
    is_hypointense = preprocessed.valid_mask & (
        scan < np.minimum(expected, flip_left_right(scan)) - MIN_INTENSITY_DEFICIT
    )
    components, _ = ndimage.label(is_hypointense)
    volume_ml = np.bincount(components[is_hypointense], minlength=1).max() * atlas.grid.voxel_ml
    if volume_ml > MAX_CONTROL_HYPOINTENSITY_ML:
        raise ScanRefused(
            f"it looks lesioned: a unilateral hypointense region measures {volume_ml:.0f} ml, "
            f"over the limit of {MAX_CONTROL_HYPOINTENSITY_ML:g} ml"
        )
