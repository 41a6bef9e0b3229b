"""Print the accuracy tables of the documentation, in Markdown, from results.json."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.accuracy import RESULTS_PATH, SETS, ScanMetrics, SetResults
from benchmarks.harness import format_mean, format_proportion, print_table
from benchmarks.implants import BLIND_SPOTS, SIZE_CLASSES_ML

PATIENT_SIZE_CLASSES_ML = {"under 25 ml": (0, 25), "25 to 100 ml": (25, 100), "100 ml or more": (100, np.inf)}
# A smaller set is not split by lesion size.
MIN_STRATIFIED_COUNT = 30
# The healthy sets on which nothing was tuned.
POOLED_HEALTHY_SETS = ("ixi-test", "healthy-1mm", "healthy-1mm-test")

type Results = dict[str, SetResults]


def iter_sets(results: Results, kind: str) -> Iterator[tuple[str, list[ScanMetrics]]]:
    for name, evaluation_set in SETS.items():
        if evaluation_set.kind == kind and name in results:
            yield evaluation_set.title, results[name]["scans"]


def format_lesion_row(title: str, scans: list[ScanMetrics]) -> list[str]:
    volume_ratio = np.median([scan["mask_ml"] / scan["truth_ml"] for scan in scans])
    detected = format_proportion(scan["detected"] for scan in scans)
    return [title, detected, format_mean(scan["dice"] for scan in scans), f"{volume_ratio:.2f}"]


def iter_patient_rows(results: Results) -> Iterator[list[str]]:
    for title, scans in iter_sets(results, "patients"):
        yield format_lesion_row(title, scans)
        for size_title, (low, high) in PATIENT_SIZE_CLASSES_ML.items():
            subset = [scan for scan in scans if low <= scan["truth_ml"] < high]
            if subset and len(scans) >= MIN_STRATIFIED_COUNT:
                yield format_lesion_row(f"Of these, {size_title}", subset)


def iter_implant_rows(results: Results) -> Iterator[list[str]]:
    for title, scans in iter_sets(results, "implants"):
        for size_class, (low, high) in SIZE_CLASSES_ML.items():
            if subset := [scan for scan in scans if scan["subject"].endswith(size_class)]:
                yield format_lesion_row(f"{title}, {low} to {high} ml", subset)


def format_healthy_row(title: str, scans: list[ScanMetrics]) -> list[str]:
    volumes_ml = [scan["mask_ml"] for scan in scans]
    return [
        title,
        format_proportion(scan["status"] != "ok" or scan["mask_ml"] > 0 for scan in scans),
        f"{np.median(volumes_ml):.1f}, {max(volumes_ml):.1f}",
    ]


def iter_healthy_rows(results: Results) -> Iterator[list[str]]:
    for title, scans in iter_sets(results, "healthy"):
        yield format_healthy_row(title, scans)
    if all(name in results for name in POOLED_HEALTHY_SETS):
        pooled_scans = [scan for name in POOLED_HEALTHY_SETS for scan in results[name]["scans"]]
        yield format_healthy_row("All that are not marked as tuned", pooled_scans)


def iter_blind_spot_rows(results: Results) -> Iterator[list[str]]:
    for _, scans in iter_sets(results, "blind spots"):
        for kind in BLIND_SPOTS:
            if subset := [scan for scan in scans if scan["subject"].endswith(kind)]:
                yield [kind, format_proportion(scan["detected"] for scan in subset)]


def iter_invalid_rows(results: Results) -> Iterator[list[str]]:
    for title, scans in iter_sets(results, "invalid"):
        yield [title, format_proportion(scan["status"] == "refused" for scan in scans)]


def print_tables(results: Results) -> None:
    lesion_columns = ["detected", "mean Dice", "median volume ratio"]
    healthy_columns = [
        "with a finding, or refused",
        "mask, ml: median, largest",
    ]
    for header, iter_rows in (
        (["patients", *lesion_columns], iter_patient_rows),
        (["healthy scans", *healthy_columns], iter_healthy_rows),
        (["invalid scans", "refused"], iter_invalid_rows),
        (["synthetic lesions", *lesion_columns], iter_implant_rows),
        (["blind spot", "detected"], iter_blind_spot_rows),
    ):
        if rows := list(iter_rows(results)):
            print_table(header, rows)
    for model_id, pipeline_version in sorted(
        {(row["model_id"], row["pipeline_version"]) for row in results.values()}
    ):
        print(f"Measured with model {model_id} and pipeline version {pipeline_version}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=RESULTS_PATH)
    path = parser.parse_args().results
    if not path.exists():
        parser.error(f"{path} does not exist; `python -m benchmarks.accuracy` writes it")
    print_tables(json.loads(path.read_bytes()))


if __name__ == "__main__":
    main()
