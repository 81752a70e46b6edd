"""The decorators with which the package's numerical kernels are compiled by numba.

All use NumPy's error model, in which a division by zero gives infinity or NaN and raises nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import njit

Kernel = Callable[..., Any]
"""A function that numba compiles."""


def _caching_decorator(**options: Any) -> Callable[[Kernel], Kernel]:
    """Return a decorator that compiles with these options, and caches on disk where it can."""

    def decorate(function: Kernel) -> Kernel:
        try:
            return njit(cache=True, error_model="numpy", **options)(function)
        except RuntimeError:  # neither the install folder nor the user's cache can be written
            return njit(error_model="numpy", **options)(function)

    return decorate


compiled = _caching_decorator(nogil=True)
"""Compiles an ordinary kernel. It releases the GIL, so that several threads can run it."""

vectorised = _caching_decorator(nogil=True, fastmath={"reassoc", "contract"})
"""Also lets the compiler reorder sums and fuse multiply-adds, so that loops can use SIMD
instructions. NaN and infinity keep their meaning."""

in_place = _caching_decorator(nogil=True, _nrt=False)
"""Compiles a kernel that allocates no array, without numba's costly atomic reference counting."""

_INLINE_OPTIONS: dict[str, Any] = {"error_model": "numpy", "forceinline": True, "_nrt": False}
inlined: Callable[[Kernel], Kernel] = njit(**_INLINE_OPTIONS)
"""Compiles a small function into the kernels that call it. It is not cached separately: its cache
file would name this package's types by module, and numba fails on such a file from another version
before it checks whether the file is out of date."""
