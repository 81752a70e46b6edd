"""Tabulated radial functions, and the features of a structure with their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from ase_uq.gmp import invariants, moments
from ase_uq.gmp.lanes import LANES
from ase_uq.neighbors import THREAD_PAIRS, Pairs
from ase_uq.threads import in_parts

THREAD_ATOMS = 256
_NO_SHIFTS = np.empty((0, 3))
# Chebyshev-Lobatto nodes include both ends, so neighbouring pieces meet.
_NODES = (1 - np.cos(np.linspace(0, np.pi, moments.COEFFICIENTS))) / 2


class Basis:
    """Radial functions as piecewise quintics, tabulated for each element when it is first met.

    ``radial(Z, r)`` gives (len(r), orders, widths). ``terms`` and ``rounding`` are those of
    `GMPDescriptor`. ``spacing`` is the longest piece in Å, and the error goes as its sixth power.
    With ``self_term``, an atom counts as its own neighbour at distance zero.
    """

    def __init__(
        self,
        radial: Callable[[int, np.ndarray], np.ndarray],
        cutoff: float,
        terms: np.ndarray,
        rounding: np.ndarray | None,
        *,
        spacing: float,
        self_term: bool = True,
    ) -> None:
        self.radial, self.terms, self.rounding, self.self_term = radial, terms, rounding, self_term
        self.intervals = math.ceil(cutoff / spacing)
        self.spacing = cutoff / self.intervals
        # One attribute, so that threads never see rows that belong to another table.
        self._tabulated = np.full(len(chemical_symbols), -1), np.empty(0)

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Expansion:
        """Compute the features of atoms with these atomic numbers (N,) and these pairs."""
        rows, table = self._tabulated
        if rows[numbers].min() < 0:
            new = np.unique(numbers[rows[numbers] < 0])
            pieces = np.array([self._tabulate(int(number)) for number in new])
            rows = rows.copy()
            rows[new] = len(table) + np.arange(len(new))
            table = np.ascontiguousarray(np.concatenate([table, pieces]) if len(table) else pieces)
            self._tabulated = rows, table
        return Expansion(self, pairs, rows[numbers], table)

    def _tabulate(self, number: int) -> np.ndarray:
        distances = (np.arange(self.intervals)[:, None] + _NODES) * self.spacing
        values = self.radial(number, distances.ravel())
        values = np.pad(values, [(0, 0), (0, 0), (0, -values.shape[2] % LANES)])
        values = values.reshape(*distances.shape, values.shape[1], -1, LANES)
        return np.linalg.inv(np.vander(_NODES, increasing=True)) @ np.moveaxis(values, 1, 3)


class Expansion:
    """The ``features`` (N, F) of a set of atoms, and products with their Jacobian.

    The Jacobian is never stored: each product is one more pass over the pairs.
    """

    def __init__(self, basis: Basis, pairs: Pairs, kinds: np.ndarray, table: np.ndarray) -> None:
        self.pairs, self._terms = pairs, basis.terms
        self._tables: Any = kinds, table, basis.spacing
        self.moments, *others = in_parts(
            lambda at: moments.moments(*pairs.part(at), *self._tables, _NO_SHIFTS),
            len(pairs.ends),
            least=THREAD_PAIRS,
        )
        self.features = np.empty((len(kinds), len(self._terms)))

        def finish(at: slice) -> None:
            own = self.moments[at]
            for other in others:
                own += other[at]
            if basis.self_term:
                own[:, 0] += table[kinds[at], 0, 0, :, 0].reshape(len(own), -1)
            invariants.invariants(own, self._terms, self.features[at])

        in_parts(finish, len(kinds), least=THREAD_ATOMS)
        self._slope = None
        if basis.rounding is not None:
            root = np.sqrt(self.features + basis.rounding**2)
            self.features = root - basis.rounding
            self._slope = np.divide(0.5, root, out=np.zeros_like(root), where=root > 0)

    def pair_gradients(self, gradient: np.ndarray) -> np.ndarray:
        """Turn ∂E/∂features (N, F) into ∂E/∂d for each pair vector d, shape (P, 3)."""
        gradient = gradient if self._slope is None else gradient * self._slope
        gradient, by_moment = np.ascontiguousarray(gradient, float), np.empty_like(self.moments)
        in_parts(
            lambda at: invariants.moment_gradients(
                self.moments[at], self._terms, gradient[at], by_moment[at]
            ),
            len(gradient),
            least=THREAD_ATOMS,
        )
        out = np.empty((len(self.pairs.ends), 3))
        in_parts(
            lambda at: moments.pair_gradients(
                *self.pairs.part(at), *self._tables, by_moment, out[at]
            ),
            len(out),
            least=THREAD_PAIRS,
        )
        return out

    def feature_changes(self, shifts: np.ndarray) -> np.ndarray:
        """Return the first-order change (N, F) of the features as pair vectors move by (P, 3)."""
        changes = moments.moments(*self.pairs, *self._tables, shifts)
        changes = invariants.invariant_changes(self.moments, self._terms, changes)
        return changes if self._slope is None else changes * self._slope
