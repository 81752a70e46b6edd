"""Evaluates the Gaussian multipole (GMP) features of a structure, and their derivatives.

The way from positions to features has three steps, and forces take the same way back:

1. A `RadialTable` holds the radial functions of each element as piecewise polynomials.
2. `Moments` sums radial functions times solid harmonics over each atom's neighbours.
3. An `Invariants` object multiplies the moments into features that no rotation changes.

An `Expansion` ties these together for one structure. `Basis` makes it for the fixed features of
`GMPDescriptor`, and `LearnedBasis` in `learned.py` for trainable ones. In the shapes, N counts
atoms, P pairs of atoms and F features. "Orders" are the angular orders l, and "widths" the radial
functions of one order. A SIMD value is a group of numbers, its "lanes", that the CPU works on at
once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from ase.data import chemical_symbols

from ase_uq.gmp import invariants, moments
from ase_uq.gmp.simd import aligned_array, aligned_zeros, lane_count
from ase_uq.runtime.threads import in_parts
from ase_uq.structures.neighbors import THREAD_PAIRS, Pairs

ATOMS_PER_BLOCK = 240
"""How many atoms' features are computed and used at once, so that they stay in the CPU's cache."""
_NODES = (1 - np.cos(np.linspace(0, np.pi, moments.QUINTIC_COEFFICIENTS))) / 2
"""The places from 0 to 1 at which a piece of a radial table equals the true function.

These Chebyshev-Lobatto nodes include both ends, so neighbouring pieces meet.
"""


class RadialTable:
    """Radial functions as piecewise quintics, tabulated for each element when it is first met.

    ``radial(Z, r)`` gives the functions of the element Z at the distances r in Å, with the shape
    (len(r), orders, widths). The table ends at ``cutoff`` in Å. ``spacing`` is the longest piece in
    Å, and the error of the table goes as its sixth power.
    """

    def __init__(
        self,
        radial: Callable[[int, np.ndarray], np.ndarray],
        cutoff: float,
        spacing: float,
        dtype: Any = np.float64,
    ) -> None:
        self.radial = radial
        self.dtype = np.dtype(dtype)
        self.intervals = math.ceil(cutoff / spacing)
        self.spacing = cutoff / self.intervals
        # The rows (-1 for an element not yet met) and the table are one attribute, so that a
        # thread never sees rows that belong to another table.
        self._rows_and_table = np.full(len(chemical_symbols), -1), np.empty(0)

    def lookup(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's row (N,) for each atomic number, and the table.

        Its shape is (elements, intervals, orders, blocks, 6, lanes). The widths are divided into
        blocks of one SIMD value each, and a quintic has 6 coefficients.
        """
        rows, table = self._rows_and_table
        if rows[numbers].min() < 0:
            new_elements = np.unique(numbers[rows[numbers] < 0])
            entries = [*table, *(self._tabulate(int(number)) for number in new_elements)]
            rows = rows.copy()
            rows[new_elements] = len(table) + np.arange(len(new_elements))
            table = aligned_zeros((len(entries), *entries[0].shape), self.dtype)
            table[:] = entries
            self._rows_and_table = rows, table
        return rows[numbers], table

    def _tabulate(self, number: int) -> np.ndarray:
        """Return one element's coefficients, shape (intervals, orders, blocks, 6, lanes)."""
        distances = (np.arange(self.intervals)[:, None] + _NODES) * self.spacing
        values = self.radial(number, distances.ravel())
        _, orders, widths = values.shape
        lanes = lane_count(self.dtype)
        values = np.pad(values, [(0, 0), (0, 0), (0, -widths % lanes)])
        values = values.reshape(*distances.shape, orders, -1, lanes)
        values_to_coefficients = np.linalg.inv(np.vander(_NODES, increasing=True))
        return values_to_coefficients @ np.moveaxis(values, 1, 3)


class Moments:
    """The multipole moments of each atom's neighbours, with their derivatives by pair vectors.

    ``values`` (rows, orders², widths) holds them, with the widths padded to whole SIMD values.
    Each pair adds to the two rows that its ``ends`` name; usually a row is an atom. ``kinds``
    (rows,) picks the entry of ``table`` for each row's element. Both come from
    `RadialTable.lookup`, and ``spacing`` is that table's, in Å.
    """

    def __init__(self, pairs: Pairs, kinds: np.ndarray, table: np.ndarray, spacing: float) -> None:
        self._pairs = pairs
        self._radial = (kinds, table, spacing)
        _, _, orders, blocks, _, lanes = table.shape
        self._shape = (len(kinds), orders**2, blocks * lanes)
        self._scratch_shape = (orders**2, moments.HARMONIC_PARTS, lanes)
        self.dtype = table.dtype
        self.values = self.changes(None)

    def changes(self, shifts: np.ndarray | None) -> np.ndarray:
        """Return the first-order change of the values as pair vectors move by (P, 3) in Å.

        With None for the shifts, return the values themselves.
        """

        def sum_over(part: slice) -> np.ndarray:
            out = aligned_zeros(self._shape, self.dtype)
            scratch = np.empty(self._scratch_shape, self.dtype)
            part_shifts = None if shifts is None else shifts[part]
            moments.moments(*self._pairs.part(part), *self._radial, part_shifts, scratch, out)
            return out

        # THREAD_PAIRS is the fewest pairs that are worth a thread.
        total, *other_sums = in_parts(sum_over, len(self._pairs.ends), least=THREAD_PAIRS)
        for partial_sum in other_sums:
            total += partial_sum
        return total

    def pair_gradients(self, by_moment: np.ndarray) -> np.ndarray:
        """Turn ∂E/∂values into ∂E/∂d for each pair vector d, shape (P, 3)."""
        out = np.empty((len(self._pairs.ends), 3))

        def fill(part: slice) -> None:
            scratch = np.empty(self._scratch_shape, self.dtype)
            moments.pair_gradients(
                *self._pairs.part(part), *self._radial, by_moment, scratch, out[part]
            )

        in_parts(fill, len(out), least=THREAD_PAIRS)
        return out


class Invariants(Protocol):
    """The ``features`` (atoms, F) of some atoms, as a differentiable function of their moments."""

    features: np.ndarray

    def backpropagate(self, gradient: np.ndarray, by_moment: np.ndarray) -> None:
        """Turn ∂E/∂features into ∂E/∂moments, and write it to these atoms' rows of ``by_moment``.

        ``by_moment`` may be the array that holds the moments themselves.
        """

    def feature_changes(self, moment_changes: np.ndarray) -> np.ndarray:
        """Return the first-order change of the features for a change of all atoms' moments."""


class Expansion:
    """The features of ``count`` atoms, and products with their Jacobian by the pair vectors.

    ``invariants(atoms)`` makes the `Invariants` of a slice of the atoms. The Jacobian is never
    stored: each product with it is one more pass over the pairs.
    """

    def __init__(
        self, pairs: Pairs, moments: Moments, count: int, invariants: Callable[[slice], Invariants]
    ) -> None:
        self.pairs = pairs
        self.moments = moments
        self._count = count
        self._invariants_of = invariants

    @cached_property
    def whole(self) -> Any:
        """The `Invariants` of all atoms at once."""
        return self._invariants_of(slice(0, self._count))

    @property
    def features(self) -> np.ndarray:
        """The features of all atoms, shape (N, F)."""
        return self.whole.features

    def pair_gradients(self, gradient: np.ndarray) -> np.ndarray:
        """Turn ∂E/∂features (N, F) into ∂E/∂d for each pair vector d, shape (P, 3)."""
        by_moment = aligned_array(self.moments.values.shape, self.moments.dtype)
        self.whole.backpropagate(gradient, by_moment)
        return self.through_pairs(by_moment)

    def through_pairs(self, by_moment: np.ndarray) -> np.ndarray:
        """Take the last step of the way back, from ∂E/∂moments to ∂E/∂d (P, 3)."""
        return self.moments.pair_gradients(by_moment)

    def feature_changes(self, shifts: np.ndarray) -> np.ndarray:
        """Return the first-order change (N, F) of the features as pair vectors move by (P, 3)."""
        return self.whole.feature_changes(self.moments.changes(shifts))

    def in_blocks(self, use: Callable[[slice, Invariants], None], whole: bool = False) -> None:
        """Call ``use(atoms, invariants)`` for each block of atoms, on several threads.

        A block's features never leave the CPU's cache. With ``whole``, all atoms are one block.
        """
        block_size = self._count if whole else ATOMS_PER_BLOCK

        def use_blocks_of(part: slice) -> None:
            for start in range(part.start, part.stop, block_size):
                atoms = slice(start, min(start + block_size, part.stop))
                use(atoms, self._invariants_of(atoms))

        in_parts(use_blocks_of, self._count, least=block_size)

    def pair_gradients_in_blocks(
        self, respond: Callable[[slice, np.ndarray], np.ndarray], whole: bool
    ) -> np.ndarray:
        """Return ∂E/∂d (P, 3) as `pair_gradients` does, but working through the atoms `in_blocks`.

        ``respond(atoms, features)`` must return ∂E/∂features for one block. The moments are
        overwritten on the way, so the expansion cannot be used afterwards.
        """
        by_moment = self.moments.values

        def backpropagate(atoms: slice, block: Invariants) -> None:
            block.backpropagate(respond(atoms, block.features), by_moment)

        self.in_blocks(backpropagate, whole)
        return self.through_pairs(by_moment)


class Basis:
    """Makes the `Expansion` of any structure in fixed GMP features.

    ``terms`` says which moments each feature multiplies, and ``rounding`` is the ε that turns such
    a product Q into sqrt(Q + ε²) - ε (the "norm" form), or None to keep Q. Both are as in
    `GMPDescriptor`. With ``self_term``, an atom counts as a neighbour of itself at distance zero.
    """

    def __init__(
        self,
        table: RadialTable,
        terms: np.ndarray,
        rounding: np.ndarray | None,
        self_term: bool = True,
    ) -> None:
        self.table = table
        self.terms = terms
        self.rounding = rounding
        self.self_term = self_term

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Expansion:
        """Compute the features of atoms with these atomic numbers (N,) and these pairs."""
        kinds, table = self.table.lookup(numbers)
        atom_moments = Moments(pairs, kinds, table, self.table.spacing)
        if self.self_term:
            # Only order 0 is left at r = 0, where its value is the first piece's constant term.
            atom_moments.values[:, 0] += table[kinds, 0, 0, :, 0].reshape(len(kinds), -1)

        def invariants_of(atoms: slice) -> Invariants:
            return _FixedInvariants(self, atom_moments.values, atoms)

        return Expansion(pairs, atom_moments, len(numbers), invariants_of)


class _FixedInvariants:
    """The `Invariants` of a `Basis`: products Q of two moments, or sqrt(Q + ε²) - ε of them."""

    def __init__(self, basis: Basis, all_moments: np.ndarray, atoms: slice) -> None:
        self._terms = basis.terms
        self._rounding = basis.rounding
        self._moments = all_moments[atoms]
        self._atoms = atoms
        self.features = np.empty((len(self._moments), len(self._terms)))
        invariants.invariants(self._moments, self._terms, self.features)
        if self._rounding is not None:
            self.features = np.sqrt(self.features + self._rounding**2) - self._rounding

    def backpropagate(self, gradient: np.ndarray, by_moment: np.ndarray) -> None:
        by_term = np.ascontiguousarray(self._times_slope_of_root(gradient), float)
        invariants.moment_gradients(self._moments, self._terms, by_term, by_moment[self._atoms])

    def feature_changes(self, moment_changes: np.ndarray) -> np.ndarray:
        term_changes = invariants.invariant_changes(
            self._moments, self._terms, moment_changes[self._atoms]
        )
        return self._times_slope_of_root(term_changes)

    def _times_slope_of_root(self, values: np.ndarray) -> np.ndarray:
        """Apply the chain rule for the norm form's square root. At its cusp the slope is 0."""
        if self._rounding is None:
            return values
        root = self.features + self._rounding
        return np.divide(values, 2 * root, out=np.zeros_like(root), where=root > 0)
