import numpy as np

from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.published.asymmetry import (
    attenuate_asymmetry,
    compute_asymmetry,
    match_hemisphere_histograms,
    select_seeds,
)


def test_unsigned_subtraction_does_not_underflow():
    right, left = np.array([[10, 4000, 7], [4000, 10, 7]], np.uint16)
    assert compute_asymmetry(right, left).tolist() == [3990, 3990, 0]
    assert attenuate_asymmetry(right, left).tolist() == [0, 3990, 0]


def test_select_seeds_marks_component_maxima_and_ignores_single_voxels():
    excess = np.random.default_rng(0).integers(0, 201, (44, 40, 40)).astype(np.uint16)
    excess[8:13, 15:20, 15:20], excess[25:29, 20:24, 20:24], excess[30, 30, 30] = 600, 500, 650
    excess[10, 16, 17], excess[26, 22, 21] = 700, 550
    mask = np.linalg.norm(np.indices(excess.shape) - 22, axis=0) < 20
    seeds = select_seeds(excess, Volume(mask, np.eye(4)))
    assert seeds[excess[*seeds.T] > 200].tolist() == [[10, 16, 17], [26, 22, 21]]
    assert 90 <= len(seeds) - 2 <= 110


def test_histogram_matching_removes_gain_but_preserves_large_lesion():
    right = np.random.default_rng(0).integers(2000, 3500, 10_000).astype(np.uint16)
    lesion = np.arange(len(right)) < 2500
    left = np.where(lesion, 500, 0.95 * right).astype(np.uint16)
    matched = match_hemisphere_histograms(left, right, np.ones_like(lesion))
    assert compute_asymmetry(right, matched)[~lesion].max() <= 2
    assert matched[lesion].max() < 600
