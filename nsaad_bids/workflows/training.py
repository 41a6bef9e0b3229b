"""Prepare the controls and fit the model. This runs in the workers of the group level."""

import resource
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from nsaad_bids.derivatives.inputs import remove_other_control_notes, write_control_note
from nsaad_bids.derivatives.paths import DerivativePaths
from nsaad_bids.execution.task import FAILED, TaskResult
from nsaad_bids.files import write_atomically, write_file
from nsaad_bids.methods.training import TrainingSample, fit_model, prepare_control, select_atlas
from nsaad_bids.model.manifest import Control, ExcludedControl
from nsaad_bids.model.serialization import save_model
from nsaad_bids.workflows.tasks import ControlTask, ModelTask
lazy from nsaad_bids.reports.model import render_model_page


def store_control(task: ControlTask) -> TaskResult:
    if not (task.checksum_path.exists() and task.array_path.exists()):
        atlas = select_atlas(task.config.method, task.template)
        checksum, data = prepare_control(task.scan.path, atlas, task.config)
        with write_atomically(task.array_path) as temporary_path:
            np.save(temporary_path, data)
        write_file(task.checksum_path, checksum)
    return TaskResult(message="ready")


def store_model(task: ModelTask, control_results: Sequence[TaskResult]) -> TaskResult:
    _raise_open_file_limit()
    samples, excluded = {}, []
    for control, result in zip(task.controls, control_results, strict=True):
        if result.is_failure:
            excluded.append(ExcludedControl(control.scan.name, result.message))
        else:
            description = Control(control.scan.name, control.scan.subject, control.checksum_path.read_text())
            samples[control] = TrainingSample(description, np.load(control.array_path, mmap_mode="c"))
    atlas = select_atlas(task.config.method, task.template)
    model = fit_model(list(samples.values()), atlas, task.config, excluded)
    checksums = {control.checksum for control in model.controls}
    for control, sample in samples.items():
        if sample.control.checksum in checksums:
            paths = DerivativePaths(task.output_directory, control.scan)
            write_control_note(paths, control.file_checksum, sample.control.checksum)
    # Without a fingerprint, the next run retries the failed controls.
    fingerprint = "" if any(result.status == FAILED for result in control_results) else task.fingerprint
    save_model(model, task.model_directory, report=render_model_page(model), fingerprint=fingerprint)
    remove_other_control_notes(task.output_directory, checksums)
    return TaskResult()


def _raise_open_file_limit() -> None:
    """Each memory map holds a file open, and the usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
