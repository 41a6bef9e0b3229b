"""Measure the mid-sagittal plane, the hemispheres and the registration engines on real scans.

Times are seconds on one thread.
"""

import time
from collections import defaultdict
from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.datasets import DatasetStore, list_scans, list_subjects, read_volume
from benchmarks.harness import build_parser, get_store, limit_to_one_thread, print_table
from benchmarks.implants import VENTRICLES
from nsaad_bids.imaging.filters import dilate_mask
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import Grid, Volume, build_translation
from nsaad_bids.methods.published.hemispheres import LEFT, RIGHT
from nsaad_bids.methods.published.preprocessing import standardize_scan
from nsaad_bids.methods.published.sosm import segment_structures
from nsaad_bids.methods.training import select_atlas
from nsaad_bids.preprocessing.pipeline import align_scan, preprocess_scan
from nsaad_bids.preprocessing.scan import warp_structures
from nsaad_bids.registration.engines import DeformableConfig, load_engine

PLANE_SCANS = {"stroke": 7, "healthy-1mm": 4, "ixi-test": 4}
ROTATIONS_DEGREES = (7, 14, 20)
# Relative to WM, CSF is about 0.2 and GM about 0.6.
MAX_CSF_INTENSITY = 0.4
ENGINE_PAIR_COUNT = 6
# DLMUSE label indices. Cortical labels start at 100 and alternate between right and left.
CORPUS_CALLOSUM = 95
HEMISPHERE_LABELS = {
    RIGHT: (23, 31, 36, 47, 55, 57, 59, 61, 76, 81, 83, 85, 87, 89, 91, 93, *range(100, 208, 2)),
    LEFT: (30, 32, 37, 48, 56, 58, 60, 62, 75, 82, 84, 86, 88, 90, 92, 94, *range(101, 208, 2)),
}


def rotate_head(
    scan: Volume, center_mm: np.ndarray, degrees: float, rng: np.random.Generator
) -> tuple[Volume, Transform]:
    """Return the head on a new grid, and its motion: a mix of roll and yaw, so the plane rotates fully."""
    direction = rng.uniform(0, 2 * np.pi)
    rotation = np.eye(4)
    axis = np.array([0, np.cos(direction), np.sin(direction)])
    rotation[:3, :3] = Rotation.from_rotvec(degrees * axis, degrees=True).as_matrix()
    motion = Transform(
        build_translation(center_mm + rng.uniform(-5, 5, 3)) @ rotation @ build_translation(-center_mm)
    )
    spacing = scan.grid.spacing_mm
    shape = tuple((240 // spacing).astype(int).tolist())
    return resample(
        scan, Grid(shape, build_translation(center_mm - 120) @ np.diag([*spacing, 1])), motion.inverse
    ), motion


def measure_plane(store: DatasetStore) -> None:
    """Compare the plane of each rotated head with the plane of the original scan."""
    atlas, rng, rows = select_atlas("nsaad", None), np.random.default_rng(0), []
    for dataset, count in PLANE_SCANS.items():
        errors = []
        for path in list_scans(store.get_dataset(dataset))[:count]:
            scan = read_image(path).volume
            original = standardize_scan(align_scan(scan, atlas, "fast"), atlas, "fast", None).find_plane()
            for degrees in ROTATIONS_DEGREES:
                transformed, motion = rotate_head(scan, original.point_mm, degrees, rng)
                actual = standardize_scan(
                    align_scan(transformed, atlas, "fast"), atlas, "fast", None
                ).find_plane()
                cosine = min(actual.normal @ motion.affine[:3, :3] @ original.normal, 1)
                offset_mm = abs((motion(original.point_mm) - actual.point_mm) @ actual.normal)
                errors.append((np.degrees(np.arccos(cosine)), offset_mm))
        metrics = [f"{axis.mean():.2f}, {axis.max():.2f}" for axis in np.transpose(errors)]
        rows.append([dataset, f"{count} x {len(ROTATIONS_DEGREES)}", *metrics])
    print_table(["scans", "heads x rotations", "degrees: mean, worst", "mm: mean, worst"], rows)


def compute_dice(first_image: np.ndarray, second_image: np.ndarray) -> float:
    return (
        2
        * np.count_nonzero(first_image & second_image)
        / (np.count_nonzero(first_image) + np.count_nonzero(second_image))
    )


def compute_segmentations(scan: Volume) -> tuple[Volume, dict[str, np.ndarray]]:
    atlas, mean_head = select_atlas("nsaad", None), select_atlas("calibrated", None)
    affine, warped = (
        standardize_scan(align_scan(scan, atlas, "fast"), atlas, "fast", None),
        preprocess_scan(scan, mean_head, "fast", DeformableConfig()),
    )
    native = affine.preprocessed.native
    return native, {
        "SOSM-A": segment_structures(affine.image, affine.preprocessed.template_to_scan, atlas).data,
        "atlas, affine": warp_structures(affine.preprocessed, atlas).data,
        "atlas, deformable": resample(warp_structures(warped, mean_head), native.grid, nearest=True).data,
    }


def measure_hemispheres(store: DatasetStore) -> None:
    overlaps: dict[str, list[float]] = defaultdict(list)
    lesion_fractions = defaultdict(list)
    healthy, strokes = store.get_dataset("ixi-test"), store.get_dataset("stroke")
    for subject in list_subjects(healthy):
        native, actual = compute_segmentations(read_volume(healthy, subject))
        labels = resample(read_volume(healthy, subject, "labels"), native.grid, nearest=True)
        # The corpus callosum has one label for both sides.
        tissue = (native.data > MAX_CSF_INTENSITY) & ~np.isin(labels.data, (CORPUS_CALLOSUM, *VENTRICLES))
        for name, structures in actual.items():
            overlaps[name] += [
                compute_dice(structures[tissue] == side, np.isin(labels.data[tissue], indices))
                for side, indices in HEMISPHERE_LABELS.items()
            ]
    for subject in list_subjects(strokes):
        scan, lesion = read_volume(strokes, subject), read_volume(strokes, subject, "lesion")
        native, actual = compute_segmentations(scan)
        # Skull stripping has removed parts of some cavities, which are therefore not in the scan.
        is_lesion = (
            resample(lesion.with_data(lesion.data * (scan.data > 0)), native.grid, nearest=True).data > 0
        )
        for name, structures in actual.items():
            lesion_fractions[name].append(np.mean(structures[is_lesion] == LEFT))
    rows = [
        [
            name,
            f"{np.mean(values):.3f}, {min(values):.3f}",
            f"{np.mean(lesion_fractions[name]):.0%}, {min(lesion_fractions[name]):.0%}",
        ]
        for name, values in overlaps.items()
    ]
    print_table(["segmentation", "Dice: mean, worst", "stroke inside its hemisphere: mean, worst"], rows)


def compute_mean_dice(first_image: np.ndarray, second_image: np.ndarray) -> float:
    return float(
        np.mean(
            [
                compute_dice(first_image == label, second_image == label)
                for label in np.unique(first_image)[1:]
            ]
        )
    )


def measure_engines(store: DatasetStore) -> None:
    """Register each subject to the next, from the same start, and compare their labels."""
    atlas, dataset = select_atlas("calibrated", None), store.get_dataset("ixi-test")
    subjects = [
        (
            preprocess_scan(read_volume(dataset, subject), atlas, "fast", None),
            read_volume(dataset, subject, "labels"),
        )
        for subject in list_subjects(dataset)[: ENGINE_PAIR_COUNT + 1]
    ]
    rows = []
    # SyN's warp is kept on its own 2 mm grid, so that it loses nothing in storage.
    for name, config in (("fast", DeformableConfig()), ("ants", DeformableConfig(spacings_mm=(2.0,)))):
        engine, metrics = load_engine(name), []
        for (fixed, labels), (moving, moving_labels) in pairwise(subjects):
            initial = Transform(moving.template_to_scan.affine @ fixed.template_to_scan.inverse.affine)
            mask = fixed.to_native(dilate_mask(atlas.brain, 2), nearest=True)
            start_time = time.perf_counter()
            affine = engine.register_affine(fixed.native, moving.native, mask, initial)
            warp = engine.register_deformable(fixed.native, moving.native, mask, affine, config)
            seconds = time.perf_counter() - start_time
            transformed = (
                resample(moving_labels, labels.grid, stage, nearest=True) for stage in (affine, warp)
            )
            metrics.append(
                [
                    *(compute_mean_dice(labels.data, second_image.data) for second_image in transformed),
                    seconds,
                ]
            )
        after_affine, after_warp, seconds = np.mean(metrics, axis=0)
        rows.append([name, f"{after_affine:.3f}", f"{after_warp:.3f}", f"{seconds:.1f}"])
    print_table(["engine", "Dice, affine", "Dice, deformable", "seconds a pair"], rows)


def main() -> None:
    measures = {"plane": measure_plane, "hemispheres": measure_hemispheres, "engines": measure_engines}
    parser = build_parser(__doc__)
    parser.add_argument("--measure", choices=measures, required=True)
    options = parser.parse_args()
    limit_to_one_thread()
    measures[options.measure](get_store(options))


if __name__ == "__main__":
    main()
