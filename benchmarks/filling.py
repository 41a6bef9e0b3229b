"""Measure lesion filling: its error on implanted lesions, and what a second run finds on real strokes.

The error is the root mean square difference from the healthy original, as a percentage of its WM intensity.
It is taken over the mask, and over every voxel that the fill may change. The baseline copies the mask's
voxels from their reflection in the mid-sagittal plane. Both use the healthy scan's affine registration.
"""

from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.datasets import DatasetStore, read_table
from benchmarks.harness import build_parser, get_store, print_table, run_nsaad
from benchmarks.implants import SIZE_CLASSES_ML, TEXTURE_STD, HealthyScan, iter_healthy_scans
from nsaad_bids.analysis.filling import BLEND_LIMIT_MM, fill_lesion
from nsaad_bids.imaging.laterality import MIRROR
from nsaad_bids.imaging.transforms import Transform, resample
from nsaad_bids.imaging.volume import get_bounding_box
from nsaad_bids.preprocessing.atlas import load_builtin_atlas

# The WM intensity of `HealthyScan.insert_lesion`.
IMPLANT_WM_INTENSITY = 1000


def measure_errors(healthy: HealthyScan, mask: np.ndarray) -> list[float]:
    """Return the errors of the mirror copy and of the fill in the mask, and then in its neighbourhood."""
    scan, template_to_scan = (
        healthy.insert_lesion(mask, texture_std=TEXTURE_STD),
        healthy.scan_to_template.inverse,
    )
    mirror = Transform(template_to_scan.affine @ MIRROR @ healthy.scan_to_template.affine)
    mirror_copy = np.where(mask, resample(scan, scan.grid, mirror).data, scan.data)
    filled = fill_lesion(scan, scan.with_data(mask), template_to_scan, load_builtin_atlas()).data
    box = get_bounding_box(mask, np.ceil(BLEND_LIMIT_MM / scan.grid.spacing_mm).astype(int))
    neighbourhood = ndimage.distance_transform_edt(~mask[box], scan.grid.spacing_mm) < BLEND_LIMIT_MM
    original = healthy.scan.data[box] / healthy.wm_intensity
    return [
        100 * float(np.sqrt(np.mean((image[box] / IMPLANT_WM_INTENSITY - original)[region] ** 2)))
        for region in (mask[box], neighbourhood)
        for image in (mirror_copy, filled)
    ]


def print_implant_errors(store: DatasetStore, case_count: int) -> None:
    errors: dict[str, list[list[float]]] = {size_class: [] for size_class in SIZE_CLASSES_ML}
    for healthy, indices in iter_healthy_scans(store.get_dataset("healthy-1mm"), case_count):
        for size_class in list(SIZE_CLASSES_ML) * len(indices):
            shape_paths = sorted(store.get_dataset("lesion-shapes").glob(f"{size_class}-*.nii.gz"))[1::2]
            mask = healthy.fit_stroke_shape(shape_paths, SIZE_CLASSES_ML[size_class])
            errors[size_class].append(measure_errors(healthy, mask))
    errors["all"] = [case for cases in errors.values() for case in cases]
    rows = []
    for size_class, cases in errors.items():
        closer_count = sum(fill_error < mirror_error for mirror_error, fill_error, *_ in cases)
        rows.append(
            [
                size_class,
                *(f"{error:.1f}" for error in np.mean(cases, axis=0)),
                f"{closer_count}/{len(cases)}",
            ]
        )
    print_table(["size", "mirror", "fill", "mirror, with rim", "fill, with rim", "fill closer"], rows)


def print_second_run(dataset: Path, work_directory: Path) -> None:
    first, filled, second = (work_directory / f"filling-{name}" for name in ("first", "filled", "second"))
    run_nsaad(dataset, first, "participant")
    run_nsaad(dataset, first, "summary", "--export-filled", filled)
    run_nsaad(filled, second, "participant")
    second_volumes = {row["scan"]: row["volume_ml"] for row in read_table(second / "summary.tsv")}
    print_table(
        ["stroke", "first run, ml", "after filling, ml"],
        [
            [row["scan"], row["volume_ml"], second_volumes.get(row["scan"])]
            for row in read_table(first / "summary.tsv")
        ],
    )


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--count", type=int, default=6, help="the number of implants of each size class")
    options = parser.parse_args()
    store = get_store(options)
    print_implant_errors(store, options.count)
    print_second_run(store.get_dataset("stroke"), options.work_directory)


if __name__ == "__main__":
    main()
