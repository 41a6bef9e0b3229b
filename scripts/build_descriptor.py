"""Print the Boutiques descriptor of the ``nsaad`` command, generated from its parser."""

import argparse
from pathlib import Path
from typing import Any

from nsaad_bids.cli.parser import build_parser, parse_count, parse_port
from nsaad_bids.files import serialize_json
from nsaad_bids.version import __version__

INTEGER_TYPES = (parse_count, parse_port, int)
BOUTIQUES_TYPES: dict[Any, str] = {Path: "File", float: "Number", **dict.fromkeys(INTEGER_TYPES, "Number")}
# A Boutiques File must exist, and is transferred with the job.
OUTPUT_OPTIONS = ("out_dir", "work_dir", "export_roi", "export_filled")


def describe_input(action: argparse.Action) -> dict[str, Any]:
    input_type = "Flag" if action.nargs == 0 else BOUTIQUES_TYPES.get(action.type, "String")
    entry = {
        "id": action.dest,
        "name": action.option_strings[0] if action.option_strings else action.dest,
        "description": action.help,
        "type": "String" if action.dest in OUTPUT_OPTIONS else input_type,
        "value-key": f"[{action.dest.upper()}]",
        "optional": not action.required,
        "command-line-flag": action.option_strings[0] if action.option_strings else None,
        "list": action.nargs == "+" or None,
        "integer": action.type in INTEGER_TYPES or None,
        "value-choices": action.choices and list(action.choices),
    }
    return {key: value for key, value in entry.items() if value is not None}


def build_descriptor() -> dict[str, Any]:
    parser = build_parser()
    inputs = [describe_input(action) for action in parser._actions if action.dest not in ("help", "version")]
    return {
        "name": "nsaad-bids",
        "description": parser.description,
        "tool-version": __version__,
        "schema-version": "0.5",
        "command-line": " ".join([parser.prog, *(entry["value-key"] for entry in inputs)]),
        "inputs": inputs,
        "output-files": [{"id": "derivatives", "name": "The output directory", "path-template": "[OUT_DIR]"}],
        # Not tagged as a BIDS app, since Boutiques' BIDS profile has no summary or review level.
        "tags": {"domain": ["neuroinformatics", "mri"]},
    }


if __name__ == "__main__":
    print(serialize_json(build_descriptor()), end="")
