"""Gaussian multipole (GMP) features with trainable radial functions and up to three factors.

Atom i gets its features in four steps:

    B[i, Z, lm, k] = Σ_j f_kl(r_ij; Z) Y_lm(d_ij)         over the neighbours j of element Z
    A[i, lm, c]    = Σ_Zk B[i, Z, lm, k] W[Z_i, Z, l, k, c]
    M[i, lm, p, c] = Σ_c′ A[i, lm, c′] U[l, c′, p, c]
    features       = M itself for l = 0, or invariant products of two or three copies of M

Here f_k are fixed radial functions, Y_lm are solid harmonics, and d_ij is the vector to a
neighbour. The weights W combine the f_k into learned channels c. The weights U mix the channels
into a few copies p, which are then multiplied channel by channel. A product of three describes
four atoms at once, at no further work on the pairs: only B needs the pairs, and it does not depend
on W or U.

The code uses the same letters, and ``by_x`` is a derivative by x. B has one row, called a slot,
for each atom and each element that occurs among its neighbours. A "path" is the recipe for one
product: the order and the copy of each factor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from ase_uq.gmp.coupling import Path, coupling_table
from ase_uq.gmp.expansion import Expansion, Moments, RadialTable
from ase_uq.gmp.matrices import in_panels, multiply
from ase_uq.gmp.products import product_gradients, products
from ase_uq.gmp.simd import aligned_array, aligned_zeros, broadcast, lanes, load, scalar, store
from ase_uq.runtime.compiling import compiled
from ase_uq.structures.neighbors import Pairs

CHANNEL_BLOCK = 16
"""The counts of radial functions and of channels are multiples of this: one SIMD float32 value."""


class LearnedBasis:
    """Makes the `Expansion` of any structure in learned features.

    Parameters
    ----------
    table
        The radial functions f.
    weights_of
        ``weights_of(central, neighbour)`` gives W for two lists of atomic numbers, with the shape
        (pairs of elements, orders, functions, channels).
    mixing
        U, with the shape (orders, channels, copies·channels).
    paths
        Which orders and copies of M each invariant multiplies.
    sizes
        (paths,): a constant factor on each path's features.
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
        copies = self.mixed_channels // self.channels
        starts, factors, coefficients = coupling_table(paths, copies)
        coefficients = coefficients * np.repeat(sizes, np.diff(starts))
        self.terms = starts, factors * self.channels, coefficients.astype(table.dtype)
        self.set_mixing(mixing)

    def set_mixing(self, mixing: np.ndarray) -> None:
        """Take a new U after a training step, and forget the W that were computed before it."""
        self.mixing = self._with_transpose(mixing[None])
        # Each atomic number's index among the elements met so far (or -1), those elements, and
        # their W. They are one attribute, so that a thread always sees three that belong together.
        self._cached_weights: tuple[np.ndarray, np.ndarray, Any] = (
            np.full(len(chemical_symbols), -1),
            np.empty(0, int),
            None,
        )

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Expansion:
        """Compute the features of atoms with these atomic numbers (N,) and these pairs."""
        element_indices, elements, weights = self._cached_weights
        if element_indices[numbers].min() < 0:
            elements = np.union1d(elements, numbers)
            element_indices, weights = self._cache_weights_of(elements)
        pair_slots, slot_starts, slot_atoms, slot_matrices = _assign_slots(
            pairs.ends, element_indices[numbers], len(elements)
        )
        kinds, table = self.table.lookup(numbers)
        b = Moments(Pairs(pair_slots, pairs.vectors), kinds[slot_atoms], table, self.table.spacing)

        def invariants_of(atoms: slice) -> LearnedInvariants:
            starts = slot_starts[atoms.start : atoms.stop + 1]
            return LearnedInvariants(self, b.values, starts, slot_matrices, weights, elements)

        return Expansion(pairs, b, len(numbers), invariants_of)

    def _cache_weights_of(self, elements: np.ndarray) -> tuple[np.ndarray, Any]:
        """Compute W for all ordered pairs of these elements; return their indices, and W."""
        element_indices = np.full(len(chemical_symbols), -1)
        element_indices[elements] = np.arange(len(elements))
        central = np.repeat(elements, len(elements))
        neighbor = np.tile(elements, len(elements))
        weights = self._with_transpose(self.weights_of(central, neighbor))
        self._cached_weights = element_indices, elements, weights
        return element_indices, weights

    def _with_transpose(self, matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lay matrices out for the forward pass, and their transposes for the backward pass."""
        dtype = self.table.dtype
        return in_panels(matrices, dtype), in_panels(matrices.swapaxes(2, 3), dtype)


class LearnedInvariants:
    """The learned features of some atoms, with their derivatives. It follows `Invariants`.

    ``b`` holds the slots of the whole structure. ``slot_starts`` holds the first slot of each of
    these atoms, and the end of the last. ``slot_matrices`` picks each slot's W among the
    ``weights``, which are W and its transpose for all ordered pairs of the ``elements``.

    Each pass keeps its intermediate arrays, because `weight_gradients` needs them.
    """

    def __init__(
        self,
        basis: LearnedBasis,
        b: np.ndarray,
        slot_starts: np.ndarray,
        slot_matrices: np.ndarray,
        weights: tuple[np.ndarray, np.ndarray],
        elements: np.ndarray,
    ) -> None:
        self._basis = basis
        self._slots = (slot_starts, slot_matrices)
        self.elements = elements
        self._w_and_u, self._transposed_w_and_u = zip(weights, basis.mixing, strict=True)
        self._count = len(slot_starts) - 1
        self._dtype = b.dtype
        self._b_a_m, self.features = self._forward_pass(b, None)

    def backpropagate(self, gradient: np.ndarray, by_moment: np.ndarray) -> None:
        """Turn ∂E/∂features into ∂E/∂B, and write it to these atoms' slots of ``by_moment``."""
        self._energy_by_features = np.ascontiguousarray(gradient, self._dtype)
        self._energy_by_a_m = self._backward_pass(self._energy_by_features, None, None, by_moment)

    def feature_changes(self, moment_changes: np.ndarray) -> np.ndarray:
        """Return the first-order change of the features for a change of B."""
        _, _, m = self._b_a_m
        self._changes_of_b_a_m, changes = self._forward_pass(moment_changes, m)
        return changes

    def weight_gradients(self, change: np.ndarray, pushed: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of a training loss by W and by U, for all atoms of an expansion.

        ``change`` (N, F) is the loss's derivative by the features. Set ``pushed`` if the loss also
        depends on forces or stress. That part of the loss is taken to be the product of two arrays:
        the gradient that `backpropagate` last got, and the last result of `feature_changes`.
        """
        loss_by_features = np.ascontiguousarray(change, self._dtype)
        if pushed:
            _, _, m_change = self._changes_of_b_a_m
            loss_by_a_m = self._backward_pass(loss_by_features, self._energy_by_features, m_change)
            passes = [(self._b_a_m, loss_by_a_m), (self._changes_of_b_a_m, self._energy_by_a_m)]
        else:
            passes = [(self._b_a_m, self._backward_pass(loss_by_features, None, None))]
        by_w, by_u = map(self._zero_gradient, self._w_and_u)
        slot_starts, slot_matrices = self._slots
        atoms = np.arange(self._count)
        slot_atoms = np.repeat(atoms, np.diff(slot_starts))
        atom_matrices = np.zeros_like(atoms)  # all atoms share one U
        for (b, a, _), (by_a, by_m) in passes:
            _add_outer_products(b, by_a, slot_atoms, slot_matrices, by_w)
            _add_outer_products(a, by_m, atoms, atom_matrices, by_u)
        return by_w, by_u[0]

    def _zero_gradient(self, matrices: np.ndarray) -> np.ndarray:
        """Return zeros in the shape that these matrices had before `in_panels`."""
        count, orders, panels, inner, panel_width = matrices.shape
        return aligned_zeros((count, orders, inner, panels * panel_width), self._dtype)

    def _forward_pass(self, b: np.ndarray, base_m: np.ndarray | None) -> tuple[Any, np.ndarray]:
        """Return (B, A, M) and the features, or with ``base_m`` their changes around that M."""
        basis = self._basis
        a, m = self._empty_a_and_m(self._count, b.shape[1])
        # ``terms[0]`` holds the first term of each path, and then the end of the last.
        paths = len(basis.terms[0]) - 1
        features = aligned_array((self._count, paths * basis.channels), self._dtype)
        _forward(b, base_m, *self._slots, *self._w_and_u, basis.terms, a, m, features)
        return (b, a, m), features

    def _backward_pass(
        self,
        by_features: np.ndarray,
        by_feature_changes: np.ndarray | None,
        m_change: np.ndarray | None,
        by_b: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives by A and M, and fill ``by_b`` if it is given; see `_backward`."""
        b, _, m = self._b_a_m
        # When B is overwritten, no training step follows, so one atom's arrays can serve for all.
        atoms_to_keep = 1 if by_b is b else self._count
        by_a, by_m = self._empty_a_and_m(atoms_to_keep, m.shape[1])
        layout = *self._slots, *self._transposed_w_and_u, self._basis.terms
        _backward(m, by_features, by_feature_changes, m_change, *layout, by_m, by_a, by_b)
        return by_a, by_m

    def _empty_a_and_m(self, atoms: int, rows: int) -> list[np.ndarray]:
        widths = self._basis.channels, self._basis.mixed_channels
        return [aligned_array((atoms, rows, width), self._dtype) for width in widths]


@compiled
def _forward(
    b: np.ndarray,
    base_m: np.ndarray | None,
    slot_starts: np.ndarray,
    slot_matrices: np.ndarray,
    w: np.ndarray,
    u: np.ndarray,
    terms: tuple[np.ndarray, ...],
    a: np.ndarray,
    m: np.ndarray,
    features: np.ndarray,
) -> None:
    """Fill A, M and the features from B. With ``base_m``, all four are changes around that M.

    Each atom goes through all steps before the next, so that its numbers stay in the CPU's cache.
    """
    orders = w.shape[1]
    rows = a.shape[1]
    rows_per_order = 2 * np.arange(orders) + 1
    for atom in range(len(a)):
        if slot_starts[atom] == slot_starts[atom + 1]:  # an atom without neighbours
            a[atom] = 0
        for slot in range(slot_starts[atom], slot_starts[atom + 1]):
            first_matrix = slot_matrices[slot] * orders
            add = slot > slot_starts[atom]
            multiply(b, slot * rows, w, first_matrix, rows_per_order, a, atom * rows, add)
        # With literals in place of np.int64 and np.bool_, numba would compile `multiply` again.
        multiply(a, atom * rows, u, np.int64(0), rows_per_order, m, atom * rows, np.bool_(False))
        if base_m is None:
            products(atom, m, features.shape[1], terms, (None, features))
        else:
            products(atom, base_m, features.shape[1], terms, (m, features))


@compiled
def _backward(
    m: np.ndarray,
    by_features: np.ndarray,
    by_feature_changes: np.ndarray | None,
    m_change: np.ndarray | None,
    slot_starts: np.ndarray,
    slot_matrices: np.ndarray,
    w_transposed: np.ndarray,
    u_transposed: np.ndarray,
    terms: tuple[np.ndarray, ...],
    by_m: np.ndarray,
    by_a: np.ndarray,
    by_b: np.ndarray | None,
) -> None:
    """Fill the derivatives by M, A and B of the sum of ``by_features`` times the features.

    With an ``m_change``, the sum also holds ``by_feature_changes`` times the resulting change of
    the features. If ``by_m`` and ``by_a`` have room for one atom only, all atoms use it in turn.
    """
    orders = w_transposed.shape[1]
    rows = m.shape[1]
    add = np.bool_(False)
    rows_per_order = 2 * np.arange(orders) + 1
    atom_size = rows * m.shape[2]
    for atom in range(len(m)):
        place = atom % len(by_m)
        for offset in range(place * atom_size, (place + 1) * atom_size, lanes(m)):
            store(by_m, offset, broadcast(m, 0.0))
        arrays = by_features, by_feature_changes, m_change, by_m, (place - atom) * atom_size
        product_gradients(atom, m, by_features.shape[1], terms, arrays)
        first_row = place * rows
        multiply(by_m, first_row, u_transposed, np.int64(0), rows_per_order, by_a, first_row, add)
        if by_b is not None:
            for slot in range(slot_starts[atom], slot_starts[atom + 1]):
                first_matrix = slot_matrices[slot] * orders
                multiply(
                    by_a,
                    first_row,
                    w_transposed,
                    first_matrix,
                    rows_per_order,
                    by_b,
                    slot * rows,
                    add,
                )


@compiled
def _assign_slots(ends: np.ndarray, kinds: np.ndarray, element_count: int) -> Any:
    """Number the slots: one for each atom and each element among its neighbours.

    ``ends`` (P, 2) holds the atoms of each pair, and ``kinds`` (N,) the index of each atom's
    element. Return the two slots that each pair adds to (P, 2), each atom's first slot (N + 1,),
    and for each slot its atom and the index of its W.
    """
    # This first marks the slots that are needed with a 1, and then holds their numbers.
    slot_of = np.zeros((len(kinds), element_count), np.int32)
    for pair in range(len(ends)):
        i = ends[pair, 0]
        j = ends[pair, 1]
        slot_of[i, kinds[j]] = 1
        slot_of[j, kinds[i]] = 1
    slot_count = slot_of.sum()
    slot_starts = np.zeros(len(kinds) + 1, np.int64)
    slot_atoms = np.empty(slot_count, np.int64)
    slot_matrices = np.empty(slot_count, np.int64)
    slot = 0
    for atom in range(len(kinds)):
        for kind in range(element_count):
            if slot_of[atom, kind]:
                slot_of[atom, kind] = slot
                slot_atoms[slot] = atom
                slot_matrices[slot] = kinds[atom] * element_count + kind
                slot += 1
        slot_starts[atom + 1] = slot
    pair_slots = np.empty_like(ends)
    for pair in range(len(ends)):
        i = ends[pair, 0]
        j = ends[pair, 1]
        pair_slots[pair, 0] = slot_of[i, kinds[j]]
        pair_slots[pair, 1] = slot_of[j, kinds[i]]
    return pair_slots, slot_starts, slot_atoms, slot_matrices


@compiled
def _add_outer_products(
    inputs: np.ndarray,
    by_outputs: np.ndarray,
    output_of: np.ndarray,
    matrix_of: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to ``out`` (matrices, orders, inner, outer) the derivative of a loss by the matrices.

    In the forward pass, the rows of each order of ``inputs[item]`` were multiplied by that order of
    the matrix ``matrix_of[item]``, and added to the output ``output_of[item]``. ``by_outputs`` is
    the loss's derivative by those outputs. Four rows of a matrix are summed at once, in registers.
    """
    _, orders, inner, outer = out.shape
    step = lanes(out)
    for item in range(len(inputs)):
        for order in range(orders):
            for column in range(0, outer, step):
                for start in range(0, inner, 4):
                    target = ((matrix_of[item] * orders + order) * inner + start) * outer + column
                    sum0 = load(out, target)
                    sum1 = load(out, target + outer)
                    sum2 = load(out, target + 2 * outer)
                    sum3 = load(out, target + 3 * outer)
                    for row in range(order * order, (order + 1) * (order + 1)):
                        source = (item * orders * orders + row) * inner + start
                        output_row = output_of[item] * orders * orders + row
                        by_output = load(by_outputs, output_row * outer + column)
                        sum0 = sum0 + by_output * scalar(inputs, source)
                        sum1 = sum1 + by_output * scalar(inputs, source + 1)
                        sum2 = sum2 + by_output * scalar(inputs, source + 2)
                        sum3 = sum3 + by_output * scalar(inputs, source + 3)
                    store(out, target, sum0)
                    store(out, target + outer, sum1)
                    store(out, target + 2 * outer, sum2)
                    store(out, target + 3 * outer, sum3)
