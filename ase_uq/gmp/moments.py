"""Compiled sums over pairs of atoms: the multipole moments M, and their derivatives.

    M[i, lm, σ] = Σ_j R[Z_j, l, σ](|d|) Y_lm(d),    d = r_j + T - r_i

R is the radial function of the neighbour's element Z_j for the order l and the probe width σ, Y_lm
is a solid harmonic, and T is a lattice translation. Each pair is listed once and serves both its
atoms, since Y_lm(-d) = (-1)^l Y_lm(d). These loops run over all pairs in every MD step, so they use
the SIMD values of `simd.py`, which address an array by its flat offset. Such a value holds several
numbers, its "lanes".

`moments` and `pair_gradients` are called from `expansion.py`, and share these arguments:

ends
    (P, 2): the atoms i and j of each pair.
vectors
    (P, 3): d in Å.
kinds
    (N,): each atom's row of the table.
table, spacing
    (kinds, intervals, orders, blocks, 6, lanes): R as quintic pieces that are ``spacing`` Å long.
    The widths σ are divided into blocks, each of which fills the lanes of one SIMD value.
harmonics
    (orders², 4, lanes): scratch space for `solid_harmonics`.

The moments have the shape (N, orders², blocks·lanes), and the precision of the table.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ase_uq.gmp.simd import broadcast, lanes, load, scalar, store, sum_lanes
from ase_uq.runtime.compiling import Kernel, in_place, inlined

QUINTIC_COEFFICIENTS = 6
HARMONIC_PARTS = 4
"""A solid harmonic is stored as its value and its derivatives by x, y and z."""
MAX_ORDER = 12
"""The highest multipole order l, up to which the recurrence below is tabulated."""

# Y[l + 1, m] = _FROM_LAST_ORDER[l, m] z Y[l, m] - _FROM_SECOND_LAST[l, m] r² Y[l - 1, m]
_L, _M = np.ogrid[:MAX_ORDER, :MAX_ORDER]
_NORMS = np.sqrt(np.maximum((_L + _M + 1) * (_L - _M + 1), 1))
_FROM_LAST_ORDER = (2 * _L + 1) / _NORMS
_FROM_SECOND_LAST = np.sqrt(np.maximum(_L**2 - _M**2, 0)) / _NORMS
_SHORTEST_DISTANCE = 1e-12
"""Å. It keeps 1/r finite for two atoms in the same place."""


@inlined
def _load_harmonic(harmonics: np.ndarray, row: int) -> Any:
    """Return one harmonic's value and its derivatives by x, y and z, with a pair in each lane."""
    step = lanes(harmonics)
    offset = row * HARMONIC_PARTS * step
    return (
        load(harmonics, offset),
        load(harmonics, offset + step),
        load(harmonics, offset + 2 * step),
        load(harmonics, offset + 3 * step),
    )


@inlined
def _store_harmonic(
    into: tuple[np.ndarray, bool], row: int, value: Any, dx: Any, dy: Any, dz: Any
) -> None:
    """Write one harmonic. ``into`` is the array, and whether the derivatives are wanted too."""
    harmonics, gradients = into
    step = lanes(harmonics)
    offset = row * HARMONIC_PARTS * step
    store(harmonics, offset, value)
    if gradients:
        store(harmonics, offset + step, dx)
        store(harmonics, offset + 2 * step, dy)
        store(harmonics, offset + 3 * step, dz)


@in_place
def solid_harmonics(
    vectors: np.ndarray, start: int, orders: int, out: np.ndarray, gradients: bool
) -> None:
    """Fill ``out`` (orders², 4, lanes) with Y_lm of the vectors from ``start`` on, one to a lane.

    These are the real regular solid harmonics in Racah's normalisation. Row l² is m = 0, and rows
    l² + 2m - 1 and l² + 2m are the cosine and sine parts. The second axis holds the value and, with
    ``gradients``, its derivatives by x, y and z.
    """
    # Row 0 briefly holds the vectors, to get their x, y and z into lanes. Spare lanes repeat the
    # last vector.
    for lane in range(lanes(out)):
        for axis in range(3):
            out[0, axis, lane] = vectors[min(start + lane, len(vectors) - 1), axis]
    x, y, z, _ = _load_harmonic(out, 0)
    into = (out, gradients)
    zero = broadcast(out, 0.0)
    unit = broadcast(out, 1.0)
    r2 = x * x + y * y + z * z
    _store_harmonic(into, 0, unit, zero, zero, zero)
    if orders > 1:
        _store_harmonic(into, 1, z, zero, zero, unit)
        _store_harmonic(into, 2, x, unit, zero, zero)
        _store_harmonic(into, 3, y, zero, unit, zero)
    for n in range(1, orders - 1):
        # Order n + 1 follows from the orders n and n - 1. These are the first rows of the three.
        below = (n - 1) * (n - 1)
        here = n * n
        above = (n + 1) * (n + 1)
        for k in range(2 * n + 1):
            a = _FROM_LAST_ORDER[n, (k + 1) // 2]
            b = _FROM_SECOND_LAST[n, (k + 1) // 2]
            p, px, py, pz = _load_harmonic(out, here + k)
            # Order n - 1 has no m = n. There b is 0, so any row that has been filled will do.
            q, qx, qy, qz = _load_harmonic(out, below + k)
            _store_harmonic(
                into,
                above + k,
                a * z * p - b * r2 * q,
                a * z * px - b * (r2 * qx + 2.0 * x * q),
                a * z * py - b * (r2 * qy + 2.0 * y * q),
                a * (z * pz + p) - b * (r2 * qz + 2.0 * z * q),
            )
        # The two rows with m = n + 1 are a (x + iy) (c + is), where c and s are those with m = n.
        c, cx, cy, _ = _load_harmonic(out, above - 2)
        s, sx, sy, _ = _load_harmonic(out, above - 1)
        a = math.sqrt((2 * n + 1) / (2 * n + 2))
        u = a * x
        v = a * y
        row = above + 2 * n + 1
        _store_harmonic(
            into, row, u * c - v * s, a * c + u * cx - v * sx, u * cy - v * sy - a * s, zero
        )
        _store_harmonic(
            into, row + 1, v * c + u * s, a * s + v * cx + u * sx, a * c + v * cy + u * sy, zero
        )


@inlined
def locate(vectors: np.ndarray, pair: int, spacing: float, intervals: int) -> Any:
    """Return the table's interval for a pair, its place t in it from 0 to 1, and (dt/dr) / r."""
    r = math.sqrt(vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2)
    place = r * (1 / spacing)
    interval = min(int(place), intervals - 1)
    return interval, place - interval, 1.0 / (spacing * max(r, _SHORTEST_DISTANCE))


@inlined
def radial_piece(table: np.ndarray, piece: int, t: Any) -> Any:
    """Return the value of one quintic piece at t, and its derivative by t, by Horner's rule."""
    step = lanes(table)
    offset = piece * QUINTIC_COEFFICIENTS * step
    slope = load(table, offset + 5 * step)
    value = slope * t + load(table, offset + 4 * step)
    for power in range(3, -1, -1):
        slope = slope * t + value
        value = value * t + load(table, offset + power * step)
    return value, slope


def _over_orders(one_order: Kernel) -> Kernel:
    """Turn a kernel for one order n into the loop ``state = one_order(n, state, pair_data)``.

    The loop takes the number of orders in place of n, and returns the last state. The first five
    orders are written out. The compiler then knows how many rows each has, which saves a tenth to a
    third of a pair's time.
    """

    def loop(orders: int, state: Any, pair_data: Any) -> Any:
        state = one_order(0, state, pair_data)
        if orders > 1:
            state = one_order(1, state, pair_data)
        if orders > 2:
            state = one_order(2, state, pair_data)
        if orders > 3:
            state = one_order(3, state, pair_data)
        if orders > 4:
            state = one_order(4, state, pair_data)
        for n in range(5, orders):
            state = one_order(n, state, pair_data)
        return state

    loop.__qualname__ = one_order.__qualname__ + "_loop"
    return inlined(loop)


@_over_orders
@inlined
def _add_moments(n: int, shift: Any, pair_data: Any) -> Any:
    """Add one pair's moments of order n to both its atoms, for one block of widths.

    ``shift`` is None, or the move (x, y, z) of the pair vector and the change of t that it causes.
    With a shift, the first-order change of the moments is added instead. In ``pair_data``, i and j
    are the offsets of the two atoms in ``out``, and ``lane`` is the pair's in ``harmonics``.
    """
    table, piece_i, piece_j, blocks, t, harmonics, lane, out, i, j = pair_data
    step = lanes(table)
    sign = 1.0 - 2.0 * (n % 2)  # (-1)^n, since j sees i along -d
    radial_j, slope_j = radial_piece(table, piece_j + n * blocks, t)
    radial_i = radial_j
    slope_i = slope_j
    if piece_i != piece_j:  # the atoms are of different elements
        radial_i, slope_i = radial_piece(table, piece_i + n * blocks, t)
    radial_i = radial_i * sign
    slope_i = slope_i * sign
    for row in range(n * n, (n + 1) * (n + 1)):
        offset = row * HARMONIC_PARTS * step + lane
        value = scalar(harmonics, offset)
        if shift is None:
            to_i = radial_j * value
            to_j = radial_i * value
        else:
            x, y, z, t_change = shift
            change = x * scalar(harmonics, offset + step) + y * scalar(harmonics, offset + 2 * step)
            change = change + z * scalar(harmonics, offset + 3 * step)
            value_times_t_change = t_change * value
            to_i = radial_j * change + slope_j * value_times_t_change
            to_j = radial_i * change + slope_i * value_times_t_change
        offset = row * blocks * step
        store(out, i + offset, load(out, i + offset) + to_i)
        store(out, j + offset, load(out, j + offset) + to_j)
    return shift


@_over_orders
@inlined
def _add_gradients(n: int, sums: Any, pair_data: Any) -> Any:
    """Add what one pair's moments of order n give to ∂E/∂d, for one block of widths.

    ``sums`` holds three components that come from the harmonics' gradient, and the derivative by t
    that comes from the radial function. ``use_i`` and ``use_j`` say which of the two atoms' moments
    hold this radial function, and i and j are their offsets in ``by_moment``.
    """
    table, piece, blocks, t, harmonics, lane, by_moment, i, j, use_i, use_j = pair_data
    step = lanes(table)
    sign = 1.0 - 2.0 * (n % 2)  # (-1)^n, since j sees i along -d
    # Sums start at -0.0, which the compiler may drop from an addition, unlike 0.0.
    s = sx = sy = sz = broadcast(table, -0.0)
    for row in range(n * n, (n + 1) * (n + 1)):
        offset = row * blocks * step
        weight = load(by_moment, i + offset) if use_i else broadcast(table, -0.0)
        if use_j:
            weight = weight + load(by_moment, j + offset) * broadcast(table, sign)
        offset = row * HARMONIC_PARTS * step + lane
        s = s + weight * scalar(harmonics, offset)
        sx = sx + weight * scalar(harmonics, offset + step)
        sy = sy + weight * scalar(harmonics, offset + 2 * step)
        sz = sz + weight * scalar(harmonics, offset + 3 * step)
    value, slope = radial_piece(table, piece + n * blocks, t)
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
    """Add the moments of all pairs to ``out``.

    With ``shifts`` (P, 3) in Å, add instead their first-order change as each d moves by its shift.
    """
    _, intervals, orders, blocks, _, _ = table.shape
    step = lanes(table)
    atom_size = orders * orders * blocks * step
    for pair in range(len(ends)):
        lane = pair % step
        if lane == 0:  # the harmonics of the next ``step`` pairs are computed at once
            solid_harmonics(vectors, pair, orders, harmonics, shifts is not None)
        i = ends[pair, 0]
        j = ends[pair, 1]
        interval, place, t_rate = locate(vectors, pair, spacing, intervals)
        t = broadcast(table, place)
        piece_i = (scalar(kinds, i) * intervals + interval) * orders * blocks
        piece_j = (scalar(kinds, j) * intervals + interval) * orders * blocks
        for block in range(blocks):
            targets = out, i * atom_size + block * step, j * atom_size + block * step
            pair_data = (
                table,
                piece_i + block,
                piece_j + block,
                blocks,
                t,
                harmonics,
                lane,
                *targets,
            )
            if shifts is None:
                _add_moments(orders, None, pair_data)
            else:
                x = shifts[pair, 0]
                y = shifts[pair, 1]
                z = shifts[pair, 2]
                along_d = vectors[pair, 0] * x + vectors[pair, 1] * y + vectors[pair, 2] * z
                t_change = t_rate * along_d
                shift = (
                    broadcast(table, x),
                    broadcast(table, y),
                    broadcast(table, z),
                    broadcast(table, t_change),
                )
                _add_moments(orders, shift, pair_data)


@in_place
def pair_gradients(
    ends: np.ndarray,
    vectors: np.ndarray,
    kinds: np.ndarray,
    table: np.ndarray,
    spacing: float,
    by_moment: np.ndarray,
    harmonics: np.ndarray,
    out: np.ndarray,
) -> None:
    """Turn ∂E/∂M, shaped like the moments, into ∂E/∂d in ``out`` (P, 3)."""
    _, intervals, orders, blocks, _, _ = table.shape
    step = lanes(table)
    atom_size = orders * orders * blocks * step
    for pair in range(len(ends)):
        lane = pair % step
        if lane == 0:  # the harmonics of the next ``step`` pairs are computed at once
            solid_harmonics(vectors, pair, orders, harmonics, True)
        i = ends[pair, 0]
        j = ends[pair, 1]
        interval, place, t_rate = locate(vectors, pair, spacing, intervals)
        t = broadcast(table, place)
        piece_i = (scalar(kinds, i) * intervals + interval) * orders * blocks
        piece_j = (scalar(kinds, j) * intervals + interval) * orders * blocks
        zero = broadcast(table, 0.0)
        sums = zero, zero, zero, zero
        for block in range(blocks):
            sources = by_moment, i * atom_size + block * step, j * atom_size + block * step
            shared = blocks, t, harmonics, lane, *sources
            if piece_i == piece_j:  # atoms of one element share their radial function
                sums = _add_gradients(orders, sums, (table, piece_j + block, *shared, True, True))
            else:
                sums = _add_gradients(orders, sums, (table, piece_j + block, *shared, True, False))
                sums = _add_gradients(orders, sums, (table, piece_i + block, *shared, False, True))
        # The radial functions contribute along d, since ∂t/∂d = t_rate · d.
        radial = sums[3] * broadcast(table, t_rate)
        out[pair, 0] = sum_lanes(sums[0] + radial * vectors[pair, 0])
        out[pair, 1] = sum_lanes(sums[1] + radial * vectors[pair, 1])
        out[pair, 2] = sum_lanes(sums[2] + radial * vectors[pair, 2])
