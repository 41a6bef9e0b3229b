"""Rebuild the built-in model from a BIDS dataset in which every scan is a healthy control."""

import argparse
import sys
from tempfile import TemporaryDirectory

from nsaad_bids.cli.main import main
from nsaad_bids.model.manifest import BUILTIN_MODEL, REPORT

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("controls", help="the dataset; further options are passed to the group level")
    options, other_arguments = parser.parse_known_args()
    group_arguments = ["group", "--controls", "all", "--model-dir", str(BUILTIN_MODEL), *other_arguments]
    with TemporaryDirectory() as output_directory:
        exit_status = main([options.controls, output_directory, *group_arguments])
    # The report is not shipped. Without it the model also counts as incomplete, so a rerun trains again.
    (BUILTIN_MODEL / REPORT).unlink(missing_ok=True)
    sys.exit(exit_status)
