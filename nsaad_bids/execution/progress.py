"""Progress reporting: a bar with the remaining time on a terminal, and plain lines in a log."""

import logging
import sys
import time
from contextlib import ExitStack

lazy from tqdm import tqdm
lazy from tqdm.contrib.logging import logging_redirect_tqdm

from nsaad_bids.execution.task import TaskResult

logger = logging.getLogger(__name__)


class Progress(ExitStack):
    """A context manager that logs one line per finished task, above a bar if stderr is a terminal."""

    def __init__(self, task_count: int) -> None:
        super().__init__()
        self._task_count, self._finished_count, self._start_time = task_count, 0, time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            # No monitor thread, since workers are forked from this process.
            tqdm.monitor_interval = 0
            self._bar = self.enter_context(tqdm(total=task_count, unit="scan", smoothing=0, leave=False))
            self.enter_context(logging_redirect_tqdm())

    def report_result(self, task_name: str, result: TaskResult) -> None:
        """Log ``result`` and advance the bar."""
        self._finished_count += 1
        mean_duration_s = (time.monotonic() - self._start_time) / self._finished_count
        remaining_min = mean_duration_s * (self._task_count - self._finished_count) / 60
        show_estimate = remaining_min >= 1 and self._bar is None
        estimate = f" (about {remaining_min:.0f} min left)" if show_estimate else ""
        level = logging.WARNING if result.is_failure else logging.INFO
        logger.log(
            level, "[%d/%d] %s: %s%s", self._finished_count, self._task_count, task_name, result, estimate
        )
        if result.traceback:
            logger.debug("%s", result.traceback)
        if self._bar is not None:
            self._bar.update()
