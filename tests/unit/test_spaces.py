import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.imaging.filters import apply_gaussian_filter
from nsaad_bids.imaging.laterality import MIRROR
from nsaad_bids.imaging.transforms import Transform, resample_mask, sample_volume
from nsaad_bids.imaging.volume import Grid, Volume, apply_affine, build_translation
from nsaad_bids.preprocessing import spaces
from nsaad_bids.preprocessing.atlas import Atlas, load_builtin_atlas, load_template_atlas

GRID = Grid((20, 24, 20), build_translation((-30, -36, -30)) @ np.diag([3.0, 3, 3, 1]))


def generate_warp(rng):
    displacement_mm = 25 * apply_gaussian_filter(rng.standard_normal((3, *GRID.shape), np.float32), 2.0)
    return Transform(build_translation(rng.uniform(-9, 9, 3)), Volume(displacement_mm, GRID.affine))


@pytest.fixture(scope="module")
def brain_points_mm():
    atlas = load_builtin_atlas()
    return atlas.grid.to_world(np.argwhere(atlas.brain)[::11])


@given(st.integers(0, 10**6), st.sampled_from([1.0, 2.0, 5.0]))
def test_warp_mask_matches_resampling_of_whole_grid(seed, spacing_mm):
    rng = np.random.default_rng(seed)
    warp = generate_warp(rng)
    mask = Volume(np.linalg.norm(GRID.get_points_mm() - rng.uniform(-30, 30, 3), axis=-1) < 6, GRID.affine)
    grid = GRID.with_spacing(spacing_mm)
    actual, expected = spaces.warp_mask_to_template(mask, grid, warp), resample_mask(mask, grid, warp)
    assert np.count_nonzero(actual.data ^ expected.data) <= 1


@pytest.mark.parametrize("name", [*STANDARD_SPACES, spaces.ATLAS_CORRECTION])
def test_shipped_warp_is_invertible(name, brain_points_mm):
    warp = spaces.load_warp(name)
    error_mm = np.linalg.norm(warp.inverse(warp(brain_points_mm)) - brain_points_mm, axis=-1)
    assert np.percentile(error_mm, 99) < 0.3


def test_correction_is_symmetric_and_moves_atlas_onto_template(brain_points_mm):
    correction = spaces.load_warp(spaces.ATLAS_CORRECTION)
    mirrored_mm = apply_affine(MIRROR, correction(apply_affine(MIRROR, brain_points_mm)))
    assert np.abs(mirrored_mm - correction(brain_points_mm)).max() < 0.1
    template, before, after = (
        sample_volume(atlas.to_volume(atlas.head), brain_points_mm)
        for atlas in (load_template_atlas(), load_builtin_atlas(), spaces.load_corrected_atlas())
    )
    assert np.corrcoef(template, after)[0, 1] > np.corrcoef(template, before)[0, 1] + 0.02


def test_correction_applies_only_to_mean_head():
    warp = generate_warp(np.random.default_rng(0))
    assert spaces.correct_atlas_offset(warp, load_template_atlas()) is warp
    stored_atlas = Atlas.from_arrays(*load_builtin_atlas().to_arrays())
    points_mm = GRID.get_points_mm()
    for atlas_to_scan in (warp, Transform(warp.affine)):
        expected = atlas_to_scan(spaces.load_warp(spaces.ATLAS_CORRECTION)(points_mm))
        actual = spaces.correct_atlas_offset(atlas_to_scan, stored_atlas)(points_mm)
        assert np.linalg.norm(actual - expected, axis=-1).mean() < 0.1
        assert np.linalg.norm(atlas_to_scan(points_mm) - expected, axis=-1).mean() > 0.5
