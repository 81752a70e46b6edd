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
from ase_uq.runtime.compiling import compiled, inlined

COEFFICIENTS = 6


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
def _put(harmonics: np.ndarray, row: int, value: Any, dx: Any, dy: Any, dz: Any) -> None:
    step = lanes(harmonics)
    at = row * 4 * step
    store(harmonics, at, value)
    store(harmonics, at + step, dx)
    store(harmonics, at + 2 * step, dy)
    store(harmonics, at + 3 * step, dz)


@compiled
def solid_harmonics(vectors: np.ndarray, start: int, orders: int, out: np.ndarray) -> None:
    """Fill ``out`` (orders², 4, lanes) with Y_lm and its gradient, for the pairs from ``start``.

    Real regular solid harmonics in Racah's normalisation. Row l² is m = 0, and rows l² + 2m - 1
    and l² + 2m are the cosine and sine parts.
    """
    for lane in range(lanes(out)):
        for axis in range(3):
            out[0, axis, lane] = vectors[min(start + lane, len(vectors) - 1), axis]
    x, y, z, _ = _get(out, 0)
    zero, unit, r2 = filled(out, 0.0), filled(out, 1.0), x * x + y * y + z * z
    _put(out, 0, unit, zero, zero, zero)
    if orders > 1:
        _put(out, 1, z, zero, zero, unit)
        _put(out, 2, x, unit, zero, zero)
        _put(out, 3, y, zero, unit, zero)
    for n in range(1, orders - 1):
        below, here, above = (n - 1) * (n - 1), n * n, (n + 1) * (n + 1)
        for k in range(2 * n + 1):
            m = (k + 1) // 2
            norm = 1.0 / math.sqrt((n + m + 1) * (n - m + 1))
            a, b = (2 * n + 1) * norm, math.sqrt((n + m) * (n - m)) * norm
            p, px, py, pz = _get(out, here + k)
            q, qx, qy, qz = _get(out, below + k)  # at m = n, b is 0 and any filled row will do
            _put(
                out,
                above + k,
                a * z * p - b * r2 * q,
                a * z * px - b * (r2 * qx + 2.0 * x * q),
                a * z * py - b * (r2 * qy + 2.0 * y * q),
                a * (z * pz + p) - b * (r2 * qz + 2.0 * z * q),
            )
        c, cx, cy, _ = _get(out, above - 2)
        s, sx, sy, _ = _get(out, above - 1)
        a = math.sqrt((2 * n + 1) / (2 * n + 2))
        u, v, row = a * x, a * y, above + 2 * n + 1
        _put(out, row, u * c - v * s, a * c + u * cx - v * sx, u * cy - v * sy - a * s, zero)
        _put(out, row + 1, v * c + u * s, a * s + v * cx + u * sx, a * c + v * cy + u * sy, zero)


@inlined
def _locate(vectors: np.ndarray, pair: int, spacing: float, intervals: int) -> Any:
    """Return the pair's interval, its place t within it, and (dt/dr) / r."""
    r = math.sqrt(vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2)
    interval = min(int(r / spacing), intervals - 1)
    return interval, r / spacing - interval, 1.0 / (spacing * max(r, 1e-12))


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


@compiled
def moments(
    ends: np.ndarray,
    vectors: np.ndarray,
    kinds: np.ndarray,
    table: np.ndarray,
    spacing: float,
    shifts: np.ndarray,
    harmonics: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the moments to ``out``, or with ``shifts`` (P, 3) their change as each d moves so.

    ``shifts`` of length zero asks for the moments themselves. ``harmonics`` is scratch.
    """
    _, intervals, orders, blocks, _, _ = table.shape
    step, tangent = lanes(table), len(shifts) > 0
    width = blocks * step
    for pair in range(len(ends)):
        lane = pair % step
        if lane == 0:
            solid_harmonics(vectors, pair, orders, harmonics)
        i, j = ends[pair, 0], ends[pair, 1]
        interval, place, rate = _locate(vectors, pair, spacing, intervals)
        t = sx = sy = sz = filled(table, place)
        if tangent:
            x, y, z = shifts[pair, 0], shifts[pair, 1], shifts[pair, 2]
            rate *= vectors[pair, 0] * x + vectors[pair, 1] * y + vectors[pair, 2] * z
            sx, sy, sz = filled(table, x), filled(table, y), filled(table, z)
        piece_i = (kinds[i] * intervals + interval) * orders * blocks
        piece_j = (kinds[j] * intervals + interval) * orders * blocks
        for n in range(orders):
            sign = 1.0 - 2.0 * (n % 2)
            for block in range(blocks):
                of_j, slope_j = _radial(table, piece_j + n * blocks + block, t)
                of_i, slope_i = _radial(table, piece_i + n * blocks + block, t)
                of_i, slope_i, slope_j = of_i * sign, slope_i * (sign * rate), slope_j * rate
                for row in range(n * n, (n + 1) * (n + 1)):
                    own = row * 4 * step + lane
                    value = one(harmonics, own)
                    if tangent:
                        change = sx * one(harmonics, own + step)
                        change = change + sy * one(harmonics, own + 2 * step)
                        change = change + sz * one(harmonics, own + 3 * step)
                        to_i = of_j * change + slope_j * value
                        to_j = of_i * change + slope_i * value
                    else:
                        to_i, to_j = of_j * value, of_i * value
                    at = (i * orders * orders + row) * width + block * step
                    store(out, at, load(out, at) + to_i)
                    at = (j * orders * orders + row) * width + block * step
                    store(out, at, load(out, at) + to_j)


@compiled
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
    width = blocks * step
    for pair in range(len(ends)):
        lane = pair % step
        if lane == 0:
            solid_harmonics(vectors, pair, orders, harmonics)
        i, j = ends[pair, 0], ends[pair, 1]
        interval, place, rate = _locate(vectors, pair, spacing, intervals)
        t = filled(table, place)
        piece_i = (kinds[i] * intervals + interval) * orders * blocks
        piece_j = (kinds[j] * intervals + interval) * orders * blocks
        gx = gy = gz = along = filled(table, 0.0)
        for n in range(orders):
            sign = 1.0 - 2.0 * (n % 2)
            for block in range(blocks):
                of_j, slope_j = _radial(table, piece_j + n * blocks + block, t)
                of_i, slope_i = _radial(table, piece_i + n * blocks + block, t)
                of_i, slope_i = of_i * sign, slope_i * sign
                for row in range(n * n, (n + 1) * (n + 1)):
                    at_i = load(sensitivity, (i * orders * orders + row) * width + block * step)
                    at_j = load(sensitivity, (j * orders * orders + row) * width + block * step)
                    angular, own = at_i * of_j + at_j * of_i, row * 4 * step + lane
                    along = along + (at_i * slope_j + at_j * slope_i) * one(harmonics, own)
                    gx = gx + angular * one(harmonics, own + step)
                    gy = gy + angular * one(harmonics, own + 2 * step)
                    gz = gz + angular * one(harmonics, own + 3 * step)
        radial = total(along) * rate
        out[pair, 0] = total(gx) + radial * vectors[pair, 0]
        out[pair, 1] = total(gy) + radial * vectors[pair, 1]
        out[pair, 2] = total(gz) + radial * vectors[pair, 2]
