import numpy as np
import pytest
from scipy import ndimage

from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.published.intensity import (
    apply_cross_median,
    apply_n4,
    compute_otsu_threshold,
    match_histogram,
    rescale_to_full_range,
)


@pytest.mark.parametrize("seed", range(3))
def test_cross_median_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 20, rng.integers(2, 12, 3)).astype(np.float32)
    cross = ndimage.generate_binary_structure(3, 1)
    np.testing.assert_array_equal(
        apply_cross_median(data), ndimage.median_filter(data, footprint=cross, mode="nearest")
    )


def test_rescale_uses_full_12_bit_range():
    assert rescale_to_full_range(np.array([-2.0, -1, 3])).tolist() == [0, 819, 4095]


def test_match_histogram_inverts_monotonic_mapping_inside_mask():
    expected = np.random.default_rng(0).integers(500, 4000, 20_000).astype(np.uint16)
    mask = np.arange(len(expected)) < 15_000
    distorted = np.where(mask, expected**2.0 / 4000, 0).astype(np.uint16)
    actual = match_histogram(distorted, mask, expected[mask])
    assert np.abs(actual.astype(int) - expected)[mask].max() <= 4


@pytest.mark.parametrize("seed", range(3))
def test_otsu_minimizes_within_class_variance(seed):
    values = np.random.default_rng(seed).gamma(2, 20, 500).astype(np.uint16)

    def compute_within_class_variance(threshold):
        return sum(
            part.var() * len(part) for part in (values[values <= threshold], values[values > threshold])
        )

    assert compute_within_class_variance(compute_otsu_threshold(values)) == pytest.approx(
        min(map(compute_within_class_variance, np.unique(values)[:-1]))
    )


def test_n4_removes_lateral_bias_on_sheared_grid():
    rng = np.random.default_rng(0)
    wm = ndimage.gaussian_filter(rng.normal(size=(70, 70, 50)), 2) > 0
    ramp = np.exp(np.linspace(-0.2, 0.2, 70))[:, None, None]
    affine = np.array([[2, 0.2, 0, 0], [0, 2, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1]])
    scan = Volume((ramp * rng.normal(0.6 + 0.4 * wm, 0.01)).astype(np.float32), affine)
    corrected = apply_n4(scan, scan.with_data(np.ones_like(wm))).data
    before, after = (data[wm].std() / data[wm].mean() for data in (scan.data, corrected))
    assert before > 0.1
    assert after < 0.03
    assert corrected[~wm].mean() / corrected[wm].mean() == pytest.approx(0.6, abs=0.02)
