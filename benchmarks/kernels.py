"""Measure the hot kernels' SIMD width and their speedup on two cores. Run it on an idle machine."""

import re
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.harness import print_table
from nsaad_bids.imaging import filters, interpolation
from nsaad_bids.imaging.threads import set_thread_count
from nsaad_bids.imaging.transforms import Transform, sample_voxels
from nsaad_bids.imaging.volume import Volume
from nsaad_bids.methods.calibrated.detector import load_pretrained_detector
from nsaad_bids.networks.inference import Network

PACKED_ARITHMETIC = re.compile(r"\bv?(?:add|sub|mul)p[sd]\b.*%([xyz])mm")
REGISTER_BITS = {"x": 128, "y": 256, "z": 512}


def get_vector_width(kernel: numba.core.dispatcher.Dispatcher) -> str:
    """Return the widest x86 SIMD register used. Recompiles, since numba cannot disassemble cached code."""
    recompiled = numba.njit(kernel.signatures[0], nogil=True, error_model="numpy")(kernel.py_func)
    registers = PACKED_ARITHMETIC.findall(recompiled.inspect_asm(recompiled.signatures[0]))
    return f"{REGISTER_BITS[max(registers)]} bits" if registers else "none"


def main() -> None:
    rng = np.random.default_rng(0)
    scan = Volume(rng.random((160, 200, 170), np.float32), np.eye(4))
    warp = Transform(displacement=Volume(rng.random((3, 54, 67, 57), np.float32), np.diag([3.0, 3, 3, 1])))
    description, tensors = load_pretrained_detector()
    voxels, inputs = warp.map_grid(scan.grid, scan.grid), rng.random((80, 96, 80, 4), np.float32)
    blas = next(library["architecture"] for library in threadpool_info() if "architecture" in library)
    kernels: dict[str, tuple[Callable[[], object], Any]] = {
        "Gaussian and box filters": (
            partial(filters.apply_gaussian_filter, scan.data, 2.0),
            filters._convolve_planes,
        ),
        "U-Net": (
            partial(Network(description["networks"]["unet"]["graph"], tensors["unet"]).predict, inputs),
            None,
        ),
        "Interpolation": (partial(sample_voxels, scan.data, voxels), interpolation.sample_points),
        "Coordinates through a warp": (partial(warp.map_grid, scan.grid, scan.grid), interpolation.map_grid),
    }
    rows = []
    for name, (call, kernel) in kernels.items():
        milliseconds = []
        for thread_count in (1, 2):
            set_thread_count(thread_count)
            with threadpool_limits(1):
                milliseconds.append(f"{1000 * min(timeit.repeat(call, number=1, repeat=7)):.0f}")
        rows.append([name, get_vector_width(kernel) if kernel else f"OpenBLAS for {blas}", *milliseconds])
    print_table(["kernel", "vectors", "ms on one core", "ms on two"], rows)


if __name__ == "__main__":
    main()
