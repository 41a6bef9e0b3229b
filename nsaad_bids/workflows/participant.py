"""The participant level: process each selected scan that has no current result."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nsaad_bids.bids.discovery import find_scans, format_truncated_list
from nsaad_bids.bids.entities import CONTRAST_SUFFIXES, Scan
from nsaad_bids.derivatives.dataset import write_description
from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.derivatives.schema import CONTROL, FAILED, OK, REFUSED, ScanRecord
from nsaad_bids.derivatives.writer import write_failure
from nsaad_bids.errors import DatasetError, OptionError
from nsaad_bids.execution.pool import WorkerDied, WorkerPool
from nsaad_bids.execution.progress import Progress
from nsaad_bids.execution.resources import allocate_workers, estimate_worker_memory_mb
from nsaad_bids.execution.task import TaskResult
from nsaad_bids.reports.formatting import format_count
from nsaad_bids.workflows.edits import load_entry
from nsaad_bids.workflows.pages import update_subject_page
from nsaad_bids.workflows.planning import plan_scans, select_model
from nsaad_bids.workflows.settings import Settings, record_settings
from nsaad_bids.workflows.summary import SUMMARY_PAGE, update_space_outputs, update_summary
from nsaad_bids.workflows.tasks import ScanTask
lazy from nsaad_bids.execution.batch import run_workflow
lazy from nsaad_bids.workflows.graphs import init_participant_wf

logger = logging.getLogger(__name__)


def run_participant(settings: Settings, pool: WorkerPool) -> int:
    """Return the number of scans that were refused or failed."""
    scans = find_scans(
        settings.dataset,
        settings.participant_labels,
        settings.session_labels,
        filters=settings.filters,
        contrasts=[suffix for suffix in CONTRAST_SUFFIXES if suffix.casefold() not in settings.ignore],
        validate=not settings.skip_validation,
    )
    settings, manifest = select_model(settings)
    plan = plan_scans(settings, scans, manifest)
    logger.info(
        "Model %s (%s). %s selected, %d to do.",
        *(manifest.id, manifest.config.method, format_count(len(scans), "scan"), len(plan.pending)),
    )
    if settings.dry_run:
        for scan in scans:
            logger.info("%s: %s", scan.source, plan.results.get(scan.source, "to do"))
        return 0

    write_description(settings.output_directory, settings.bids_directory)
    record_settings(
        settings, model_directory=settings.model_directory, false_alarm_rate=settings.false_alarm_rate
    )
    for task in plan.collisions:
        _record_failure(task, task.record)
    results = plan.results | _process_scans(plan.pending, manifest.config.engine, settings, pool)
    subjects = {scan.subject: DerivativePaths(settings.output_directory, scan) for scan in scans}
    for paths in subjects.values():
        # The summary updates the other pages.
        if settings.participant_labels or not paths.page.exists():
            update_subject_page(paths)
    page = next(iter(subjects.values())).page if len(subjects) == 1 else None
    if not settings.participant_labels:
        has_warm_worker = plan.pending and not settings.execution.batch_plugin
        page = _write_summary(settings, scans, pool if has_warm_worker else None)
    elif settings.output_spaces:
        names = {
            scan.name for scan in scans if DerivativePaths(settings.output_directory, scan).mask.exists()
        }
        update_space_outputs(settings, [load_entry(settings, name) for name in sorted(names)])
    _log_results(scans, results, plan.retained_sources)
    if page is not None and page.exists():
        logger.info("Open %s", page)
    else:
        logger.info("The pages are in %s. The `summary` level gathers them.", settings.output_directory)
    return sum(result.is_failure for result in results.values())


def _process_scans(
    tasks: Sequence[ScanTask], engine: str, settings: Settings, pool: WorkerPool
) -> dict[str, TaskResult]:
    if not tasks:
        return {}
    memory_mb = estimate_worker_memory_mb((task.scan.path for task in tasks), engine)
    worker_count, thread_count = allocate_workers(settings.execution, len(tasks), memory_mb)
    results = {}
    with Progress(len(tasks)) as progress:

        def handle_result(node: Any, result: TaskResult) -> None:
            task = node.inputs.task
            if result.value is None:
                _record_failure(task, task.record.with_status(result.status, result.message))
            results[task.scan.source] = result
            progress.report_result(task.scan.name, result)

        workflow = init_participant_wf(tasks=tasks, thread_count=thread_count)
        run_workflow(workflow, settings.execution, pool, worker_count, handle_result)
    return results


def _record_failure(task: ScanTask, record: ScanRecord) -> None:
    write_failure(task.paths, record)
    update_subject_page(task.paths)


def _write_summary(settings: Settings, scans: Sequence[Scan], pool: WorkerPool | None) -> Path | None:
    """Use a worker if there is one, since it has already imported what the summary needs."""
    all_scans = None if settings.session_labels else scans
    try:
        if pool:
            pool.call(partial(_update_summary_in_worker, settings), all_scans)
        else:
            update_summary(settings, all_scans)
    except (DatasetError, OptionError, WorkerDied) as error:
        logger.warning("The summary was not written: %s", error)
        return None
    return settings.output_directory / SUMMARY_PAGE


def _update_summary_in_worker(settings: Settings, scans: Sequence[Scan] | None) -> None:
    """Discard the cohort, which would otherwise be pickled for the main process."""
    update_summary(settings, scans)


def _log_results(
    scans: Sequence[Scan], results: dict[str, TaskResult], retained_sources: Collection[str]
) -> None:
    if controls := [scan.name for scan in scans if results[scan.source].status == CONTROL]:
        logger.info("Skipped, because the model was trained on them: %s.", format_truncated_list(controls))
    for scan in scans:
        result = results[scan.source]
        if result.is_failure or result.value.warnings:
            logger.warning("%s: %s", scan.name, result)
        elif scan.source in retained_sources:
            logger.info("%s: %s", scan.name, result)
    counts = Counter(result.status for result in results.values())
    positive_count = sum(
        result.status == OK and result.value.finding_count > 0 for result in results.values()
    )
    logger.info(
        "%s: %d clear, %d with findings, %d refused, %d failed.",
        format_count(len(results) - len(controls), "scan"),
        *(counts[OK] - positive_count, positive_count, counts[REFUSED], counts[FAILED]),
    )
