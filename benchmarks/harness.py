"""Shared by the benchmarks: options, running and timing the real command, and formatting tables."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from scipy import stats
from threadpoolctl import threadpool_limits

from benchmarks.datasets import DatasetStore, add_clones_option, get_image_path, read_table, write_description
from nsaad_bids.execution.resources import set_thread_limit
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.volume import Volume

NSAAD = str(Path(sys.executable).with_name("nsaad"))
EXIT_SOME_SCANS_REFUSED = 65
TIMED_SUBJECT = "sub-M2051"
"""In the dataset ``stroke``: a whole head at 1 mm."""
BOOTSTRAP_SAMPLE_COUNT = 5000
# A child's peak memory starts at its parent's, so a small intermediate process does the measurement.
MEASUREMENT_PROGRAM = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], capture_output=True).returncode
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that `get_store` reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "work_directory",
        type=lambda text: Path(text).resolve(),
        help="for datasets and outputs, which are reused",
    )
    parser.add_argument(
        "--data", type=Path, nargs="+", default=[], metavar="DIR", help="directories of prebuilt datasets"
    )
    add_clones_option(parser)
    return parser


def get_store(options: argparse.Namespace) -> DatasetStore:
    return DatasetStore(options.work_directory / "datasets", options.data, options.clones)


def limit_to_one_thread() -> None:
    set_thread_limit(1)
    threadpool_limits(1)


def reset_directory(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def link_dataset(dataset: Path, scans: Sequence[Path]) -> Path:
    """Create a dataset of symbolic links to `scans`, as sub-0000, sub-0001 and so on."""
    write_description(reset_directory(dataset))
    for index, scan in enumerate(scans):
        path = get_image_path(dataset, f"sub-{index:04d}")
        path.parent.mkdir(parents=True)
        path.symlink_to(scan)
    return dataset


def run_nsaad(*arguments: object) -> None:
    process = subprocess.run([NSAAD, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode not in (0, EXIT_SOME_SCANS_REFUSED):
        raise SystemExit(process.stderr)


@dataclass(frozen=True)
class ScanOutputs:
    """The outputs of the command for one subject with one scan."""

    output_directory: Path
    subject: str
    status: str

    def get_path(self, ending: str) -> Path:
        return self.output_directory / self.subject / "anat" / f"{self.subject}_{ending}"

    def read_volume(self, ending: str = "desc-anomaly_mask.nii.gz") -> Volume | None:
        """Return an output image, or None if the scan was refused or the method does not write it."""
        path = self.get_path(ending)
        return read_image(path).volume if path.exists() else None


def run_participant_level(
    dataset: Path, output_directory: Path, subjects: Sequence[str], *options: object
) -> list[ScanOutputs]:
    """Process the subjects. Exits if a scan neither succeeds nor is refused, since it then has no score."""
    run_nsaad(dataset, output_directory, "participant", *options, "--participant-label", *subjects)
    run_nsaad(dataset, output_directory, "summary")
    statuses = {row["participant_id"]: row["status"] for row in read_table(output_directory / "summary.tsv")}
    for subject in subjects:
        if statuses[subject] not in ("ok", "refused"):
            raise SystemExit(f"{subject} has the status {statuses[subject]} in {output_directory}")
    return [ScanOutputs(output_directory, subject, statuses[subject]) for subject in subjects]


@dataclass(frozen=True)
class Cost:
    wall_s: float
    peak_mb: float
    """Of the largest single process."""


def measure_cost(*command: object, expected_status: int = 0) -> Cost:
    """Run a command, and return the cost of its whole process tree."""
    arguments = list(map(str, command))
    status, *metrics = subprocess.check_output(
        [sys.executable, "-c", MEASUREMENT_PROGRAM, *arguments]
    ).split()
    if int(status) != expected_status:
        raise SystemExit(f"exit status {int(status)} instead of {expected_status}: {' '.join(arguments)}")
    return Cost(*map(float, metrics))


def format_proportion(outcomes: Iterable[bool]) -> str:
    """Format a count with its exact (Clopper-Pearson) 95% confidence interval."""
    values = list(outcomes)
    low, high = stats.binomtest(sum(values), len(values)).proportion_ci()
    return f"{sum(values)} of {len(values)} ({low:.0%} to {high:.0%})"


def format_mean(values: Iterable[float]) -> str:
    """Format a mean with its bootstrap 95% confidence interval."""
    sample = np.array(list(values))
    means = np.random.default_rng(0).choice(sample, (BOOTSTRAP_SAMPLE_COUNT, len(sample))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{sample.mean():.2f} ({low:.2f} to {high:.2f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is available."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
