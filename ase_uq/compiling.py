"""numba's decorator, with the options that all kernels share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

F = TypeVar("F", bound=Callable[..., Any])


def _decorator(**options: Any) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        try:
            kernel = njit(cache=True, error_model="numpy", **options)(function)
        except RuntimeError:  # neither the install folder nor the user's cache can be written
            kernel = njit(error_model="numpy", **options)(function)
        return cast(F, kernel)

    return decorate


compiled = _decorator(nogil=True)
vectorised = _decorator(nogil=True, fastmath={"reassoc", "contract"})
"""Sums may be taken in any order. NaN and infinity keep their meaning."""
inlined = _decorator(forceinline=True)
