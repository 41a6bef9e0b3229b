"""nipype's batch scheduler plugins, adapted to report failed submissions and to tolerate lost jobs."""

import logging
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nipype import Node
from nipype.pipeline import plugins

from nsaad_bids.errors import OptionError
from nsaad_bids.execution.resources import BatchPlugin

logger = logging.getLogger(__name__)

# Well above Slurm's own default MessageTimeout of 10 s, so that this only ends a hung command.
COMMAND_TIMEOUT_S = 120


class _ErrorHandlingMixin(plugins.base.SGELikeBatchManagerBase):
    """Reports a crashed node only through the status callback, and a failed submission as an OptionError."""

    def _submit_batchtask(self, scriptfile: str, node: Node) -> int:
        try:
            return super()._submit_batchtask(scriptfile, node)
        except Exception as error:
            cause = " ".join(str(error).split())
            raise OptionError(f"the job {node.name} could not be submitted: {cause}") from error

    def _report_crash(self, node: Node, result: dict[str, Any]) -> str:
        # Writing nipype's crash file raises for a cancelled job, which would abort the workflow.
        logger.debug("%s: %s", node.name, "".join(result["traceback"]))
        return "the run's log"

    def _postrun_check(self) -> None:
        self._run_errors.clear()


class SlurmPlugin(plugins.SLURMPlugin):
    """Checks the exit status of ``sbatch`` and ``squeue``, which nipype 1.12 ignores.

    It also keeps the jobs' logs, queries all jobs with one ``squeue`` call, and cancels them on an abort.
    """

    def __init__(self, plugin_args: dict[str, Any]) -> None:
        for command in ("sbatch", "squeue"):
            if not shutil.which(command):
                raise OptionError(f"the SLURM plugin needs `{command}`, which is not on PATH")
        super().__init__(plugin_args=plugin_args)
        self._is_queued: dict[int, bool] = {}
        self._is_squeue_failing = False

    def run(self, graph: Any, config: Any, updatehash: bool = False) -> None:
        try:
            super().run(graph, config, updatehash)
        finally:
            # The run's temporary directory, which holds the scripts of these jobs, is about to be removed.
            if self._pending:
                with suppress(OSError, subprocess.TimeoutExpired):
                    _run_command("scancel", *map(str, self._pending))

    def _submit_batchtask(self, scriptfile: str, node: Node) -> int:
        log_directory: Path = self.plugin_args["log_directory"]
        log_directory.mkdir(parents=True, exist_ok=True)
        log_pattern = f"{str(log_directory).replace('%', '%%')}/slurm-{node.name}-%j.out"
        # As in nipype, a shell expands sbatch_args. They follow the defaults, and so override them.
        defaults = shlex.join(["sbatch", "--job-name", f"nsaad-{node.name}", "--output", log_pattern])
        process = _run_command(
            "sh", "-c", f"{defaults} {str(self._sbatch_args or '').strip()} {shlex.quote(scriptfile)}"
        )
        match = re.search(self._jobid_re, process.stdout)
        if process.returncode or not match:
            raise RuntimeError(
                f"sbatch exited with status {process.returncode}: {process.stderr or process.stdout}"
            )
        job_id = int(match[1])
        self._pending[job_id] = node.output_dir()
        return job_id

    def _is_pending(self, taskid: int) -> bool:
        # nipype asks about each job once per poll, so one query serves a whole poll.
        if taskid not in self._is_queued:
            queued_ids = self._query_queued_jobs()
            self._is_queued = {job_id: job_id in queued_ids for job_id in self._pending}
        return self._is_queued.pop(taskid)

    def _query_queued_jobs(self) -> set[int]:
        """Return the ids of the jobs that are waiting or running; all ids if ``squeue`` fails."""
        job_list = ",".join(map(str, self._pending))
        try:
            process = _run_command("squeue", "--all", "--noheader", "--format=%i", f"--jobs={job_list}")
        except subprocess.TimeoutExpired:
            cause = f"no response in {COMMAND_TIMEOUT_S} s"
        else:
            # squeue fails with this message if its only job has been purged from the controller.
            if process.returncode == 0 or "Invalid job id" in process.stderr:
                self._is_squeue_failing = False
                return {job_id for job_id in self._pending if str(job_id) in process.stdout.split()}
            cause = " ".join(process.stderr.split())
        if not self._is_squeue_failing:
            logger.warning("squeue failed (%s). Polling again until it responds.", cause)
        self._is_squeue_failing = True
        return set(self._pending)


def _run_command(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        arguments, capture_output=True, text=True, errors="replace", timeout=COMMAND_TIMEOUT_S
    )


def build_scheduler_plugin(
    batch_plugin: BatchPlugin, log_directory: Path, status_callback: Callable[[Node, str], None]
) -> Any:
    """Return the nipype plugin instance that ``batch_plugin`` names."""
    name, arguments = batch_plugin
    # nipype builds job names from this variable, which cron and containers do not set.
    os.environ.setdefault("LOGNAME", "nsaad")
    base_class = SlurmPlugin if name == "SLURM" else getattr(plugins, f"{name}Plugin")
    plugin_class = type(f"{name}Plugin", (_ErrorHandlingMixin, base_class), {})
    return plugin_class(
        plugin_args=arguments | {"log_directory": log_directory, "status_callback": status_callback}
    )
