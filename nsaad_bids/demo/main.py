"""The ``nsaad-demo`` command."""

import argparse
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from nsaad_bids.bids.dataset import BIDS_VERSION, DESCRIPTION
from nsaad_bids.cli import main as nsaad
from nsaad_bids.errors import NsaadError, OptionError
from nsaad_bids.execution.numba_cache import configure_numba_cache
from nsaad_bids.execution.resources import limit_blas_threads
from nsaad_bids.files import serialize_json, translate_write_errors, write_file
from nsaad_bids.tabular import read_json
lazy from nsaad_bids.demo.dataset import write_scans

DATASET_NAME = "Synthetic heads from nsaad-demo"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="nsaad-demo", description="Generate a small synthetic dataset, and run all three levels on it."
    )
    parser.add_argument(
        "directory", metavar="DIR", type=Path, help="a new directory, for bids/, truth/ and out/"
    )
    parser.add_argument("--dataset-only", action="store_true", help="only generate the dataset")
    options = parser.parse_args(arguments)
    bids_directory, truth_directory, output_directory = (
        options.directory.resolve() / name for name in ("bids", "truth", "out")
    )
    try:
        _write_dataset(bids_directory, truth_directory, output_directory)
    except NsaadError as error:
        print(f"nsaad-demo: error: {error}", file=sys.stderr)
        return nsaad.EXIT_STATUSES[type(error)]
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if options.dataset_only:
        return 0
    for level in (["group"], ["participant"], ["summary", "--truth", str(truth_directory)]):
        command = [str(bids_directory), str(output_directory), *level]
        print(f"\n$ nsaad {shlex.join(command)}", file=sys.stderr)
        if status := nsaad.main(command):
            return status
    print(f"\nOpen {output_directory / 'summary.html'}", file=sys.stderr)
    return 0


def _write_dataset(bids_directory: Path, truth_directory: Path, output_directory: Path) -> None:
    directory, description = bids_directory.parent, bids_directory / DESCRIPTION
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()) and not (
            description.exists() and read_json(description).get("Name") == DATASET_NAME
        ):
            raise OptionError(f"{directory} holds other files. Choose a new or empty directory.")
    write_file(description, serialize_json({"Name": DATASET_NAME, "BIDSVersion": BIDS_VERSION}))
    print(f"Generating synthetic heads in {bids_directory}", file=sys.stderr)
    # Both must come before numpy and the kernels are imported.
    limit_blas_threads()
    configure_numba_cache(output_directory / "logs" / "work")
    write_scans(bids_directory, truth_directory)
