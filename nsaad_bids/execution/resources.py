"""CPU and memory limits of a run, and their allocation to worker processes."""

import math
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

lazy from nsaad_bids.imaging.nifti import read_voxel_count
lazy from nsaad_bids.imaging.threads import set_thread_count
lazy from nsaad_bids.registration.engines import ENGINES

# Upper bound on the peak memory of one process for a 1 mm scan.
WORKER_MEMORY_MB = 1500
# Peak memory per input voxel, which dominates for submillimetre scans.
BYTES_PER_VOXEL = 60
# The speedup on one scan is negligible beyond this.
MAX_THREADS_PER_WORKER = 8
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


class BatchPlugin(NamedTuple):
    """A nipype plugin that submits each node to a batch scheduler."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig:
    """Where tasks run, and with which resources. A limit of None means all that is available."""

    work_directory: Path
    log_directory: Path
    """Receives the output of batch jobs."""
    cpu_count: int | None = None
    threads_per_worker: int | None = None
    memory_mb: int | None = None
    batch_plugin: BatchPlugin | None = None

    @property
    def local_cpu_count(self) -> int:
        """The CPUs to use on this machine. With a batch plugin it is a login node, so the default is one."""
        return self.cpu_count or (1 if self.batch_plugin else get_available_cpus())


def get_available_cpus() -> int:
    """Return the smallest CPU limit among the affinity mask, the Slurm allocation and the cgroups."""
    limits = [os.process_cpu_count() or 1]
    limits += _read_slurm_limit("SLURM_CPUS_PER_TASK") or _read_slurm_limit("SLURM_CPUS_ON_NODE")
    quotas = _read_cgroup_limits("cpu.max") + _read_cgroup_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits += [math.ceil(quota_us / period_us) for quota_us, period_us in quotas]
    return min(limits)


def get_available_memory_mb() -> int:
    """Return the smallest limit among physical memory, the Slurm allocation and the cgroups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2**20]
    limits += _read_slurm_limit("SLURM_MEM_PER_NODE")
    limits += [per_cpu_mb * get_available_cpus() for per_cpu_mb in _read_slurm_limit("SLURM_MEM_PER_CPU")]
    for file_name in ("memory.max", "memory.limit_in_bytes"):
        limits += [limit_bytes // 2**20 for (limit_bytes,) in _read_cgroup_limits(file_name)]
    return min(limits)


def _read_slurm_limit(variable: str) -> list[int]:
    value = os.environ.get(variable, "")
    return [int(value)] if value.isdigit() and int(value) > 0 else []


def _read_cgroup_limits(*file_names: str) -> list[list[int]]:
    """Return the integers in ``file_names`` for each ancestor cgroup that sets a limit in them."""
    directories = set()
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            cgroup = Path(path.lstrip("/"))
            directories |= {CGROUP_ROOT / controllers / ancestor for ancestor in (cgroup, *cgroup.parents)}
    limits = []
    for directory in directories:
        # Both "max" and -1 mean unlimited.
        with suppress(OSError, ValueError):
            values = [int(token) for name in file_names for token in (directory / name).read_text().split()]
            if values[0] > 0:
                limits.append(values)
    return limits


def estimate_worker_memory_mb(scan_paths: Iterable[Path], engine: str) -> int:
    """Estimate one worker's peak memory from the header of the largest scan."""
    scan_memory_mb = BYTES_PER_VOXEL * max(map(read_voxel_count, scan_paths)) // 2**20
    return max(WORKER_MEMORY_MB, scan_memory_mb) + ENGINES[engine].additional_memory_mb


def allocate_workers(
    config: ExecutionConfig, task_count: int, worker_memory_mb: int = WORKER_MEMORY_MB
) -> tuple[int, int]:
    """Return the worker count and the threads per worker. Processes scale better, so they take priority."""
    if config.batch_plugin:
        # The limits of the submitting machine do not apply to the compute nodes.
        return 1, config.threads_per_worker or 1
    cpu_count = config.local_cpu_count
    thread_count = min(config.threads_per_worker or 1, cpu_count)
    max_workers_in_memory = (config.memory_mb or get_available_memory_mb()) // worker_memory_mb
    worker_count = max(min(cpu_count // thread_count, max_workers_in_memory, task_count), 1)
    if not config.threads_per_worker:
        thread_count = min(cpu_count // worker_count, MAX_THREADS_PER_WORKER)
    return worker_count, thread_count


def limit_blas_threads() -> None:
    """Make BLAS single-threaded, since its summation order depends on the thread count.

    Takes effect only before numpy is imported.
    """
    for library in ("OMP", "OPENBLAS", "MKL", "BLIS"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    os.environ["VECLIB_MAXIMUM_THREADS"] = "1"


def set_thread_limit(thread_count: int) -> None:
    """Limit the threads of this package's kernels, of ITK and of JAX."""
    set_thread_count(thread_count)
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = os.environ["PJRT_NPROC"] = str(thread_count)
    if "SimpleITK" in sys.modules:
        sys.modules["SimpleITK"].ProcessObject.SetGlobalDefaultNumberOfThreads(thread_count)
