import numpy as np
import pytest
from scipy import ndimage

from nsaad_bids.analysis.filling import BLEND_LIMIT_MM, fill_lesion
from nsaad_bids.errors import ScanRefused
from nsaad_bids.imaging.laterality import flip_left_right
from nsaad_bids.imaging.transforms import IDENTITY, Transform, sample_volume
from nsaad_bids.imaging.volume import Volume, build_translation
from nsaad_bids.preprocessing.atlas import load_builtin_atlas

ATLAS = load_builtin_atlas()
POINTS_MM = ATLAS.grid.get_points_mm()


def make_ball(centre_mm, radius_mm):
    return np.linalg.norm(POINTS_MM - centre_mm, axis=-1) <= radius_mm


def fill(data, mask):
    lesioned = ATLAS.to_volume(np.where(mask, 0.2 * data, data))
    return fill_lesion(lesioned, ATLAS.to_volume(mask), IDENTITY, ATLAS).data


def compute_error(actual, expected, mask):
    return np.abs(actual - expected)[mask].mean() / expected[mask].mean()


@pytest.fixture(scope="module")
def asymmetric_head():
    """The left hemisphere is shifted by up to 3 mm, and 25% darker than the right."""
    x_mm = POINTS_MM[..., :1]
    shift_mm = np.clip(-x_mm / 20, 0, 1) * (0, 2.5, 1.5)
    head = sample_volume(ATLAS.to_volume(ATLAS.head), POINTS_MM + shift_mm)
    return (700 * head * np.exp(x_mm[..., 0] / 280)).astype(np.float32)


def test_fill_corrects_asymmetry_and_bias(asymmetric_head):
    mask = make_ball((-38, -10, 14), 13)
    mirror = flip_left_right(asymmetric_head)
    matched_mirror = mirror * asymmetric_head[mask].mean() / mirror[mask].mean()
    error = compute_error(fill(asymmetric_head, mask), asymmetric_head, mask)
    assert error < 0.6 * compute_error(matched_mirror, asymmetric_head, mask)
    assert error < 0.25 * compute_error(mirror, asymmetric_head, mask)


def test_fill_keeps_distant_voxels(asymmetric_head):
    mask, data = make_ball((-38, -10, 14), 10), asymmetric_head.copy()
    data[20, 40, 60] = np.nan
    distant = ndimage.distance_transform_edt(~mask, ATLAS.grid.spacing_mm) >= BLEND_LIMIT_MM
    assert np.array_equal(fill(data, mask)[distant], data[distant], equal_nan=True)
    assert np.array_equal(fill(data, np.zeros_like(mask)), data, equal_nan=True)


def test_bilateral_lesion_is_filled_from_atlas():
    head, mask = 700 * ATLAS.head, make_ball((0, 40, 10), 24)
    assert compute_error(fill(head, mask), head, mask) < 0.05


def test_homologue_outside_field_of_view_is_filled_from_atlas():
    box = (slice(0, 56), slice(0, 107), slice(0, 89))
    head, mask = (
        ATLAS.to_volume(data).crop(box) for data in (700 * ATLAS.head, make_ball((-40, -10, 14), 10))
    )
    filled = fill_lesion(head.with_data(head.data * ~mask.data), mask, IDENTITY, ATLAS)
    assert compute_error(filled.data, head.data, mask.data) < 0.05


def test_fill_is_independent_of_position_and_intensity_offset(asymmetric_head):
    mask, pose = make_ball((-38, -10, 14), 10), build_translation((120, -40, 300))
    lesioned = np.where(mask, 0.2 * asymmetric_head, asymmetric_head) / 100 - 3
    scan, moved_mask = (Volume(data, pose @ ATLAS.affine) for data in (lesioned, mask))
    actual = (fill_lesion(scan, moved_mask, Transform(pose), ATLAS).data + 3) * 100
    assert compute_error(actual, fill(asymmetric_head, mask), mask) < 0.002


def test_mask_over_whole_brain_is_refused():
    scan = ATLAS.to_volume(ATLAS.head).crop((slice(34, 54),) * 3)
    with pytest.raises(ScanRefused, match="covers the whole brain"):
        fill_lesion(scan, scan.with_data(scan.data > 0), IDENTITY, ATLAS)
