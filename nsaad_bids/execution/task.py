"""The result of one task, and the conversion of exceptions into such results."""

import errno
from collections.abc import Callable
from dataclasses import dataclass
from traceback import format_exc
from typing import Any

from nsaad_bids.errors import NsaadError, OutputError, ScanFailed, ScanRefused

OK, REFUSED, FAILED = "ok", "refused", "failed"
WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


@dataclass(frozen=True)
class TaskResult:
    """How a task ended. It is pickled from a worker or a batch job to the main process, so keep it small.

    Attributes
    ----------
    status : str
        ``REFUSED`` or ``FAILED`` for a failure; ``OK`` or a status of the caller's otherwise.
    message : str
        The cause of a failure, or a one-line description of a success.
    value : object
        The task's return value.
    traceback : str
        The traceback of an unexpected exception, for the log file.
    fatal_error : NsaadError or None
        An error that every other task would raise too. ``run_workflow`` aborts with it.
    """

    status: str = OK
    message: str = ""
    value: Any = None
    traceback: str = ""
    fatal_error: NsaadError | None = None

    @property
    def is_failure(self) -> bool:
        return self.status in (REFUSED, FAILED)

    def __str__(self) -> str:
        return f"{self.status}: {self.message}" if self.is_failure else self.message or self.status


def run_task(task: Callable[[], TaskResult]) -> TaskResult:
    """Call ``task``, and convert any exception that it raises into a ``TaskResult``."""
    try:
        return task()
    except ScanRefused as error:
        return TaskResult(REFUSED, str(error))
    except ScanFailed as error:
        return TaskResult(FAILED, str(error))
    except NsaadError as error:
        return TaskResult(FAILED, fatal_error=error)
    except MemoryError:
        return TaskResult(FAILED, "out of memory")
    except Exception as error:
        if isinstance(error, OSError) and error.errno in WRITE_ERRNOS:
            message = f"cannot write to the work directory: {error.strerror}"
            return TaskResult(FAILED, fatal_error=OutputError(message))
        # The exception's text may contain a private path, so only the log file gets it.
        message = f"unexpected {type(error).__name__}; the traceback is in the run's file in logs/"
        return TaskResult(FAILED, message, traceback=format_exc())
