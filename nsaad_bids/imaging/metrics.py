"""Overlap metrics of a lesion mask against the ground truth."""

from dataclasses import dataclass

import numpy as np

from nsaad_bids.imaging.transforms import sample_volume
from nsaad_bids.imaging.volume import Volume

# A lesion is detected if the mask covers this fraction of it, as in Martins et al. (2019).
MIN_DETECTED_FRACTION = 0.15


@dataclass(frozen=True)
class SegmentationMetrics:
    """`covered` (sensitivity), `detected` and `dice` are None if the ground truth is empty."""

    truth_ml: float
    volume_error_ml: float
    covered: float | None
    """The fraction of the true lesion that the mask covers."""
    detected: bool | None
    dice: float | None


def compute_segmentation_metrics(mask: Volume | None, ground_truth: Volume) -> SegmentationMetrics:
    """Compare two masks in world space.

    Parameters
    ----------
    mask : Volume or None
        Positive voxels are lesion. None, as for a refused scan, counts as an empty mask.
    ground_truth : Volume
        Positive voxels are lesion. Its grid may differ from that of `mask`.
    """
    ground_truth = ground_truth.with_data(ground_truth.data > 0)
    truth_ml = compute_volume_ml(ground_truth)
    mask_ml = intersection_ml = 0.0
    if mask is not None:
        mask = mask.with_data(mask.data > 0)
        mask_ml = compute_volume_ml(mask)
        intersection_ml = min(_compute_intersection_ml(mask, ground_truth), mask_ml, truth_ml)
    if not truth_ml:
        return SegmentationMetrics(0.0, mask_ml, None, None, None)
    covered, dice = intersection_ml / truth_ml, 2 * intersection_ml / (mask_ml + truth_ml)
    return SegmentationMetrics(
        truth_ml, mask_ml - truth_ml, covered, round(covered, 9) >= MIN_DETECTED_FRACTION, dice
    )


def compute_volume_ml(mask: Volume) -> float:
    """Return the volume of the nonzero voxels."""
    return int(np.count_nonzero(mask.data)) * mask.grid.voxel_ml


def _compute_intersection_ml(first: Volume, second: Volume) -> float:
    """Count on the finer grid, so that a small lesion cannot fall between the other grid's voxels."""
    fine, coarse = sorted((first, second), key=lambda mask: mask.grid.voxel_ml)
    voxels = np.transpose(np.unravel_index(np.flatnonzero(fine.data), fine.grid.shape))
    is_inside = sample_volume(coarse, fine.grid.to_world(voxels), nearest=True)
    return int(np.count_nonzero(is_inside)) * fine.grid.voxel_ml
