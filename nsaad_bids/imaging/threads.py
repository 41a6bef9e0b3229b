"""Compilation of the numba kernels, and their parallel execution.

Kernels release the GIL and run on a thread pool. Unlike numba's threading layers, the pool is fork-safe and
reentrant, and the kernels compile several times faster.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba

# No fastmath: results must be the same on every CPU and for any number of threads.
jit_kernel = numba.njit(nogil=True, cache=True, error_model="numpy")

# More chunks than threads balance the load, since the outer chunks contain little brain.
CHUNKS_PER_THREAD = 2

_threads = os.process_cpu_count() or 1


def set_thread_count(count: int) -> None:
    global _threads
    _threads = count


def get_thread_count() -> int:
    return _threads


@cache
def _get_pool(thread_count: int, _process_id: int) -> ThreadPoolExecutor:
    """A forked child inherits the pool but not its threads, so each process gets its own."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix="kernel")


def run_in_chunks(kernel: Callable[..., None], length: int, *arguments: Any) -> None:
    """Call ``kernel(start, stop, *arguments)`` in parallel, on chunks that partition ``range(length)``."""
    if _threads == 1:
        kernel(0, length, *arguments)
        return
    chunk_count = _threads * CHUNKS_PER_THREAD
    pool = _get_pool(_threads, os.getpid())
    futures = [
        pool.submit(kernel, length * chunk // chunk_count, length * (chunk + 1) // chunk_count, *arguments)
        for chunk in range(chunk_count)
    ]
    for future in futures:
        future.result()
