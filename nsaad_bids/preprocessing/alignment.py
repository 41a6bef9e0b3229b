"""Register a skull-stripped, normalized brain to the atlas, and measure the fit."""

from functools import lru_cache

import numpy as np

from nsaad_bids.imaging.filters import (
    apply_gaussian_filter,
    apply_masked_gaussian,
    dilate_mask,
    downsample_volume,
    erode_mask,
)
from nsaad_bids.imaging.transforms import IDENTITY, Transform, resample
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.networks.encoding import WM_INTENSITY
from nsaad_bids.preprocessing.anatomy import Anatomy
from nsaad_bids.preprocessing.atlas import Atlas
from nsaad_bids.registration.engines import DeformableConfig, load_engine

# The cost function reaches this far past the brain, in atlas voxels, so that the surfaces align.
RIM_RADIUS_VOXELS = 2
NCC_SPACING_MM = 4.0


@lru_cache(maxsize=2)
def _get_registration_target(atlas: Atlas) -> tuple[Volume, np.ndarray]:
    """The atlas's brain, and the mask in which it is compared."""
    brain = atlas.to_volume(atlas.head * apply_gaussian_filter(atlas.brain, 0.5))
    return brain, dilate_mask(atlas.brain, RIM_RADIUS_VOXELS)


@lru_cache(maxsize=2)
def _downsample_atlas(atlas: Atlas) -> tuple[Volume, np.ndarray]:
    head = downsample_volume(atlas.to_volume(atlas.head), NCC_SPACING_MM)
    return head, erode_mask(resample(atlas.to_volume(atlas.brain), head.grid).data > 0.5, 1)


def compute_registration_ncc(
    brain: Volume, excluded: Volume, atlas: Atlas, template_to_scan: Transform
) -> float:
    """Return the normalized cross-correlation of the high-pass filtered brain and atlas.

    It covers the interior only, less the mask `excluded`, so neither the outline nor a lesion affects it.
    """
    head, interior = _downsample_atlas(atlas)
    interior = interior & (resample(excluded, head.grid, template_to_scan).data == 0)
    if not interior.any():
        return 0.0
    pair = np.stack([head.data, resample(brain, head.grid, template_to_scan).data])
    detail = (pair - apply_masked_gaussian(pair, interior, 2.0))[:, interior]
    # Clipped, so that a bright vessel cannot outweigh the rest of the brain.
    limit = np.percentile(np.abs(detail), 90, axis=1, keepdims=True)
    first, second = np.clip(detail, -limit, limit).astype(float)
    return float(first @ second / max(np.sqrt((first @ first) * (second @ second)), 1e-30))


def refine_affine(
    brain: Volume, excluded: Volume, atlas: Atlas, engine: str, initial: Transform
) -> Transform:
    """Refine an affine by intensity, outside the mask `excluded`, and return the better of the two."""
    target, mask = _get_registration_target(atlas)
    mask = mask & (resample(excluded, atlas.grid, initial).data == 0)
    refined = load_engine(engine).register_affine(target, brain, atlas.to_volume(mask), initial)
    return max(refined, initial, key=lambda affine: compute_registration_ncc(brain, excluded, atlas, affine))


def register_deformable(
    anatomy: Anatomy,
    excluded: np.ndarray,
    atlas: Atlas,
    engine: str,
    config: DeformableConfig,
    affine: Transform,
) -> Transform:
    """Register with cost-function masking. `excluded` is on the atlas grid."""
    target, mask = _get_registration_target(atlas)
    image, fill = anatomy.image * anatomy.intracranial, 0.0
    if config.fills_exterior:
        target = target.with_data(target.data + WM_INTENSITY * (1 - apply_gaussian_filter(atlas.brain, 0.5)))
        image, fill = image + WM_INTENSITY * (1 - anatomy.intracranial), WM_INTENSITY
        mask = dilate_mask(mask, 1)
    elif not anatomy.is_stripped:
        target, image = atlas.to_volume(atlas.head), anatomy.image
    moving = resample(anatomy.to_volume(image), atlas.grid, affine, fill=fill)
    warp = load_engine(engine).register_deformable(
        target, moving, atlas.to_volume(mask & ~excluded), IDENTITY, config
    )
    return Transform(affine.affine, warp.displacement)
