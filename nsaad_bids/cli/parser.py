"""The command line's options. The usage page and the Boutiques descriptor are made from this parser."""

import argparse
import re
from pathlib import Path

from nsaad_bids.data.warps import STANDARD_SPACES
from nsaad_bids.methods.registry import DEFAULT_METHOD, METHODS, PERCENTILES
from nsaad_bids.model.config import DEFAULT_FALSE_ALARM_RATE, REGISTRATIONS
from nsaad_bids.registration.engines import DEFAULT_ENGINE, ENGINES
from nsaad_bids.version import __version__

LEVELS = ("group", "participant", "summary", "review")
SETTING_NAMES = ("model", "rate", "filter", "contrasts", "spaces", "atlases", "truth", "report-columns")
MAX_PORT = 65535
MB_PER_UNIT = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not an integer of at least 1")
    return int(text)


def parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > MAX_PORT:
        raise argparse.ArgumentTypeError(f"{text} is not a port number from 0 to {MAX_PORT}")
    return int(text)


def parse_megabytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)I?B?", text.upper())
    if not match or float(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not an amount of memory, such as 8000 (in MB) or 8G")
    return max(int(float(match[1]) * MB_PER_UNIT[match[2]]), 1)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nsaad",
        usage="%(prog)s BIDS_DIR OUT_DIR {group,participant,summary,review} [options]",
        description="Find lesions in T1-weighted brain MRI, with no lesion labels.",
        epilog="Exit status: 0 done; 2 wrong options; 16 unusable dataset or model; 18 no scan selected; "
        "65 some scans were refused, failed or are missing; 73 cannot write the output.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "bids_dir",
        metavar="BIDS_DIR",
        type=Path,
        help="a BIDS dataset, one NIfTI file or a directory of them; it is never written to",
    )
    add("out_dir", metavar="OUT_DIR", type=Path, help="the output directory")
    add(
        "level",
        choices=LEVELS,
        help="group trains a model on healthy controls; participant finds anomalies in each scan; "
        "summary writes the cohort's tables; review serves a page to rate and correct the masks",
    )
    add("--version", action="version", version=f"nsaad-bids {__version__}")
    for title, add_options in (
        ("choosing scans", _add_selection_options),
        ("the model (set at the group level; participant only checks that they agree)", _add_model_options),
        ("finding anomalies", _add_detection_options),
        ("the summary level", _add_summary_options),
        ("the review level", _add_review_options),
        ("running", _add_execution_options),
    ):
        add_options(parser.add_argument_group(title))
    return parser


def _add_selection_options(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    for name, prefix in (("participant", "sub-"), ("session", "ses-")):
        add(
            *(f"--{name}-label", f"--{name}_label"),
            dest=f"{name}_labels",
            metavar="LABEL",
            nargs="+",
            action="extend",
            help=f"only these {name}s, with or without {prefix}",
        )
    add(
        "--bids-filter-file",
        dest="filter_file",
        metavar="FILE",
        type=Path,
        help='JSON such as {"t1w": {"acquisition": "mprage", "run": null}}; null means absent and "*" any. '
        "The keys flair and t2w select those contrasts",
    )
    add(
        "--ignore",
        nargs="+",
        action="extend",
        choices=("flair", "t2w"),
        help="do not use these contrasts",
    )
    add(
        "--controls",
        metavar="COLUMN=VALUE[,VALUE]",
        help="group: the healthy subjects in participants.tsv, or `all` (default: group=control)",
    )
    add(
        *("--skip-bids-validation", "--skip_bids_validator", "--skip-bids-validator"),
        dest="skip_validation",
        action="store_true",
        help="do not check that the selected scans have valid BIDS names",
    )


def _add_model_options(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--method", choices=METHODS, help=f"the detection method (default: {DEFAULT_METHOD})")
    add(
        "--registration",
        choices=REGISTRATIONS,
        help="default: deformable for calibrated, and affine for the other methods",
    )
    add("--engine", choices=ENGINES, help=f"the registration backend (default: {DEFAULT_ENGINE})")
    add(
        "--template",
        metavar="FILE",
        type=Path,
        help="another release of the symmetric ICBM 2009 template; its tpl- entity names the output space",
    )
    add(
        "--percentile",
        type=int,
        choices=PERCENTILES,
        help=f"autoencoder: the controls' error that a voxel must pass (default: {PERCENTILES[0]})",
    )


def _add_detection_options(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--model-dir",
        metavar="DIR",
        type=Path,
        help="a model's directory, or `built-in` (default: OUT_DIR/model if there is one, else built-in)",
    )
    add(
        "--false-alarm-rate",
        metavar="RATE",
        type=float,
        help="calibrated: the fraction of healthy scans that may get any finding; needs 1/RATE - 1 controls "
        f"(default: the model's, which is {DEFAULT_FALSE_ALARM_RATE} unless group was given another)",
    )
    add(
        "--edited",
        metavar="DIR",
        type=Path,
        help="participant: masks that you drew or corrected in native space; they replace the detection",
    )


def _add_summary_options(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--truth", metavar="DIR", type=Path, help="a directory of lesion masks to score against")
    add(
        "--review",
        metavar="FILE",
        type=Path,
        nargs="+",
        action="extend",
        help="ratings saved from the review page; they merge with the earlier ones",
    )
    add(
        "--output-template",
        metavar="FILE",
        type=Path,
        help="also give the masks on this template's grid, such as FSL's MNI152",
    )
    add(
        "--output-spaces",
        metavar="NAME",
        nargs="+",
        action="extend",
        choices=STANDARD_SPACES,
        help=f"participant, summary: also give the masks in these spaces: {', '.join(STANDARD_SPACES)}",
    )
    add(
        "--atlas",
        metavar="FILE",
        type=Path,
        nargs="+",
        action="extend",
        help="give lesion loads for these atlases: label maps, probability maps or 4D stacks",
    )
    add(
        "--atlas-space",
        metavar="NAME",
        help="for atlases with no space- or tpl- entity (default: the output template's, else the model's)",
    )
    add("--export-roi", metavar="DIR", type=Path, help="export the final masks as lesion ROIs for fMRIPrep")
    add("--export-filled", metavar="DIR", type=Path, help="export a BIDS dataset of lesion-filled T1w images")
    add(
        "--report-columns",
        metavar="COLUMN",
        nargs="+",
        action="extend",
        help="participant, summary, review: the participants.tsv columns that pages may hold (default: none)",
    )


def _add_review_options(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--port",
        metavar="N",
        type=parse_port,
        help="the port on 127.0.0.1; 0 is any free one (default: 8642)",
    )
    add("--no-browser", action="store_true", help="print the page's address, and open no browser")


def _add_execution_options(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        *("--nprocs", "--n_cpus"),
        metavar="N",
        type=parse_count,
        help="cores to use in all (default: what CPU affinity, cgroups and Slurm allow)",
    )
    add(
        "--omp-nthreads",
        metavar="N",
        type=parse_count,
        help="threads for each scan (default: 1 in a cohort, and up to 8 when scans are fewer than cores)",
    )
    add(
        *("--mem", "--mem_mb"),
        dest="mem_mb",
        metavar="MB",
        type=parse_megabytes,
        help="memory to plan for, as 8000 or 8G (default: what the machine, cgroups and Slurm allow)",
    )
    add("-w", "--work-dir", metavar="DIR", type=Path, help="for temporary files (default: OUT_DIR/logs/work)")
    add(
        "--use-plugin",
        dest="plugin_file",
        metavar="FILE",
        type=Path,
        help="a nipype plugin file in YAML, to spread one run over a cluster",
    )
    add(
        "--reset-settings",
        metavar="NAME",
        nargs="+",
        action="extend",
        choices=SETTING_NAMES,
        help=f"return settings that OUT_DIR remembers to their defaults: {', '.join(SETTING_NAMES)}",
    )
    add("--dry-run", action="store_true", help="list what would be done, and write nothing")
    add("-v", "--verbose", action="count", default=0, help="show tracebacks; twice, nipype's log too")
    add(
        "--notrack",
        action="store_true",
        help="accepted because wrappers pass it; nothing is ever sent anywhere",
    )
