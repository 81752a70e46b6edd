"""Features with learned radial functions, and with products of up to three moments.

    B[i, Z, lm, k] = Σ_j f_kl(r_ij; Z) Y_lm(d_ij)       over the neighbours j of element Z
    A[i, lm, c]    = Σ_Zk B[i, Z, lm, k] W[Z_i, Z, l, k, c]
    M[i, lm, p, c] = Σ_c′ A[i, lm, c′] U[l, c′, p, c]    a few mixed copies p

A feature is M itself for l = 0, or an invariant product of two or three of its copies, channel by
channel. Products of three describe four atoms at once, at no further work on the pairs. Only B
needs the pairs, and it does not depend on the weights W and U.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ase_uq.gmp.coupling import Path, coupling_table
from ase_uq.gmp.expansion import Expansion, Moments, RadialTable, aligned, zeros
from ase_uq.gmp.matrices import in_panels, multiply
from ase_uq.gmp.products import product_gradients, products
from ase_uq.gmp.simd import filled, lanes, load, one, store
from ase_uq.runtime.compiling import compiled
from ase_uq.structures.neighbors import Pairs

CHANNEL_BLOCK = 16
"""The counts of radial functions and of channels are multiples of this."""


class LearnedBasis:
    """``table`` holds the functions f. ``mixing`` is U, as (orders, channels, copies·channels).

    ``weights_of(central, neighbour)`` gives W for lists of atomic numbers, as
    (pairs, orders, functions, channels). ``sizes`` (paths,) multiply each path's features.
    """

    def __init__(
        self,
        table: RadialTable,
        weights_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
        mixing: np.ndarray,
        paths: Sequence[Path],
        sizes: np.ndarray,
    ) -> None:
        self.table = table
        self.weights_of = weights_of
        self.channels = mixing.shape[1]
        self.mixed_channels = mixing.shape[2]
        starts, factors, coefficients = coupling_table(paths, mixing.shape[2] // self.channels)
        coefficients = coefficients * np.repeat(sizes, np.diff(starts))
        self.terms = starts, factors * self.channels, coefficients.astype(table.dtype)
        self.reweigh(mixing)

    def reweigh(self, mixing: np.ndarray) -> None:
        """Take a new U, and forget the W that were computed."""
        self.mixing = self._both_ways(mixing[None])
        self._known: tuple[np.ndarray, np.ndarray, Any] = np.full(119, -1), np.empty(0, int), None

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Expansion:
        """Compute the features of atoms with these atomic numbers (N,) and these pairs."""
        places, elements, weights = self._known
        if places[numbers].min() < 0:
            places = np.full(119, -1)
            elements = np.union1d(elements, numbers)
            places[elements] = np.arange(len(elements))
            both = np.repeat(elements, len(elements)), np.tile(elements, len(elements))
            weights = self._both_ways(self.weights_of(*both))
            self._known = places, elements, weights
        ends, starts, owners, matrices = _slots(pairs.ends, places[numbers], len(elements))
        kinds, table = self.table.lookup(numbers)
        moments = Moments(Pairs(ends, pairs.vectors), kinds[owners], table, self.table.spacing)

        def invariants(atoms: slice) -> LearnedInvariants:
            own = starts[atoms.start : atoms.stop + 1]
            return LearnedInvariants(self, moments.values, own, matrices, weights, elements)

        return Expansion(pairs, moments, len(numbers), invariants)

    def _both_ways(self, matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dtype = self.table.dtype
        return in_panels(matrices, dtype), in_panels(matrices.swapaxes(2, 3), dtype)


class LearnedInvariants:
    """The `Invariants` of some atoms. A slot is one atom's B for one neighbouring element.

    ``starts`` holds each atom's first slot, and the end of the last. ``matrices`` picks each slot's
    W among the ``weights``, which are those of all ordered pairs of the ``elements``.
    """

    def __init__(
        self,
        basis: LearnedBasis,
        values: np.ndarray,
        starts: np.ndarray,
        matrices: np.ndarray,
        weights: tuple[np.ndarray, np.ndarray],
        elements: np.ndarray,
    ) -> None:
        self._basis = basis
        self._slots = (starts, matrices)
        self.elements = elements
        self._there, self._back = zip(weights, basis.mixing, strict=True)
        self._count = len(starts) - 1
        self._dtype = values.dtype
        self._forward, self.features = self._mixed(values, None)

    def pull(self, gradient: np.ndarray, by_moment: np.ndarray) -> None:
        self._gradient = np.ascontiguousarray(gradient, self._dtype)
        self._backward = self._pulled(self._gradient, None, None, by_moment)

    def push(self, changes: np.ndarray) -> np.ndarray:
        self._tangent, features = self._mixed(changes, self._forward[2])
        return features

    def weight_gradients(self, change: np.ndarray, pushed: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of a loss by W and by U, for all the atoms of an expansion.

        ``change`` (N, F) is its derivative by the features. With ``pushed``, the loss also holds
        the product of the gradient that was last pulled and the change that was last pushed.
        """
        more = (self._gradient, self._tangent[2]) if pushed else (None, None)
        both = [(self._forward, self._pulled(np.ascontiguousarray(change, self._dtype), *more))]
        both += [(self._tangent, self._backward)] if pushed else []
        by_w, by_u = (
            zeros((count, orders, inner, panels * step), self._dtype)
            for count, orders, panels, inner, step in (own.shape for own in self._there)
        )
        atoms = np.arange(self._count)
        (starts, matrices) = self._slots
        for (b, a, _), (by_a, by_m) in both:
            _add_outer(b, by_a, np.repeat(atoms, np.diff(starts)), matrices, by_w)
            _add_outer(a, by_m, atoms, 0 * atoms, by_u)
        return by_w, by_u[0]

    def _mixed(self, b: np.ndarray, around: np.ndarray | None) -> tuple[Any, np.ndarray]:
        basis = self._basis
        (a, m) = self._room(self._count, b.shape[1])
        features = aligned((self._count, (len(basis.terms[0]) - 1) * basis.channels), self._dtype)
        _forward(b, around, *self._slots, *self._there, basis.terms, a, m, features)
        return (b, a, m), features

    def _pulled(
        self,
        gradient: np.ndarray,
        earlier: np.ndarray | None,
        change: np.ndarray | None,
        by_b: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        b, _, m = self._forward
        # Where the moments are overwritten, no training step follows that would need the rest.
        by_a, by_m = self._room(1 if by_b is b else self._count, m.shape[1])
        own = *self._slots, *self._back, self._basis.terms
        _backward(m, gradient, earlier, change, *own, by_m, by_a, by_b)
        return by_a, by_m

    def _room(self, count: int, rows: int) -> list[np.ndarray]:
        """Return arrays in the shapes of A and M."""
        widths = self._basis.channels, self._basis.mixed_channels
        return [aligned((count, rows, width), self._dtype) for width in widths]


@compiled
def _forward(
    b: np.ndarray,
    around: np.ndarray | None,
    slots: np.ndarray,
    matrices: np.ndarray,
    w: np.ndarray,
    u: np.ndarray,
    terms: tuple[np.ndarray, ...],
    a: np.ndarray,
    m: np.ndarray,
    features: np.ndarray,
) -> None:
    """Fill A, M and the features from B. With the M ``around``, these are all first-order changes.

    Each atom goes all the way before the next, so that its numbers stay in the cache.
    """
    orders = w.shape[1]
    rows = a.shape[1]
    counts = 2 * np.arange(orders) + 1
    for atom in range(len(a)):
        if slots[atom] == slots[atom + 1]:
            a[atom] = 0
        for slot in range(slots[atom], slots[atom + 1]):
            which = matrices[slot] * orders
            add = slot > slots[atom]
            multiply(b, slot * rows, w, which, counts, a, atom * rows, add)
        multiply(a, atom * rows, u, np.int64(0), counts, m, atom * rows, np.bool_(False))
        if around is None:
            products(atom, m, features.shape[1], terms, (None, features))
        else:
            products(atom, around, features.shape[1], terms, (m, features))


@compiled
def _backward(
    m: np.ndarray,
    gradient: np.ndarray,
    earlier: np.ndarray | None,
    change: np.ndarray | None,
    slots: np.ndarray,
    matrices: np.ndarray,
    w: np.ndarray,
    u: np.ndarray,
    terms: tuple[np.ndarray, ...],
    by_m: np.ndarray,
    by_a: np.ndarray,
    by_b: np.ndarray | None,
) -> None:
    """Fill the derivatives by M, A and B of what `product_gradients` takes them of.

    If ``by_m`` and ``by_a`` have room for one atom only, all use that.
    """
    orders = w.shape[1]
    rows = m.shape[1]
    add = np.bool_(False)
    counts = 2 * np.arange(orders) + 1
    size = rows * m.shape[2]
    for atom in range(len(m)):
        row = atom % len(by_m)
        for at in range(row * size, (row + 1) * size, lanes(m)):
            store(by_m, at, filled(m, 0.0))
        arrays = gradient, earlier, change, by_m, (row - atom) * size
        product_gradients(atom, m, gradient.shape[1], terms, arrays)
        multiply(by_m, row * rows, u, np.int64(0), counts, by_a, row * rows, add)
        if by_b is not None:
            for slot in range(slots[atom], slots[atom + 1]):
                which = matrices[slot] * orders
                multiply(by_a, row * rows, w, which, counts, by_b, slot * rows, add)


@compiled
def _slots(ends: np.ndarray, kinds: np.ndarray, count: int) -> Any:
    """Return the pairs' slots (P, 2), each atom's first slot, and each slot's atom and matrix."""
    places = np.zeros((len(kinds), count), np.int32)
    for pair in range(len(ends)):
        i = ends[pair, 0]
        j = ends[pair, 1]
        places[i, kinds[j]] = places[j, kinds[i]] = 1
    used = places.sum()
    starts = np.zeros(len(kinds) + 1, np.int64)
    owners = np.empty(used, np.int64)
    matrices = np.empty(used, np.int64)
    used = 0
    for atom in range(len(kinds)):
        for kind in range(count):
            if places[atom, kind]:
                places[atom, kind] = used
                owners[used] = atom
                matrices[used] = kinds[atom] * count + kind
                used += 1
        starts[atom + 1] = used
    slots = np.empty_like(ends)
    for pair in range(len(ends)):
        i = ends[pair, 0]
        j = ends[pair, 1]
        slots[pair, 0] = places[i, kinds[j]]
        slots[pair, 1] = places[j, kinds[i]]
    return slots, starts, owners, matrices


@compiled
def _add_outer(
    values: np.ndarray,
    gradients: np.ndarray,
    targets: np.ndarray,
    which: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the derivative of ``values[item] @ matrices[which]``, order by order, by the matrices."""
    (_, orders, inner, outer) = out.shape
    step = lanes(out)
    for item in range(len(values)):
        for n in range(orders):
            for column in range(0, outer, step):
                for start in range(0, inner, 4):
                    to = ((which[item] * orders + n) * inner + start) * outer + column
                    s0 = load(out, to)
                    s1 = load(out, to + outer)
                    s2 = load(out, to + 2 * outer)
                    s3 = load(out, to + 3 * outer)
                    for row in range(n * n, (n + 1) * (n + 1)):
                        at = (item * orders * orders + row) * inner + start
                        own = load(
                            gradients, (targets[item] * orders * orders + row) * outer + column
                        )
                        s0 = s0 + own * one(values, at)
                        s1 = s1 + own * one(values, at + 1)
                        s2 = s2 + own * one(values, at + 2)
                        s3 = s3 + own * one(values, at + 3)
                    store(out, to, s0)
                    store(out, to + outer, s1)
                    store(out, to + 2 * outer, s2)
                    store(out, to + 3 * outer, s3)
