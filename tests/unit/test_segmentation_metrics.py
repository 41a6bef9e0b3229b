import numpy as np
import pytest

from nsaad_bids.imaging.metrics import compute_segmentation_metrics
from nsaad_bids.imaging.volume import Volume, build_translation


def make_slab(start, stop, spacing_mm=1.0):
    """From x = start to stop, and 10 mm along the other axes, in a field of 100 x 10 x 10 mm."""
    data = np.zeros([round(size / spacing_mm) for size in (100, 10, 10)], np.float32)
    data[round(start / spacing_mm) : round(stop / spacing_mm)] = 3
    return Volume(data, np.diag([*[spacing_mm] * 3, 1]) @ build_translation((0.5, 0.5, 0.5)))


@pytest.mark.parametrize(("mask_mm", "truth_mm"), [(1, 1), (2, 0.5), (0.5, 2)])
def test_scores_do_not_depend_on_the_grids(mask_mm, truth_mm):
    scores = compute_segmentation_metrics(make_slab(10, 30, mask_mm), make_slab(20, 60, truth_mm))
    assert (scores.truth_ml, scores.volume_error_ml) == pytest.approx((4, -2))
    assert (scores.covered, scores.dice) == pytest.approx((0.25, 1 / 3))


def test_detection_takes_fifteen_percent():
    assert [
        compute_segmentation_metrics(make_slab(0, stop), make_slab(0, 100)).detected for stop in (14, 15)
    ] == [
        False,
        True,
    ]


def test_no_mask_is_a_miss_and_no_lesion_is_not_scored():
    assert (
        compute_segmentation_metrics(None, make_slab(0, 9)).detected,
        compute_segmentation_metrics(None, make_slab(0, 9)).dice,
    ) == (False, 0)
    healthy = compute_segmentation_metrics(make_slab(0, 10), make_slab(0, 0))
    assert (healthy.detected, healthy.dice, healthy.volume_error_ml) == (None, None, pytest.approx(1))
