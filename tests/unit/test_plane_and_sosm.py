import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import Grid, build_translation
from nsaad_bids.methods.published.intensity import rescale_to_full_range
from nsaad_bids.methods.published.midsagittal_plane import Plane, find_midsagittal_plane, get_template_plane
from nsaad_bids.methods.published.sosm import segment_structures
from nsaad_bids.preprocessing.atlas import load_builtin_atlas

ATLAS = load_builtin_atlas()
GRID = Grid((110, 120, 80), np.array([[1.8, 0.1, 0, -104], [0, 2, 0, -135], [0, 0, 2.4, -85], [0, 0, 0, 1]]))
CAVITY = (np.linalg.norm(ATLAS.grid.get_points_mm() - (-55, -20, 25), axis=-1) < 28) & ATLAS.brain
CENTER_MM = np.array([0, -18, 10.0])


def build_pose(degrees, shift_mm):
    matrix = build_translation(shift_mm)
    matrix[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return Transform(matrix)


def warp_to_scan(data, template_to_scan):
    return resample(ATLAS.to_volume(data), GRID, template_to_scan.inverse, nearest=data.dtype.kind != "f")


def generate_head_with_cavity(template_to_scan):
    head = warp_to_scan(np.where(CAVITY, 0.15, ATLAS.head), template_to_scan)
    return head.with_data(
        rescale_to_full_range(head.data + np.random.default_rng(0).normal(0, 0.01, GRID.shape))
    )


def test_plane_reflects_points():
    plane = Plane(np.array([1.0, 2, 3]), np.array([0.6, 0.8, 0]))
    np.testing.assert_allclose(Transform(plane.reflection)(np.array([4.0, 6, 7])), [-2, -2, 7])


def test_template_plane_contains_midline_under_shear():
    sheared = Transform(
        build_pose((5, 10, 15), (1, 2, 3)).affine @ (np.eye(4) + 0.2 * np.eye(4, k=-1) * [1, 1, 0, 0])
    )
    plane = get_template_plane(sheared, CENTER_MM)
    distances_mm = (
        sheared(np.array([[0, 50, 0], [0, -20, 70], [30.0, 0, 0]])) - plane.point_mm
    ) @ plane.normal
    np.testing.assert_allclose(distances_mm[:2], 0, atol=1e-9)
    assert distances_mm[2] > 0


@pytest.mark.parametrize("degrees", [(0, 0, 0), (10, 20, 0), (0, -9, -17)])
def test_plane_search_converges_despite_cavity(degrees):
    truth = build_pose(degrees, (3, 0, 0))
    expected = get_template_plane(truth, CENTER_MM)
    actual = find_midsagittal_plane(
        generate_head_with_cavity(truth), warp_to_scan(ATLAS.brain, truth), expected.perturb(14.6, -4.7, 5.2)
    )
    assert np.degrees(np.arccos(actual.normal @ expected.normal)) < 0.5
    assert abs((expected.point_mm - actual.point_mm) @ actual.normal) < 0.5


def test_sosm_corrects_misregistration_and_includes_surface_cavity():
    truth, inaccurate = build_pose((10, 5, -8), (0, 0, 0)), build_pose((10, 5, -8), (0, 2, 2.5))
    head, expected = generate_head_with_cavity(truth), warp_to_scan(ATLAS.structure_labels, truth).data
    actual = segment_structures(head, inaccurate, ATLAS).data
    tissue = warp_to_scan(np.where(CAVITY, 0, ATLAS.head), truth).data > 0.5
    warped = warp_to_scan(ATLAS.structure_labels, inaccurate).data
    assert np.count_nonzero((actual != expected) & tissue) < np.count_nonzero((warped != expected) & tissue)
    assert np.mean(actual[tissue & (expected > 0)] == 0) < 0.2 * np.mean(warped[tissue & (expected > 0)] == 0)
    assert np.mean(actual[warp_to_scan(CAVITY, truth).data] == 2) > 0.9
    assert inaccurate.inverse(GRID.to_world(np.argwhere(actual == 1)))[:, 0].mean() > 20
