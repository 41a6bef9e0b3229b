"""Run a nipype workflow on the local worker pool or through a batch scheduler."""

from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import networkx
from nipype import Node, Workflow
from nipype.pipeline import plugins

from nsaad_bids.execution.pool import WorkerDied, WorkerPool
from nsaad_bids.execution.resources import ExecutionConfig
from nsaad_bids.execution.task import FAILED, TaskResult
from nsaad_bids.files import translate_write_errors
lazy from nsaad_bids.execution.schedulers import build_scheduler_plugin

NIPYPE_EXECUTION_CONFIG = {
    "create_report": False,
    "remove_unnecessary_outputs": False,
    # A network file system may show the result file of a finished job this many seconds late.
    "job_finished_timeout": 30,
}


class WorkerPoolPlugin(plugins.base.PluginBase):
    """Replaces MultiProc, which polls, ignores cgroup limits, and hangs when a worker is killed."""

    def run(self, graph: networkx.DiGraph, config: Any, updatehash: bool = False) -> None:
        pool, worker_count = self.plugin_args["pool"], self.plugin_args["n_procs"]
        skipped_nodes: set[Node] = set()
        for generation in networkx.topological_generations(graph):
            nodes = sorted(set(generation) - skipped_nodes, key=lambda node: node.index)
            for node, error in pool.map(_run_node, nodes, worker_count):
                if isinstance(error, WorkerDied):
                    skipped_nodes |= networkx.descendants(graph, node)
                elif error is not None:
                    raise error
                self._status_callback(node, "exception" if error else "end", str(error))


def _run_node(node: Node) -> None:
    node.run()


def run_workflow(
    workflow: Workflow,
    config: ExecutionConfig,
    pool: WorkerPool,
    worker_count: int,
    on_result: Callable[[Node, TaskResult], None],
) -> None:
    """Run ``workflow`` in a temporary directory of its own, so that runs can share a work directory.

    Parameters
    ----------
    workflow : nipype.Workflow
        Its task nodes are those with a ``task_result`` output, a ``TaskResult``.
    config : ExecutionConfig
        Gives the work directory and the batch plugin, if any.
    pool : WorkerPool
        Runs the nodes unless ``config`` has a batch plugin.
    worker_count : int
        The maximum number of concurrent workers of ``pool``.
    on_result : callable
        Called in this process as each task node ends. A node whose process or batch job died is reported
        as ``FAILED``; its descendants are neither run nor reported.

    Raises
    ------
    NsaadError
        The first ``fatal_error`` of a result, or an ``OptionError`` if the scheduler rejects a job.
    """

    def handle_status(node: Node, status: str, cause: str = "its cluster job was cancelled or died") -> None:
        if status != "start" and hasattr(node.outputs, "task_result"):
            result = node.result.outputs.task_result if status == "end" else TaskResult(FAILED, cause)
            if result.fatal_error:
                raise result.fatal_error
            on_result(node, result)

    if config.batch_plugin:
        plugin = build_scheduler_plugin(config.batch_plugin, config.log_directory, handle_status)
    else:
        plugin = WorkerPoolPlugin({"pool": pool, "n_procs": worker_count, "status_callback": handle_status})
    with translate_write_errors(config.work_directory):
        config.work_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="run-", dir=config.work_directory, ignore_cleanup_errors=True) as base:
            workflow.base_dir = base
            workflow.config["execution"] = dict(NIPYPE_EXECUTION_CONFIG)
            workflow.run(plugin)
