"""The local process pool behind ``ase-uq learn --workers``."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

_BUSY = threading.Lock()


class _Pool(ProcessPoolExecutor):
    def submit(self, task: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        return super().submit(_work, task, *arguments, **options)


def process_pool(workers: int) -> ProcessPoolExecutor:
    """Return a pool whose workers share the cores, and do not stay behind if it is killed.

    They are spawned, because OpenMP does not survive a fork.
    """
    threads = max(1, (os.cpu_count() or 1) // workers)
    return _Pool(workers, multiprocessing.get_context("spawn"), _start, (threads,))


def _start(threads: int) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker without a traceback
    threading.Thread(target=_follow_parent, daemon=True).start()


def _work(task: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with _BUSY:
        return task(*arguments, **options)


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    with _BUSY:  # a running job is finished first, and its label kept for the resume
        os._exit(0)
