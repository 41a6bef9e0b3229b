"""The paper's asymmetry map, and the supervoxels that are seeded from it."""

import numpy as np
from scipy import ndimage

from nsaad_bids.imaging.volume import Volume, get_bounding_box
from nsaad_bids.methods.published.intensity import compute_otsu_threshold, match_histogram
from nsaad_bids.normative.symmisf import run_symmisf, sample_grid_seeds

# The paper's values.
OTSU_FACTOR = 2
GRID_SEED_COUNT = 100


def compute_asymmetry(right: np.ndarray, left: np.ndarray) -> np.ndarray:
    """Return the absolute difference of two unsigned images."""
    return np.maximum(right, left) - np.minimum(right, left)


def match_hemisphere_histograms(left: np.ndarray, right: np.ndarray, brain_mask: np.ndarray) -> np.ndarray:
    """Match `left` to `right` on their similar voxels only, which preserves a large lesion."""
    asymmetry = compute_asymmetry(right, left)
    is_similar = brain_mask & (asymmetry <= compute_otsu_threshold(asymmetry[brain_mask]))
    return match_histogram(left, is_similar, right[is_similar])


def attenuate_asymmetry(asymmetry: np.ndarray, normal_asymmetry: np.ndarray) -> np.ndarray:
    """Return the excess of `asymmetry` over `normal_asymmetry`, or zero."""
    return np.maximum(asymmetry, normal_asymmetry) - normal_asymmetry


def select_seeds(excess: np.ndarray, mask: Volume) -> np.ndarray:
    """Return a seed at the maximum of each asymmetric component, then grid seeds elsewhere; shape (n, 3)."""
    box = get_bounding_box(mask.data)
    excess, brain_mask = excess[box], mask.data[box]
    is_asymmetric = ndimage.binary_opening(
        brain_mask & (excess > OTSU_FACTOR * compute_otsu_threshold(excess[brain_mask]))
    )
    labels, _ = ndimage.label(is_asymmetric, np.ones((3, 3, 3)))
    highest_first = np.argsort(excess[is_asymmetric], kind="stable")[::-1]
    _, first_indices = np.unique(labels[is_asymmetric][highest_first], return_index=True)
    peaks = np.argwhere(is_asymmetric)[highest_first[first_indices]]
    grid_seeds = sample_grid_seeds(brain_mask & ~is_asymmetric, GRID_SEED_COUNT, mask.grid.spacing_mm)
    return np.vstack([peaks, grid_seeds]) + [axis_slice.start for axis_slice in box]


def segment_supervoxels(
    right: np.ndarray, left: np.ndarray, excess: np.ndarray, mask: Volume, max_iterations: int
) -> Volume:
    """Return the SymmISF labels of the right hemisphere, seeded from the excess asymmetry."""
    return mask.with_data(
        run_symmisf(np.stack([right, left]), mask.data, select_seeds(excess, mask), max_iterations)
    )
