"""Reproduce the table of Martins et al. (2019) for every method, and add false alarms and costs.

Finished models and scans are reused. To measure a row again, delete its directory in the work directory.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.datasets import list_subjects, read_volume
from benchmarks.harness import (
    NSAAD,
    TIMED_SUBJECT,
    ScanOutputs,
    build_parser,
    get_store,
    measure_cost,
    print_table,
    reset_directory,
    run_nsaad,
    run_participant_level,
)
from benchmarks.implants import SIZE_CLASSES_ML, build_implants
from nsaad_bids.imaging.metrics import MIN_DETECTED_FRACTION, compute_segmentation_metrics
from nsaad_bids.imaging.transforms import resample
from nsaad_bids.methods.published.hemispheres import LEFT, RIGHT

METHOD_OPTIONS = {
    "nsaad-affine": ("--method", "nsaad", "--registration", "affine"),
    "nsaad-deformable": ("--method", "nsaad", "--registration", "deformable"),
    "saad": ("--method", "saad"),
    "autoencoder-85": ("--method", "autoencoder", "--percentile", "85"),
    "autoencoder-90": ("--method", "autoencoder", "--percentile", "90"),
    "calibrated": (),
}


@dataclass(frozen=True)
class PatientScore:
    detected: list[bool]
    """For each 26-connected lesion, by descending volume."""
    dice: float
    truth_ml: float
    is_cerebral: bool


def score_patient(outputs: ScanOutputs, dataset: Path) -> PatientScore:
    """A refused scan counts as an empty mask."""
    truth, mask = read_volume(dataset, outputs.subject, "lesion"), outputs.read_volume()
    is_lesion = truth.data > 0
    predicted, structures = (
        resample(volume, truth.grid, nearest=True).data[is_lesion] if volume else np.zeros(is_lesion.sum())
        for volume in (mask, outputs.read_volume("desc-parts_dseg.nii.gz"))
    )
    labels = ndimage.label(is_lesion, np.ones((3, 3, 3)))[0][is_lesion] - 1
    sizes = np.bincount(labels)
    detected = (np.bincount(labels, predicted) / sizes >= MIN_DETECTED_FRACTION)[np.argsort(-sizes)]
    overlap = compute_segmentation_metrics(mask, truth)
    is_cerebral = bool(np.isin(structures, (RIGHT, LEFT)).mean() > 0.5)
    return PatientScore(detected.tolist(), overlap.dice or 0.0, overlap.truth_ml, is_cerebral)


def compute_flagged_fraction(outputs: ScanOutputs) -> float:
    """Return the mask's fraction of the brain, or NaN for a refused scan."""
    mask, structures = outputs.read_volume(), outputs.read_volume("desc-parts_dseg.nii.gz")
    return (
        float(np.count_nonzero(mask.data) / np.count_nonzero(structures.data))
        if mask and structures
        else np.nan
    )


def format_count(outcomes: list[bool]) -> str:
    return f"{sum(outcomes)} of {len(outcomes)}"


def format_patients(scores: list[PatientScore]) -> str:
    primary = format_count([score.detected[0] for score in scores])
    every = format_count([detected for score in scores for detected in score.detected])
    return f"{primary}, {every}, {np.mean([score.dice for score in scores]):.2f}"


def format_healthy(fractions: list[float]) -> str:
    return f"{format_count([fraction != 0 for fraction in fractions])}, {np.nanmean(fractions):.1%}"


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=METHOD_OPTIONS, default=list(METHOD_OPTIONS))
    parser.add_argument("--limit", type=int, default=16, help="the number of scans from each set")
    parser.add_argument("--nprocs", type=int, default=2)
    options = parser.parse_args()
    store, work_directory = get_store(options), options.work_directory
    case_count = -(-options.limit // len(SIZE_CLASSES_ML))
    implants = {
        "implants, 1 mm": build_implants(store, "healthy-1mm-test", case_count),
        "implants, 2 mm": build_implants(store, "ixi-test", case_count),
    }
    patients = {
        "strokes": store.get_dataset("arc-report"),
        "gliomas": store.get_dataset("glioma-report"),
    } | implants
    healthy = {
        "healthy, 1 mm": store.get_dataset("healthy-1mm"),
        "healthy, 2 mm": store.get_dataset("ixi-test"),
    }
    patient_rows, healthy_rows, implant_rows = [], [], []
    for name in options.rows:
        directory = work_directory / name
        # With a common work directory, methods share their prepared controls.
        group_options = ["--controls", "all", "--nprocs", options.nprocs, "-w", work_directory / "work"]
        run_nsaad(store.get_dataset("ixi-train"), directory, "group", *group_options, *METHOD_OPTIONS[name])
        arguments = [
            "--model-dir",
            directory / "model",
            "--nprocs",
            options.nprocs,
            "--ignore",
            "flair",
            "t2w",
        ]
        outputs = {
            key: run_participant_level(
                dataset,
                work_directory / "paper" / name / dataset.name,
                list_subjects(dataset)[: options.limit],
                *arguments,
            )
            for key, dataset in (patients | healthy).items()
        }
        scores = {
            key: [score_patient(scan, dataset) for scan in outputs[key]] for key, dataset in patients.items()
        }
        patient_rows.append([name, *map(format_patients, scores.values())])

        timed_directory = reset_directory(work_directory / "paper" / "timed")
        cost = measure_cost(
            NSAAD,
            store.get_dataset("stroke"),
            timed_directory,
            "participant",
            *arguments,
            "--participant-label",
            TIMED_SUBJECT,
        )
        model_mb = sum(path.stat().st_size for path in (directory / "model").iterdir()) / 1e6
        false_alarms = [format_healthy(list(map(compute_flagged_fraction, outputs[key]))) for key in healthy]
        healthy_rows.append(
            [name, *false_alarms, f"{cost.wall_s:.1f}", f"{cost.peak_mb:.0f}", f"{model_mb:.0f}"]
        )

        over_1_ml = [score for key in implants for score in scores[key] if score.truth_ml >= 1]
        cerebral = format_count([score.detected[0] for score in over_1_ml if score.is_cerebral])
        other = format_count([score.detected[0] for score in over_1_ml if not score.is_cerebral])
        implant_rows.append([name, cerebral, other])
    print("Primary lesions detected, all lesions detected, mean Dice:\n")
    print_table(["method", *patients], patient_rows)
    print("Healthy scans flagged, and the mean fraction of the brain; the cost of one 1 mm patient:\n")
    print_table(["method", *healthy, "seconds", "peak MB", "model MB"], healthy_rows)
    print("Implants over 1 ml detected:\n")
    print_table(["method", "in the cerebrum", "elsewhere"], implant_rows)


if __name__ == "__main__":
    main()
