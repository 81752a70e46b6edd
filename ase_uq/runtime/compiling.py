"""numba's decorator, with the options that all kernels share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import njit

Kernel = Callable[..., Any]


def _decorator(**options: Any) -> Callable[[Kernel], Kernel]:
    def decorate(function: Kernel) -> Kernel:
        try:
            return njit(cache=True, error_model="numpy", **options)(function)
        except RuntimeError:  # neither the install folder nor the user's cache can be written
            return njit(error_model="numpy", **options)(function)

    return decorate


compiled = _decorator(nogil=True)
vectorised = _decorator(nogil=True, fastmath={"reassoc", "contract"})
"""Sums may be taken in any order. NaN and infinity keep their meaning."""
in_place = _decorator(nogil=True, _nrt=False)
"""For a kernel that makes no array. It is spared the counting of references, which is atomic."""
_INLINED: dict[str, Any] = {"error_model": "numpy", "forceinline": True, "_nrt": False}
inlined: Callable[[Kernel], Kernel] = njit(**_INLINED)
"""Kept only inside its callers. A cache of its own would name our types by module, and numba fails
on such a file from another version before it looks at its age."""
