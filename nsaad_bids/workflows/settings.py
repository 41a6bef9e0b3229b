"""The settings of one run, and those that an output directory remembers between runs."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nsaad_bids.bids.dataset import InputDataset
from nsaad_bids.bids.filters import EntityFilter
from nsaad_bids.derivatives.paths import get_lock_path
from nsaad_bids.errors import DatasetError
from nsaad_bids.execution.resources import ExecutionConfig
from nsaad_bids.files import acquire_lock, serialize_json, update_file
from nsaad_bids.model.manifest import BUILTIN_MODEL
from nsaad_bids.tabular import read_json

logger = logging.getLogger(__name__)

BUILTIN_MODEL_NAME = "built-in"
# In logs/, the only place in the output directory for paths from outside it.
SETTINGS_FILE = "logs/settings.json"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Paths are absolute, and labels have no prefix. An option that is not set is None or empty."""

    dataset: InputDataset
    output_directory: Path
    level: str
    execution: ExecutionConfig
    keep_work: bool = False
    """The user named the work directory, so prepared controls stay in it for later runs."""
    participant_labels: tuple[str, ...] = ()
    session_labels: tuple[str, ...] = ()
    filters: Mapping[str, EntityFilter] | None = None
    ignore: tuple[str, ...] = ()
    skip_validation: bool = False
    dry_run: bool = False

    controls: str | None = None
    model_directory: Path | None = None
    method: str | None = None
    registration: str | None = None
    engine: str | None = None
    template: Path | None = None
    percentile: int | None = None
    false_alarm_rate: float | None = None
    edited: Path | None = None

    truth: Path | None = None
    review: tuple[Path, ...] = ()
    report_columns: tuple[str, ...] = ()
    output_template: Path | None = None
    output_spaces: tuple[str, ...] = ()
    atlases: tuple[Path, ...] = ()
    atlas_space: str | None = None
    export_roi: Path | None = None
    export_filled: Path | None = None
    port: int = 8642
    no_browser: bool = False

    reset_settings: tuple[str, ...] = ()
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The remembered attributes that this run's options set or reset."""
    known_attributes: frozenset[str] = frozenset()
    """The remembered attributes that an option or the directory has determined, be it as the default."""

    @property
    def bids_directory(self) -> Path:
        return self.dataset.root

    @property
    def work_directory(self) -> Path:
        return self.execution.work_directory

    @property
    def nprocs(self) -> int:
        return self.execution.local_cpu_count

    @property
    def default_model_directory(self) -> Path:
        return self.output_directory / "model"


@dataclass(frozen=True)
class RememberedSetting:
    name: str
    """For --reset-settings."""
    option: str
    """The command-line option, which is also the key in the settings file."""
    attribute: str
    levels: tuple[str, ...]
    """The levels that take the recorded value."""
    is_path: bool = False


SUMMARY_LEVELS = ("participant", "summary", "review")
REMEMBERED_SETTINGS = (
    # Not at the group level, which would otherwise train over a model that it was never pointed to.
    RememberedSetting("model", "model-dir", "model_directory", ("participant",), is_path=True),
    RememberedSetting("rate", "false-alarm-rate", "false_alarm_rate", ("group", "participant")),
    RememberedSetting("filter", "bids-filter-file", "filters", ("group", *SUMMARY_LEVELS)),
    RememberedSetting("contrasts", "ignore", "ignore", ("group", "participant")),
    RememberedSetting("spaces", "output-template", "output_template", SUMMARY_LEVELS, is_path=True),
    RememberedSetting("spaces", "output-spaces", "output_spaces", SUMMARY_LEVELS),
    RememberedSetting("atlases", "atlas", "atlases", SUMMARY_LEVELS, is_path=True),
    RememberedSetting("atlases", "atlas-space", "atlas_space", SUMMARY_LEVELS),
    RememberedSetting("truth", "truth", "truth", SUMMARY_LEVELS, is_path=True),
    RememberedSetting("report-columns", "report-columns", "report_columns", SUMMARY_LEVELS),
)


def apply_recorded_settings(settings: Settings) -> Settings:
    """Give each option that was left out its recorded value, and log those values."""
    recorded = _read_recorded(settings.output_directory)
    changes, values, descriptions, known_attributes = {}, {}, [], set()
    for setting in REMEMBERED_SETTINGS:
        value = getattr(settings, setting.attribute)
        if value not in (None, ()) or setting.name in settings.reset_settings:
            changes[setting.attribute] = value
        elif setting.option in recorded and settings.level in setting.levels:
            known_attributes.add(setting.attribute)
            if (stored := recorded[setting.option]) not in (None, []):
                value = _decode(stored, setting.is_path, settings.output_directory)
                values[setting.attribute] = value
                descriptions.append(f"--{setting.option} {_format_value(value)}")
    if descriptions:
        logger.info("Using the recorded settings, until --reset-settings: %s.", ", ".join(descriptions))
    return replace(
        settings, **values, changes=changes, known_attributes=frozenset({*known_attributes, *changes})
    )


def record_settings(settings: Settings, **values: Any) -> None:
    """Store this run's changes and `values`, by attribute. Call it once they have proved usable."""
    values = {**settings.changes, **values}
    changes = {
        setting.option: _encode(values[setting.attribute], settings.output_directory)
        for setting in REMEMBERED_SETTINGS
        if setting.attribute in values
    }
    if changes:
        with acquire_lock(get_lock_path(settings.output_directory, "settings")):
            recorded = _read_recorded(settings.output_directory)
            update_file(settings.output_directory / SETTINGS_FILE, serialize_json(recorded | changes))


def _read_recorded(output_directory: Path) -> dict[str, Any]:
    path = output_directory / SETTINGS_FILE
    try:
        return read_json(path) if path.exists() else {}
    except DatasetError as error:
        raise DatasetError(f"{error}. Delete it, and pass the options again.") from error


def _encode(value: Any, output_directory: Path) -> Any:
    if isinstance(value, tuple):
        return [_encode(item, output_directory) for item in value]
    if value == BUILTIN_MODEL:
        return BUILTIN_MODEL_NAME
    if isinstance(value, Path):
        return {"absolute": str(value), "relative": os.path.relpath(value, output_directory)}
    return value


def _decode(stored: Any, is_path: bool, output_directory: Path) -> Any:
    if isinstance(stored, list):
        return tuple(_decode(item, is_path, output_directory) for item in stored)
    if not is_path:
        return stored
    if stored == BUILTIN_MODEL_NAME:
        return BUILTIN_MODEL
    # The relative path holds if the whole study has moved, and the absolute one if only the output has.
    relative = Path(os.path.normpath(output_directory / stored["relative"]))
    return (
        relative
        if relative.exists() or relative.is_relative_to(output_directory)
        else Path(stored["absolute"])
    )


def _format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_format_value, value))
    if isinstance(value, dict):
        return json.dumps(value)
    return BUILTIN_MODEL_NAME if value == BUILTIN_MODEL else str(value)
