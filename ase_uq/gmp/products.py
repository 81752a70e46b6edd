"""Compiled invariant products of one atom's mixed moments M, channel by channel.

``starts``, ``factors`` and ``coefficients`` are those of `coupling_table`, with the factors as
offsets into the atom's M. Features are (N, paths·channels).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.gmp.simd import filled, lanes, load, one, store
from ase_uq.runtime.compiling import Kernel, inlined


@inlined
def _values(m: np.ndarray, at: int, factors: np.ndarray, term: int, count: int, absent: Any) -> Any:
    a = load(m, at + one(factors, 3 * term))
    b = load(m, at + one(factors, 3 * term + 1)) if count > 1 else absent
    return a, b, load(m, at + one(factors, 3 * term + 2)) if count > 2 else absent


@inlined
def _add(out: np.ndarray, at: int, value: Any) -> None:
    store(out, at, load(out, at) + value)


def _over_paths(one_path: Kernel) -> Kernel:
    """Return the loop over an atom's paths, each compiled for its own number of factors."""

    def loop(atom: int, m: np.ndarray, width: int, terms: Any, arrays: Any) -> None:
        starts, factors, coefficients = terms
        channels = width // (len(starts) - 1)
        for channel in range(0, channels, lanes(m)):
            at = atom * m.shape[1] * m.shape[2] + channel
            feature = atom * width + channel
            for path in range(len(starts) - 1):
                span = one(starts, path), one(starts, path + 1)
                own = m, at, feature + path * channels, span, factors, coefficients, *arrays
                if one(factors, 3 * span[0] + 2) >= 0:
                    one_path(3, *own)
                elif one(factors, 3 * span[0] + 1) >= 0:
                    one_path(2, *own)
                else:
                    one_path(1, *own)

    loop.__qualname__ = one_path.__qualname__ + "_loop"
    return inlined(loop)


@_over_paths
@inlined
def products(
    count: int,
    m: np.ndarray,
    at: int,
    feature: int,
    span: tuple[int, int],
    factors: np.ndarray,
    coefficients: np.ndarray,
    change: np.ndarray | None,
    out: np.ndarray,
) -> None:
    """Fill ``out`` with the features, or with their change if M has one."""
    value = zero = filled(m, 0.0)
    for term in range(span[0], span[1]):
        a, b, c = _values(m, at, factors, term, count, filled(m, 1.0))
        if change is None:
            value = value + (a * one(coefficients, term)) * (b * c)
        else:
            da, db, dc = _values(change, at, factors, term, count, zero)
            value = value + (da * b * c + a * (db * c + b * dc)) * one(coefficients, term)
    store(out, feature, value)


@_over_paths
@inlined
def product_gradients(
    count: int,
    m: np.ndarray,
    at: int,
    feature: int,
    span: tuple[int, int],
    factors: np.ndarray,
    coefficients: np.ndarray,
    gradient: np.ndarray,
    earlier: np.ndarray | None,
    change: np.ndarray | None,
    out: np.ndarray,
    shift: int,
) -> None:
    """Add to ``out``, ``shift`` places from where M has them, the derivatives by M.

    They are of ``gradient`` times the features and, if M has a ``change``, of ``earlier`` times the
    features' change.
    """
    g = h = load(gradient, feature)
    to = at + shift
    if earlier is not None:
        h = load(earlier, feature)
    for term in range(span[0], span[1]):
        p = one(factors, 3 * term)
        q = one(factors, 3 * term + 1)
        r = one(factors, 3 * term + 2)
        a, b, c = _values(m, at, factors, term, count, filled(m, 1.0))
        own = g * one(coefficients, term)
        to_a = own * c * b
        to_b = own * c * a
        to_c = own * a * b
        if change is not None:
            da, db, dc = _values(change, at, factors, term, count, filled(m, 0.0))
            own = h * one(coefficients, term)
            to_a = to_a + own * (db * c + b * dc)
            to_b = to_b + own * (da * c + a * dc)
            to_c = to_c + own * (da * b + a * db)
        _add(out, to + p, to_a)
        if count > 1:
            _add(out, to + q, to_b)
        if count > 2:
            _add(out, to + r, to_c)
