"""Plan a participant run: its model, and which scans need processing."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nsaad_bids.bids.discovery import list_scans
from nsaad_bids.bids.entities import Scan
from nsaad_bids.bids.masks import find_masks
from nsaad_bids.derivatives.inputs import compute_file_checksums, is_noted_control, is_unavailable
from nsaad_bids.derivatives.paths import MASK_ENDING, RATINGS_FILE, DerivativePaths
from nsaad_bids.derivatives.ratings import UNREVIEWED, Rating, read_stored_ratings, store_ratings
from nsaad_bids.derivatives.schema import CONTROL, EDITED_IN_PLACE, FAILED, REFUSED, ScanRecord, read_record
from nsaad_bids.derivatives.status import read_stored_records, synchronize_record
from nsaad_bids.derivatives.superseded import was_drawn_on_other_input
from nsaad_bids.errors import DatasetError, ModelError, OptionError
from nsaad_bids.execution.task import TaskResult
from nsaad_bids.files import compute_file_checksum, hash_json
from nsaad_bids.methods.registry import METHODS, build_model_config, resolve_false_alarm_rate
from nsaad_bids.model.config import get_template_space
from nsaad_bids.model.manifest import BUILTIN_MODEL, Manifest, read_manifest
from nsaad_bids.version import PIPELINE_VERSION, __version__
from nsaad_bids.workflows.settings import BUILTIN_MODEL_NAME, Settings
from nsaad_bids.workflows.tasks import ScanTask, build_scan_result

logger = logging.getLogger(__name__)


@dataclass
class Plan:
    pending: list[ScanTask] = field(default_factory=list)
    collisions: list[ScanTask] = field(default_factory=list)
    """The scans to refuse, because their outputs would overwrite each other's."""
    results: dict[str, TaskResult] = field(default_factory=dict)
    """Of the scans that need no processing, by source path."""
    retained_sources: set[str] = field(default_factory=set)
    """The scans among them whose results are kept although they are not current."""


def select_model(settings: Settings) -> tuple[Settings, Manifest]:
    """Return the verified model, and the settings with the model directory and rate to record."""
    directory, default_directory = settings.model_directory, settings.default_model_directory
    if directory is None and default_directory.is_dir() and any(default_directory.iterdir()):
        directory = default_directory
    manifest = read_manifest(directory or BUILTIN_MODEL)
    settings = replace(_infer_unrecorded_settings(settings, manifest), model_directory=directory)
    if directory is None:
        logger.info("There is no model in %s, so the built-in reference model is used.", default_directory)
    if manifest.pipeline_version != PIPELINE_VERSION:
        logger.warning(
            "The model was calibrated on pipeline version %d, not %d, so it can exceed its false-alarm rate. "
            "Run `group` again.",
            manifest.pipeline_version,
            PIPELINE_VERSION,
        )
    config = manifest.config
    build_model_config(config.method, percentile=settings.percentile)
    for option, requested, stored in (
        ("method", settings.method, config.method),
        ("registration", settings.registration, config.registration),
        ("engine", settings.engine, config.engine),
        ("percentile", settings.percentile, config.percentile),
        ("template", settings.template and get_template_space(settings.template), manifest.space),
    ):
        if requested not in (None, stored):
            raise OptionError(
                f"--{option} requests {requested}, but the {'built-in ' * manifest.builtin}model was trained "
                f"with {stored}. Omit the option, or train a model with it at the `group` level."
            )
    if not METHODS[config.method].has_p_values and "false_alarm_rate" not in settings.changes:
        settings = replace(settings, false_alarm_rate=None)
    manifest.verify()
    return settings, manifest


def _infer_unrecorded_settings(settings: Settings, manifest: Manifest) -> Settings:
    """Take the model and the rate from the sidecars if the directory has results but no recorded settings."""
    unknown = {"model_directory", "false_alarm_rate"} - settings.known_attributes
    stored = read_stored_records(settings.output_directory, settings.bids_directory) if unknown else []
    counts = Counter((record.model_id, record.builtin_model, record.false_alarm_rate) for _, record in stored)
    if not counts:
        return settings
    model_id, is_builtin, rate = counts.most_common(1)[0][0]
    is_same_model = model_id == manifest.id or (is_builtin and manifest.builtin)
    if "model_directory" in unknown and not (is_same_model or is_builtin):
        raise ModelError(
            f"the results in {settings.output_directory} come from the model {model_id}, whose directory is "
            f"not recorded. Pass it with --model-dir, or replace them with --model-dir {BUILTIN_MODEL_NAME}."
        )
    if "false_alarm_rate" in unknown and is_same_model and rate != manifest.config.false_alarm_rate:
        logger.info("Using the setting of the existing results: --false-alarm-rate %s.", rate)
        return replace(settings, false_alarm_rate=rate)
    return settings


def plan_scans(settings: Settings, scans: Sequence[Scan], manifest: Manifest) -> Plan:
    output_directory, is_writable = settings.output_directory, not settings.dry_run
    rate = resolve_false_alarm_rate(manifest.config, manifest.subject_count, settings.false_alarm_rate)
    edited_masks = _find_edited_masks(settings, scans)
    images = [image.path for scan in scans for image in (scan, *scan.contrasts.values())]
    checksums = compute_file_checksums(images, output_directory, settings.nprocs, update_cache=is_writable)
    plan, tasks = Plan(), []
    for scan in scans:
        input_checksums = [
            [image.source, checksums[image.path]] for image in (scan, *scan.contrasts.values())
        ]
        record = ScanRecord(
            status=FAILED,
            sources=(scan.uri,),
            model_id=manifest.id,
            builtin_model=manifest.builtin,
            method=manifest.config.method,
            template=manifest.space,
            false_alarm_rate=rate,
            input_file_checksum=checksums[scan.path],
            version=__version__,
            pipeline_version=PIPELINE_VERSION,
            fingerprint=hash_json([__version__, PIPELINE_VERSION, manifest.id, rate, input_checksums]),
        )
        tasks.append(ScanTask(DerivativePaths(output_directory, scan), record, manifest.directory))
    tasks = _remove_collisions(tasks, plan)

    records = {
        task.scan.name: synchronize_record(task.paths, checksums[task.scan.path], dry_run=settings.dry_run)
        for task in tasks
    }
    if is_writable and (output_directory / RATINGS_FILE).exists():
        # This binds each rating to its input before any record changes.
        ratings = store_ratings(output_directory, (), records)
    else:
        ratings = read_stored_ratings(output_directory)
    control_checksums = manifest.control_checksums
    for task in tasks:
        stored = records[task.scan.name]
        task = _add_edited_mask(task, stored, edited_masks.get(task.scan.name))
        if stored.status == CONTROL and is_noted_control(
            task.paths, checksums[task.scan.path], control_checksums
        ):
            plan.results[task.scan.source] = build_scan_result(stored)
        elif (note := _get_reuse_note(task, stored, ratings.get(task.scan.name, ()), settings)) is not None:
            plan.results[task.scan.source] = build_scan_result(stored, note)
            if note:
                plan.retained_sources.add(task.scan.source)
        else:
            plan.pending.append(task)
    return plan


def _get_reuse_note(
    task: ScanTask, stored: ScanRecord, ratings: Sequence[Rating], settings: Settings
) -> str | None:
    """Return None if the scan must be processed. Otherwise return why it is not, or "" if it is current."""
    planned, directory = task.record, settings.output_directory
    if stored.status == REFUSED and not stored.fingerprint and stored.files:
        # Its mask was overwritten with something else. The other results stay until that is corrected.
        return ""
    used_images = [
        task.scan,
        *(image for name, image in task.scan.contrasts.items() if name in stored.contrasts),
    ]
    if stored.ok and any(is_unavailable(image.path) for image in used_images):
        return "kept, since its input is unavailable"
    if task.edited_mask and not (
        stored.status == REFUSED and stored.edited_file_checksum == planned.edited_file_checksum
    ):
        return None
    missing_files = [name for name in stored.files if not (directory / name).exists()]
    if stored.fingerprint == planned.fingerprint and not missing_files:
        is_refusal_current = (
            stored.status == REFUSED and stored.edited_file_checksum == planned.edited_file_checksum
        )
        return "" if stored.ok or is_refusal_current else None
    is_same_choice = settings.false_alarm_rate in (None, stored.false_alarm_rate) and (
        stored.model_id == planned.model_id or (stored.builtin_model and planned.builtin_model)
    )
    is_upgrade = (stored.version, stored.pipeline_version, stored.model_id) != (
        planned.version,
        planned.pipeline_version,
        planned.model_id,
    )
    is_rated = any(rating.mark != UNREVIEWED and rating.is_current(stored) for rating in ratings)
    has_results = stored.ok and stored.fingerprint and all("/figures/" in name for name in missing_files)
    if is_upgrade and is_same_choice and is_rated and has_results:
        return f"rated, so its results of version {stored.version} are kept"
    return None


def _find_edited_masks(settings: Settings, scans: Sequence[Scan]) -> Mapping[str, Path]:
    if settings.edited is None:
        return {}
    labels = settings.participant_labels
    masks = find_masks(settings.edited, list_scans(settings.dataset, labels), labels)
    selected_names = {scan.name for scan in scans}
    for name in sorted(masks.keys() - selected_names):
        logger.warning("Not using %s: %s is not selected.", masks[name], name)
    if not labels and not masks.keys() & selected_names:
        raise DatasetError(f"no mask in {settings.edited} is named after a selected scan")
    return masks


def _add_edited_mask(task: ScanTask, stored: ScanRecord, path: Path | None) -> ScanTask:
    """Return the task with the file of --edited, unless that file is applied already or must not be."""
    if path is None:
        return task
    checksum, has_mask = compute_file_checksum(path), task.paths.mask.exists()
    is_applied = checksum == stored.edited_file_checksum and stored.edited and stored.files and has_mask
    if was_drawn_on_other_input(task.paths, checksum):
        logger.warning(
            "Not using %s: it was drawn on an input that %s no longer has. If it fits, copy it over %s.",
            *(path, task.scan.name, task.paths.mask),
        )
    elif stored.edited == EDITED_IN_PLACE and has_mask:
        logger.warning("%s was corrected in place and is kept. Delete it to use %s.", task.paths.mask, path)
    elif not is_applied:
        return replace(task, edited_mask=path, record=replace(task.record, edited_file_checksum=checksum))
    return task


def _remove_collisions(tasks: Sequence[ScanTask], plan: Plan) -> list[ScanTask]:
    """Refuse the scans whose outputs would share a name, except one that already has results."""
    tasks_by_name: dict[str, list[ScanTask]] = {}
    for task in tasks:
        for path in {task.paths.mask, task.paths.get_template_path(task.record.template, MASK_ENDING)}:
            tasks_by_name.setdefault(path.name, []).append(task)
    for rivals in (rivals for rivals in tasks_by_name.values() if len(rivals) > 1):
        reason = (
            f"{' and '.join(task.scan.path.name for task in rivals)} would get the same output names; "
            "choose one with --bids-filter-file, or rename or remove the other"
        )
        for task in rivals:
            stored = read_record(task.paths)
            if task.scan.source in plan.results or (
                stored and stored.ok and stored.sources[0] == task.scan.uri
            ):
                continue
            # Without a fingerprint, the scan is processed as soon as the collision is resolved.
            record = replace(
                task.record.with_status(REFUSED, reason), fingerprint="", input_file_checksum=None
            )
            plan.results[task.scan.source] = build_scan_result(record)
            if not (stored and stored.ok):
                plan.collisions.append(replace(task, record=record))
    return [task for task in tasks if task.scan.source not in plan.results]
