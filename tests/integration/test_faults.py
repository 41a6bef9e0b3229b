import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest

from nsaad_bids.execution import batch
from nsaad_bids.workflows import processing
from tests.fixtures.application import start_job, wait_for_exit_status
from tests.fixtures.stub_detector import generate_stub_scan


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_error():
    raise ZeroDivisionError("/a/private/path")


@pytest.mark.parametrize(
    ("fault", "cause"), [(kill_process, "was killed"), (raise_error, "ZeroDivisionError")]
)
def test_fault_fails_one_scan_which_is_retried(stub_study, monkeypatch, fault, cause):
    study, read_image = stub_study, processing.read_image
    with monkeypatch.context() as patch:
        patch.setattr(
            processing, "read_image", lambda path: fault() if "sub-02" in path.name else read_image(path)
        )
        study.run("participant", status=65)
    assert list(study.read_column("status").values()) == ["ok", "failed", "ok"]
    assert cause in study.read_sidecar("sub-02")["Reason"]
    assert "private" not in str(study.read_sidecar("sub-02"))
    assert not study.get_path("sub-02").exists()
    assert "1 to do" in study.run("participant")


@pytest.mark.parametrize(
    "ending", ["xfm.h5", "01_desc-anomaly_mask.nii.gz", "01_desc-anomaly_mask.json", ".html"]
)
def test_run_killed_while_writing_resumes_to_the_same_outputs(study, ending):
    before = study.read_files()

    def install_kill():
        rename = Path.replace
        Path.replace = lambda path, target: (
            os.killpg(0, signal.SIGKILL) if target.name.endswith(ending) else rename(path, target)
        )

    options = ("participant", "--participant-label", "01", "--false-alarm-rate", "0.3")
    assert (
        wait_for_exit_status(start_job(study.bids, study.out, *options, initialize=install_kill))
        == -signal.SIGKILL
    )
    study.run("participant", "--reset-settings", "rate")
    after = study.read_files()
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in before if not name.endswith(".h5"))


def test_full_disk_ends_the_run_and_leaves_finished_scans_whole(study, monkeypatch):
    study.write_input("sub-04", generate_stub_scan(4))
    before, write_bytes = study.read_files(), Path.write_bytes

    def write_until_full(path, content):
        if "sub-04" in path.parts and len(list(path.parent.iterdir())) > 5:
            write_bytes(path, content[:10])
            raise OSError(28, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert study.run("participant", status=73).count("No space left on device") == 1
    assert study.read_files() == before


def test_full_work_directory_gives_one_message(study, capfd):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**12, 2**12))

    options = ("participant", "--participant-label", "01", "--false-alarm-rate", "0.2")
    assert wait_for_exit_status(start_job(study.bids, study.out, *options, initialize=limit_file_size)) == 73
    output = capfd.readouterr().err
    assert output.count("is its disk full?") == 1
    assert "HDF5" not in output
    assert study.read_sidecar("sub-01")["FalseAlarmRate"] == 0.05


def test_concurrent_jobs_share_the_output_and_work_directories(stub_study):
    study = stub_study
    for session in "abc":
        study.write_input(f"sub-04_ses-{session}", generate_stub_scan(4))
    options = (study.bids, study.out, "participant", "--participant-label", "04", "-w", study.root / "work")
    jobs = [start_job(*options, "--session-label", session) for session in "abca"]
    assert [wait_for_exit_status(job) for job in jobs] == [0] * 4
    page = (study.out / "sub-04.html").read_text()
    for session in "abc":
        assert f'"sub-04_ses-{session}", "ok"' in page
        assert np.count_nonzero(study.read_mask(f"sub-04_ses-{session}")) == 8


def test_batch_plugin_runs_each_scan_as_a_job(stub_study, tmp_path, monkeypatch):
    """This sbatch runs its script at once, except the second scan's, which it drops as if cancelled."""
    commands = {
        "sbatch": 'for script; do :; done; case "$script" in *scan_1*) ;; *) sh "$script" >&2;; esac\n'
        'echo "Submitted batch job $$"',
        "squeue": "",
    }
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "slurm.yml").write_text("plugin: SLURM")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setitem(batch.NIPYPE_EXECUTION_CONFIG, "job_finished_timeout", 1)
    monkeypatch.setitem(batch.NIPYPE_EXECUTION_CONFIG, "poll_sleep_duration", 0)
    stub_study.write_input("sub-02", b"")
    options = ("--participant-label", "02", "03", "--use-plugin", tmp_path / "slurm.yml")
    stub_study.run("participant", *options, status=65)
    assert stub_study.read_sidecar("sub-02")["Reason"] == "the file is empty"
    assert "cancelled or died" in stub_study.read_sidecar("sub-03")["Reason"]
