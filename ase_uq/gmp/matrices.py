"""Compiled products with small weight matrices that are used again and again.

BLAS would lay such a matrix out afresh in each call, which takes as long as the product with the
few rows of one atom or one molecule. Here `in_panels` lays it out once, and `multiply` uses that
layout. The learned features and the layers of the network both go this way. A SIMD value is a group
of numbers, its "lanes", that the CPU works on at once; see `simd.py`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.gmp.simd import aligned_array, broadcast, lane_count, lanes, load, scalar, store
from ase_uq.runtime.compiling import in_place, inlined


def in_panels(matrices: np.ndarray, dtype: Any) -> np.ndarray:
    """Cut matrices (..., inner, outer) into panels, each as many columns wide as a SIMD value.

    The result has the shape (..., panels, inner, lanes). Columns of zeros fill the last panel.
    """
    panel_width = lane_count(dtype)
    *stack, inner, outer = matrices.shape
    if outer % panel_width:
        padding = np.zeros((*stack, inner, -outer % panel_width))
        matrices = np.concatenate([matrices, padding], axis=-1)
    panels = matrices.reshape(*stack, inner, -1, panel_width).swapaxes(-2, -3)
    out = aligned_array(panels.shape, dtype)
    out[:] = panels
    return out


@inlined
def _multiply_tile(
    rows: int,
    values: np.ndarray,
    in_row: int,
    matrices: np.ndarray,
    matrix: int,
    out: np.ndarray,
    out_row: int,
    add: bool,
) -> None:
    """Multiply a tile of one to six ``rows`` by one matrix. The rest is as in `multiply`.

    ``rows`` must be a literal, so that the compiler drops the lines of absent rows. With at most
    six, all sums stay in the 16 registers of AVX2.
    """
    step = lanes(out)
    panels = matrices.shape[-3]
    inner = matrices.shape[-2]
    in_width = values.shape[-1]
    out_width = out.shape[-1]
    start = in_row * in_width
    for panel in range(panels):
        s0 = s1 = s2 = s3 = s4 = s5 = broadcast(out, 0.0)  # the sum of each row
        for k in range(inner):
            weights = load(matrices, ((matrix * panels + panel) * inner + k) * step)
            s0 = s0 + weights * scalar(values, start + k)
            if rows > 1:
                s1 = s1 + weights * scalar(values, start + k + in_width)
            if rows > 2:
                s2 = s2 + weights * scalar(values, start + k + 2 * in_width)
            if rows > 3:
                s3 = s3 + weights * scalar(values, start + k + 3 * in_width)
            if rows > 4:
                s4 = s4 + weights * scalar(values, start + k + 4 * in_width)
            if rows > 5:
                s5 = s5 + weights * scalar(values, start + k + 5 * in_width)
        target = out_row * out_width + panel * step
        _write_if(True, out, target, s0, add)
        _write_if(rows > 1, out, target + out_width, s1, add)
        _write_if(rows > 2, out, target + 2 * out_width, s2, add)
        _write_if(rows > 3, out, target + 3 * out_width, s3, add)
        _write_if(rows > 4, out, target + 4 * out_width, s4, add)
        _write_if(rows > 5, out, target + 5 * out_width, s5, add)


@inlined
def _write_if(wanted: bool, out: np.ndarray, offset: int, value: Any, add: bool) -> None:
    """If it is ``wanted``, write one SIMD value to ``out``, or ``add`` it to what is there."""
    if wanted:
        store(out, offset, load(out, offset) + value if add else value)


@in_place
def multiply(
    values: np.ndarray,
    in_row: int,
    matrices: np.ndarray,
    first_matrix: int,
    counts: np.ndarray,
    out: np.ndarray,
    out_row: int,
    add: bool,
) -> None:
    """Multiply successive rows of ``values`` by successive ``matrices`` from `in_panels`.

    Starting at ``in_row``, the first ``counts[0]`` rows take the matrix ``first_matrix``, the next
    ``counts[1]`` take the one after it, and so on. The products are written to ``out`` from
    ``out_row`` on, or with ``add`` are added to it. Rows are counted through all axes but the last.
    """
    for index in range(len(counts)):
        matrix = first_matrix + index
        remaining = counts[index]
        while remaining:
            if remaining <= 6:
                rows = remaining
            elif remaining > 10:
                rows = 6
            else:  # two tiles of about equal size, so that neither is very small
                rows = (remaining + 1) // 2
            if rows == 6:
                _multiply_tile(6, values, in_row, matrices, matrix, out, out_row, add)
            elif rows == 5:
                _multiply_tile(5, values, in_row, matrices, matrix, out, out_row, add)
            elif rows == 4:
                _multiply_tile(4, values, in_row, matrices, matrix, out, out_row, add)
            elif rows == 3:
                _multiply_tile(3, values, in_row, matrices, matrix, out, out_row, add)
            else:
                rows = 1
                _multiply_tile(1, values, in_row, matrices, matrix, out, out_row, add)
            remaining = remaining - rows
            in_row = in_row + rows
            out_row = out_row + rows
