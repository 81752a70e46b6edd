"""Compiled sums over pairs of atoms that pass messages, and their derivatives.

    received[i, l″m″, c] = Σ_j Σ_paths R[path, c](|d|) Σ_mm′ C[m, m′, m″] sent[j, lm, c] Y_l′m′(d)

A path is one choice of the three orders l, l′ and l″. C are its coupling coefficients, R is its
radial function for the channel c, and Y is a solid harmonic of the pair vector d. As in
`moments.py`, each pair is listed once and serves both its atoms. The kernels share these arguments:

ends, vectors
    (P, 2) and (P, 3): the atoms i and j of each pair, and d in Å.
table, spacing
    (intervals, paths, blocks, 6, lanes): R as quintic pieces that are ``spacing`` Å long. The
    channels are divided into blocks, each of which fills the lanes of one SIMD value.
terms
    The non-zero C, as `Terms`.
harmonics
    (orders², 4, lanes): scratch space for `solid_harmonics`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ase_uq.gmp.moments import (
    HARMONIC_PARTS,
    QUINTIC_COEFFICIENTS,
    locate,
    radial_piece,
    solid_harmonics,
)
from ase_uq.gmp.simd import broadcast, lanes, load, scalar, store, sum_lanes
from ase_uq.runtime.compiling import in_place, inlined


class Terms(NamedTuple):
    """The T non-zero coupling coefficients of all paths."""

    starts: np.ndarray
    """(paths + 1,): the first term of each path, and then T."""
    rows: np.ndarray
    """(T, 3): the row lm of the value that is sent, of the harmonic, and of the result."""
    coefficients: np.ndarray
    """(T,), in the precision of the table."""
    signs: np.ndarray
    """(paths,): (-1)^l′, since the second atom of a pair sees the first along -d."""
    orders: int
    """The number of orders of the harmonics that the terms use."""

    def transposed(self) -> Terms:
        """Return the terms with which `send` carries derivatives back from receiver to sender."""
        signs = np.repeat(self.signs, np.diff(self.starts))
        rows = self.rows[:, ::-1].copy()
        return self._replace(rows=rows, coefficients=self.coefficients * signs)


@inlined
def _add(out: np.ndarray, offset: int, value: Any) -> None:
    store(out, offset, load(out, offset) + value)


@inlined
def _dot(first: np.ndarray, second: np.ndarray, pair: int) -> float:
    """Return the scalar product of one pair's rows in two arrays (P, 3)."""
    in_plane = first[pair, 0] * second[pair, 0] + first[pair, 1] * second[pair, 1]
    return in_plane + first[pair, 2] * second[pair, 2]


@in_place
def send(
    ends: np.ndarray,
    vectors: np.ndarray,
    table: np.ndarray,
    spacing: float,
    terms: Terms,
    shifts: np.ndarray | None,
    harmonics: np.ndarray,
    sent: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to ``out`` (N, rows, channels) what each atom receives of the values ``sent``.

    With ``shifts`` (P, 3) in Å, add instead its first-order change as each d moves by its shift.
    """
    intervals, paths, blocks, _, _ = table.shape
    step = lanes(table)
    channels = blocks * step
    for pair in range(len(ends)):
        lane = pair % step
        if lane == 0:  # the harmonics of the next ``step`` pairs are computed at once
            solid_harmonics(vectors, pair, terms.orders, harmonics, shifts is not None)
        interval, place, t_rate = locate(vectors, pair, spacing, intervals)
        t = broadcast(table, place)
        for block in range(blocks):
            from_i = ends[pair, 0] * sent.shape[1] * channels + block * step
            from_j = ends[pair, 1] * sent.shape[1] * channels + block * step
            to_i = ends[pair, 0] * out.shape[1] * channels + block * step
            to_j = ends[pair, 1] * out.shape[1] * channels + block * step
            for path in range(paths):
                radial, slope = radial_piece(table, (interval * paths + path) * blocks + block, t)
                sign = scalar(terms.signs, path)
                for term in range(scalar(terms.starts, path), scalar(terms.starts, path + 1)):
                    source = scalar(terms.rows, 3 * term) * channels
                    harmonic = scalar(terms.rows, 3 * term + 1) * HARMONIC_PARTS * step + lane
                    target = scalar(terms.rows, 3 * term + 2) * channels
                    coefficient = scalar(terms.coefficients, term)
                    value = coefficient * scalar(harmonics, harmonic)
                    if shifts is None:
                        factor = radial * value
                    else:
                        change = 0.0
                        for axis in range(3):
                            gradient = scalar(harmonics, harmonic + (axis + 1) * step)
                            change += shifts[pair, axis] * gradient
                        t_change = t_rate * _dot(vectors, shifts, pair)
                        factor = radial * (coefficient * change) + slope * (value * t_change)
                    _add(out, to_i + target, factor * load(sent, from_j + source))
                    _add(out, to_j + target, factor * sign * load(sent, from_i + source))


@inlined
def _path_sums(path: int, block: int, pair_data: Any) -> Any:
    """Return the derivative by one path's R, and that derivative's gradient through Y alone.

    The function that is differentiated is the sum of ``by_received`` times what is received.
    """
    terms, harmonics, lane, sent, by_received, i, j = pair_data
    step = lanes(sent)
    channels = sent.shape[2]
    from_i = i * sent.shape[1] * channels + block * step
    from_j = j * sent.shape[1] * channels + block * step
    to_i = i * by_received.shape[1] * channels + block * step
    to_j = j * by_received.shape[1] * channels + block * step
    sign = scalar(terms.signs, path)
    s = sx = sy = sz = broadcast(sent, 0.0)
    for term in range(scalar(terms.starts, path), scalar(terms.starts, path + 1)):
        source = scalar(terms.rows, 3 * term) * channels
        harmonic = scalar(terms.rows, 3 * term + 1) * HARMONIC_PARTS * step + lane
        target = scalar(terms.rows, 3 * term + 2) * channels
        towards_i = load(by_received, to_i + target) * load(sent, from_j + source)
        towards_j = load(by_received, to_j + target) * load(sent, from_i + source)
        weight = (towards_i + towards_j * sign) * scalar(terms.coefficients, term)
        s = s + weight * scalar(harmonics, harmonic)
        sx = sx + weight * scalar(harmonics, harmonic + step)
        sy = sy + weight * scalar(harmonics, harmonic + 2 * step)
        sz = sz + weight * scalar(harmonics, harmonic + 3 * step)
    return s, sx, sy, sz


@in_place
def pair_gradients(
    ends: np.ndarray,
    vectors: np.ndarray,
    table: np.ndarray,
    spacing: float,
    terms: Terms,
    harmonics: np.ndarray,
    sent: np.ndarray,
    by_received: np.ndarray,
    out: np.ndarray,
) -> None:
    """Turn ∂E/∂received into ∂E/∂d in ``out`` (P, 3), at constant values ``sent``."""
    intervals, paths, blocks, _, _ = table.shape
    for pair in range(len(ends)):
        lane = pair % lanes(table)
        if lane == 0:
            solid_harmonics(vectors, pair, terms.orders, harmonics, True)
        interval, place, t_rate = locate(vectors, pair, spacing, intervals)
        t = broadcast(table, place)
        pair_data = terms, harmonics, lane, sent, by_received, ends[pair, 0], ends[pair, 1]
        by_t = by_x = by_y = by_z = broadcast(table, 0.0)
        for block in range(blocks):
            for path in range(paths):
                radial, slope = radial_piece(table, (interval * paths + path) * blocks + block, t)
                s, sx, sy, sz = _path_sums(path, block, pair_data)
                by_t = by_t + s * slope
                by_x = by_x + sx * radial
                by_y = by_y + sy * radial
                by_z = by_z + sz * radial
        # The radial functions contribute along d, since ∂t/∂d = t_rate · d.
        along_d = by_t * t_rate
        out[pair, 0] = sum_lanes(by_x + along_d * vectors[pair, 0])
        out[pair, 1] = sum_lanes(by_y + along_d * vectors[pair, 1])
        out[pair, 2] = sum_lanes(by_z + along_d * vectors[pair, 2])


@in_place
def table_gradients(
    ends: np.ndarray,
    vectors: np.ndarray,
    spacing: float,
    terms: Terms,
    shifts: np.ndarray | None,
    harmonics: np.ndarray,
    sent: np.ndarray,
    by_received: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to ``out`` the derivative by the table of ``by_received`` times the result of `send`."""
    intervals, paths, blocks, _, _ = out.shape
    step = lanes(out)
    for pair in range(len(ends)):
        lane = pair % step
        if lane == 0:
            solid_harmonics(vectors, pair, terms.orders, harmonics, True)
        interval, place, t_rate = locate(vectors, pair, spacing, intervals)
        t = broadcast(out, place)
        pair_data = terms, harmonics, lane, sent, by_received, ends[pair, 0], ends[pair, 1]
        for block in range(blocks):
            for path in range(paths):
                s, sx, sy, sz = _path_sums(path, block, pair_data)
                if shifts is None:
                    by_value = s
                    by_slope = broadcast(out, 0.0)
                else:
                    by_value = sx * shifts[pair, 0] + sy * shifts[pair, 1] + sz * shifts[pair, 2]
                    by_slope = s * (t_rate * _dot(vectors, shifts, pair))
                piece = (interval * paths + path) * blocks + block
                # After n turns, ``by_value`` holds the derivative by the coefficient of tⁿ.
                for power in range(QUINTIC_COEFFICIENTS):
                    _add(out, (piece * QUINTIC_COEFFICIENTS + power) * step, by_value)
                    by_value = by_value * t + by_slope
                    by_slope = by_slope * t
