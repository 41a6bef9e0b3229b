"""A process pool in which a killed worker, for example out of memory, fails only its current task."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

# fork starts faster than spawn, but is safe only on Linux.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


class WorkerDied(Exception):
    """The worker process exited before it returned a result."""


class WorkerPool:
    """Starts workers on demand.

    With ``warm_up``, one worker starts at once and calls it, so that imports overlap the parent's work.
    """

    def __init__(self, warm_up: Callable[[], None] | None = None) -> None:
        self._processes: dict[Connection, Any] = {}
        self._idle_workers = [self._start_worker(warm_up)] if warm_up else []

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in list(self._processes):
            self._stop_worker(connection)

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any], worker_count: int
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each item with its result or its exception, in order of completion."""
        pending_items = list(items)[::-1]
        running_items: dict[Connection, Any] = {}
        while pending_items or running_items:
            while pending_items and len(running_items) < worker_count:
                connection = self._acquire_worker()
                running_items[connection] = pending_items.pop()
                with suppress(OSError):
                    connection.send((function, running_items[connection]))
            ready: list[Any] = wait(running_items)
            for connection in ready:
                yield running_items.pop(connection), self._receive_result(connection)

    def call(self, function: Callable[[Any], Any], item: Any) -> Any:
        """Return ``function(item)``, computed in a worker, or raise its exception."""
        ((_, result),) = self.map(function, [item], 1)
        if isinstance(result, Exception):
            raise result
        return result

    def _acquire_worker(self) -> Connection:
        while self._idle_workers:
            connection = self._idle_workers.pop()
            if self._processes[connection].is_alive():
                return connection
            self._stop_worker(connection)
        return self._start_worker(None)

    def _receive_result(self, connection: Connection) -> Any:
        try:
            result = connection.recv()
        except EOFError, OSError:
            exit_code = self._stop_worker(connection)
            if exit_code == -signal.SIGKILL:
                return WorkerDied("its process was killed, most often for lack of memory")
            return WorkerDied(f"its process ended unexpectedly, with status {exit_code}")
        self._idle_workers.append(connection)
        return result

    def _start_worker(self, warm_up: Callable[[], None] | None) -> Connection:
        parent_connection, child_connection = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_run_worker, args=(child_connection, warm_up), daemon=True)
        process.start()
        child_connection.close()
        self._processes[parent_connection] = process
        return parent_connection

    def _stop_worker(self, connection: Connection) -> int:
        process = self._processes.pop(connection)
        process.kill()
        process.join()
        connection.close()
        return process.exitcode


def _run_worker(connection: Connection, warm_up: Callable[[], None] | None) -> None:
    # SIGINT from a terminal goes to the whole process group. The parent handles it and stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if warm_up:
        # The first task raises the same exception, and reports it.
        with suppress(Exception):
            warm_up()
    with suppress(EOFError, OSError):
        while True:
            function, item = connection.recv()
            connection.send(_call_function(function, item))


def _call_function(function: Callable[[Any], Any], item: Any) -> Any:
    try:
        return function(item)
    except Exception as error:
        # A traceback does not survive pickling.
        error.add_note(traceback.format_exc())
        return error


def _exit_with_parent() -> None:
    _CONTEXT.parent_process().join()
    os._exit(1)
