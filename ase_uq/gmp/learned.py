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

With a layer of messages, A has further channels, which hold what the atom has received from its
neighbours; see `messages.py`.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from ase.data import chemical_symbols

from ase_uq.gmp.expansion import Expansion, Moments, RadialTable
from ase_uq.gmp.matrices import in_panels, multiply
from ase_uq.gmp.products import product_gradients, products
from ase_uq.gmp.simd import aligned_array, aligned_zeros, broadcast, lanes, load, scalar, store
from ase_uq.runtime.compiling import compiled
from ase_uq.structures.neighbors import Pairs

CHANNEL_BLOCK = 16
"""The counts of radial functions and of channels are multiples of this: one SIMD float32 value."""


class BasisWeights(Protocol):
    """The weights W and U."""

    @property
    def mixing(self) -> np.ndarray:
        """U, with the shape (orders, channels of A, copies·channels)."""

    def of_pairs(self, central: np.ndarray, neighbour: np.ndarray) -> np.ndarray:
        """Return W (pairs, orders, functions, channels) for two lists of atomic numbers."""


class Slots(NamedTuple):
    """The moments B of N atoms, and the meaning of their rows."""

    moments: Moments
    starts: np.ndarray
    """(N + 1,): each atom's first slot, and the end of the last."""
    matrices: np.ndarray
    """For each slot, the index of its W among all ordered pairs of the `elements`."""
    elements: np.ndarray


class LearnedBasis:
    """Makes the `Expansion` of any structure in learned features.

    Parameters
    ----------
    table
        The radial functions f.
    weights
        W and U. After they are changed in place, call `reread_weights`.
    channels
        The number of channels in one copy of M.
    terms
        Which entries of M each path multiplies, as `coupling_table` lists them.
    """

    def __init__(
        self,
        table: RadialTable,
        weights: BasisWeights,
        channels: int,
        terms: tuple[np.ndarray, np.ndarray, np.ndarray],
    ) -> None:
        self.table = table
        self._weights = weights
        self.channels = channels
        _, self.channels_of_a, self.channels_of_m = weights.mixing.shape
        starts, factors, coefficients = terms
        self.terms = starts, factors * channels, coefficients.astype(table.dtype)
        self.reread_weights()

    def reread_weights(self) -> None:
        """Take the new U after a training step, and forget the W that were computed before it."""
        self.mixing = self._with_transpose(self._weights.mixing[None])
        # Each of these pairs is one attribute, so that a thread sees two that belong together. The
        # first holds each atomic number's index among the elements met so far (or -1), and those.
        self._elements_met = np.full(len(chemical_symbols), -1), np.empty(0, int)
        self._elements_and_w: tuple[Any, Any] = None, None

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Expansion:
        """Compute the features of atoms with these atomic numbers (N,) and these pairs."""
        slots = self.slots(numbers, pairs)
        return Expansion(pairs, slots.moments, len(numbers), partial(self.invariants, slots))

    def slots(self, numbers: np.ndarray, pairs: Pairs) -> Slots:
        """Sum the moments B over the pairs."""
        element_indices, elements = self._elements_met
        if element_indices[numbers].min() < 0:
            elements = np.union1d(elements, numbers)
            element_indices = np.full(len(chemical_symbols), -1)
            element_indices[elements] = np.arange(len(elements))
            self._elements_met = element_indices, elements
        pair_slots, slot_starts, slot_atoms, slot_matrices = _assign_slots(
            pairs.ends, element_indices[numbers], len(elements)
        )
        kinds, table = self.table.lookup(numbers)
        b = Moments(Pairs(pair_slots, pairs.vectors), kinds[slot_atoms], table, self.table.spacing)
        return Slots(b, slot_starts, slot_matrices, elements)

    def invariants(
        self, slots: Slots, atoms: slice, messages: tuple[np.ndarray, np.ndarray] | None = None
    ) -> LearnedInvariants:
        """Compute the features of a slice of the atoms; see `LearnedInvariants`."""
        elements, w = self._elements_and_w
        if elements is not slots.elements:
            elements = slots.elements
            central = np.repeat(elements, len(elements))
            neighbor = np.tile(elements, len(elements))
            w = self._with_transpose(self._weights.of_pairs(central, neighbor))
            self._elements_and_w = elements, w
        return LearnedInvariants(self, slots, atoms, w, messages)

    def _with_transpose(self, matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lay matrices out for the forward pass, and their transposes for the backward pass."""
        dtype = self.table.dtype
        return in_panels(matrices, dtype), in_panels(matrices.swapaxes(2, 3), dtype)


class LearnedInvariants:
    """The learned features of some atoms, with their derivatives. It follows `Invariants`.

    ``weights`` are W and its transpose for all ordered pairs of the elements. ``messages`` are two
    arrays (atoms, orders², channels): what these atoms have received, and a place for the energy's
    derivative by that.

    Each pass keeps its intermediate arrays, because `weight_gradients` needs them.
    """

    def __init__(
        self,
        basis: LearnedBasis,
        slots: Slots,
        atoms: slice,
        weights: tuple[np.ndarray, np.ndarray],
        messages: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        self._basis = basis
        self._slots = slots.starts[atoms.start : atoms.stop + 1], slots.matrices
        self.elements = slots.elements
        self._w_and_u, self._transposed_w_and_u = zip(weights, basis.mixing, strict=True)
        self._count = atoms.stop - atoms.start
        self._dtype = slots.moments.dtype
        received = messages[0] if messages else None
        self._by_received = messages[1] if messages else None
        self._b_a_m, self.features = self._forward_pass(slots.moments.values, received, None)

    def backpropagate(self, gradient: np.ndarray, by_moment: np.ndarray, add: bool = False) -> None:
        """Turn ∂E/∂features into ∂E/∂B, and write or ``add`` it to these atoms' ``by_moment``."""
        self._energy_by_features = np.ascontiguousarray(gradient, self._dtype)
        by_a, by_m = self._backward_pass(self._energy_by_features, None, None, by_moment, add)
        self._energy_by_a_m = by_a, by_m
        if self._by_received is not None:
            self._by_received[:] = by_a[:, :, self._basis.channels :]

    def feature_changes(
        self, moment_changes: np.ndarray, received_changes: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the first-order change of the features for a change of B and of the messages."""
        _, _, m = self._b_a_m
        self._changes_of_b_a_m, changes = self._forward_pass(moment_changes, received_changes, m)
        return changes

    def weight_gradients(self, change: np.ndarray, pushed: bool) -> tuple[np.ndarray, ...]:
        """Return a training loss's derivatives by W, by U and by the messages, for all atoms.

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
            loss_by_a_m = self._backward_pass(loss_by_features, None, None)
            passes = [(self._b_a_m, loss_by_a_m)]
        by_w, by_u = map(self._zero_gradient, self._w_and_u)
        slot_starts, slot_matrices = self._slots
        atoms = np.arange(self._count)
        slot_atoms = np.repeat(atoms, np.diff(slot_starts))
        atom_matrices = np.zeros_like(atoms)  # all atoms share one U
        for (b, a, _), (by_a, by_m) in passes:
            add_outer_products(b, by_a, slot_atoms, slot_matrices, by_w)
            add_outer_products(a, by_m, atoms, atom_matrices, by_u)
        return by_w, by_u[0], loss_by_a_m[0][:, :, self._basis.channels :].copy()

    def _zero_gradient(self, matrices: np.ndarray) -> np.ndarray:
        """Return zeros in the shape that these matrices had before `in_panels`."""
        count, orders, panels, inner, panel_width = matrices.shape
        return aligned_zeros((count, orders, inner, panels * panel_width), self._dtype)

    def _forward_pass(
        self, b: np.ndarray, received: np.ndarray | None, base_m: np.ndarray | None
    ) -> tuple[Any, np.ndarray]:
        """Return (B, A, M) and the features, or with ``base_m`` their changes around that M."""
        basis = self._basis
        a = aligned_array((self._count, b.shape[1], basis.channels_of_a), self._dtype)
        m = aligned_array((self._count, b.shape[1], basis.channels_of_m), self._dtype)
        if received is not None:
            a[:, :, basis.channels :] = received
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
        add: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives by A and M, and fill ``by_b`` if it is given; see `_backward`."""
        b, a, m = self._b_a_m
        # When B is overwritten, no training step follows, so one atom's arrays can serve for all.
        atoms_of_m = 1 if by_b is b else self._count
        atoms_of_a = atoms_of_m if self._by_received is None else self._count
        by_m = aligned_array((atoms_of_m, *m.shape[1:]), self._dtype)
        by_a = aligned_array((atoms_of_a, *a.shape[1:]), self._dtype)
        layout = *self._slots, *self._transposed_w_and_u, self._basis.terms
        _backward(m, by_features, by_feature_changes, m_change, *layout, by_m, by_a, by_b, add)
        return by_a, by_m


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
    add: bool,
) -> None:
    """Fill the derivatives by M, A and B of the sum of ``by_features`` times the features.

    With an ``m_change``, the sum also holds ``by_feature_changes`` times the resulting change of
    the features. If ``by_m`` or ``by_a`` has room for one atom only, all atoms use it in turn.
    With ``add``, the derivative by B is added to what ``by_b`` holds.
    """
    orders = w_transposed.shape[1]
    rows = m.shape[1]
    no = np.bool_(False)
    rows_per_order = 2 * np.arange(orders) + 1
    atom_size = rows * m.shape[2]
    for atom in range(len(m)):
        place = atom % len(by_m)
        for offset in range(place * atom_size, (place + 1) * atom_size, lanes(m)):
            store(by_m, offset, broadcast(m, 0.0))
        arrays = by_features, by_feature_changes, m_change, by_m, (place - atom) * atom_size
        product_gradients(atom, m, by_features.shape[1], terms, arrays)
        first_row = atom % len(by_a) * rows
        multiply(by_m, place * rows, u_transposed, np.int64(0), rows_per_order, by_a, first_row, no)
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
def add_outer_products(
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
                        by_output = load(by_outputs, output_row * by_outputs.shape[2] + column)
                        sum0 = sum0 + by_output * scalar(inputs, source)
                        sum1 = sum1 + by_output * scalar(inputs, source + 1)
                        sum2 = sum2 + by_output * scalar(inputs, source + 2)
                        sum3 = sum3 + by_output * scalar(inputs, source + 3)
                    store(out, target, sum0)
                    store(out, target + outer, sum1)
                    store(out, target + 2 * outer, sum2)
                    store(out, target + 3 * outer, sum3)
