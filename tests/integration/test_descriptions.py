"""The files that describe the release agree with the code."""

import json
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import boutiques
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nsaad_bids import __version__
from nsaad_bids.cli.parser import build_parser

ROOT = Path(__file__).resolve().parents[2]
DESCRIPTOR = ROOT / "boutiques.json"


def test_descriptor_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts" / "build_descriptor.py"])
    assert json.loads(generated) == json.loads(DESCRIPTOR.read_bytes()), "run `make descriptor`"


def test_boutiques_accepts_the_descriptor_and_makes_a_command_that_parses():
    boutiques.validate(str(DESCRIPTOR))
    invocation = {
        "bids_dir": "/my study",
        "out_dir": "/out",
        "level": "participant",
        "participant_labels": ["01", "1"],
        "false_alarm_rate": 0.1,
        "dry_run": True,
    }
    command = boutiques.execute("simulate", str(DESCRIPTOR), "-i", json.dumps(invocation)).shell_command
    options = vars(build_parser().parse_args(shlex.split(command)[1:]))
    paths = {"bids_dir": Path("/my study"), "out_dir": Path("/out")}
    assert {name: options[name] for name in invocation} == invocation | paths


def test_descriptor_does_not_claim_the_bids_profile():
    """That profile has no summary or review level, so `bosh validate --bids` could not pass."""
    assert "bids" not in json.dumps(json.loads(DESCRIPTOR.read_bytes())["tags"])


def test_citation_and_changelog_name_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"] == __version__
    assert f"## {__version__}" in (ROOT / "CHANGELOG.md").read_text("utf-8").splitlines()


def test_each_dependency_is_pinned_to_a_version_that_it_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if requirement.name != project["name"]:
                pin = pins.get(canonicalize_name(requirement.name))
                assert pin and pin in requirement.specifier, f"{requirement}: run `make constraints`"
