"""Compare the shipped warps with an independent run of ANTs SyN between the same templates, at 2 mm.

The shipped warps come from SyN too, so this run swaps the fixed and the moving image, and its result is
inverted. Real stroke outlines are resampled through both transforms, and by header alone.
"""

from pathlib import Path

import numpy as np

from benchmarks.harness import build_parser, get_store, print_table
from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.imaging.itk import read_transform, write_transform
from nsaad_bids.imaging.metrics import compute_segmentation_metrics, compute_volume_ml
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.transforms import IDENTITY, Transform
from nsaad_bids.imaging.volume import Volume, get_bounding_box
from nsaad_bids.preprocessing.spaces import load_warp, warp_mask_to_template
from scripts.build_warps import read_registration_pairs, register_with_syn

MIN_LESION_ML = 5.0


def read_lesions(shape_directory: Path) -> list[Volume]:
    """Return the outlines of over ``MIN_LESION_ML``, cropped."""
    lesions = []
    for path in sorted(shape_directory.glob("[lm]*.nii.gz")):
        volume = read_image(path).volume
        lesions.append(volume.with_data(volume.data > 0.5).crop(get_bounding_box(volume.data > 0.5, 1)))
    return [lesion for lesion in lesions if compute_volume_ml(lesion) > MIN_LESION_ML]


def register_in_reverse(fixed: Volume, moving: Volume, cache_path: Path) -> Transform:
    if not cache_path.exists():
        write_transform(register_with_syn(fixed=moving, moving=fixed), cache_path)
    return read_transform(cache_path).inverse


def compare_warps(fixed: Volume, syn: Transform, warp: Transform, lesions: list[Volume]) -> list[str]:
    """Return the mean distance in the brain, and the mean and lowest Dice of the warped lesions."""
    points_mm = fixed.grid.to_world(3 * np.argwhere(fixed.data[::3, ::3, ::3] > 0))
    dice = [
        compute_segmentation_metrics(
            *(warp_mask_to_template(lesion, fixed.grid, transform) for transform in (warp, syn))
        ).dice
        or 0.0
        for lesion in lesions
    ]
    distance_mm = np.linalg.norm(warp(points_mm) - syn(points_mm), axis=-1).mean()
    return [f"{distance_mm:.2f}", f"{np.mean(dice):.3f}", f"{min(dice):.3f}"]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--templates", type=Path, required=True, help="as for scripts/build_warps.py")
    options = parser.parse_args()
    work_directory = options.work_directory
    work_directory.mkdir(parents=True, exist_ok=True)
    lesions = read_lesions(get_store(options).get_dataset("lesion-shapes"))
    rows = []
    pairs = read_registration_pairs(options.templates)
    for name in STANDARD_SPACES:
        fixed, moving = pairs[name]
        syn = register_in_reverse(fixed, moving, work_directory / f"reverse-syn-{name}.h5")
        for label, warp in (("header", IDENTITY), ("shipped warp", load_warp(name))):
            rows.append([name, label, *compare_warps(fixed, syn, warp, lesions)])
    print(f"{len(lesions)} lesions of over {MIN_LESION_ML:g} ml")
    print_table(["space", "resampled by", "distance to SyN, mm", "mean Dice", "lowest Dice"], rows)


if __name__ == "__main__":
    main()
