"""Compute the shipped warps between template spaces with ANTs SyN. It needs the `ants` engine.

usage: python scripts/build_warps.py TEMPLATE_DIRECTORY

TEMPLATE_DIRECTORY holds these TemplateFlow images at 1 mm, named without their res- entity:
tpl-MNI152NLin2009cSym_T1w, tpl-MNI152NLin2009cSym_desc-brain_mask, and tpl-<space>_desc-brain_T1w for
MNI152NLin6Asym and MNI152NLin2009cAsym.
"""

import sys
from pathlib import Path

import nibabel as nb
import numpy as np
from nilearn.datasets import load_mni152_template

from nsaad_bids import data
from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.imaging.filters import dilate_mask, downsample_volume
from nsaad_bids.imaging.laterality import MIRROR
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.transforms import IDENTITY, Transform
from nsaad_bids.imaging.volume import Volume, apply_affine
from nsaad_bids.preprocessing import spaces
from nsaad_bids.preprocessing.atlas import load_builtin_atlas
from nsaad_bids.registration.engines import DeformableConfig, load_engine

REGISTRATION_SPACING_MM = 2.0
# The mask extends this far beyond the brain, so that the brain's outline drives the registration too.
MASK_MARGIN_VOXELS = 3
# As fine as the displacement field of a scan, with which the warps are composed.
STORED_SPACING_MM = 3.0


def read_registration_pairs(template_directory: Path) -> dict[str, tuple[Volume, Volume]]:
    """Return the skull-stripped fixed and moving image of each warp, by the warp's name."""

    def read_template(name: str) -> Volume:
        return read_image(template_directory / f"tpl-{name}.nii.gz").volume

    head = read_template("MNI152NLin2009cSym_T1w")
    symmetric = head.with_data(head.data * (read_template("MNI152NLin2009cSym_desc-brain_mask").data > 0))
    pairs = {space: (read_template(f"{space}_desc-brain_T1w"), symmetric) for space in STANDARD_SPACES}
    atlas = load_builtin_atlas()
    mean_brain = atlas.to_volume(atlas.head * atlas.structures.sum(axis=0, dtype=np.float32) / 100)
    return pairs | {
        spaces.ATLAS_CORRECTION: (read_image(load_mni152_template(resolution=1)).volume, mean_brain)
    }


def register_with_syn(fixed: Volume, moving: Volume) -> Transform:
    """Return the affine and SyN transform from the points of ``fixed`` to those of ``moving``."""
    fixed = downsample_volume(fixed, REGISTRATION_SPACING_MM)
    mask = fixed.with_data(dilate_mask(fixed.data > 0.1 * fixed.data.max(), MASK_MARGIN_VOXELS))
    engine = load_engine("ants")
    affine = engine.register_affine(fixed, moving, mask, IDENTITY)
    return engine.register_deformable(
        fixed, moving, mask, affine, DeformableConfig((REGISTRATION_SPACING_MM,))
    )


def save_warp(name: str, warp: Transform, template_directory: Path) -> None:
    """Write ``warp`` into the package, in the format that ``spaces.load_warp`` reads."""
    atlas = load_builtin_atlas()
    grid = atlas.grid.with_spacing(STORED_SPACING_MM)
    points_mm = grid.get_points_mm()
    targets_mm, affine = warp(points_mm), warp.affine
    if name == spaces.ATLAS_CORRECTION:
        # Both images are symmetric, so any asymmetry of the warp is registration error.
        targets_mm = (targets_mm + apply_affine(MIRROR, warp(apply_affine(MIRROR, points_mm)))) / 2
        affine = (affine + MIRROR @ affine @ MIRROR) / 2
        arrays = {"target_sha256": np.array(spaces.hash_registration_target(atlas))}
    else:
        image = nb.Nifti1Image.from_filename(template_directory / f"tpl-{name}_desc-brain_T1w.nii.gz")
        arrays = {"grid_shape": np.array(image.shape), "grid_affine": np.array(image.affine)}
    displacement_mm = np.moveaxis(apply_affine(np.linalg.inv(affine), targets_mm) - points_mm, -1, 0)
    np.savez_compressed(
        Path(data.__file__).parent / "warps" / f"{name}.npz",
        allow_pickle=False,
        affine=affine,
        displacement=np.rint(displacement_mm / spaces.DISPLACEMENT_STEP_MM).astype(np.int16, order="C"),
        displacement_affine=grid.affine,
        **arrays,
    )


def main(template_directory: Path) -> None:
    for name, (fixed, moving) in read_registration_pairs(template_directory).items():
        save_warp(name, register_with_syn(fixed, moving), template_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
