"""Tabulated radial functions, and the features of a structure with their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from ase.data import chemical_symbols

from ase_uq.gmp import invariants, moments
from ase_uq.gmp.simd import LANES
from ase_uq.runtime.threads import in_parts
from ase_uq.structures.neighbors import THREAD_PAIRS, Pairs

BLOCK = 384
"""Atoms at a time."""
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
        self.pairs, self._terms, self._rounding = pairs, basis.terms, basis.rounding
        self._tables = kinds, table, basis.spacing
        self.moments, *others = in_parts(
            lambda at: moments.moments(*pairs.part(at), *self._tables, _NO_SHIFTS),
            len(pairs.ends),
            least=THREAD_PAIRS,
        )
        for other in others:
            self.moments += other
        if basis.self_term:
            self.moments[:, 0] += table[kinds, 0, 0, :, 0].reshape(len(kinds), -1)

    @cached_property
    def features(self) -> np.ndarray:
        parts = in_parts(self._features_of, len(self.moments), least=BLOCK)
        return np.concatenate(parts) if parts[1:] else parts[0]

    def pair_gradients(self, gradient: np.ndarray) -> np.ndarray:
        """Turn ∂E/∂features (N, F) into ∂E/∂d for each pair vector d, shape (P, 3)."""
        by_moment = np.empty_like(self.moments)
        self._to_moments(slice(None), self.features, gradient, by_moment)
        return self._to_pairs(by_moment)

    def swept(self, respond: Callable[[slice, np.ndarray], np.ndarray], whole: bool) -> np.ndarray:
        """Return `pair_gradients` for the ∂E/∂features that ``respond(atoms, features)`` gives.

        Unless it wants them ``whole``, it gets a block of atoms at a time, on several threads.
        Their features then never leave the cache.
        """
        by_moment, count = np.empty_like(self.moments), len(self.moments)
        block = count if whole else BLOCK

        def sweep(part: slice) -> None:
            for start in range(part.start, part.stop, block):
                rows = slice(start, min(start + block, part.stop))
                features = self._features_of(rows)
                self._to_moments(rows, features, respond(rows, features), by_moment)

        in_parts(sweep, count, least=block)
        return self._to_pairs(by_moment)

    def _features_of(self, rows: slice) -> np.ndarray:
        features = np.empty((len(self.moments[rows]), len(self._terms)))
        invariants.invariants(self.moments[rows], self._terms, features)
        rounding = self._rounding
        return features if rounding is None else np.sqrt(features + rounding**2) - rounding

    def _through_root(self, features: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Multiply by the slope of the norm form's square root."""
        if self._rounding is None:
            return values
        root = features + self._rounding
        return np.divide(values, 2 * root, out=np.zeros_like(root), where=root > 0)

    def _to_moments(
        self, rows: slice, features: np.ndarray, gradient: np.ndarray, out: np.ndarray
    ) -> None:
        gradient = np.ascontiguousarray(self._through_root(features, gradient), float)
        invariants.moment_gradients(self.moments[rows], self._terms, gradient, out[rows])

    def _to_pairs(self, by_moment: np.ndarray) -> np.ndarray:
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
        return self._through_root(self.features, changes)
