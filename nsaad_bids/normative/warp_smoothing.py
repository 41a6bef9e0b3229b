"""The intensities that are compared with the controls, sampled through a smoothed deformation.

A flexible deformation compresses a lesion on the brain surface until it resembles a sulcus. Smoothing the
displacement field preserves the lesion's size.
"""

import numpy as np

from nsaad_bids.imaging.filters import apply_gaussian_filter
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.networks.encoding import CSF_INTENSITY
from nsaad_bids.normative.masker import BrainMasker
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.preprocessing.scan import PreprocessedScan

WARP_SIGMA_MM = 6.0
# Healthy ventricles vary so much that the field is not smoothed near them. The weight of the unsmoothed
# field is their probability map, blurred by this sigma and multiplied by this gain.
VENTRICLE_SIGMA_MM = 4.0
VENTRICLE_GAIN = 8.0
# Relative to WM. Higher intensities carry no further information.
MAX_INTENSITY = 1.6


def smooth_warp(preprocessed: PreprocessedScan, atlas: Atlas) -> PreprocessedScan:
    """Return the scan resampled through its displacement field, smoothed except near the ventricles."""
    field = preprocessed.template_to_scan.displacement
    if field is None:
        return preprocessed
    spacing_mm = field.grid.spacing_mm
    ventricle_probability = resample(atlas.to_volume(atlas.ventricles), field.grid).data / 100
    unsmoothed_weight = np.minimum(
        VENTRICLE_GAIN * apply_gaussian_filter(ventricle_probability, VENTRICLE_SIGMA_MM / spacing_mm), 1
    )
    smoothed = apply_gaussian_filter(field.data, WARP_SIGMA_MM / spacing_mm)
    blended_field = field.with_data(smoothed + unsmoothed_weight * (field.data - smoothed))
    return preprocessed.with_transform(Transform(preprocessed.template_to_scan.affine, blended_field))


def extract_intensities(scan: PreprocessedScan, masker: BrainMasker) -> np.ndarray:
    """Return the masked vector of clipped intensities, NaN outside the scan's valid mask."""
    # Air, bone and voxels removed by skull stripping are raised to CSF, so stripped and whole heads agree.
    clipped = scan.warped.data.clip(CSF_INTENSITY, MAX_INTENSITY)
    return masker.apply_mask(np.where(scan.valid_mask, clipped, np.nan))
