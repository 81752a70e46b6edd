"""The pool of local processes that runs reference calculations for ``ase-uq learn --workers``.

Unlike Python's own pool, it survives a calculation that kills its process, and its workers end when
the main process is killed.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from ase_uq.reference.running import MAX_STARTS

_BUSY = threading.Lock()
"""A worker process holds this while it runs a job."""
RESTART_DELAY = 0.2
"""Seconds to wait before a dead worker is replaced. If Ctrl-C killed it, the pool closes
meanwhile."""


class _Pool(ThreadPoolExecutor):
    """An executor whose threads each drive a process, so a job that kills one harms no other."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
        self._threads_each = max(1, usable_cores() // workers)
        self._closing = False
        for _ in range(workers):
            self._idle.put(self._new_process())

    def submit(self, task: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        """Schedule a task to run in one of the processes."""
        return super().submit(self._run, partial(task, *arguments, **options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the processes. Tasks that have not started are always cancelled."""
        self._closing = True
        super().shutdown(wait, cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().shutdown(wait)

    def _new_process(self) -> ProcessPoolExecutor:
        # They are spawned, because OpenMP does not survive a fork.
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, context, _set_up_worker, (self._threads_each,))

    def _run(self, task: Callable[[], Any]) -> Any:
        """Run a task in an idle process, and again in a new one whenever the process dies."""
        process = self._idle.get()
        try:
            for _ in range(MAX_STARTS):  # after that many deaths, a job records its failure
                with suppress(BrokenProcessPool):
                    return process.submit(_run_task, task).result()
                process.shutdown()
                time.sleep(RESTART_DELAY)
                if self._closing:
                    raise BrokenProcessPool("the run was interrupted")
                process = self._new_process()
            return process.submit(_run_task, task).result()
        finally:
            self._idle.put(process)


def process_pool(workers: int) -> Executor:
    """Return a pool whose workers share the cores, and do not stay behind if it is killed."""
    return _Pool(workers)


def usable_cores() -> int:
    """Return how many cores this process was given."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _set_up_worker(threads: int) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker without a traceback
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run_task(task: Callable[[], Any]) -> Any:
    with _BUSY:
        return task()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    with _BUSY:  # a running job is finished first, and its label kept for the resume
        os._exit(0)
