"""The resources of this computer: cores, memory and disk space."""

import collections
import contextlib
import ctypes
import functools
import gc
import math
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import platformdirs
import psutil
from numpy.typing import DTypeLike

from optomotor import containers
from optomotor.errors import BadInput

A = TypeVar("A")
B = TypeVar("B")

SMALL_BYTES = 2**22
"""An array of this size is not worth the millisecond that it takes to ask how much memory is free."""
MAX_IN_MEMORY_BYTES = 2**30
"""An array of more bytes than this is backed by a file, which the operating system caches as far as it has room."""


def cores() -> int:
    """The number of cores that this process may use. A container or a batch job may allow only some of them."""
    if share := os.environ.get("OPTOMOTOR_CORES"):  # A sweep gives each of its workers a share.
        return int(share)
    return math.ceil(min(_visible_cores(), _cpu_quota()))


@contextlib.contextmanager
def limited_threads() -> Iterator[None]:
    """Limit XLA and BLAS to `cores()` threads. They would start one for each visible core, whatever the quota."""
    with contextlib.ExitStack() as stack:
        if cores() < _visible_cores():
            import threadpoolctl

            stack.enter_context(threadpoolctl.threadpool_limits(cores()))
            if "PJRT_NPROC" not in os.environ:
                os.environ["PJRT_NPROC"] = str(cores())  # XLA reads it when it first computes.
                stack.callback(os.environ.pop, "PJRT_NPROC")
        yield


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_cpu_quota = functools.cache(containers.cpu_quota)


def tune_own_process() -> None:
    """Tune malloc, XLA and the garbage collector. Call this only in our own processes, never in a host program."""
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory: faulting it in again takes up to half of a convolutional step.
        trim_threshold, mmap_threshold = -1, -3  # These are M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h.
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**28)
        libc.mallopt(mmap_threshold, 2**25)
    os.environ.setdefault("PJRT_NPROC", str(cores()))
    gc.set_threshold(100_000, 20, 100)  # Importing and tracing make many objects and little garbage.


def free_memory() -> int:
    return int(min(psutil.virtual_memory().available, containers.memory_left()))


def require_memory(needed: int, settings: str) -> None:
    if needed > (free := free_memory()):
        raise BadInput(
            f"These settings need about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
            f"Lower one of: {settings}."
        )


def cache_folder() -> Path:
    return Path(os.environ.get("OPTOMOTOR_CACHE") or platformdirs.user_cache_dir("optomotor"))


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate zeros. A large array is mapped from an unnamed temporary file, which vanishes with the process."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MAX_IN_MEMORY_BYTES and (size <= SMALL_BYTES or size <= free_memory() // 4):
        return np.zeros(shape, dtype)
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise BadInput(
            f"The images need {size / 1e9:,.1f} GB in {folder}, and {free / 1e9:,.1f} GB is free. "
            "Lower size, or set OPTOMOTOR_CACHE to a folder on a larger disk."
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def parallel_map(function: Callable[[A], B], items: Iterable[A], ahead: int = 0) -> Iterator[B]:
    """Like `map`, with a thread for each core.

    It runs at most `ahead` items ahead of the caller, or two for each core if that is more, so memory use is bounded.
    """
    with ThreadPoolExecutor(cores()) as threads:
        pending: collections.deque[Future[B]] = collections.deque()
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) > max(ahead, 2 * cores()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
