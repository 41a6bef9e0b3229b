"""Convert parsed options into the run's settings, and validate all that needs no scan."""

import argparse
from pathlib import Path
from typing import Any

from nsaad_bids.bids.dataset import open_dataset, validate_outside_dataset
from nsaad_bids.bids.filters import read_filters
from nsaad_bids.derivatives.dataset import validate_output_directory
from nsaad_bids.errors import OptionError
from nsaad_bids.execution.resources import ExecutionConfig
from nsaad_bids.model.manifest import BUILTIN_MODEL
from nsaad_bids.workflows.levels import ensure_home_directory
from nsaad_bids.workflows.settings import BUILTIN_MODEL_NAME, Settings
lazy from nsaad_bids.cli.plugin_file import apply_plugin_file

MODEL_OPTIONS = (
    "method",
    "registration",
    "engine",
    "template",
    "percentile",
    "false_alarm_rate",
    "model_dir",
)
SUMMARY_OPTIONS = (
    "truth",
    "review",
    "output_template",
    "atlas",
    "atlas_space",
    "export_roi",
    "export_filled",
)
LEVELS_BY_OPTION = {
    **dict.fromkeys((*MODEL_OPTIONS, "ignore", "plugin_file"), ("group", "participant")),
    **dict.fromkeys(SUMMARY_OPTIONS, ("summary",)),
    **dict.fromkeys(("port", "no_browser"), ("review",)),
    "controls": ("group",),
    "edited": ("participant",),
    "output_spaces": ("participant", "summary"),
    "report_columns": ("participant", "summary", "review"),
    "dry_run": ("group", "participant", "summary"),
}
# The options that are attributes of Settings under the same name. Their names are public, as Boutiques ids.
COPIED_OPTIONS = (
    *("level", "skip_validation", "dry_run", "ignore", "controls", "reset_settings"),
    *("method", "registration", "engine", "template", "percentile", "false_alarm_rate"),
    *("truth", "review", "report_columns", "output_template", "output_spaces", "atlas_space"),
    *("export_roi", "export_filled", "port", "no_browser"),
)


def build_settings(options: argparse.Namespace) -> Settings:
    given = {
        name: _normalize_value(value)
        for name, value in vars(options).items()
        if value is not None and value is not False
    }
    for name, levels in LEVELS_BY_OPTION.items():
        if name in given and options.level not in levels:
            flag = "--use-plugin" if name == "plugin_file" else f"--{name.replace('_', '-')}"
            raise OptionError(f"{flag} is for the {' and '.join(levels)} level, not for {options.level}")
    _validate_control_rule(given.get("controls", "all"))
    output_directory = options.out_dir.resolve()
    execution = _build_execution_config(given, output_directory)
    ensure_home_directory(execution.work_directory)
    settings = Settings(
        dataset=open_dataset(given["bids_dir"]),
        output_directory=output_directory,
        execution=execution,
        keep_work="work_dir" in given,
        participant_labels=_parse_labels(given.get("participant_labels", ()), "sub-"),
        session_labels=_parse_labels(given.get("session_labels", ()), "ses-"),
        filters=read_filters(given["filter_file"]) if "filter_file" in given else None,
        model_directory=_resolve_model_directory(options.model_dir, options.level),
        edited=options.edited and options.edited.resolve(),
        atlases=given.get("atlas", ()),
        **{name: given[name] for name in COPIED_OPTIONS if name in given},
    )
    _validate_directories(settings)
    return settings


def _normalize_value(value: Any) -> Any:
    """Links are not resolved, because under DataLad only a link's own name holds the entities."""
    if isinstance(value, list):
        return tuple(dict.fromkeys(map(_normalize_value, value)))
    return value.absolute() if isinstance(value, Path) else value


def _build_execution_config(given: dict[str, Any], output_directory: Path) -> ExecutionConfig:
    config = ExecutionConfig(
        work_directory=given["work_dir"].resolve()
        if "work_dir" in given
        else output_directory / "logs" / "work",
        log_directory=output_directory / "logs",
        cpu_count=given.get("nprocs"),
        threads_per_worker=given.get("omp_nthreads"),
        memory_mb=given.get("mem_mb"),
    )
    return apply_plugin_file(config, given["plugin_file"]) if "plugin_file" in given else config


def _resolve_model_directory(path: Path | None, level: str) -> Path | None:
    directory = BUILTIN_MODEL if str(path) == BUILTIN_MODEL_NAME else path and path.resolve()
    if level == "group" and str(path) == BUILTIN_MODEL_NAME:
        raise OptionError(
            f"--model-dir {BUILTIN_MODEL_NAME} is for the participant level: group would overwrite it"
        )
    return directory


def _parse_labels(arguments: tuple[str, ...], prefix: str) -> tuple[str, ...]:
    """Also accept labels in one quoted string, with commas, or as a shell-completed directory name."""
    words = " ".join(arguments).replace(",", " ").split()
    labels = tuple(dict.fromkeys(word.rstrip("/").removeprefix(prefix) for word in words))
    if arguments and not (labels and all(labels)):
        raise OptionError(f"a {prefix} label is empty")
    return labels


def _validate_control_rule(rule: str) -> None:
    column, _, values = rule.partition("=")
    if rule.casefold() != "all" and not (column.strip() and values.strip()):
        raise OptionError(f"--controls takes COLUMN=VALUE[,VALUE] or all, not `{rule}`")


def _validate_directories(settings: Settings) -> None:
    if settings.edited == settings.output_directory:
        raise OptionError("--edited names the output directory. Masks corrected there are found without it.")
    validate_outside_dataset(settings.output_directory, "OUT_DIR", settings.bids_directory)
    validate_outside_dataset(settings.work_directory, "the work directory", settings.bids_directory)
    if settings.level == "group" and settings.model_directory:
        validate_outside_dataset(settings.model_directory, "--model-dir", settings.bids_directory)
    validate_output_directory(settings.output_directory)
