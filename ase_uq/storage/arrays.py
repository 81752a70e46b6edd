"""Helpers for the mappings from names to arrays that model files hold.

Each part of a model stores its arrays under a prefix, as in ``"scale/weights"``, and checks their
shapes when it reads them back.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

ELEMENTS = 119
"""The length of a table that is indexed by atomic number, from 0 to 118."""


class NamedArrays:
    """A base class for dataclasses whose fields are all arrays, so that they can be stored."""

    def arrays(self: Any) -> dict[str, np.ndarray]:
        """Return each field's array under the field's name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


def checked(
    arrays: Mapping[str, np.ndarray],
    name: str,
    shape: tuple[int | None, ...],
    kind: str = "f",
    *,
    finite: bool = True,
) -> np.ndarray:
    """Return ``arrays[name]``, or raise `ValueError` if it is not as expected.

    None in ``shape`` stands for any length. ``kind`` is a NumPy dtype kind, such as "f" or "i".
    With ``finite``, NaN and infinity are refused. The compiled kernels check no bounds, so nothing
    from a file may reach them unchecked.
    """
    values = arrays[name]
    lengths = zip(values.shape, shape, strict=False)
    if values.ndim != len(shape) or any(wanted not in (None, found) for found, wanted in lengths):
        raise ValueError(f"{name} has shape {values.shape}, not {shape}")
    if values.dtype.kind != kind or (finite and not np.isfinite(values).all()):
        raise ValueError(f"{name} holds the wrong kind of values")
    return values


def prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays with ``prefix/`` put before each name."""
    return {f"{prefix}/{name}": values for name, values in arrays.items()}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the arrays whose names begin with ``prefix/``, with that prefix removed."""
    start = f"{prefix}/"
    return {
        name.removeprefix(start): values
        for name, values in arrays.items()
        if name.startswith(start)
    }
