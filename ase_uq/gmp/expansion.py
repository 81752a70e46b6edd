"""Tabulated radial functions, and the features of a structure with their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from ase.data import chemical_symbols

from ase_uq.gmp import invariants, moments
from ase_uq.gmp.simd import BYTES
from ase_uq.runtime.threads import in_parts
from ase_uq.structures.neighbors import THREAD_PAIRS, Pairs

BLOCK = 240
"""Atoms at a time."""
# Chebyshev-Lobatto nodes include both ends, so neighbouring pieces meet.
_NODES = (1 - np.cos(np.linspace(0, np.pi, moments.COEFFICIENTS))) / 2


def aligned(shape: tuple[int, ...], dtype: Any, make: Any = np.empty) -> np.ndarray:
    """Return an array that starts on a cache line, so that no SIMD value straddles two."""
    room = make(math.prod(shape) * np.dtype(dtype).itemsize + BYTES, np.uint8)
    return np.ndarray(shape, dtype, room, -room.__array_interface__["data"][0] % BYTES)


def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an `aligned` array of zeros."""
    return aligned(shape, dtype, np.zeros)


class RadialTable:
    """Radial functions as piecewise quintics, tabulated for each element when it is first met.

    ``radial(Z, r)`` gives (len(r), orders, widths). ``spacing`` is the longest piece in Å, and the
    error goes as its sixth power.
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
        # One attribute, so that threads never see rows that belong to another table.
        self._tabulated = np.full(len(chemical_symbols), -1), np.empty(0)

    def lookup(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row (N,) of each atomic number, and the table."""
        rows, table = self._tabulated
        if rows[numbers].min() < 0:
            new = np.unique(numbers[rows[numbers] < 0])
            pieces = [*table, *(self._tabulate(int(number)) for number in new)]
            rows = rows.copy()
            rows[new] = len(table) + np.arange(len(new))
            table = zeros((len(pieces), *pieces[0].shape), self.dtype)
            table[:] = pieces
            self._tabulated = rows, table
        return rows[numbers], table

    def _tabulate(self, number: int) -> np.ndarray:
        distances = (np.arange(self.intervals)[:, None] + _NODES) * self.spacing
        values = self.radial(number, distances.ravel())
        lanes = BYTES // self.dtype.itemsize
        values = np.pad(values, [(0, 0), (0, 0), (0, -values.shape[2] % lanes)])
        values = values.reshape(*distances.shape, values.shape[1], -1, lanes)
        return np.linalg.inv(np.vander(_NODES, increasing=True)) @ np.moveaxis(values, 1, 3)


class Moments:
    """The ``values`` (rows, orders², widths) that pairs add to the two rows in their ``ends``.

    ``kinds`` picks the radial functions with which each row's atom is seen from the other end.
    """

    def __init__(self, pairs: Pairs, kinds: np.ndarray, table: np.ndarray, spacing: float) -> None:
        self._pairs = pairs
        self._tables = (kinds, table, spacing)
        _, _, orders, blocks, _, lanes = table.shape
        self._shape = (len(kinds), orders**2, blocks * lanes)
        self._scratch = (orders**2, 4, lanes)
        self.dtype = table.dtype
        self.values = self.changes(None)

    def changes(self, shifts: np.ndarray | None) -> np.ndarray:
        """Return the first-order change of the values as the pair vectors move by (P, 3).

        None gives the values themselves.
        """

        def add(at: slice) -> np.ndarray:
            out = zeros(self._shape, self.dtype)
            scratch = np.empty(self._scratch, self.dtype)
            own = None if shifts is None else shifts[at]
            moments.moments(*self._pairs.part(at), *self._tables, own, scratch, out)
            return out

        whole, *others = in_parts(add, len(self._pairs.ends), least=THREAD_PAIRS)
        for other in others:
            whole += other
        return whole

    def pair_gradients(self, by_moment: np.ndarray) -> np.ndarray:
        """Turn ∂E/∂values into ∂E/∂d for each pair vector d, shape (P, 3)."""
        out = np.empty((len(self._pairs.ends), 3))

        def fill(at: slice) -> None:
            scratch = np.empty(self._scratch, self.dtype)
            moments.pair_gradients(
                *self._pairs.part(at), *self._tables, by_moment, scratch, out[at]
            )

        in_parts(fill, len(out), least=THREAD_PAIRS)
        return out


class Invariants(Protocol):
    """The features of some atoms as a function of their rows of the moments."""

    features: np.ndarray

    def pull(self, gradient: np.ndarray, by_moment: np.ndarray) -> None:
        """Turn ∂E/∂features into ∂E/∂moments, in these atoms' rows of ``by_moment``.

        That may be the array of the moments themselves.
        """

    def push(self, changes: np.ndarray) -> np.ndarray:
        """Return the first-order change of the features for a change of all moments."""


class Expansion:
    """The ``features`` (N, F) of a set of atoms, and products with their Jacobian.

    ``invariants(atoms)`` serves a slice of the ``count`` atoms. The Jacobian is never stored: each
    product is one more pass over the pairs.
    """

    def __init__(
        self, pairs: Pairs, moments: Moments, count: int, invariants: Callable[[slice], Invariants]
    ) -> None:
        self.pairs = pairs
        self.moments = moments
        self._count = count
        self._invariants = invariants

    @cached_property
    def whole(self) -> Any:
        """The `Invariants` of all atoms."""
        return self._invariants(slice(0, self._count))

    @property
    def features(self) -> np.ndarray:
        return self.whole.features

    def pair_gradients(self, gradient: np.ndarray) -> np.ndarray:
        """Turn ∂E/∂features (N, F) into ∂E/∂d for each pair vector d, shape (P, 3)."""
        by_moment = aligned(self.moments.values.shape, self.moments.dtype)
        self.whole.pull(gradient, by_moment)
        return self.moments.pair_gradients(by_moment)

    def feature_changes(self, shifts: np.ndarray) -> np.ndarray:
        """Return the first-order change (N, F) of the features as pair vectors move by (P, 3)."""
        return self.whole.push(self.moments.changes(shifts))

    def in_blocks(self, use: Callable[[slice, Invariants], None], whole: bool = False) -> None:
        """Hand over a block of atoms at a time, on several threads, unless they are wanted whole.

        Their features then never leave the cache.
        """
        block = self._count if whole else BLOCK

        def sweep(part: slice) -> None:
            for start in range(part.start, part.stop, block):
                rows = slice(start, min(start + block, part.stop))
                use(rows, self._invariants(rows))

        in_parts(sweep, self._count, least=block)

    def swept(self, respond: Callable[[slice, np.ndarray], np.ndarray], whole: bool) -> np.ndarray:
        """Return `pair_gradients` for the ∂E/∂features that ``respond(atoms, features)`` gives.

        The moments are overwritten on the way, so this is the last use of the expansion.
        """
        by_moment = self.moments.values
        self.in_blocks(lambda rows, own: own.pull(respond(rows, own.features), by_moment), whole)
        return self.moments.pair_gradients(by_moment)


class Basis:
    """Fixed GMP features. ``terms`` and ``rounding`` are those of `GMPDescriptor`.

    With ``self_term``, an atom counts as its own neighbour at distance zero.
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
        own = Moments(pairs, kinds, table, self.table.spacing)
        if self.self_term:
            own.values[:, 0] += table[kinds, 0, 0, :, 0].reshape(len(kinds), -1)
        return Expansion(pairs, own, len(numbers), lambda rows: _Fixed(self, own.values, rows))


class _Fixed:
    """The `Invariants` of a `Basis`."""

    def __init__(self, basis: Basis, values: np.ndarray, rows: slice) -> None:
        self._terms = basis.terms
        self._rounding = basis.rounding
        self._values = values[rows]
        self._rows = rows
        self.features = np.empty((len(self._values), len(self._terms)))
        invariants.invariants(self._values, self._terms, self.features)
        if self._rounding is not None:
            self.features = np.sqrt(self.features + self._rounding**2) - self._rounding

    def pull(self, gradient: np.ndarray, by_moment: np.ndarray) -> None:
        gradient = np.ascontiguousarray(self._through_root(gradient), float)
        invariants.moment_gradients(self._values, self._terms, gradient, by_moment[self._rows])

    def push(self, changes: np.ndarray) -> np.ndarray:
        own = invariants.invariant_changes(self._values, self._terms, changes[self._rows])
        return self._through_root(own)

    def _through_root(self, values: np.ndarray) -> np.ndarray:
        """Multiply by the slope of the norm form's square root."""
        if self._rounding is None:
            return values
        root = self.features + self._rounding
        return np.divide(values, 2 * root, out=np.zeros_like(root), where=root > 0)
