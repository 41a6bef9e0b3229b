import os
from pathlib import Path

import nibabel as nb
import numpy as np
import pytest

from nsaad_bids.execution import resources
from nsaad_bids.execution.numba_cache import configure_numba_cache


@pytest.mark.parametrize(
    ("cpu_count", "thread_count", "memory_mb", "task_count", "expected"),
    [
        (2, None, 8000, 1, (1, 2)),
        (2, None, 8000, 50, (2, 1)),
        (64, None, 8000, 1, (1, 8)),
        (8, None, 3000, 50, (2, 4)),
        (8, 3, 64000, 50, (2, 3)),
        (2, 8, 100, 50, (1, 2)),
    ],
)
def test_allocate_workers_respects_cpu_and_memory_limits(
    cpu_count, thread_count, memory_mb, task_count, expected
):
    config = resources.ExecutionConfig(
        work_directory=Path(),
        log_directory=Path(),
        cpu_count=cpu_count,
        threads_per_worker=thread_count,
        memory_mb=memory_mb,
    )
    assert resources.allocate_workers(config, task_count) == expected


def test_largest_readable_scan_determines_worker_memory(tmp_path):
    paths = []
    for size in (256, 512, 1024):
        header = nb.Nifti1Header()
        header.set_data_shape([size] * 3)
        header.set_sform(np.eye(4))
        paths.append(tmp_path / f"{size}.nii")
        paths[-1].write_bytes(header.binaryblock + bytes(4))
    assert resources.estimate_worker_memory_mb([paths[0], tmp_path / "missing.nii"], "fast") == 1500
    assert resources.estimate_worker_memory_mb(paths, "fast") == 7680
    assert resources.estimate_worker_memory_mb(paths[:1], "elastix") == 2800


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({"membership": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, {}, 3),
        (
            {"membership": "3:cpu:/a", "cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            {},
            2,
        ),
        ({"membership": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, 16),
        ({"membership": "0::/"}, {"SLURM_CPUS_PER_TASK": "4"}, 4),
    ],
)
def test_available_cpus_respect_cgroups_and_slurm(tmp_path, monkeypatch, files, variables, expected):
    mock_system_limits(tmp_path, monkeypatch, files, variables)
    assert resources.get_available_cpus() == expected


def test_available_memory_respects_cgroups_and_slurm(tmp_path, monkeypatch):
    mock_system_limits(tmp_path, monkeypatch, {"membership": "0::/a", "a/memory.max": str(300 * 2**20)}, {})
    assert resources.get_available_memory_mb() == 300
    os.environ.update(SLURM_MEM_PER_CPU="100", SLURM_CPUS_PER_TASK="2")
    assert resources.get_available_memory_mb() == 200


def mock_system_limits(root, monkeypatch, files, variables):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUP_ROOT", root)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", root / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(os, "environ", dict(variables))


def test_read_only_kernel_cache_is_copied_to_work_directory(tmp_path, monkeypatch):
    prebuilt = tmp_path / "prebuilt"
    (prebuilt / "imaging_1").mkdir(parents=True)
    (prebuilt / "imaging_1" / "kernel.nbi").write_text("index")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(prebuilt))
    configure_numba_cache(tmp_path / "work")
    assert os.environ["NUMBA_CACHE_DIR"] == str(prebuilt)
    # File permissions do not apply to root.
    monkeypatch.setattr(os, "access", lambda path, _: path != prebuilt and path.exists())
    configure_numba_cache(tmp_path / "work")
    cache = Path(os.environ["NUMBA_CACHE_DIR"])
    assert cache.parent == tmp_path / "work"
    assert (cache / "imaging_1" / "kernel.nbi").read_text() == "index"
