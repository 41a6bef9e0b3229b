"""run_workflow on the worker pool and on a mock Slurm, and cluster/array.sh on the same mock."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from nipype import Node, Workflow
from nipype.interfaces.base import BaseInterfaceInputSpec, SimpleInterface, TraitedSpec, traits

from nsaad_bids.errors import OptionError, OutputError, ScanFailed, ScanRefused
from nsaad_bids.execution import batch, schedulers
from nsaad_bids.execution.pool import WorkerPool
from nsaad_bids.execution.resources import BatchPlugin, ExecutionConfig
from nsaad_bids.execution.task import TaskResult, run_task

REPOSITORY = Path(__file__).parents[2]
ARRAY_SCRIPT = REPOSITORY / "cluster" / "array.sh"
SLURM = BatchPlugin("SLURM", {})


class TaskInputs(BaseInterfaceInputSpec):
    behavior = traits.Str()


class TaskOutputs(TraitedSpec):
    task_result = traits.Any()


class StubTask(SimpleInterface):
    input_spec, output_spec = TaskInputs, TaskOutputs

    def _run_interface(self, runtime):
        self._results["task_result"] = run_task(self._run_behavior)
        return runtime

    def _run_behavior(self):
        match self.inputs.behavior:
            case "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "crash":
                raise ZeroDivisionError("/a/private/path")
            case "engine_error":
                raise ScanFailed("ANTs exited with status 1")
            case "refused":
                raise ScanRefused("the file is empty")
            case "disk_full":
                raise OSError(28, "No space left on device")
        return TaskResult(message="done")


@pytest.fixture
def run_tasks(tmp_path, monkeypatch):
    """Return a function that runs one node for each behavior, and returns each node's result as text."""
    monkeypatch.setitem(batch.NIPYPE_EXECUTION_CONFIG, "poll_sleep_duration", 0)
    monkeypatch.setitem(batch.NIPYPE_EXECUTION_CONFIG, "job_finished_timeout", 1)

    def run(*behaviors, plugin=None):
        workflow = Workflow("test")
        workflow.add_nodes([Node(StubTask(behavior=behavior), name=behavior) for behavior in behaviors])
        config = ExecutionConfig(
            work_directory=tmp_path / "work", log_directory=tmp_path / "my logs", batch_plugin=plugin
        )
        results = {}
        with WorkerPool() as pool:
            batch.run_workflow(
                workflow, config, pool, 2, lambda node, result: results.update({node.name: str(result)})
            )
        return results

    return run


@pytest.fixture
def mock_commands(tmp_path, monkeypatch):
    """Return a function that puts shell scripts on PATH. They run in ``tmp_path``, and log to NAME.calls."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", f"{REPOSITORY}:{Path(__file__).parent}")

    def install(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f'#!/bin/bash\ncd {tmp_path}\necho "$@" >>{name}.calls\n{script}\n')
            (tmp_path / name).chmod(0o755)

    return install


def test_killed_worker_and_exception_fail_only_their_own_task(run_tasks, tmp_path):
    assert run_tasks("killed", "crash", "engine_error", "refused", "succeed") == {
        "engine_error": "failed: ANTs exited with status 1",
        "refused": "refused: the file is empty",
        "killed": "failed: its process was killed, most often for lack of memory",
        "crash": "failed: unexpected ZeroDivisionError; the traceback is in the run's file in logs/",
        "succeed": "done",
    }
    assert not list((tmp_path / "work").iterdir())


def test_fatal_error_aborts_workflow(run_tasks):
    with pytest.raises(OutputError, match="No space left on device"):
        run_tasks("disk_full", "succeed")


def test_failed_squeue_is_polled_again_and_job_log_is_kept(
    run_tasks, mock_commands, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(schedulers, "COMMAND_TIMEOUT_S", 2)
    # The job stays in the queue until the fourth poll, after which the controller has purged it.
    mock_commands(
        sbatch='ln -s "${@: -1}" job.sh; echo "job output" >"${4/\\%j/7}"; echo "Submitted batch job 7"',
        squeue="""case $(wc -l <squeue.calls) in
            1) echo "slurm_load_jobs error: Socket timed out on send/recv operation" >&2; exit 1;;
            2) exec sleep 60;;
            3) echo 7;;
            4) setsid -f sh -c 'sh job.sh; touch finished' &>/dev/null; echo 7;;
            *) [[ -e finished ]] || { sleep 0.2; echo 7; exit; }
               echo "slurm_load_jobs error: Invalid job id specified" >&2; exit 1;;
        esac""",
        scancel="",
    )
    assert run_tasks("succeed", plugin=SLURM) == {"succeed": "done"}
    assert caplog.text.count("squeue failed") == 1
    assert "Socket timed out" in caplog.text
    assert (tmp_path / "my logs" / "slurm-succeed-7.out").read_text() == "job output\n"
    assert not (tmp_path / "scancel.calls").exists()


def test_cancelled_jobs_fail_and_are_queried_in_one_squeue_call(run_tasks, mock_commands, tmp_path):
    mock_commands(sbatch='echo "Submitted batch job $(wc -l <sbatch.calls)"', squeue="")
    results = run_tasks("first", "second", plugin=BatchPlugin("SLURM", {"sbatch_args": "--mem=$((1 + 1))G"}))
    assert results == dict.fromkeys(("first", "second"), "failed: its cluster job was cancelled or died")
    assert (tmp_path / "sbatch.calls").read_text().count(" --mem=2G ") == 2
    assert (tmp_path / "squeue.calls").read_text().count("\n") == 1


def test_rejected_submission_reports_slurm_message_and_cancels_other_jobs(run_tasks, mock_commands, tmp_path):
    mock_commands(
        sbatch="""[[ $(wc -l <sbatch.calls) == 1 ]] && exec echo "Submitted batch job 7"
            echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1""",
        squeue="echo 7",
        scancel="",
    )
    with pytest.raises(OptionError, match="status 1: sbatch: error: QOSMaxSubmitJobPerUserLimit"):
        run_tasks("first", "second", plugin=SLURM)
    assert (tmp_path / "scancel.calls").read_text() == "7\n"


def test_missing_slurm_command_raises_option_error(run_tasks, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OptionError, match="`sbatch`, which is not on PATH"):
        run_tasks("succeed", plugin=SLURM)


def test_rejected_submission_to_another_scheduler_raises_option_error(run_tasks, mock_commands):
    mock_commands(bsub="exit 1", bjobs="")
    with pytest.raises(OptionError, match="the job succeed could not be submitted"):
        run_tasks("succeed", plugin=BatchPlugin("LSF", {"max_tries": 0}))


@pytest.mark.parametrize("is_relative", [False, True])
def test_array_script_keeps_symbolic_links_in_paths(mock_commands, tmp_path, is_relative):
    (tmp_path / "mount" / "my study" / "sub-01").mkdir(parents=True)
    (tmp_path / "mount" / "model").mkdir()
    (tmp_path / "mount" / "model" / "model.json").touch()
    data = tmp_path / "data"
    data.symlink_to(tmp_path / "mount")
    mock_commands(sbatch="SLURM_ARRAY_TASK_ID=0 bash; echo 7", nsaad="")
    paths = [name if is_relative else data / name for name in ("my study/", "out", "model")]
    command = [ARRAY_SCRIPT, *paths, "nsaad"]
    subprocess.run(command, cwd=data, env=os.environ | {"PWD": str(data)}, check=True)
    assert (tmp_path / "nsaad.calls").read_text().splitlines() == [
        f"{data}/my study {data}/out participant --model-dir {data}/model --participant-label sub-01/",
        f"{data}/my study {data}/out summary",
    ]


def test_array_script_names_builtin_model_despite_trained_model(mock_commands, tmp_path):
    (tmp_path / "bids" / "sub-01").mkdir(parents=True)
    (tmp_path / "out" / "model").mkdir(parents=True)
    mock_commands(sbatch="SLURM_ARRAY_TASK_ID=0 bash; echo 7", nsaad="")
    subprocess.run([ARRAY_SCRIPT, tmp_path / "bids", tmp_path / "out", "built-in", "nsaad"], check=True)
    assert "participant --model-dir built-in " in (tmp_path / "nsaad.calls").read_text()


def test_array_script_stops_at_rejected_submission(mock_commands, tmp_path):
    (tmp_path / "bids" / "sub-01").mkdir(parents=True)
    mock_commands(sbatch='cat >/dev/null; echo "sbatch: error: invalid partition" >&2; exit 1')
    command = [ARRAY_SCRIPT, tmp_path / "bids", tmp_path / "out", "train", "nsaad"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "sbatch: error: invalid partition\n")
    assert (tmp_path / "sbatch.calls").read_text().count("\n") == 1
