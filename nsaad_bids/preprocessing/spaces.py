"""Template spaces: the shipped warps between them, and the resampling of native masks into them.

*Template space* is that of the symmetric ICBM 2009 template. The built-in atlas's mean head lies slightly
off it, in *atlas space*. ``scripts/build_warps.py`` computes the warps.
"""

import hashlib
from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files

import numpy as np

from nsaad_bids.imaging.transforms import IDENTITY, Transform, resample_mask, sample_voxels
from nsaad_bids.imaging.volume import Grid, Volume, get_bounding_box
from nsaad_bids.preprocessing.atlas import Atlas, load_builtin_atlas
from nsaad_bids.registration.engines import DeformableConfig
lazy from nsaad_bids.preprocessing.atlas import load_template_atlas
lazy from nsaad_bids.preprocessing.pipeline import preprocess_scan

ATLAS_CORRECTION = "template_to_atlas"
# Displacements are stored as integer multiples of this step, which is far below the registration error.
DISPLACEMENT_STEP_MM = 0.05
# Two population templates differ by a smooth warp. It is computed once, so it gets many iterations.
# A template has no cavity, and its own outline is sharper than the intracranial mask.
TEMPLATE_REGISTRATION = DeformableConfig(
    (6.0, 4.0, 3.0), steps=(40, 40, 30), update_sigma_voxels=2.5, field_sigma_voxels=1.0, fills_exterior=False
)
# A mask is first located on a grid of this spacing. A margin of twice that allows for any local stretching.
SEARCH_SPACING_MM = 4.0


@cache
def _load_warp_arrays(name: str) -> dict[str, np.ndarray]:
    with (files("nsaad_bids.data.warps") / f"{name}.npz").open("rb") as file:
        return dict(np.load(file))


@cache
def load_warp(name: str) -> Transform:
    """Return the transform from one of ``STANDARD_SPACES`` to template space, or ``ATLAS_CORRECTION``."""
    arrays = _load_warp_arrays(name)
    displacement_mm = arrays["displacement"] * np.float32(DISPLACEMENT_STEP_MM)
    return Transform(arrays["affine"], Volume(displacement_mm, arrays["displacement_affine"]))


def load_standard_grid(space: str) -> Grid:
    """Return the 1 mm grid of one of ``STANDARD_SPACES``, in the voxel order of its published file."""
    arrays = _load_warp_arrays(space)
    return Grid(tuple(arrays["grid_shape"].tolist()), arrays["grid_affine"])


def hash_registration_target(atlas: Atlas) -> str:
    """Return the SHA-256 of ``atlas.head`` at the float16 precision with which models store it."""
    return hashlib.sha256(atlas.head.astype(np.float16).tobytes()).hexdigest()


@lru_cache(maxsize=2)
def get_template_to_atlas(atlas: Atlas) -> Transform:
    """Return the corrective warp if the registration target is the mean head, else ``IDENTITY``."""
    is_mean_head = hash_registration_target(atlas) == _load_warp_arrays(ATLAS_CORRECTION)["target_sha256"]
    return load_warp(ATLAS_CORRECTION) if is_mean_head else IDENTITY


def correct_atlas_offset(atlas_to_scan: Transform, atlas: Atlas) -> Transform:
    """Convert a registration to ``atlas`` into a transform from template space to the scan.

    Parameters
    ----------
    atlas_to_scan : Transform
        The result of registering the scan to ``atlas.head``.
    atlas : Atlas
        The model's atlas.

    Returns
    -------
    Transform
        The transform for every template-space output. It is ``atlas_to_scan`` itself if the registration
        target is the template.
    """
    correction = get_template_to_atlas(atlas)
    if correction.displacement is None:
        return atlas_to_scan
    return correction.compose(atlas_to_scan, (atlas_to_scan.displacement or correction.displacement).grid)


@lru_cache(maxsize=2)
def warp_atlas_to_template(atlas: Atlas) -> Atlas:
    """Return ``atlas`` resampled into template space, for use with corrected transforms and outputs."""
    correction = get_template_to_atlas(atlas)
    if correction is IDENTITY:
        return atlas

    voxels = correction.map_grid(atlas.grid, atlas.grid)

    def warp_array(data: np.ndarray, nearest: bool = False) -> np.ndarray:
        warped = sample_voxels(data, voxels, nearest=nearest)
        return warped if warped.dtype == data.dtype else np.rint(warped).astype(data.dtype)

    return replace(
        atlas,
        head=warp_array(atlas.head),
        structures=warp_array(atlas.structures),
        regions=warp_array(atlas.regions, nearest=True),
        ventricles=warp_array(atlas.ventricles),
    )


def load_corrected_atlas() -> Atlas:
    """Return the built-in atlas in template space."""
    return warp_atlas_to_template(load_builtin_atlas())


def register_template(template: Volume) -> Transform:
    """Return the transform from another T1w template, whole head or skull-stripped, to template space."""
    preprocessed = preprocess_scan(template, load_template_atlas(), "fast", TEMPLATE_REGISTRATION)
    return preprocessed.template_to_scan.inverse


def warp_mask_to_template(mask: Volume, grid: Grid, grid_to_scan: Transform) -> Volume:
    """Resample a native mask onto a template's ``grid``.

    Only the neighbourhood of the mask is resampled. A voxel is set if the interpolated mask is at least 0.5.
    """
    result = Volume(np.zeros(grid.shape, bool), grid.affine)
    if not mask.data.any():
        return result
    cropped_mask = mask.crop(get_bounding_box(mask.data, 1))
    points_mm = grid.with_spacing(SEARCH_SPACING_MM).get_points_mm()
    voxels = cropped_mask.grid.to_voxels(grid_to_scan(points_mm))
    margin = 2 * SEARCH_SPACING_MM / cropped_mask.grid.spacing_mm
    nearby_points_mm = points_mm[((voxels > -margin) & (voxels < cropped_mask.grid.shape + margin)).all(-1)]
    if len(nearby_points_mm):
        box = grid.get_enclosing_box(nearby_points_mm, SEARCH_SPACING_MM)
        result.data[box] = resample_mask(cropped_mask, grid.crop(box), grid_to_scan).data
    return result
