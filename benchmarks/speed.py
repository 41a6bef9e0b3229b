"""Time whole processes, in seconds and in units of the baseline B. Run it on an idle machine.

Large cohorts consist of links to, or noisy copies of, real scans.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from benchmarks.datasets import DatasetStore, get_image_path, list_scans, write_volume
from benchmarks.harness import (
    NSAAD,
    TIMED_SUBJECT,
    Cost,
    build_parser,
    get_store,
    link_dataset,
    measure_cost,
    print_table,
    reset_directory,
    run_nsaad,
)
from nsaad_bids.imaging.nifti import read_image
from nsaad_bids.imaging.transforms import resample

SMALL_COHORT_SIZE, LARGE_COHORT_SIZE = 8, 2000
REPEAT_COUNT = 3
CONTAINER_IMAGE = "nsaad-bids"
# Timed if benchmarks.paper has left their models in the work directory.
TIMED_METHODS = ("nsaad-affine", "nsaad-deformable", "saad", "autoencoder-85")

type Rows = Iterator[tuple[str, Cost]]


def measure_median(measure: Callable[[], Cost], repeat_count: int = REPEAT_COUNT) -> Cost:
    return sorted((measure() for _ in range(repeat_count)), key=lambda cost: cost.wall_s)[repeat_count // 2]


@dataclass(frozen=True)
class SpeedBenchmark:
    store: DatasetStore
    directory: Path

    @cached_property
    def patient_scan(self) -> Path:
        return get_image_path(self.store.get_dataset("stroke"), TIMED_SUBJECT)

    def link_patients(self, count: int) -> Path:
        return link_dataset(self.directory / f"patients-{count}", [self.patient_scan] * count)

    def reset_output(self) -> Path:
        return reset_directory(self.directory / "output")

    def time_one_patient(
        self,
        dataset: Path,
        *options: object,
        repeat_count: int = REPEAT_COUNT,
        program: Sequence[str] = (NSAAD,),
    ) -> Cost:
        arguments = ("participant", "--participant-label", "0000", *options)
        return measure_median(
            lambda: measure_cost(*program, dataset, self.reset_output(), *arguments), repeat_count
        )

    def time_patients(self) -> Rows:
        # This run compiles the kernels, if they are not cached yet.
        run_nsaad(self.link_patients(1), self.reset_output(), "participant")
        single = self.time_one_patient(self.link_patients(1))
        yield "one 1 mm whole-head patient", single
        yield "the same, selected from 2,000", self.time_one_patient(self.link_patients(LARGE_COHORT_SIZE))
        scan = read_image(self.patient_scan).volume
        for spacing_mm in (2, 0.5):
            dataset = link_dataset(self.directory / "resampled", [])
            resampled = resample(scan, scan.grid.with_spacing(spacing_mm))
            write_volume(resampled.with_data(resampled.data.astype(np.int16)), dataset, "sub-0000")
            yield f"the same at {spacing_mm} mm", self.time_one_patient(dataset, repeat_count=1)
        cohort = measure_cost(
            NSAAD, self.link_patients(SMALL_COHORT_SIZE), self.reset_output(), "participant"
        )
        marginal = Cost((cohort.wall_s - single.wall_s) / (SMALL_COHORT_SIZE - 1), cohort.peak_mb)
        yield f"each further patient, of {SMALL_COHORT_SIZE}", marginal
        yield "`--help`", measure_median(lambda: measure_cost(NSAAD, "--help"))
        yield (
            "a usage error",
            measure_median(lambda: measure_cost(NSAAD, "--no-such-option", expected_status=2)),
        )

    def time_interfaces(self, container_command: list[str]) -> Rows:
        """Time the built-in model and the published methods through the command, Python and the container."""
        dataset = self.link_patients(1)
        models = [path for name in TIMED_METHODS if (path := self.directory.parent / name / "model").exists()]
        for model in (None, *models):
            name, repeat_count = (model.parent.name, 1) if model else ("default", REPEAT_COUNT)
            options = ("--model-dir", model) if model else ()
            if model:
                yield f"{name}: command", self.time_one_patient(dataset, *options, repeat_count=1)
            call = f"detect({str(self.patient_scan)!r}, {model and str(model)!r})"
            script = f"import nsaad_bids; nsaad_bids.{call}.mask"
            measure_script = partial(measure_cost, sys.executable, "-c", script)
            yield f"{name}: Python, no files", measure_median(measure_script, repeat_count)
            # The image has no JAX.
            if container_command and "autoencoder" not in name:
                mounts = [
                    f"--volume={path}:{path}" for path in (self.directory.parent, self.patient_scan.parent)
                ]
                program = (*container_command, *mounts, CONTAINER_IMAGE)
                cost = self.time_one_patient(dataset, *options, repeat_count=repeat_count, program=program)
                yield f"{name}: container", Cost(cost.wall_s, np.nan)

    def time_cohort(self, count: int) -> Rows:
        scans = list_scans(self.store.get_dataset("ixi-test"))
        dataset = link_dataset(
            self.directory / "cohort", [scans[index % len(scans)] for index in range(count)]
        )
        command = (NSAAD, dataset, self.reset_output(), "participant")
        yield f"{count} healthy subjects at 2 mm", measure_cost(*command)
        yield "the same, already finished", measure_cost(*command)

    def time_summary(self) -> Rows:
        output_directory = self.reset_output()
        run_nsaad(self.link_patients(1), output_directory, "participant")
        paths = [path for path in (output_directory / "sub-0000").rglob("*") if path.is_file()]
        for index in range(1, LARGE_COHORT_SIZE):
            for path in paths:
                name = str(path.relative_to(output_directory)).replace("sub-0000", f"sub-{index:04d}")
                (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(path, output_directory / name)
        dataset = link_dataset(self.directory / "patients-1", [self.patient_scan] * LARGE_COHORT_SIZE)
        yield "`summary` of 2,000 scans", measure_cost(NSAAD, dataset, output_directory, "summary")

    def time_training(self, control_counts: list[int]) -> Rows:
        scans, rng = list_scans(self.store.get_dataset("ixi-train")), np.random.default_rng(0)
        for count in control_counts:
            dataset = link_dataset(self.directory / "controls", scans[:count])
            for index in range(len(scans), count):
                scan = read_image(scans[index % len(scans)]).volume
                noisy = scan.data + rng.integers(0, 2, scan.grid.shape)
                write_volume(scan.with_data(noisy.astype(np.int16)), dataset, f"sub-{index:04d}")
            cost = measure_cost(NSAAD, dataset, self.reset_output(), "group", "--controls", "all")
            yield f"`group`, {count} controls at 2 mm", cost

    def time_engines(self) -> Rows:
        """Use models of three controls, since a patient's cost does not depend on their number."""
        controls = link_dataset(
            self.directory / "controls", list_scans(self.store.get_dataset("ixi-train"))[:3]
        )
        for engine in ("elastix", "ants"):
            trained = reset_directory(self.directory / "trained")
            run_nsaad(
                controls,
                trained,
                "group",
                "--controls",
                "all",
                "--engine",
                engine,
                "--false-alarm-rate",
                0.25,
            )
            cost = self.time_one_patient(
                self.link_patients(1), "--model-dir", trained / "model", repeat_count=1
            )
            yield f"one 1 mm patient, `--engine {engine}`", cost


def main() -> None:
    part_names = ("patients", "interfaces", "cohort", "summary", "training", "engines")
    parser = build_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=part_names, default=part_names)
    parser.add_argument("--controls", type=int, nargs="+", default=[20, 111, 1110])
    parser.add_argument("--cohort", type=int, default=200, help="the number of 2 mm scans in one run")
    parser.add_argument(
        "--container", default="", help="the command that starts the image: 'docker run --rm'"
    )
    parser.add_argument("--baseline", type=float, metavar="SECONDS", help="B, if it was just measured")
    options = parser.parse_args()
    benchmark = SpeedBenchmark(get_store(options), options.work_directory / "speed")
    # In a subprocess, because elastix prints to the console.
    command = [
        sys.executable,
        "-m",
        "benchmarks.baseline",
        options.work_directory,
        "--data",
        benchmark.patient_scan.parents[3],
    ]
    baseline_s = options.baseline or float(subprocess.check_output(command).split()[-1])
    print(f"B is {baseline_s} s.\n")
    parts = {
        "patients": benchmark.time_patients(),
        "interfaces": benchmark.time_interfaces(shlex.split(options.container)),
        "cohort": benchmark.time_cohort(options.cohort),
        "summary": benchmark.time_summary(),
        "training": benchmark.time_training(options.controls),
        "engines": benchmark.time_engines(),
    }
    rows = (
        [name, f"{cost.wall_s:.2f}", f"{cost.wall_s / baseline_s:.3f}", f"{cost.peak_mb:.0f}"]
        for part in options.parts
        for name, cost in parts[part]
    )
    print_table(["work", "seconds", "B", "peak MB"], rows)


if __name__ == "__main__":
    main()
