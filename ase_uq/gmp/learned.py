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
from ase_uq.gmp.expansion import Expansion, Moments, RadialTable, zeros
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
        self.table, self.weights_of, self.channels = table, weights_of, mixing.shape[1]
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
            places, elements = np.full(119, -1), np.union1d(elements, numbers)
            places[elements] = np.arange(len(elements))
            central, neighbour = (
                np.repeat(elements, len(elements)),
                np.tile(elements, len(elements)),
            )
            weights = self._both_ways(self.weights_of(central, neighbour))
            self._known = places, elements, weights
        ends, starts, owners, matrices = _slots(pairs.ends, places[numbers], len(elements))
        kinds, table = self.table.lookup(numbers)
        moments = Moments(Pairs(ends, pairs.vectors), kinds[owners], table, self.table.spacing)

        def invariants(atoms: slice) -> LearnedInvariants:
            slots = slice(starts[atoms.start], starts[atoms.stop])
            place = owners[slots] - atoms.start, matrices[slots]
            count = atoms.stop - atoms.start
            return LearnedInvariants(self, moments.values, slots, place, count, weights, elements)

        return Expansion(pairs, moments, len(numbers), invariants)

    def _both_ways(self, matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        plain, turned = matrices, matrices.swapaxes(2, 3)
        both = zeros(plain.shape, self.table.dtype), zeros(turned.shape, self.table.dtype)
        both[0][:], both[1][:] = plain, turned
        return both


class LearnedInvariants:
    """The `Invariants` of ``count`` atoms. A slot is one atom's B for one neighbouring element.

    ``place`` holds each slot's atom, and its matrix among the ``weights``, which are those of all
    ordered pairs of the ``elements``.
    """

    def __init__(
        self,
        basis: LearnedBasis,
        values: np.ndarray,
        slots: slice,
        place: tuple[np.ndarray, np.ndarray],
        count: int,
        weights: tuple[np.ndarray, np.ndarray],
        elements: np.ndarray,
    ) -> None:
        self._terms, self._mixing, self._weights = basis.terms, basis.mixing, weights
        self._slots, (self._owners, self._matrices), self.elements = slots, place, elements
        self._channels, self._count, self._dtype = basis.channels, count, values.dtype
        self._order = np.arange(max(count, len(self._owners)))
        self._atoms, self._shared = self._order[:count], np.zeros(count, int)
        self._forward = self._mixed(values[slots])
        self.features = self._products(self._forward[2], _none(self._dtype))

    def pull(self, gradient: np.ndarray, by_moment: np.ndarray) -> None:
        self._gradient = np.ascontiguousarray(gradient, self._dtype)
        self._backward = self._pulled(self._gradient, *[_none(self._dtype)] * 2)
        slots = self._order[: len(self._owners)]
        out = by_moment[self._slots]
        _mix(self._backward[0], self._owners, self._weights[1], self._matrices, out, slots)

    def push(self, changes: np.ndarray) -> np.ndarray:
        self._tangent = self._mixed(changes[self._slots])
        return self._products(self._forward[2], self._tangent[2])

    def weight_gradients(self, change: np.ndarray, pushed: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of a loss by W and by U.

        ``change`` (N, F) is its derivative by the features. With ``pushed``, the loss also holds
        the product of the gradient that was last pulled and the change that was last pushed.
        """
        change, none = np.ascontiguousarray(change, self._dtype), _none(self._dtype)
        more = (self._gradient[:, None], self._tangent[2]) if pushed else (none, none)
        products = [(self._forward, self._pulled(change, *more))]
        products += [(self._tangent, self._backward)] if pushed else []
        by_w, by_u = (zeros(own[0].shape, self._dtype) for own in (self._weights, self._mixing))
        for (b, a, _), (by_a, by_m) in products:
            _add_outer(b, by_a, self._owners, self._matrices, by_w)
            _add_outer(a, by_m, self._atoms, self._shared, by_u)
        return by_w, by_u[0]

    def _mixed(self, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        a = zeros((self._count, b.shape[1], self._channels), self._dtype)
        m = zeros((*a.shape[:2], self._mixing[0].shape[3]), self._dtype)
        _mix(b, self._order[: len(b)], self._weights[0], self._matrices, a, self._owners)
        _mix(a, self._atoms, self._mixing[0], self._shared, m, self._atoms)
        return b, a, m

    def _products(self, m: np.ndarray, change: np.ndarray) -> np.ndarray:
        out = np.empty((self._count, (len(self._terms[0]) - 1) * self._channels), self._dtype)
        _products(m, change, *self._terms, self._channels, out)
        return out

    def _pulled(
        self, gradient: np.ndarray, earlier: np.ndarray, change: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        _, a, m = self._forward
        by_a, by_m = zeros(a.shape, self._dtype), zeros(m.shape, self._dtype)
        _product_gradients(m, gradient, earlier, change, *self._terms, self._channels, by_m)
        _mix(by_m, self._atoms, self._mixing[1], self._shared, by_a, self._atoms)
        return by_a, by_m


def _none(dtype: Any) -> np.ndarray:
    return np.empty((0, 0, 0), dtype)


@compiled
def _slots(ends: np.ndarray, kinds: np.ndarray, count: int) -> Any:
    """Return the pairs' slots (P, 2), each atom's first slot, and each slot's atom and matrix."""
    places = np.zeros((len(kinds), count), np.int32)
    for pair in range(len(ends)):
        i, j = ends[pair, 0], ends[pair, 1]
        places[i, kinds[j]] = places[j, kinds[i]] = 1
    used = places.sum()
    starts, owners, matrices = (
        np.zeros(len(kinds) + 1, np.int64),
        np.empty(used, np.int64),
        np.empty(used, np.int64),
    )
    used = 0
    for atom in range(len(kinds)):
        for kind in range(count):
            if places[atom, kind]:
                places[atom, kind], owners[used] = used, atom
                matrices[used] = kinds[atom] * count + kind
                used += 1
        starts[atom + 1] = used
    slots = np.empty_like(ends)
    for pair in range(len(ends)):
        i, j = ends[pair, 0], ends[pair, 1]
        slots[pair, 0], slots[pair, 1] = places[i, kinds[j]], places[j, kinds[i]]
    return slots, starts, owners, matrices


@compiled
def _mix(
    values: np.ndarray,
    sources: np.ndarray,
    matrices: np.ndarray,
    which: np.ndarray,
    out: np.ndarray,
    targets: np.ndarray,
) -> None:
    """For each item, add ``values[source] @ matrices[which]`` to ``out[target]``, by order."""
    (_, orders, inner, outer), step = matrices.shape, lanes(out)
    for item in range(len(sources)):
        for n in range(orders):
            for column in range(0, outer, step):
                for start in range(0, inner, 8):
                    at = ((which[item] * orders + n) * inner + start) * outer + column
                    w0, w1 = load(matrices, at), load(matrices, at + outer)
                    w2, w3 = load(matrices, at + 2 * outer), load(matrices, at + 3 * outer)
                    w4, w5 = load(matrices, at + 4 * outer), load(matrices, at + 5 * outer)
                    w6, w7 = load(matrices, at + 6 * outer), load(matrices, at + 7 * outer)
                    for row in range(n * n, (n + 1) * (n + 1)):
                        at = (sources[item] * orders * orders + row) * inner + start
                        to = (targets[item] * orders * orders + row) * outer + column
                        even = w0 * one(values, at) + w2 * one(values, at + 2)
                        odd = w1 * one(values, at + 1) + w3 * one(values, at + 3)
                        even = even + w4 * one(values, at + 4) + w6 * one(values, at + 6)
                        odd = odd + w5 * one(values, at + 5) + w7 * one(values, at + 7)
                        store(out, to, load(out, to) + (even + odd))


@compiled
def _add_outer(
    values: np.ndarray,
    gradients: np.ndarray,
    targets: np.ndarray,
    which: np.ndarray,
    out: np.ndarray,
) -> None:
    """The derivative of `_mix` by its matrices, for items in the order of ``values``."""
    (_, orders, inner, outer), step = out.shape, lanes(out)
    for item in range(len(values)):
        for n in range(orders):
            for column in range(0, outer, step):
                for start in range(0, inner, 4):
                    to = ((which[item] * orders + n) * inner + start) * outer + column
                    s0, s1 = load(out, to), load(out, to + outer)
                    s2, s3 = load(out, to + 2 * outer), load(out, to + 3 * outer)
                    for row in range(n * n, (n + 1) * (n + 1)):
                        at = (item * orders * orders + row) * inner + start
                        own = load(
                            gradients, (targets[item] * orders * orders + row) * outer + column
                        )
                        s0, s1 = s0 + own * one(values, at), s1 + own * one(values, at + 1)
                        s2, s3 = s2 + own * one(values, at + 2), s3 + own * one(values, at + 3)
                    store(out, to, s0)
                    store(out, to + outer, s1)
                    store(out, to + 2 * outer, s2)
                    store(out, to + 3 * outer, s3)


@compiled
def _products(
    m: np.ndarray,
    change: np.ndarray,
    starts: np.ndarray,
    factors: np.ndarray,
    coefficients: np.ndarray,
    channels: int,
    out: np.ndarray,
) -> None:
    """Fill ``out`` (N, paths·channels) with the features, or with their change if M has one."""
    size, unit, zero = m.shape[1] * m.shape[2], filled(m, 1.0), filled(m, 0.0)
    for atom in range(len(m)):
        for channel in range(0, channels, lanes(m)):
            at = atom * size + channel
            for path in range(len(starts) - 1):
                value = zero
                for term in range(starts[path], starts[path + 1]):
                    p, q, r = (
                        one(factors, 3 * term),
                        one(factors, 3 * term + 1),
                        one(factors, 3 * term + 2),
                    )
                    a, weight = load(m, at + p), one(coefficients, term)
                    b = load(m, at + q) if q >= 0 else unit
                    c = load(m, at + r) if r >= 0 else unit
                    if len(change):
                        db = load(change, at + q) if q >= 0 else zero
                        dc = load(change, at + r) if r >= 0 else zero
                        value = (
                            value + (load(change, at + p) * b * c + a * (db * c + b * dc)) * weight
                        )
                    else:
                        value = value + a * b * c * weight
                store(out, atom * out.shape[1] + path * channels + channel, value)


@compiled
def _product_gradients(
    m: np.ndarray,
    gradient: np.ndarray,
    earlier: np.ndarray,
    change: np.ndarray,
    starts: np.ndarray,
    factors: np.ndarray,
    coefficients: np.ndarray,
    channels: int,
    out: np.ndarray,
) -> None:
    """Add to ``out`` the derivative by M of ``gradient`` times the features.

    If M has a ``change``, add that of ``earlier`` times the features' change too.
    """
    size, unit, zero = m.shape[1] * m.shape[2], filled(m, 1.0), filled(m, 0.0)
    for atom in range(len(m)):
        for channel in range(0, channels, lanes(m)):
            at = atom * size + channel
            for path in range(len(starts) - 1):
                place = atom * gradient.shape[1] + path * channels + channel
                g, h = load(gradient, place), load(earlier, place) if len(change) else zero
                for term in range(starts[path], starts[path + 1]):
                    p, q, r = (
                        one(factors, 3 * term),
                        one(factors, 3 * term + 1),
                        one(factors, 3 * term + 2),
                    )
                    a, weight = load(m, at + p), one(coefficients, term)
                    b = load(m, at + q) if q >= 0 else unit
                    c = load(m, at + r) if r >= 0 else unit
                    to_a, to_b, to_c = g * b * c, g * a * c, g * a * b
                    if len(change):
                        da = h * load(change, at + p)
                        db = h * load(change, at + q) if q >= 0 else zero
                        dc = h * load(change, at + r) if r >= 0 else zero
                        to_a, to_b = to_a + db * c + b * dc, to_b + da * c + a * dc
                        to_c = to_c + da * b + a * db
                    store(out, at + p, load(out, at + p) + to_a * weight)
                    if q >= 0:
                        store(out, at + q, load(out, at + q) + to_b * weight)
                    if r >= 0:
                        store(out, at + r, load(out, at + r) + to_c * weight)
