"""The nipype graphs of the levels. Their nodes are few and coarse, since each costs time and a batch job."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

from nipype import Merge, Node, Workflow
from nipype.interfaces.base import BaseInterfaceInputSpec, SimpleInterface, TraitedSpec, traits

from nsaad_bids.execution.resources import WORKER_MEMORY_MB, set_thread_limit
from nsaad_bids.execution.task import TaskResult, run_task
from nsaad_bids.workflows.tasks import ControlTask, ModelTask, ScanTask
lazy from nsaad_bids.workflows.processing import process_scan
lazy from nsaad_bids.workflows.training import store_control, store_model


class _TaskInputSpec(BaseInterfaceInputSpec):
    task = traits.Any(mandatory=True, nohash=True)
    thread_count = traits.Int(1, usedefault=True)
    control_results = traits.List(nohash=True, desc="for a ModelTask, the result of each of its controls")


class _TaskOutputSpec(TraitedSpec):
    task_result = traits.Any()


class _ClearEnvironmentMixin:
    """nipype stores the environment, secrets included, with each result, which a killed run leaves behind."""

    def _post_run_hook(self, runtime: Any) -> Any:
        runtime.environ = {}
        return runtime


class MergeResults(_ClearEnvironmentMixin, Merge):
    pass


class RunTask(_ClearEnvironmentMixin, SimpleInterface):
    """Runs one task of a level. For use in other workflows, see `nsaad_bids.interfaces`."""

    input_spec = _TaskInputSpec
    output_spec = _TaskOutputSpec
    # Fingerprints decide what is finished. nipype's cache uses timestamps, and ignores the code.
    _always_run = True

    def _run_interface(self, runtime: Any) -> Any:
        # In a container, only the work directory may be writable.
        os.environ["TMPDIR"] = tempfile.tempdir = str(runtime.cwd)
        self._results["task_result"] = run_task(self._dispatch_task)
        return runtime

    def _dispatch_task(self) -> TaskResult:
        set_thread_limit(self.inputs.thread_count)
        task = self.inputs.task
        if isinstance(task, ScanTask):
            return process_scan(task)
        if isinstance(task, ControlTask):
            return store_control(task)
        return store_model(task, self.inputs.control_results)


def init_participant_wf(*, tasks: Sequence[ScanTask], thread_count: int) -> Workflow:
    workflow = Workflow("participant")
    workflow.add_nodes(
        [_create_node(f"scan_{index}", task, thread_count) for index, task in enumerate(tasks)]
    )
    return workflow


def init_group_wf(*, task: ModelTask, thread_count: int, fit_thread_count: int) -> Workflow:
    workflow = Workflow("group")
    merge = Node(MergeResults(len(task.controls)), name="merge", run_without_submitting=True)
    connections = [
        (_create_node(f"control_{index}", control, thread_count), merge, [("task_result", f"in{index + 1}")])
        for index, control in enumerate(task.controls)
    ]
    fit = _create_node("fit_model", task, fit_thread_count)
    workflow.connect([*connections, (merge, fit, [("out", "control_results")])])
    return workflow


def init_fit_wf(*, task: ModelTask, control_results: Sequence[TaskResult], thread_count: int) -> Workflow:
    """The last node of the group workflow alone, for when it was skipped because a control's process died."""
    node = _create_node("fit_model", task, thread_count)
    node.inputs.control_results = list(control_results)
    workflow = Workflow("fit")
    workflow.add_nodes([node])
    return workflow


def _create_node(name: str, task: ScanTask | ControlTask | ModelTask, thread_count: int) -> Node:
    interface = RunTask(task=task, thread_count=thread_count)
    return Node(interface, name=name, n_procs=thread_count, mem_gb=WORKER_MEMORY_MB / 1024)
