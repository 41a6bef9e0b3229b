"""The group level: train a model on the healthy controls."""

import logging
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nsaad_bids.bids.discovery import find_scans, format_truncated_list
from nsaad_bids.bids.entities import Scan
from nsaad_bids.bids.participants import ALL_SUBJECTS, DEFAULT_CONTROL_RULE, select_control_labels
from nsaad_bids.derivatives.dataset import write_description
from nsaad_bids.derivatives.inputs import compute_file_checksums
from nsaad_bids.derivatives.paths import get_lock_path
from nsaad_bids.errors import ModelError, NoScansError, OutputError
from nsaad_bids.execution.pool import WorkerPool
from nsaad_bids.execution.progress import Progress
from nsaad_bids.execution.resources import allocate_workers, estimate_worker_memory_mb
from nsaad_bids.execution.task import FAILED, TaskResult
from nsaad_bids.files import acquire_lock, compute_file_checksum, hash_json
from nsaad_bids.methods.registry import DEFAULT_METHOD, METHODS, build_model_config
from nsaad_bids.model.config import get_template_space, serialize_config
from nsaad_bids.model.conformal import (
    compute_min_false_alarm_rate,
    compute_score_threshold,
    validate_control_count,
)
from nsaad_bids.model.manifest import REPORT, Manifest, read_manifest, validate_model_directory
from nsaad_bids.reports.formatting import format_count
from nsaad_bids.version import PIPELINE_VERSION, __version__
from nsaad_bids.workflows.settings import Settings, record_settings
from nsaad_bids.workflows.tasks import ControlTask, ModelTask
lazy from nsaad_bids.execution.batch import run_workflow
lazy from nsaad_bids.workflows.graphs import init_fit_wf, init_group_wf

logger = logging.getLogger(__name__)

PREPARED_CONTROLS_DIRECTORY = "controls"


def run_group(settings: Settings, pool: WorkerPool) -> int:
    """Return the number of controls that failed. A refused control is excluded, which is not a failure."""
    if (
        not METHODS[settings.method or DEFAULT_METHOD].has_p_values
        and "false_alarm_rate" not in settings.changes
    ):
        settings = replace(settings, false_alarm_rate=None)
    task = _plan_training(settings)
    if settings.dry_run:
        for control in task.controls:
            logger.info("%s: a control", control.scan.source)
        return 0
    write_description(settings.output_directory, settings.bids_directory)
    cache_directory, failure_count = settings.work_directory / PREPARED_CONTROLS_DIRECTORY, 0
    with acquire_lock(get_lock_path(settings.output_directory, "group")):
        try:
            if _is_trained(task):
                logger.info("The model is already trained on these controls, with these options.")
            else:
                _validate_writable(task.model_directory)
                failure_count = sum(result.status == FAILED for result in _train_model(task, settings, pool))
            if not failure_count and not settings.keep_work:
                shutil.rmtree(cache_directory, ignore_errors=True)
        finally:
            if not settings.keep_work and any(cache_directory.glob("*.npy")):
                logger.warning(
                    "%s holds images of the controls' brains, so that the same command resumes. "
                    "Delete it before you share the output directory.",
                    cache_directory,
                )
    record_settings(
        settings, model_directory=task.model_directory, false_alarm_rate=settings.false_alarm_rate
    )
    _log_model(read_manifest(task.model_directory))
    return failure_count


def _plan_training(settings: Settings) -> ModelTask:
    config = build_model_config(
        settings.method,
        settings.registration,
        settings.engine,
        settings.false_alarm_rate,
        settings.percentile,
    )
    template = settings.template
    template_identity = template and [get_template_space(template), compute_file_checksum(template)]
    scans = _find_control_scans(settings)
    subject_count = len({scan.subject for scan in scans})
    validate_control_count(subject_count, config.false_alarm_rate)
    logger.info(
        "Controls: %s of %d people. Method: %s.",
        format_count(len(scans), "scan"),
        subject_count,
        config.method,
    )
    preparation_config = replace(
        config, method=METHODS[config.method].control_preparation, false_alarm_rate=None, percentile=None
    )
    preparation = [__version__, PIPELINE_VERSION, serialize_config(preparation_config), template_identity]
    checksums = compute_file_checksums(
        [scan.path for scan in scans],
        settings.output_directory,
        settings.nprocs,
        update_cache=not settings.dry_run,
    )
    controls = []
    for scan in scans:
        array_name = f"{hash_json([preparation, scan.source, checksums[scan.path]])}.npy"
        array_path = settings.work_directory / PREPARED_CONTROLS_DIRECTORY / array_name
        controls.append(ControlTask(scan, checksums[scan.path], config, template, array_path))
    fingerprint = hash_json([serialize_config(config), [control.array_path.name for control in controls]])
    model_directory = settings.model_directory or settings.default_model_directory
    return ModelTask(
        tuple(controls), config, template, model_directory, settings.output_directory, fingerprint
    )


def _find_control_scans(settings: Settings) -> list[Scan]:
    rule, labels = settings.controls or DEFAULT_CONTROL_RULE, settings.participant_labels
    if rule.casefold() != ALL_SUBJECTS:
        control_labels = select_control_labels(
            settings.bids_directory, rule, settings.dataset.list_subject_labels()
        )
        labels = tuple(sorted(control_labels.intersection(labels or control_labels)))
        if not labels:
            raise NoScansError(f"no subject of --participant-label is a control ({rule} in participants.tsv)")
    return find_scans(
        settings.dataset,
        labels,
        settings.session_labels,
        filters=settings.filters,
        validate=not settings.skip_validation,
    )


def _is_trained(task: ModelTask) -> bool:
    with suppress(ModelError):
        manifest = read_manifest(task.model_directory)
        if manifest.fingerprint == task.fingerprint and (task.model_directory / REPORT).exists():
            manifest.verify()
            return True
    return False


def _validate_writable(directory: Path) -> None:
    """Fail now, and not after all the work."""
    nearest = next(path for path in (directory, *directory.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise OutputError(f"cannot write the model to {directory}: {nearest} is not a writable directory")
    validate_model_directory(directory)


def _train_model(task: ModelTask, settings: Settings, pool: WorkerPool) -> list[TaskResult]:
    """Return the result of each control."""
    execution = settings.execution
    memory_mb = estimate_worker_memory_mb(
        (control.scan.path for control in task.controls), task.config.engine
    )
    worker_count, thread_count = allocate_workers(execution, len(task.controls), memory_mb)
    fit_thread_count = allocate_workers(execution, 1)[1]
    results_by_source: dict[str, TaskResult] = {}
    fit_results: list[TaskResult] = []
    with Progress(len(task.controls)) as progress:

        def handle_result(node: Any, result: TaskResult) -> None:
            if isinstance(node.inputs.task, ModelTask):
                fit_results.append(result)
                return
            results_by_source[node.inputs.task.scan.source] = result
            progress.report_result(node.inputs.task.scan.name, result)
            if len(results_by_source) == len(task.controls):
                logger.info("Fitting the model.")

        workflow = init_group_wf(task=task, thread_count=thread_count, fit_thread_count=fit_thread_count)
        run_workflow(workflow, execution, pool, worker_count, handle_result)
        control_results = [results_by_source[control.scan.source] for control in task.controls]
        if not fit_results:
            workflow = init_fit_wf(task=task, control_results=control_results, thread_count=fit_thread_count)
            run_workflow(workflow, execution, pool, 1, handle_result)
    if fit_results[0].is_failure:
        logger.debug("%s", fit_results[0].traceback)
        raise ModelError(f"the model could not be fitted: {fit_results[0].message}")
    return control_results


def _log_model(manifest: Manifest) -> None:
    for excluded in manifest.left_out:
        logger.warning("%s was left out: %s", excluded.name, excluded.reason)
    logger.info(
        "Model %s: %s of %s used, %d left out.",
        manifest.id,
        format_count(len(manifest.controls), "scan"),
        format_count(manifest.subject_count, "person", "people"),
        len(manifest.left_out),
    )
    if rate := manifest.config.false_alarm_rate:
        highest_by_subject: dict[str, tuple[float, str]] = {}
        for control in sorted(manifest.controls, key=lambda control: control.score or 0.0):
            highest_by_subject[control.subject_id] = (control.score or 0.0, control.name)
        ranking = sorted(highest_by_subject.values())
        threshold = compute_score_threshold([score for score, _ in ranking], rate)
        names = [f"{name} ({score:.2f})" for score, name in reversed(ranking) if score >= threshold]
        min_rate = compute_min_false_alarm_rate(manifest.subject_count)
        logger.info("The lowest false-alarm rate that it can reach is %g.", min_rate)
        logger.info(
            "At %g, these controls' scores set the threshold: %s.", rate, format_truncated_list(names)
        )
    logger.info("Open %s", manifest.directory / REPORT)
