"""Compiled invariant products of one atom's moments M, channel by channel, and their derivatives.

This is the last step of the learned features in `learned.py`. A path is one invariant: a sum of
terms, each a coefficient times one, two or three entries a, b and c of M. `coupling_table` lists
the terms as ``(starts, factors, coefficients)``; here the factors are offsets into one atom's M.

For N atoms, the multipole moments M have the shape (N, orders², copies·channels), and features have
the shape (N, paths·channels). `products` and `product_gradients` are written for one path and one
SIMD value of channels. `_over_paths` wraps them in the loops over both, and so changes the
arguments that a caller gives.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.gmp.simd import broadcast, lanes, load, scalar, store
from ase_uq.runtime.compiling import Kernel, inlined


@inlined
def _load_factors(
    m: np.ndarray, m_offset: int, factors: np.ndarray, term: int, degree: int, absent: Any
) -> Any:
    """Return the three factors of a term. Beyond the first ``degree``, each is ``absent``."""
    # ``factors`` has three entries for each term, and is read by flat offset.
    a = load(m, m_offset + scalar(factors, 3 * term))
    b = load(m, m_offset + scalar(factors, 3 * term + 1)) if degree > 1 else absent
    c = load(m, m_offset + scalar(factors, 3 * term + 2)) if degree > 2 else absent
    return a, b, c


@inlined
def _add(out: np.ndarray, offset: int, value: Any) -> None:
    store(out, offset, load(out, offset) + value)


def _over_paths(one_path: Kernel) -> Kernel:
    """Turn a kernel for one path into a loop over all the paths and channels of one atom.

    The loop is called as ``loop(atom, m, feature_count, terms, arrays)``. It gives the kernel:

    - ``degree``, the path's number of factors, as a literal, so that each is compiled separately;
    - ``m``, and ``m_offset``, where these channels of the atom start in it;
    - ``feature``, the offset of the path's features for these channels;
    - ``span``, the start and the end of the path's terms in ``factors`` and ``coefficients``;
    - and then the items of the tuple ``arrays``.
    """

    def loop(atom: int, m: np.ndarray, feature_count: int, terms: Any, arrays: Any) -> None:
        starts, factors, coefficients = terms
        channels = feature_count // (len(starts) - 1)
        for channel in range(0, channels, lanes(m)):
            m_offset = atom * m.shape[1] * m.shape[2] + channel
            first_feature = atom * feature_count + channel
            for path in range(len(starts) - 1):
                span = scalar(starts, path), scalar(starts, path + 1)
                feature = first_feature + path * channels
                arguments = m, m_offset, feature, span, factors, coefficients, *arrays
                # An absent factor has a negative offset.
                if scalar(factors, 3 * span[0] + 2) >= 0:
                    one_path(3, *arguments)
                elif scalar(factors, 3 * span[0] + 1) >= 0:
                    one_path(2, *arguments)
                else:
                    one_path(1, *arguments)

    loop.__qualname__ = one_path.__qualname__ + "_loop"
    return inlined(loop)


@_over_paths
@inlined
def products(
    degree: int,
    m: np.ndarray,
    m_offset: int,
    feature: int,
    span: tuple[int, int],
    factors: np.ndarray,
    coefficients: np.ndarray,
    m_change: np.ndarray | None,
    out: np.ndarray,
) -> None:
    """Fill ``out`` with the features, or with their first-order change for an ``m_change``."""
    zero = broadcast(m, 0.0)
    value = zero
    for term in range(span[0], span[1]):
        a, b, c = _load_factors(m, m_offset, factors, term, degree, broadcast(m, 1.0))
        if m_change is None:
            value = value + (a * scalar(coefficients, term)) * (b * c)
        else:
            da, db, dc = _load_factors(m_change, m_offset, factors, term, degree, zero)
            value = value + (da * b * c + a * (db * c + b * dc)) * scalar(coefficients, term)
    store(out, feature, value)


@_over_paths
@inlined
def product_gradients(
    degree: int,
    m: np.ndarray,
    m_offset: int,
    feature: int,
    span: tuple[int, int],
    factors: np.ndarray,
    coefficients: np.ndarray,
    by_features: np.ndarray,
    by_feature_changes: np.ndarray | None,
    m_change: np.ndarray | None,
    out: np.ndarray,
    out_shift: int,
) -> None:
    """Add to ``out`` the derivative by M of the sum of ``by_features`` times the features.

    With an ``m_change``, the sum also holds ``by_feature_changes`` times the resulting change of
    the features, as training on forces needs. The derivative by an entry of M goes to that
    entry's offset plus ``out_shift``.
    """
    by_feature = load(by_features, feature)
    by_change = by_feature  # numba needs a value here even when it goes unused
    out_offset = m_offset + out_shift
    if by_feature_changes is not None:
        by_change = load(by_feature_changes, feature)
    for term in range(span[0], span[1]):
        a_offset = scalar(factors, 3 * term)
        b_offset = scalar(factors, 3 * term + 1)
        c_offset = scalar(factors, 3 * term + 2)
        a, b, c = _load_factors(m, m_offset, factors, term, degree, broadcast(m, 1.0))
        weight = by_feature * scalar(coefficients, term)
        by_a = weight * c * b
        by_b = weight * c * a
        by_c = weight * a * b
        if m_change is not None:
            da, db, dc = _load_factors(m_change, m_offset, factors, term, degree, broadcast(m, 0.0))
            weight = by_change * scalar(coefficients, term)
            by_a = by_a + weight * (db * c + b * dc)
            by_b = by_b + weight * (da * c + a * dc)
            by_c = by_c + weight * (da * b + a * db)
        _add(out, out_offset + a_offset, by_a)
        if degree > 1:
            _add(out, out_offset + b_offset, by_b)
        if degree > 2:
            _add(out, out_offset + c_offset, by_c)
