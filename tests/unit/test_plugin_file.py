from pathlib import Path

import pytest

from nsaad_bids.cli.plugin_file import apply_plugin_file
from nsaad_bids.errors import OptionError
from nsaad_bids.execution.resources import ExecutionConfig, allocate_workers

MULTIPROC = "plugin: MultiProc\nplugin_args: {n_procs: 5, memory_gb: 4.5}"


@pytest.fixture
def apply_plugin(tmp_path):
    def apply(text, work_directory="/étude", **limits):
        (tmp_path / "plugin.yml").write_text(text)
        config = ExecutionConfig(work_directory=Path(work_directory), log_directory=tmp_path, **limits)
        return apply_plugin_file(config, tmp_path / "plugin.yml")

    return apply


@pytest.mark.parametrize(
    ("text", "limits", "expected"),
    [
        (MULTIPROC, {}, (5, 4608)),
        (MULTIPROC, {"cpu_count": 2}, (2, 4608)),
        (MULTIPROC, {"memory_mb": 9000}, (5, 9000)),
        ("plugin: MultiProc", {}, (None, None)),
        ("plugin: Linear", {}, (1, None)),
        ("plugin: Linear", {"cpu_count": 3}, (3, None)),
    ],
)
def test_command_line_limits_override_local_plugin(apply_plugin, text, limits, expected):
    config = apply_plugin(text, **limits)
    assert (config.cpu_count, config.memory_mb) == expected
    assert config.batch_plugin is None


def test_memory_gb_limits_worker_count(apply_plugin):
    assert allocate_workers(apply_plugin(MULTIPROC), 50, worker_memory_mb=1500)[0] == 3


def test_batch_plugin_ignores_limits_of_submitting_machine(apply_plugin):
    config = apply_plugin("plugin: SLURM\nplugin_args: {sbatch_args: --mem=2G}", threads_per_worker=512)
    assert config.batch_plugin == ("SLURM", {"sbatch_args": "--mem=2G"})
    assert allocate_workers(config, 50) == (1, 512)


@pytest.mark.parametrize("work_directory", ["/my study", "/a;b", "/o'brien"])
def test_batch_plugin_rejects_shell_metacharacters_in_work_directory(apply_plugin, work_directory):
    with pytest.raises(OptionError, match="Specify another with -w"):
        apply_plugin("plugin: SLURM", work_directory)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plugin: [", "not valid YAML"),
        ("plugin: SLURMGraph", "must have a line `plugin: NAME`"),
        ("plugin: SLURM\nplugin_args: --mem=2G", "must be a mapping"),
        ("plugin: MultiProc\nplugin_args: {n_procs: 0}", "n_procs .* not 0"),
        ("plugin: MultiProc\nplugin_args: {memory_gb: 8G}", "memory_gb .* not '8G'"),
        ("plugin: MultiProc\nplugin_args: {memory_gb: .inf}", "memory_gb .* not inf"),
    ],
)
def test_invalid_plugin_file_raises_option_error(apply_plugin, text, message):
    with pytest.raises(OptionError, match=message):
        apply_plugin(text)
