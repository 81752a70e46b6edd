"""Threads: small jobs stay on one, where they are fastest, and large ones are shared out."""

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
T = TypeVar("T")


class _OneBlasThread:
    """A context that can be nested and shared by threads, and restores the caller's setting.

    BLAS threads wait by spinning. On a busy or many-core machine that makes the products of one
    MD step many times slower than on a single thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._saved: list[int] = []

    @cached_property
    def _libraries(self) -> list[Any]:
        return ThreadpoolController().select(user_api="blas").lib_controllers

    def __enter__(self) -> None:
        with self._lock:
            if self._depth == 0:
                self._saved = [library.num_threads for library in self._libraries]
                for library in self._libraries:
                    library.set_num_threads(1)
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                for library, count in zip(self._libraries, self._saved, strict=True):
                    library.set_num_threads(count)


one_blas_thread = _OneBlasThread()


_LOCKS: dict[int, threading.RLock] = {}


def lock_of(thing: object) -> threading.RLock:
    """Return the lock of an object that threads must take turns with. No copy of it holds one."""
    if (lock := _LOCKS.get(id(thing))) is None:
        lock = _LOCKS.setdefault(id(thing), threading.RLock())
        weakref.finalize(thing, _LOCKS.pop, id(thing), None)
    return lock


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """For matrices too small to share out. One thread also gives the same result anywhere."""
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
    """Return how many threads large jobs use: the cores at hand, within the usual variables."""
    from numba import config

    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    limit = max(int(asked), 1) if asked.isdigit() else MAX_THREADS
    return min(config.NUMBA_NUM_THREADS, limit, MAX_THREADS)  # type: ignore[attr-defined]


def in_parts(task: Callable[[slice], T], count: int, least: int) -> list[T]:
    """Cut ``range(count)`` into one slice a thread, of at least ``least``; return their results.

    The task must spend its time outside the GIL, and must not call this function itself.
    """
    if count < 2 * least or (parts := min(thread_count(), count // least)) < 2:
        return [task(slice(0, count))]
    first, *others = (slice(count * i // parts, count * (i + 1) // parts) for i in range(parts))
    with one_blas_thread:
        pending = [_pool(os.getpid()).submit(task, part) for part in others]
        return [task(first), *(future.result() for future in pending)]


def in_background(task: Callable[[], T]) -> Callable[[], T]:
    """Start a task on another core if there is one. Calling the result waits for its value."""
    return _pool(os.getpid()).submit(task).result if thread_count() > 1 else task


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """There is one for each process, since a fork does not take threads along."""
    return ThreadPoolExecutor(MAX_THREADS - 1, "ase_uq")
