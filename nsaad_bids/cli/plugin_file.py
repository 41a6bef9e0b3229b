"""--use-plugin: a YAML file with ``plugin`` and ``plugin_args``, as in fMRIPrep."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from nsaad_bids.errors import DatasetError, OptionError
from nsaad_bids.execution.resources import BatchPlugin, ExecutionConfig
from nsaad_bids.tabular import MAX_JSON_BYTES, read_text

LOCAL_PLUGINS = ("Linear", "MultiProc", "LegacyMultiProc")
# nipype's Graph plugins are excluded: they return before their jobs run, so the exit status would be unknown.
BATCH_PLUGINS = ("SLURM", "SGE", "PBS", "LSF", "Condor", "OAR")


def apply_plugin_file(config: ExecutionConfig, path: Path) -> ExecutionConfig:
    """Return ``config`` with the settings of the plugin file. Limits that ``config`` sets take precedence."""
    name, arguments = _read_plugin_file(path)
    if name in BATCH_PLUGINS:
        # nipype interpolates this path into shell commands without quoting it.
        if unsafe_character := re.search(r"[^\w./+,:=@-]", str(config.work_directory)):
            raise OptionError(
                f"the {name} plugin cannot use a work directory with `{unsafe_character[0]}` in its path "
                f"({config.work_directory}). Specify another with -w."
            )
        return replace(config, batch_plugin=BatchPlugin(name, arguments))
    # WorkerPool runs in place of every local plugin, so only their limits are used.
    cpu_count = 1 if name == "Linear" else arguments.get("n_procs")
    if cpu_count is not None and not (type(cpu_count) is int and cpu_count >= 1):
        raise OptionError(f"{path}: n_procs must be an integer of at least 1, not {cpu_count!r}")
    memory_gb = arguments.get("memory_gb")
    if memory_gb is not None and not (type(memory_gb) in (int, float) and 0 < memory_gb < 2**40):
        raise OptionError(f"{path}: memory_gb must be a positive number, not {memory_gb!r}")
    memory_mb = math.ceil(memory_gb * 1024) if memory_gb else None
    return replace(config, cpu_count=config.cpu_count or cpu_count, memory_mb=config.memory_mb or memory_mb)


def _read_plugin_file(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        content = yaml.safe_load(read_text(path, MAX_JSON_BYTES))
    except DatasetError as error:
        raise OptionError(str(error)) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise OptionError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    supported_names = LOCAL_PLUGINS + BATCH_PLUGINS
    if not isinstance(content, dict) or content.get("plugin") not in supported_names:
        raise OptionError(f"{path} must have a line `plugin: NAME`, with one of {', '.join(supported_names)}")
    arguments = content.get("plugin_args") or {}
    if not isinstance(arguments, dict):
        raise OptionError(f"{path}: plugin_args must be a mapping, such as `sbatch_args: --mem=2G`")
    return content["plugin"], arguments
