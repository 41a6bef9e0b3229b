import io
import logging
import re
import sys
from types import SimpleNamespace

import pytest

from nsaad_bids.execution import progress
from nsaad_bids.execution.task import REFUSED, TaskResult


@pytest.fixture
def report_two_of_four_tasks(monkeypatch, caplog):
    """Return a function that returns what ``Progress`` writes to stderr when each task takes two minutes."""

    def report(is_terminal):
        stderr = io.StringIO()
        stderr.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", stderr)
        monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(stderr)])
        clock = SimpleNamespace(now_s=0)
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
        monkeypatch.setattr("tqdm.std.time", lambda: clock.now_s)
        with caplog.at_level(logging.INFO, "nsaad_bids"), progress.Progress(4) as reporter:
            for name, result in (
                ("sub-01", TaskResult(message="clear")),
                ("sub-02", TaskResult(REFUSED, "empty")),
            ):
                clock.now_s += 120
                reporter.report_result(name, result)
        return stderr.getvalue()

    return report


def test_log_gets_plain_lines_with_remaining_time(report_two_of_four_tasks):
    assert report_two_of_four_tasks(is_terminal=False) == (
        "[1/4] sub-01: clear (about 6 min left)\n[2/4] sub-02: refused: empty (about 4 min left)\n"
    )


def test_terminal_gets_bar_with_remaining_time(report_two_of_four_tasks):
    output = report_two_of_four_tasks(is_terminal=True)
    assert re.search(r"\r 50%\|.*\| 2/4 \[04:00<04:00", output)
    assert "\r[2/4] sub-02: refused: empty\n" in output
