from functools import cache

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nsaad_bids.imaging.filters import apply_gaussian_filter
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import Volume, apply_affine, build_translation
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.registration.rigid import MIN_GRADIENT_AGREEMENT, register_rigid

ATLAS = load_builtin_atlas()
MASK = ATLAS.to_volume(ATLAS.brain)
POINTS_MM = ATLAS.grid.to_world(np.argwhere(ATLAS.brain)[::100])
# The intensities of air, CSF, GM, WM and fat.
T1W = (0.05, 0.25, 0.68, 1.0, 1.6)
CONTRASTS = {"T1w": T1W, "FLAIR": (0, 0.1, 1, 0.75, 0.9), "T2w": (0, 1, 0.55, 0.4, 0.6)}


@cache
def generate_image(contrast, seed=0):
    """The atlas with subject-specific folds, in one contrast, with independent noise."""
    rng = np.random.default_rng(seed)
    folds = apply_gaussian_filter(rng.standard_normal(ATLAS.grid.shape), 1.5)
    anatomy = ATLAS.head * (1 + 0.2 * ATLAS.brain * folds / folds.std())
    noise = np.random.default_rng(len(contrast) + ord(contrast[1])).normal(0, 0.02, anatomy.shape)
    return ATLAS.to_volume((np.interp(anatomy, T1W, CONTRASTS[contrast]) + noise).astype(np.float32))


def compute_error_mm(transform, expected):
    return np.linalg.norm(transform(POINTS_MM) - apply_affine(expected, POINTS_MM), axis=1).max()


def strip_skull(volume):
    return volume.with_data(volume.data * ATLAS.brain)


def extract_thick_slab(volume):
    """Return ten slices of 6 mm."""
    data = ndimage.uniform_filter1d(volume.data, 3, axis=2)[:, :, 36:66:3]
    return Volume(data, volume.affine @ build_translation((0, 0, 36)) @ np.diag([1, 1, 3, 1]))


@pytest.mark.parametrize("contrast", ["FLAIR", "T2w"])
def test_aligned_pair_stays_aligned(contrast):
    transform, agreement = register_rigid(generate_image("T1w"), generate_image(contrast), MASK)
    assert compute_error_mm(transform, np.eye(4)) < 0.3
    assert agreement > 2 * MIN_GRADIENT_AGREEMENT


@pytest.mark.parametrize("contrast", ["FLAIR", "T2w"])
@pytest.mark.parametrize("variant", ["whole", "stripped_fixed", "stripped_moving", "slab"])
def test_15_degrees_and_20_mm_are_recovered(contrast, variant):
    fixed, moving = generate_image("T1w"), generate_image(contrast)
    fixed = strip_skull(fixed) if variant == "stripped_fixed" else fixed
    moving = {"stripped_moving": strip_skull, "slab": extract_thick_slab}.get(variant, lambda same: same)(
        moving
    )
    axis, direction = Rotation.random(rng=len(variant + contrast)).as_matrix()[:2]
    motion = build_translation(20 * direction)
    motion[:3, :3] = Rotation.from_rotvec(15 * axis, degrees=True).as_matrix()
    transform, agreement = register_rigid(fixed, Volume(moving.data, motion @ moving.affine), MASK)
    assert compute_error_mm(transform, motion) < 1
    assert agreement > MIN_GRADIENT_AGREEMENT


@pytest.mark.parametrize("kind", ["other_subject", "noise", "constant", "nan", "no_overlap"])
def test_unrelated_image_is_under_the_agreement_limit(kind):
    other = resample(generate_image("FLAIR", seed=1), ATLAS.grid, Transform(np.diag([1.06, 0.95, 1.04, 1])))
    moving = {
        "other_subject": other,
        "noise": other.with_data(np.random.default_rng(0).random(ATLAS.grid.shape, np.float32)),
        "constant": other.with_data(np.ones_like(other.data)),
        "nan": other.with_data(np.full_like(other.data, np.nan)),
        "no_overlap": Volume(other.data, build_translation((900, 0, 0)) @ other.affine),
    }[kind]
    assert 0 <= register_rigid(generate_image("T1w"), moving, MASK)[1] < MIN_GRADIENT_AGREEMENT
