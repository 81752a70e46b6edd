"""Compiled rotational invariants of the moments, and their derivatives.

A row (l, a, b) of ``terms`` stands for Σ_m M[lm, a] M[lm, b], or for M[00, a] itself when b is -1.
"""

from __future__ import annotations

import numpy as np

from ase_uq.runtime.compiling import compiled

LINEAR = -1


@compiled
def invariants(moments: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """Fill ``out`` (N, F) with the terms of each atom."""
    for atom in range(len(moments)):
        own = moments[atom]
        for term in range(len(terms)):
            order = terms[term, 0]
            a = np.uintp(terms[term, 1])
            b = np.uintp(terms[term, 2])
            if terms[term, 2] == LINEAR:
                out[atom, term] = own[0, a]
                continue
            value = 0.0
            for row in range(order * order, (order + 1) * (order + 1)):
                value += own[np.uintp(row), a] * own[np.uintp(row), b]
            out[atom, term] = value


@compiled
def invariant_changes(moments: np.ndarray, terms: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Return the first-order change (N, F) of the terms for a change of the moments."""
    out = np.empty((len(moments), len(terms)))
    for atom in range(len(moments)):
        own = moments[atom]
        change = changes[atom]
        for term in range(len(terms)):
            order = terms[term, 0]
            a = np.uintp(terms[term, 1])
            b = np.uintp(terms[term, 2])
            if terms[term, 2] == LINEAR:
                out[atom, term] = change[0, a]
                continue
            value = 0.0
            for index in range(order * order, (order + 1) * (order + 1)):
                row = np.uintp(index)
                value += own[row, a] * change[row, b] + change[row, a] * own[row, b]
            out[atom, term] = value
    return out


@compiled
def moment_gradients(
    moments: np.ndarray, terms: np.ndarray, gradient: np.ndarray, result: np.ndarray
) -> None:
    """Turn ∂E/∂term, shape (N, F), into ∂E/∂M in ``result``, which may be ``moments``."""
    for atom in range(len(moments)):
        own = moments[atom].copy()
        out = result[atom]
        out[:] = 0
        for term in range(len(terms)):
            order = terms[term, 0]
            a = np.uintp(terms[term, 1])
            b = np.uintp(terms[term, 2])
            weight = gradient[atom, term]
            if terms[term, 2] == LINEAR:
                out[0, a] += weight
                continue
            for index in range(order * order, (order + 1) * (order + 1)):
                row = np.uintp(index)
                out[row, a] += weight * own[row, b]
                out[row, b] += weight * own[row, a]
