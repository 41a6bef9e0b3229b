"""Start the requested level, importing only what it needs."""

import os
from functools import partial
from importlib import import_module

from nsaad_bids.bids.participants import read_participant_columns
from nsaad_bids.derivatives.superseded import log_superseded_masks
from nsaad_bids.execution.numba_cache import configure_numba_cache, log_first_compilation
from nsaad_bids.execution.pool import WorkerPool
from nsaad_bids.execution.resources import allocate_workers, set_thread_limit
from nsaad_bids.workflows.settings import Settings, apply_recorded_settings, record_settings
lazy from nsaad_bids.workflows.group import run_group
lazy from nsaad_bids.workflows.participant import run_participant
lazy from nsaad_bids.workflows.review import run_review
lazy from nsaad_bids.workflows.summary import run_summary

WORKER_MODULES = {"group": "nsaad_bids.workflows.training", "participant": "nsaad_bids.workflows.processing"}


def run_level(settings: Settings) -> int:
    """Return the number of scans that were refused, failed or are missing."""
    # An unknown column must fail before it is recorded.
    read_participant_columns(settings.bids_directory, settings.report_columns)
    settings = apply_recorded_settings(settings)
    if not settings.dry_run:
        configure_numba_cache(settings.work_directory)
    with log_superseded_masks(settings.output_directory):
        if settings.level in WORKER_MODULES:
            is_local = not settings.dry_run and settings.execution.batch_plugin is None
            with WorkerPool(partial(_warm_up_worker, settings.level) if is_local else None) as pool:
                return (
                    run_group(settings, pool)
                    if settings.level == "group"
                    else run_participant(settings, pool)
                )
        if not settings.dry_run:
            set_thread_limit(allocate_workers(settings.execution, 1)[1])
        if settings.level == "summary":
            return run_summary(settings)
        record_settings(settings)
        run_review(settings)
        return 0


def ensure_home_directory(fallback: os.PathLike[str]) -> None:
    """pybids fails on import without an accessible home directory, as for a container's unknown user."""
    if not os.access(os.environ.get("HOME", ""), os.X_OK):
        os.environ["HOME"] = os.fspath(fallback)


def _warm_up_worker(level: str) -> None:
    log_first_compilation()
    for module in (WORKER_MODULES[level], "nsaad_bids.workflows.graphs", "nsaad_bids.execution.batch"):
        import_module(module)
