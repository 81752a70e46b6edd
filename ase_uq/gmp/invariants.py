"""Compiled rotational invariants of the multipole moments, and their derivatives.

These are the fixed features of `GMPDescriptor`. The moments M have the shape (N, orders², widths)
for N atoms, and order l has the rows from l² up to (l + 1)². Each row (l, a, b) of ``terms`` (F, 3)
defines one feature, Σ_m M[lm, a] M[lm, b], where a and b are two probe widths.

Indices are cast to ``np.uintp`` because numba then leaves out its test for negative ones.
"""

from __future__ import annotations

import numpy as np

from ase_uq.runtime.compiling import compiled

LINEAR = -1
"""In place of b, it marks a feature that is the monopole M[00, a] itself, and not a product."""


@compiled
def invariants(moments: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """Fill ``out`` (N, F) with the features of each atom."""
    for atom in range(len(moments)):
        atom_moments = moments[atom]
        for term in range(len(terms)):
            order = terms[term, 0]
            a = np.uintp(terms[term, 1])
            b = np.uintp(terms[term, 2])
            if terms[term, 2] == LINEAR:
                out[atom, term] = atom_moments[0, a]
                continue
            value = 0.0
            for row in range(order * order, (order + 1) * (order + 1)):
                value += atom_moments[np.uintp(row), a] * atom_moments[np.uintp(row), b]
            out[atom, term] = value


@compiled
def invariant_changes(moments: np.ndarray, terms: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Return the first-order change (N, F) of the features for these ``changes`` of the moments."""
    out = np.empty((len(moments), len(terms)))
    for atom in range(len(moments)):
        atom_moments = moments[atom]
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
                value += (
                    atom_moments[row, a] * change[row, b] + change[row, a] * atom_moments[row, b]
                )
            out[atom, term] = value
    return out


@compiled
def moment_gradients(
    moments: np.ndarray, terms: np.ndarray, gradient: np.ndarray, result: np.ndarray
) -> None:
    """Turn ∂E/∂features (N, F) into ∂E/∂M in ``result``, which may be the array ``moments``."""
    for atom in range(len(moments)):
        atom_moments = moments[atom].copy()  # the next lines may overwrite the original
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
                out[row, a] += weight * atom_moments[row, b]
                out[row, b] += weight * atom_moments[row, a]
