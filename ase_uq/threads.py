"""Keep small matrix products on one thread, where they are fastest."""

from __future__ import annotations

import threading
from functools import cached_property
from typing import Any

from threadpoolctl import ThreadpoolController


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
