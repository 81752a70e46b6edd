"""Control of threads: small tasks run on one, where they are fastest, and large ones are divided.

The package divides work over a small pool of Python threads, which run kernels that release the
GIL. BLAS and torch can be held to one thread meanwhile.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

MAX_THREADS = 8
"""The most threads that one task is divided over, however many cores there are. Set by hand."""

T = TypeVar("T")


class _OneBlasThread:
    """A context within which BLAS uses one thread. The caller's setting is restored afterwards.

    It can be nested, and entered by several threads at once.

    BLAS threads wait by spinning. On a busy or many-core machine that makes the products of one
    MD step many times slower than on a single thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._saved_thread_counts: list[int] = []

    @cached_property
    def _libraries(self) -> list[Any]:
        return ThreadpoolController().select(user_api="blas").lib_controllers

    def __enter__(self) -> None:
        with self._lock:
            if self._depth == 0:
                self._saved_thread_counts = [library.num_threads for library in self._libraries]
                for library in self._libraries:
                    library.set_num_threads(1)
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                for library, count in zip(self._libraries, self._saved_thread_counts, strict=True):
                    library.set_num_threads(count)


one_blas_thread = _OneBlasThread()
"""Use as ``with one_blas_thread:``."""

_LOCKS: dict[int, threading.RLock] = {}
"""The lock of each living object that `lock_of` was asked about, by the object's id."""


def lock_of(thing: object) -> threading.RLock:
    """Return the lock for an object that only one thread at a time may use.

    The lock is kept outside the object, so that the object can still be copied.
    """
    lock = _LOCKS.get(id(thing))
    if lock is None:
        lock = _LOCKS.setdefault(id(thing), threading.RLock())
        weakref.finalize(thing, _LOCKS.pop, id(thing), None)
    return lock


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Run torch and BLAS on one thread within the block.

    This suits matrices that are too small to divide, and makes results independent of the number of
    cores.
    """
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with one_blas_thread:
            yield
    finally:
        torch.set_num_threads(threads)


@cache
def thread_count() -> int:
    """Return how many threads a large task uses, within OMP_NUM_THREADS and NUMBA_NUM_THREADS."""
    from numba import config

    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    limit = max(int(asked), 1) if asked.isdigit() else MAX_THREADS
    return min(config.NUMBA_NUM_THREADS, limit, MAX_THREADS)  # type: ignore[attr-defined]


def in_parts(task: Callable[[slice], T], count: int, least: int) -> list[T]:
    """Run ``task`` in parallel on slices of ``range(count)``, and return the results in order.

    Each thread gets one slice of at least ``least`` items, so a small task stays on this thread.
    The task must spend its time outside the GIL, and must not call this function itself.
    """
    parts = 1 if count < 2 * least else min(thread_count(), count // least)
    if parts < 2:
        return [task(slice(0, count))]
    first, *others = (slice(count * i // parts, count * (i + 1) // parts) for i in range(parts))
    with one_blas_thread:
        pending = [_pool(os.getpid()).submit(task, part) for part in others]
        return [task(first), *(future.result() for future in pending)]


def in_background(task: Callable[[], T]) -> Callable[[], T]:
    """Start a task on another thread, and return a function that waits for its result.

    With only one thread, the task runs when that function is called.
    """
    return _pool(os.getpid()).submit(task).result if thread_count() > 1 else task


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool of a process. Each needs one, since a fork inherits no threads."""
    return ThreadPoolExecutor(MAX_THREADS - 1, "ase_uq")
