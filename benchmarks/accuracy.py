"""Run the real command on evaluation sets, and merge each scan's metrics into results.json.

``python -m benchmarks.tables`` prints the tables.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np

from benchmarks.datasets import DatasetStore, get_image_path, list_subjects, read_table, read_volume
from benchmarks.harness import ScanOutputs, build_parser, get_store, run_participant_level
from benchmarks.implants import build_blind_spots, build_implants
from nsaad_bids.files import acquire_lock, write_file
from nsaad_bids.imaging.metrics import compute_segmentation_metrics, compute_volume_ml
from nsaad_bids.model.manifest import BUILTIN_MODEL, read_manifest
from nsaad_bids.version import PIPELINE_VERSION, __version__

RESULTS_PATH = Path(__file__).with_name("results.json")
T1W_ONLY = ("flair", "t2w")
# Of each size class or kind.
SYNTHETIC_CASE_COUNT = 20


@dataclass(frozen=True)
class EvaluationSet:
    kind: Literal["patients", "healthy", "invalid", "implants", "blind spots"]
    dataset: str
    """For implants and blind spots: the healthy scans."""
    title: str
    ignored_contrasts: tuple[str, ...] = T1W_ONLY


SETS = {
    "arc-report": EvaluationSet("patients", "arc-report", "Chronic strokes, skull-stripped"),
    "whole-head-lesions": EvaluationSet("patients", "whole-head-lesions", "Lesions in whole heads (tuned)"),
    "whole-head-lesions-all": EvaluationSet(
        "patients", "whole-head-lesions", "Lesions in whole heads, with FLAIR or T2w (tuned)", ()
    ),
    "glioma-report": EvaluationSet("patients", "glioma-report", "Gliomas"),
    "glioma-report-flair": EvaluationSet("patients", "glioma-report", "Gliomas, with FLAIR", ("t2w",)),
    "glioma-report-all": EvaluationSet("patients", "glioma-report", "Gliomas, with FLAIR and T2w", ()),
    "ms-flair": EvaluationSet("patients", "ms", "Multiple sclerosis, with FLAIR (tuned)", ("t2w",)),
    "arc-tune": EvaluationSet("patients", "arc-tune", "Chronic strokes, skull-stripped (tuned)"),
    "glioma-tune": EvaluationSet("patients", "glioma-tune", "Gliomas (tuned)"),
    "glioma-tune-all": EvaluationSet("patients", "glioma-tune", "Gliomas, with FLAIR and T2w (tuned)", ()),
    "ixi-test": EvaluationSet("healthy", "ixi-test", "Whole heads at 2 mm"),
    "healthy-1mm": EvaluationSet("healthy", "healthy-1mm", "Four scanners at 1 mm"),
    "healthy-1mm-test": EvaluationSet("healthy", "healthy-1mm-test", "Skull-stripped at 1 mm"),
    "healthy-other": EvaluationSet("healthy", "healthy-other", "Other scanners (tuned)"),
    "elderly": EvaluationSet("healthy", "elderly", "Aged over 68 (tuned)"),
    "elderly-flair": EvaluationSet("healthy", "elderly", "Aged over 68, with FLAIR (tuned)", ()),
    "wrong-contrast": EvaluationSet("invalid", "wrong-contrast", "FLAIR, T2w or CT named T1w (tuned)"),
    "implants-2mm": EvaluationSet("implants", "ixi-test", "Implants at 2 mm"),
    "implants-1mm": EvaluationSet("implants", "healthy-1mm-test", "Implants at 1 mm"),
    "blind-spots": EvaluationSet("blind spots", "ixi-test", "Blind spots of asymmetry"),
}


class ScanMetrics(TypedDict):
    subject: str
    status: str
    mask_ml: float
    truth_ml: NotRequired[float]
    dice: NotRequired[float]
    detected: NotRequired[bool]


class SetResults(TypedDict):
    version: str
    pipeline_version: int
    model_id: str
    scans: list[ScanMetrics]


def get_dataset(store: DatasetStore, evaluation_set: EvaluationSet, limit: int | None) -> Path:
    case_count = min(limit or SYNTHETIC_CASE_COUNT, SYNTHETIC_CASE_COUNT)
    if evaluation_set.kind == "implants":
        return build_implants(store, evaluation_set.dataset, case_count)
    if evaluation_set.kind == "blind spots":
        return build_blind_spots(store, case_count)
    return store.get_dataset(evaluation_set.dataset)


def score_scan(outputs: ScanOutputs, dataset: Path, evaluation_set: EvaluationSet) -> ScanMetrics:
    """Score one scan in native space. A refused scan counts as an empty mask."""
    mask = outputs.read_volume()
    mask_ml = round(compute_volume_ml(mask), 3) if mask else 0.0
    metrics: ScanMetrics = {"subject": outputs.subject, "status": outputs.status, "mask_ml": mask_ml}
    if not get_image_path(dataset, outputs.subject, "lesion").exists():
        return metrics
    truth = read_volume(dataset, outputs.subject, "lesion")
    overlap = compute_segmentation_metrics(mask, truth)
    metrics["truth_ml"], metrics["dice"] = round(overlap.truth_ml, 3), round(overlap.dice or 0.0, 4)
    metrics["detected"] = bool(overlap.detected)
    if evaluation_set.kind == "blind spots" and overlap.detected:
        # Each lesion must be detected, and a hyperintense one must be reported as such.
        lesions = (truth.with_data(truth.data == label) for label in np.unique(truth.data)[1:])
        intensity = read_table(outputs.get_path("desc-anomaly_dseg.tsv"))[0]["intensity"]
        metrics["detected"] = all(
            compute_segmentation_metrics(mask, lesion).detected for lesion in lesions
        ) and (intensity == "brighter" or not outputs.subject.endswith("brighter"))
    return metrics


def merge_results(path: Path, name: str, set_results: SetResults) -> None:
    """Replace one set's entry, and keep the others."""
    results = (json.loads(path.read_bytes()) if path.exists() else {}) | {name: set_results}
    write_file(path, json.dumps(dict(sorted(results.items())), indent=1) + "\n")


def main() -> None:
    parser = build_parser(__doc__)
    untuned_names = [name for name, evaluation_set in SETS.items() if "-tune" not in evaluation_set.dataset]
    parser.add_argument(
        "--sets", nargs="+", choices=SETS, default=untuned_names, help="default: all but *-tune"
    )
    parser.add_argument("--model-dir", type=Path, help="default: the built-in model")
    parser.add_argument("--limit", type=int, help="process only this many scans of each set")
    parser.add_argument("--nprocs", type=int, help="passed to the command")
    parser.add_argument(
        "--results",
        type=Path,
        help=f"default: benchmarks/{RESULTS_PATH.name}; in the work directory with --limit or --model-dir",
    )
    options = parser.parse_args()
    is_standard_run = not (options.limit or options.model_dir)
    results_path = options.results or (
        RESULTS_PATH if is_standard_run else options.work_directory / "results.json"
    )
    model_id = read_manifest(options.model_dir or BUILTIN_MODEL).id
    for name in options.sets:
        evaluation_set = SETS[name]
        dataset = get_dataset(get_store(options), evaluation_set, options.limit)
        arguments = (
            ["--ignore", *evaluation_set.ignored_contrasts] if evaluation_set.ignored_contrasts else []
        )
        arguments += ["--model-dir", options.model_dir] if options.model_dir else []
        arguments += ["--nprocs", options.nprocs] if options.nprocs else []
        output_directory = options.work_directory / "accuracy" / model_id / name / dataset.name
        outputs = run_participant_level(
            dataset, output_directory, list_subjects(dataset)[: options.limit], *arguments
        )
        set_results: SetResults = {
            "version": __version__,
            "pipeline_version": PIPELINE_VERSION,
            "model_id": model_id,
            "scans": [score_scan(scan_outputs, dataset, evaluation_set) for scan_outputs in outputs],
        }
        with acquire_lock(options.work_directory / "results.lock"):
            merge_results(results_path, name, set_results)
        print(f"{name}: {len(outputs)} scans, written to {results_path}", flush=True)


if __name__ == "__main__":
    main()
