"""Inject faults into real runs: kill them at random times, start many concurrently, and fill their disk."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.datasets import list_scans
from benchmarks.harness import NSAAD, build_parser, get_store, link_dataset, print_table, reset_directory
from benchmarks.implants import build_implants

LEVELS = ("group", "participant", "summary")
CONTROL_COUNT = 4


def start_nsaad(*arguments: object) -> subprocess.Popen:
    return subprocess.Popen(
        [NSAAD, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0
    )


def read_outputs(output_directory: Path) -> dict[Path, bytes | None]:
    """Return every file's name, with the content of the images and tables."""
    paths = [
        *output_directory.glob("sub-*/anat/*"),
        *output_directory.glob("summary.tsv"),
        *output_directory.glob("model/*"),
    ]
    return {
        path.relative_to(output_directory): path.read_bytes() if path.suffix in (".gz", ".tsv") else None
        for path in paths
    }


def measure_kills(directory: Path, control_scans: list[Path], scans: list[Path], count: int) -> list[str]:
    controls = link_dataset(directory / "controls", control_scans[:CONTROL_COUNT])
    patients = link_dataset(directory / "killed-patients", scans[:2])
    output_directory, rng = reset_directory(directory / "killed"), np.random.default_rng(0)

    def start_level(level: str) -> subprocess.Popen:
        if level == "group":
            return start_nsaad(
                controls, output_directory, level, "--controls", "all", "--false-alarm-rate", 0.2
            )
        return start_nsaad(patients, output_directory, level)

    seconds = {}
    for level in LEVELS:
        shutil.copytree(output_directory, reset_directory(directory / f"before-{level}"), dirs_exist_ok=True)
        start_time = time.perf_counter()
        start_level(level).wait()
        seconds[level] = time.perf_counter() - start_time
    expected = read_outputs(output_directory)
    outcomes: list[bool] = []
    while len(outcomes) < count:
        level_index = len(outcomes) % len(LEVELS)
        shutil.copytree(
            directory / f"before-{LEVELS[level_index]}", reset_directory(output_directory), dirs_exist_ok=True
        )
        process = start_level(LEVELS[level_index])
        time.sleep(rng.uniform(0, seconds[LEVELS[level_index]]))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A run that ended before its kill does not count.
        if process.wait() == -signal.SIGKILL:
            statuses = [start_level(level).wait() for level in LEVELS[level_index:]]
            outcomes.append(not any(statuses) and read_outputs(output_directory) == expected)
    return [f"{count} kills, and a rerun after each", f"{sum(outcomes)} end as the undisturbed run does"]


def measure_concurrent_jobs(
    patients: Path, output_directory: Path, expected: dict[Path, bytes | None]
) -> list[str]:
    options = (
        patients,
        reset_directory(output_directory),
        "participant",
        "-w",
        output_directory / "work",
        "--nprocs",
        1,
    )
    jobs = [start_nsaad(*options, "--participant-label", path.name) for path in patients.glob("sub-*")]
    statuses = [job.wait() for job in jobs]
    start_nsaad(patients, output_directory, "summary").wait()
    is_identical = read_outputs(output_directory) == expected
    return [f"{len(jobs)} jobs at once", f"{statuses.count(0)} succeed; the same outputs: {is_identical}"]


def measure_full_disk(
    patients: Path, output_directory: Path, expected: dict[Path, bytes | None]
) -> list[str]:
    status = start_nsaad(patients, reset_directory(output_directory), "participant").wait()
    finished = {path.parts[-3] for path in output_directory.glob("sub-*/anat/*_desc-anomaly_mask.json")}
    actual = read_outputs(output_directory).items()
    if not finished:
        raise SystemExit(f"{output_directory} has no room for even one scan, so it shows nothing")
    is_complete = all(item in actual for item in expected.items() if item[0].parts[0] in finished)
    return [
        "a full disk",
        f"status {status}; {len(finished)} scans finished, and are complete: {is_complete}",
    ]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--kills", dest="kill_count", type=int, default=30)
    parser.add_argument("--small-disk", type=Path, help="a directory on a disk of about 50 MB")
    arguments = parser.parse_args()
    directory, store = arguments.work_directory / "faults", get_store(arguments)
    scans = list_scans(build_implants(store, "ixi-test", 2))
    control_scans = list_scans(store.get_dataset("ixi-train"))
    patients = link_dataset(directory / "patients", scans)
    start_nsaad(patients, reset_directory(directory / "undisturbed"), "participant").wait()
    expected = read_outputs(directory / "undisturbed")
    rows = [
        measure_kills(directory, control_scans, scans, arguments.kill_count),
        measure_concurrent_jobs(patients, directory / "shared", expected),
    ]
    if arguments.small_disk:
        rows.append(measure_full_disk(patients, arguments.small_disk / "out", expected))
    print_table(["fault", "result"], rows)


if __name__ == "__main__":
    main()
