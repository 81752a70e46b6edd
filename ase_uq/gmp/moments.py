"""Compiled sums over atom pairs: the multipole moments and their derivatives.

    M[i, lm, σ] = Σ_j R[Z_j, l, σ](|d|) Y_lm(d),    d = r_j + T - r_i

Each pair is listed once and serves both its atoms, since Y_lm(-d) = (-1)^l Y_lm(d). In every
kernel ``ends`` (P, 2) holds i and j, ``vectors`` (P, 3) holds d in Å, ``kinds`` (N,) picks each
atom's row of ``table``, and ``table`` (kinds, intervals, orders, blocks, 6, lanes) holds R as
quintic pieces of length ``spacing``. Moments are (N, orders², blocks·lanes), in its precision.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ase_uq.gmp.simd import filled, lanes, load, one, store, total
from ase_uq.runtime.compiling import Kernel, in_place, inlined

COEFFICIENTS = 6
MAX_ORDER = 12
_N, _M = np.ogrid[:MAX_ORDER, :MAX_ORDER]
_NORMS = np.sqrt(np.maximum((_N + _M + 1) * (_N - _M + 1), 1))
# Y[n + 1, m] = _FROM_HERE[n, m] z Y[n, m] - _FROM_BELOW[n, m] r² Y[n - 1, m]
_FROM_HERE = (2 * _N + 1) / _NORMS
_FROM_BELOW = np.sqrt(np.maximum(_N**2 - _M**2, 0)) / _NORMS


@inlined
def _get(harmonics: np.ndarray, row: int) -> Any:
    step = lanes(harmonics)
    at = row * 4 * step
    return (
        load(harmonics, at),
        load(harmonics, at + step),
        load(harmonics, at + 2 * step),
        load(harmonics, at + 3 * step),
    )


@inlined
def _put(into: tuple[np.ndarray, bool], row: int, value: Any, dx: Any, dy: Any, dz: Any) -> None:
    (harmonics, gradients) = into
    step = lanes(into[0])
    at = row * 4 * step
    store(harmonics, at, value)
    if gradients:
        store(harmonics, at + step, dx)
        store(harmonics, at + 2 * step, dy)
        store(harmonics, at + 3 * step, dz)


@in_place
def solid_harmonics(
    vectors: np.ndarray, start: int, orders: int, out: np.ndarray, gradients: bool
) -> None:
    """Fill ``out`` (orders², 4, lanes) with Y_lm and maybe its gradient, for pairs from ``start``.

    Real regular solid harmonics in Racah's normalisation. Row l² is m = 0, and rows l² + 2m - 1
    and l² + 2m are the cosine and sine parts.
    """
    for lane in range(lanes(out)):
        for axis in range(3):
            out[0, axis, lane] = vectors[min(start + lane, len(vectors) - 1), axis]
    (x, y, z, _) = _get(out, 0)
    into = (out, gradients)
    zero = filled(out, 0.0)
    unit = filled(out, 1.0)
    r2 = x * x + y * y + z * z
    _put(into, 0, unit, zero, zero, zero)
    if orders > 1:
        _put(into, 1, z, zero, zero, unit)
        _put(into, 2, x, unit, zero, zero)
        _put(into, 3, y, zero, unit, zero)
    for n in range(1, orders - 1):
        below = (n - 1) * (n - 1)
        here = n * n
        above = (n + 1) * (n + 1)
        for k in range(2 * n + 1):
            a = _FROM_HERE[n, (k + 1) // 2]
            b = _FROM_BELOW[n, (k + 1) // 2]
            p, px, py, pz = _get(out, here + k)
            q, qx, qy, qz = _get(out, below + k)  # at m = n, b is 0 and any filled row will do
            _put(
                into,
                above + k,
                a * z * p - b * r2 * q,
                a * z * px - b * (r2 * qx + 2.0 * x * q),
                a * z * py - b * (r2 * qy + 2.0 * y * q),
                a * (z * pz + p) - b * (r2 * qz + 2.0 * z * q),
            )
        c, cx, cy, _ = _get(out, above - 2)
        s, sx, sy, _ = _get(out, above - 1)
        a = math.sqrt((2 * n + 1) / (2 * n + 2))
        u = a * x
        v = a * y
        row = above + 2 * n + 1
        _put(into, row, u * c - v * s, a * c + u * cx - v * sx, u * cy - v * sy - a * s, zero)
        _put(into, row + 1, v * c + u * s, a * s + v * cx + u * sx, a * c + v * cy + u * sy, zero)


@inlined
def _locate(vectors: np.ndarray, pair: int, spacing: float, intervals: int) -> Any:
    """Return the pair's interval, its place t within it, and (dt/dr) / r."""
    r = math.sqrt(vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2)
    place = r * (1 / spacing)
    interval = min(int(place), intervals - 1)
    return interval, place - interval, 1.0 / (spacing * max(r, 1e-12))


@inlined
def _radial(table: np.ndarray, piece: int, t: Any) -> Any:
    """Return one quintic piece and its derivative at t."""
    step = lanes(table)
    at = piece * COEFFICIENTS * step
    slope = load(table, at + 5 * step)
    value = slope * t + load(table, at + 4 * step)
    for power in range(3, -1, -1):
        slope = slope * t + value
        value = value * t + load(table, at + power * step)
    return value, slope


def _over_orders(one_order: Kernel) -> Kernel:
    """Return the loop ``state = one_order(n, state, fixed)`` over the orders.

    The first five are written out. The compiler then knows how many rows each has, which
    saves a tenth to a third of a pair's time.
    """

    def loop(orders: int, state: Any, fixed: Any) -> Any:
        state = one_order(0, state, fixed)
        state = one_order(1, state, fixed) if orders > 1 else state
        state = one_order(2, state, fixed) if orders > 2 else state
        state = one_order(3, state, fixed) if orders > 3 else state
        state = one_order(4, state, fixed) if orders > 4 else state
        for n in range(5, orders):
            state = one_order(n, state, fixed)
        return state

    loop.__qualname__ = one_order.__qualname__ + "_loop"
    return inlined(loop)


@_over_orders
@inlined
def _add_moments(n: int, shift: Any, fixed: Any) -> Any:
    table, piece_i, piece_j, blocks, t, harmonics, lane, out, i, j = fixed
    step = lanes(table)
    sign = 1.0 - 2.0 * (n % 2)
    of_j, slope_j = of_i, slope_i = _radial(table, piece_j + n * blocks, t)
    if piece_i != piece_j:
        of_i, slope_i = _radial(table, piece_i + n * blocks, t)
    of_i = of_i * sign
    slope_i = slope_i * sign
    for row in range(n * n, (n + 1) * (n + 1)):
        at = row * 4 * step + lane
        value = one(harmonics, at)
        if shift is None:
            to_i = of_j * value
            to_j = of_i * value
        else:
            x, y, z, outward = shift
            change = x * one(harmonics, at + step) + y * one(harmonics, at + 2 * step)
            change = change + z * one(harmonics, at + 3 * step)
            value_rate = outward * value
            to_i = of_j * change + slope_j * value_rate
            to_j = of_i * change + slope_i * value_rate
        at = row * blocks * step
        store(out, i + at, load(out, i + at) + to_i)
        store(out, j + at, load(out, j + at) + to_j)
    return shift


@_over_orders
@inlined
def _add_gradients(n: int, sums: Any, fixed: Any) -> Any:
    table, piece, blocks, t, harmonics, lane, sensitivity, i, j, for_i, for_j = fixed
    step = lanes(table)
    sign = 1.0 - 2.0 * (n % 2)
    s = sx = sy = sz = filled(table, -0.0)
    for row in range(n * n, (n + 1) * (n + 1)):
        at = row * blocks * step
        by = load(sensitivity, i + at) if for_i else filled(table, -0.0)
        by = by + load(sensitivity, j + at) * filled(table, sign) if for_j else by
        at = row * 4 * step + lane
        s = s + by * one(harmonics, at)
        sx = sx + by * one(harmonics, at + step)
        sy = sy + by * one(harmonics, at + 2 * step)
        sz = sz + by * one(harmonics, at + 3 * step)
    value, slope = _radial(table, piece + n * blocks, t)
    return sums[0] + sx * value, sums[1] + sy * value, sums[2] + sz * value, sums[3] + s * slope


@in_place
def moments(
    ends: np.ndarray,
    vectors: np.ndarray,
    kinds: np.ndarray,
    table: np.ndarray,
    spacing: float,
    shifts: np.ndarray | None,
    harmonics: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the moments to ``out``, or with ``shifts`` (P, 3) their change as each d moves so.

    ``harmonics`` is scratch.
    """
    _, intervals, orders, blocks, _, _ = table.shape
    step = lanes(table)
    size = orders * orders * blocks * step
    for pair in range(len(ends)):
        lane = pair % step
        if lane == 0:
            solid_harmonics(vectors, pair, orders, harmonics, shifts is not None)
        i = ends[pair, 0]
        j = ends[pair, 1]
        interval, place, rate = _locate(vectors, pair, spacing, intervals)
        t = filled(table, place)
        piece_i = (one(kinds, i) * intervals + interval) * orders * blocks
        piece_j = (one(kinds, j) * intervals + interval) * orders * blocks
        for block in range(blocks):
            rows = out, i * size + block * step, j * size + block * step
            fixed = table, piece_i + block, piece_j + block, blocks, t, harmonics, lane, *rows
            if shifts is None:
                _add_moments(orders, None, fixed)
            else:
                x = shifts[pair, 0]
                y = shifts[pair, 1]
                z = shifts[pair, 2]
                along = rate * (vectors[pair, 0] * x + vectors[pair, 1] * y + vectors[pair, 2] * z)
                shift = filled(table, x), filled(table, y), filled(table, z), filled(table, along)
                _add_moments(orders, shift, fixed)


@in_place
def pair_gradients(
    ends: np.ndarray,
    vectors: np.ndarray,
    kinds: np.ndarray,
    table: np.ndarray,
    spacing: float,
    sensitivity: np.ndarray,
    harmonics: np.ndarray,
    out: np.ndarray,
) -> None:
    """Turn ∂E/∂M, shaped like the moments, into ∂E/∂d in ``out`` (P, 3)."""
    _, intervals, orders, blocks, _, _ = table.shape
    step = lanes(table)
    size = orders * orders * blocks * step
    for pair in range(len(ends)):
        lane = pair % step
        if lane == 0:
            solid_harmonics(vectors, pair, orders, harmonics, True)
        i = ends[pair, 0]
        j = ends[pair, 1]
        interval, place, rate = _locate(vectors, pair, spacing, intervals)
        t = filled(table, place)
        piece_i = (one(kinds, i) * intervals + interval) * orders * blocks
        piece_j = (one(kinds, j) * intervals + interval) * orders * blocks
        zero = filled(table, 0.0)
        sums = zero, zero, zero, zero
        for block in range(blocks):
            rows = sensitivity, i * size + block * step, j * size + block * step
            fixed = blocks, t, harmonics, lane, *rows
            if piece_i == piece_j:  # two atoms of one kind see each other alike
                sums = _add_gradients(orders, sums, (table, piece_j + block, *fixed, True, True))
            else:
                sums = _add_gradients(orders, sums, (table, piece_j + block, *fixed, True, False))
                sums = _add_gradients(orders, sums, (table, piece_i + block, *fixed, False, True))
        radial = sums[3] * filled(table, rate)
        out[pair, 0] = total(sums[0] + radial * vectors[pair, 0])
        out[pair, 1] = total(sums[1] + radial * vectors[pair, 1])
        out[pair, 2] = total(sums[2] + radial * vectors[pair, 2])
