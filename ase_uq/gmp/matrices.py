"""Compiled products with small matrices that are used again and again.

BLAS would lay such a matrix out afresh in each call, which takes as long as the product with the
few rows of one atom or one molecule.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.gmp.expansion import aligned
from ase_uq.gmp.simd import BYTES, filled, lanes, load, one, store
from ase_uq.runtime.compiling import in_place, inlined


def in_panels(matrices: np.ndarray, dtype: Any) -> np.ndarray:
    """Lay (..., inner, outer) out as (..., panels, inner, lanes), with columns of zeros to fill."""
    step = BYTES // np.dtype(dtype).itemsize
    (*stack, inner, outer) = matrices.shape
    if outer % step:
        matrices = np.concatenate([matrices, np.zeros((*stack, inner, -outer % step))], axis=-1)
    panels = matrices.reshape(*stack, inner, -1, step).swapaxes(-2, -3)
    out = aligned(panels.shape, dtype)
    out[:] = panels
    return out


@inlined
def _tile(
    rows: int,
    values: np.ndarray,
    at: int,
    matrices: np.ndarray,
    which: int,
    out: np.ndarray,
    to: int,
    add: bool,
) -> None:
    """``rows`` is a constant up to six, so that all sums stay in the 16 registers of AVX2."""
    step = lanes(out)
    panels = matrices.shape[-3]
    inner = matrices.shape[-2]
    across = values.shape[-1]
    down = out.shape[-1]
    at *= across
    for panel in range(panels):
        s0 = s1 = s2 = s3 = s4 = s5 = filled(out, 0.0)
        for k in range(inner):
            weights = load(matrices, ((which * panels + panel) * inner + k) * step)
            s0 = s0 + weights * one(values, at + k)
            s1 = s1 + weights * one(values, at + k + across) if rows > 1 else s1
            s2 = s2 + weights * one(values, at + k + 2 * across) if rows > 2 else s2
            s3 = s3 + weights * one(values, at + k + 3 * across) if rows > 3 else s3
            s4 = s4 + weights * one(values, at + k + 4 * across) if rows > 4 else s4
            s5 = s5 + weights * one(values, at + k + 5 * across) if rows > 5 else s5
        place = to * down + panel * step
        _put(out, place, s0, add, True)
        _put(out, place + down, s1, add, rows > 1)
        _put(out, place + 2 * down, s2, add, rows > 2)
        _put(out, place + 3 * down, s3, add, rows > 3)
        _put(out, place + 4 * down, s4, add, rows > 4)
        _put(out, place + 5 * down, s5, add, rows > 5)


@inlined
def _put(out: np.ndarray, place: int, value: Any, add: bool, wanted: bool) -> None:
    if wanted:
        store(out, place, load(out, place) + value if add else value)


@in_place
def multiply(
    values: np.ndarray,
    at: int,
    matrices: np.ndarray,
    which: int,
    counts: np.ndarray,
    out: np.ndarray,
    to: int,
    add: bool,
) -> None:
    """Multiply the rows of ``values`` from ``at``, and write or add them to ``out`` from ``to``.

    The first ``counts[0]`` rows take the matrix ``which`` of those `in_panels`, the next
    ``counts[1]`` take the one after it, and so on. Rows run through all axes but the last.
    """
    for index in range(len(counts)):
        left = counts[index]
        while left:
            rows = left if left <= 6 else 6 if left > 10 else (left + 1) // 2
            if rows == 6:
                _tile(6, values, at, matrices, which + index, out, to, add)
            elif rows == 5:
                _tile(5, values, at, matrices, which + index, out, to, add)
            elif rows == 4:
                _tile(4, values, at, matrices, which + index, out, to, add)
            elif rows == 3:
                _tile(3, values, at, matrices, which + index, out, to, add)
            else:
                rows = 1
                _tile(1, values, at, matrices, which + index, out, to, add)
            left = left - rows
            at = at + rows
            to = to + rows
