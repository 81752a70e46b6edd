"""Named arrays, as model files hold them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

ELEMENTS = 119
"""The length of a table that is indexed by atomic number."""


class NamedArrays:
    """For a dataclass whose fields are all arrays."""

    def arrays(self: Any) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def checked(
    arrays: Mapping[str, np.ndarray],
    name: str,
    shape: tuple[int | None, ...],
    kind: str = "f",
    *,
    finite: bool = True,
) -> np.ndarray:
    """Return one array if it has this shape (None is any length) and NumPy dtype kind.

    The compiled kernels check no bounds, so nothing from a file may reach them unchecked.
    """
    values = arrays[name]
    lengths = zip(values.shape, shape, strict=False)
    if values.ndim != len(shape) or any(wanted not in (None, found) for found, wanted in lengths):
        raise ValueError(f"{name} has shape {values.shape}, not {shape}")
    if values.dtype.kind != kind or (finite and not np.isfinite(values).all()):
        raise ValueError(f"{name} holds the wrong kind of values")
    return values


def prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Put the arrays under ``prefix/``."""
    return {f"{prefix}/{name}": values for name, values in arrays.items()}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays under ``prefix/``, without it."""
    start = f"{prefix}/"
    return {name.removeprefix(start): v for name, v in arrays.items() if name.startswith(start)}
