"""Properties of the kernels and the transforms, against scipy and ITK."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nsaad_bids.imaging import filters, threads
from nsaad_bids.imaging.itk import RAS_LPS, read_transform, write_transform
from nsaad_bids.imaging.laterality import flip_left_right, get_laterality, get_right_half_mask
from nsaad_bids.imaging.transforms import Transform, resample, sample_volume, sample_voxels
from nsaad_bids.imaging.volume import Grid, Volume
from nsaad_bids.preprocessing.atlas import load_builtin_atlas

rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)
shapes = st.tuples(*[st.integers(2, 14)] * 3)


def generate_affine(rng):
    linear = Rotation.from_rotvec(rng.normal(size=3)).as_matrix() * rng.uniform(0.7, 1.4, 3)
    return from_matvec(linear, rng.uniform(-30, 30, 3))


def generate_warp(rng):
    field = ndimage.gaussian_filter(rng.normal(size=(3, 20, 20, 20)), (0, 3, 3, 3))
    field = (3 * field / np.abs(field).max()).astype(np.float32)
    return Transform(generate_affine(rng), Volume(field, from_matvec(4 * np.eye(3), np.full(3, -38.0))))


@given(rngs, shapes, st.tuples(*[st.floats(0.3, 4)] * 3))
def test_gaussian_filter_matches_scipy(rng, shape, sigmas):
    data = rng.random(shape, np.float32)
    expected = ndimage.gaussian_filter(data, sigmas, mode="constant", truncate=filters.GAUSSIAN_RADIUS_SIGMAS)
    np.testing.assert_allclose(filters.apply_gaussian_filter(data, np.array(sigmas)), expected, atol=1e-5)


@given(rngs, shapes, st.tuples(*[st.integers(0, 3)] * 3))
def test_dilation_and_erosion_match_scipy(rng, shape, radius_voxels):
    mask, radius_voxels = rng.random(shape) > 0.95, np.array(radius_voxels)
    assert (
        filters.dilate_mask(mask, radius_voxels) == ndimage.maximum_filter(mask, 2 * radius_voxels + 1)
    ).all()
    assert (
        filters.erode_mask(~mask, radius_voxels) == ndimage.minimum_filter(~mask, 2 * radius_voxels + 1)
    ).all()


@given(rngs, shapes, st.booleans())
def test_interpolation_matches_scipy(rng, shape, nearest):
    data = rng.random(shape, np.float32)
    voxels = (rng.random((3, 50)) * (np.array(shape)[:, None] - 1)).astype(np.float32)
    expected = ndimage.map_coordinates(data, voxels, order=0 if nearest else 1)
    np.testing.assert_allclose(sample_voxels(data, voxels, nearest=nearest), expected, atol=1e-5)
    assert (sample_voxels(data, voxels + 20, nearest=nearest, fill=7) == 7).all()


@pytest.mark.parametrize("count", [2, 5])
def test_results_are_bitwise_independent_of_thread_count(count, monkeypatch):
    rng = np.random.default_rng(0)
    volume, warp = Volume(rng.random((30, 31, 32), np.float32), np.eye(4)), generate_warp(rng)
    results = []
    for thread_count in (1, count):
        monkeypatch.setattr(threads, "_threads", thread_count)
        results.append(
            filters.apply_gaussian_filter(resample(volume, warp.displacement.grid, warp).data, 1.5)
        )
    assert results[0].any() and np.array_equal(*results)


@given(rngs)
def test_resample_agrees_with_point_mapping(rng):
    warp, grid = generate_warp(rng), Grid((6, 7, 8), generate_affine(rng))
    ramp = Volume(np.indices((9, 9, 9), np.float32)[0], from_matvec(50 * np.eye(3), np.full(3, -200.0)))
    expected = (warp(grid.get_points_mm())[..., 0] + 200) / 50
    np.testing.assert_allclose(resample(ramp, grid, warp).data, expected, atol=1e-3)
    np.testing.assert_allclose(sample_volume(ramp, warp(grid.get_points_mm())), expected, atol=1e-3)


@given(rngs)
def test_inverse_transform_round_trips(rng):
    warp, points = generate_warp(rng), rng.uniform(-30, 30, (40, 3))
    np.testing.assert_allclose(warp.inverse(warp(points)), points, atol=0.3)


@given(rngs, st.booleans())
def test_transform_file_round_trips_and_matches_itk(tmp_path_factory, rng, inverse):
    warp, points = generate_warp(rng), rng.uniform(-30, 30, (10, 3))
    warp, points = (warp.inverse, warp(points)) if inverse else (warp, points)
    path, flip = tmp_path_factory.mktemp("itk") / "warp.h5", np.diag(RAS_LPS)[:3]
    write_transform(warp, path)
    itk_points = [sitk.ReadTransform(str(path)).TransformPoint(point * flip) * flip for point in points]
    np.testing.assert_allclose(itk_points, warp(points), atol=1e-3)
    np.testing.assert_allclose(read_transform(path)(points), warp(points), atol=1e-3)


@pytest.mark.parametrize(("x_mm", "side"), [((-40, -3), "left"), ((3, 40), "right"), ((-9, 9), "both")])
def test_positive_x_is_right(x_mm, side):
    assert get_laterality(np.linspace((x_mm[0], 0, 0), (x_mm[1], 0, 0))) == side


def test_flip_left_right_reflects_atlas_about_midline():
    grid = load_builtin_atlas().grid
    x_mm = grid.get_points_mm()[..., 0]
    assert np.array_equal(flip_left_right(x_mm), -x_mm)
    assert x_mm[get_right_half_mask(grid)].min() >= 0 > x_mm[~get_right_half_mask(grid)].max()
