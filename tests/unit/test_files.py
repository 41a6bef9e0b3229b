import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import time

import pytest
from filelock._soft._exclusive import _recovery

from nsaad_bids import files
from nsaad_bids.errors import OutputError

FORK = multiprocessing.get_context("fork")


def run_processes(target, process_count=1):
    """Call ``target(index)`` in concurrent processes, and return their exit codes."""
    processes = [FORK.Process(target=target, args=(index,), daemon=True) for index in range(process_count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def increment_counter(directory, duration_s=0.0):
    with files.acquire_lock(directory / "locks" / "counter"):
        files.remove_temporary_files(directory)
        count = int((directory / "counter").read_text())
        with files.write_atomically(directory / "counter") as path:
            path.write_text(str(count + 1))
            time.sleep(duration_s)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "counter").write_text("0")
    (tmp_path / "locks").mkdir()
    return tmp_path


def raise_not_implemented(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("flock", [raise_not_implemented, lambda *_: None], ids=["failing", "node-local"])
def test_lock_excludes_40_jobs_on_different_hosts_without_flock(directory, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(fcntl, "lockf", flock)
    monkeypatch.setattr(os, "link", raise_not_implemented)

    def run_job(index):
        socket.gethostname = lambda: f"node{index}"
        increment_counter(directory, duration_s=0.005)

    assert run_processes(run_job, 40) == [0] * 40
    assert (directory / "counter").read_text() == "40"
    assert not list((directory / "locks").iterdir())


def kill_lock_holder(directory, hostname):
    def run_job(_):
        socket.gethostname = lambda: hostname
        with files.acquire_lock(directory / "locks" / "counter"):
            os.kill(os.getpid(), signal.SIGKILL)

    assert run_processes(run_job) == [-signal.SIGKILL]


def test_lock_of_killed_local_job_is_taken_over_before_it_expires(directory, monkeypatch):
    monkeypatch.setattr(files, "LEASE_DURATION_S", 3600.0)
    kill_lock_holder(directory, socket.gethostname())
    assert run_processes(lambda _: increment_counter(directory)) == [0]


@pytest.mark.parametrize("case", ["remote host", "no RENAME_EXCHANGE", "empty marker"])
def test_lock_of_killed_job_expires(directory, monkeypatch, case):
    monkeypatch.setattr(files, "LEASE_DURATION_S", 1.5)
    kill_lock_holder(directory, "another-node")
    if case == "no RENAME_EXCHANGE":
        monkeypatch.setattr(_recovery, "exchange_names", lambda *_: False)
    if case == "empty marker":
        (directory / "locks" / "counter.lease").write_text("")
    assert run_processes(lambda _: increment_counter(directory, duration_s=0.01), 6) == [0] * 6
    assert (directory / "counter").read_text() == "6"


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_heartbeat_keeps_lock_beyond_lease_duration(directory, monkeypatch):
    monkeypatch.setattr(files, "LEASE_DURATION_S", 1.5)
    with files.acquire_lock(directory / "locks" / "counter"):
        waiter = FORK.Process(target=increment_counter, args=(directory,), daemon=True)
        waiter.start()
        waiter.join(4)
        assert (directory / "counter").read_text() == "0"
    waiter.join(60)
    assert (directory / "counter").read_text() == "1"


def test_flock_file_of_previous_release_does_not_block(directory, monkeypatch):
    monkeypatch.setattr(files, "LEASE_DURATION_S", 3600.0)
    (directory / "locks" / "counter").touch()
    assert run_processes(lambda _: increment_counter(directory)) == [0]


def test_unwritable_lock_directory_raises_output_error(directory):
    with pytest.raises(OutputError, match="cannot write"), files.acquire_lock(directory / "counter" / "lock"):
        pass


def test_failed_atomic_write_keeps_previous_content(directory):
    with pytest.raises(OutputError, match="No space"), files.write_atomically(directory / "counter") as path:
        path.write_text("incomplete")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (directory / "counter").read_text() == "0"
    assert sorted(path.name for path in directory.iterdir()) == ["counter", "locks"]
