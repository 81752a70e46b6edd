"""One layer of messages between atoms, as a part of the learned features.

The moments B of `learned.py` are used twice:

1. A small set of products of them gives each atom a few scalars, vectors and tensors to send.
2. Each atom receives those of its near neighbours; see `message_kernels.py`.
3. What it has received joins its own channels A, and the usual products of both are its features.

So the features see two neighbours deep, and the network that reads them is unchanged. As elsewhere,
``by_x`` is a derivative by x, N counts atoms and P pairs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ase_uq.gmp import message_kernels
from ase_uq.gmp.expansion import Expansion
from ase_uq.gmp.learned import LearnedBasis, LearnedInvariants, add_outer_products
from ase_uq.gmp.matrices import in_panels, multiply
from ase_uq.gmp.message_kernels import Terms
from ase_uq.gmp.moments import HARMONIC_PARTS
from ase_uq.gmp.simd import aligned_array, aligned_zeros, lane_count
from ase_uq.runtime.compiling import compiled
from ase_uq.runtime.threads import in_parts
from ase_uq.structures.neighbors import THREAD_PAIRS, Pairs


class Ghosts(Protocol):
    """The atoms of other processes, in a cell that is divided among several.

    Messages are passed among the rows of this process's own atoms and of the ghosts.
    """

    ends: np.ndarray
    """(P, 2): the rows that each pair links."""

    def extended(self, values: np.ndarray) -> np.ndarray:
        """Return the values of the own atoms, followed by zeros for the ghosts."""

    def own(self, values: np.ndarray) -> np.ndarray:
        """Undo `extended`, by dropping the rows of the ghosts."""

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the sum over all copies of its atom, in all processes."""


@dataclass
class NoGhosts:
    """The `Ghosts` of a structure that one process holds whole."""

    ends: np.ndarray

    def extended(self, values: np.ndarray) -> np.ndarray:
        """Return the values unchanged."""
        return values

    own = extended
    summed = extended


class MessageBasis:
    """Makes the `MessageExpansion` of any structure.

    Parameters
    ----------
    receiver
        Makes the final features. Its U has further rows, for the channels that are received.
    sender
        Makes the products (rows, inputs) of each atom, from which the values to send are mixed.
    centres
        (119, inputs): each element's usual scalar products, which are subtracted.
    functions
        (intervals, paths, 6, functions): the fixed radial functions, as quintic pieces.
    cutoff
        Å. The range of the messages, at which those functions end.
    terms
        The coupling coefficients of the paths.
    """

    def __init__(
        self,
        receiver: LearnedBasis,
        sender: LearnedBasis,
        centres: np.ndarray,
        functions: np.ndarray,
        cutoff: float,
        terms: Terms,
    ) -> None:
        self.receiver = receiver
        self.sender = sender
        self.dtype = receiver.table.dtype
        self.centres = centres.astype(self.dtype)
        self.functions = functions.astype(self.dtype)
        self.cutoff = cutoff
        self.spacing = cutoff / len(functions)
        self.terms = terms._replace(
            coefficients=terms.coefficients.astype(self.dtype), signs=terms.signs.astype(self.dtype)
        )
        self.transposed_terms = self.terms.transposed()

    def set_weights(self, mixing: np.ndarray, radial: np.ndarray) -> None:
        """Take the layer's own weights, before the first use and after each training step.

        ``mixing`` (orders, inputs, channels) makes the values to send. ``radial`` (paths,
        functions, channels) makes the radial functions of the messages.
        """
        self.mixing_shape = mixing.shape
        self.mixing = in_panels(mixing, self.dtype)
        self.transposed_mixing = in_panels(mixing.swapaxes(1, 2), self.dtype)
        self.table = in_panels(self.functions @ radial, self.dtype)

    def expand(
        self, numbers: np.ndarray, pairs: Pairs, ghosts: Ghosts | None = None
    ) -> MessageExpansion:
        """Compute the features of atoms with these atomic numbers (N,) and these pairs."""
        return MessageExpansion(self, numbers, pairs, ghosts or NoGhosts(pairs.ends))


class MessageExpansion(Expansion):
    """An `Expansion` whose features include the messages from each atom's neighbours.

    Like `LearnedInvariants`, it keeps what each pass has computed, for `message_gradients`.
    """

    def __init__(
        self, basis: MessageBasis, numbers: np.ndarray, pairs: Pairs, ghosts: Ghosts
    ) -> None:
        self._basis = basis
        self._ghosts = ghosts
        self._near_rows = np.flatnonzero(pairs.distances() < basis.cutoff)
        self._near = Pairs(ghosts.ends[self._near_rows], pairs.vectors[self._near_rows])
        slots = basis.receiver.slots(numbers, pairs)
        self._row_count = slots.moments.values.shape[1]
        self._senders = basis.sender.invariants(slots, slice(0, len(numbers)))
        self.products = self._by_rows(self._senders.features)
        """(N, rows, inputs): the sender's products, with the scalars centred."""
        self.products[:, 0] -= basis.centres[numbers]
        self._sent = ghosts.summed(ghosts.extended(_mixed(self.products, basis.mixing)))
        self.received = ghosts.own(self._send(self._sent))
        """(N, orders², channels): what each atom receives."""
        self._by_received = aligned_array(self.received.shape, basis.dtype)
        # A reference to ``self`` below would be a cycle, which keeps each step's arrays alive.
        received = self.received
        by_received = self._by_received

        def invariants_of(atoms: slice) -> LearnedInvariants:
            messages = received[atoms], by_received[atoms]
            return basis.receiver.invariants(slots, atoms, messages)

        super().__init__(pairs, slots.moments, len(numbers), invariants_of)

    def through_pairs(self, by_moment: np.ndarray) -> np.ndarray:
        """Return ∂E/∂d (P, 3), once the features have given their derivatives.

        ``by_moment`` lacks the part that goes through the messages, and gets it here.
        """
        ghosts = self._ghosts
        by_received = ghosts.extended(self._by_received)
        self._by_sent = ghosts.own(ghosts.summed(self._send_back(by_received)))
        self._senders.backpropagate(self._by_products(self._by_sent), by_moment, add=True)
        gradients = super().through_pairs(by_moment)
        basis = self._basis
        of_near = np.empty(self._near.vectors.shape)

        def fill(part: slice) -> None:
            radial = basis.table, basis.spacing, basis.terms, self._scratch()
            message_kernels.pair_gradients(
                *self._near.part(part), *radial, self._sent, by_received, of_near[part]
            )

        in_parts(fill, len(of_near), least=THREAD_PAIRS)
        gradients[self._near_rows] += of_near
        return gradients

    def feature_changes(self, shifts: np.ndarray) -> np.ndarray:
        """Return the first-order change (N, F) of the features as pair vectors move by (P, 3)."""
        self._shifts = shifts[self._near_rows]
        moment_changes = self.moments.changes(shifts)
        self._product_changes = self._by_rows(self._senders.feature_changes(moment_changes))
        self._sent_changes = _mixed(self._product_changes, self._basis.mixing)
        received_changes = self._send(self._sent_changes) + self._send(self._sent, self._shifts)
        return self.whole.feature_changes(moment_changes, received_changes)

    def message_gradients(self, by_received: np.ndarray, pushed: bool) -> tuple[np.ndarray, ...]:
        """Return a loss's derivatives by the sender's W and U, and by both of `set_weights`.

        ``by_received`` is the loss's derivative that `LearnedInvariants.weight_gradients` gives,
        and ``pushed`` means what it does there.
        """
        basis = self._basis
        by_sent = self._send_back(by_received)
        table_passes: list[Any] = [(None, self._sent, by_received)]
        mixing_passes = [(self.products, by_sent)]
        if pushed:
            by_sent += self._send_back(self._by_received, self._shifts)
            table_passes.append((None, self._sent_changes, self._by_received))
            table_passes.append((self._shifts, self._sent, self._by_received))
            mixing_passes.append((self._product_changes, self._by_sent))

        by_table = aligned_zeros(basis.table.shape, basis.dtype)
        for shifts, sent, weights in table_passes:
            layout = *self._near, basis.spacing, basis.terms, shifts, self._scratch()
            message_kernels.table_gradients(*layout, sent, weights, by_table)
        # Undo the division of the channels into blocks.
        by_table = by_table.swapaxes(2, 3).reshape(*basis.functions.shape[:3], -1)
        by_radial = (basis.functions.swapaxes(2, 3) @ by_table).sum(axis=0)

        by_mixing = aligned_zeros((1, *basis.mixing_shape), basis.dtype)
        atoms = np.arange(len(by_sent))
        for products, by_outputs in mixing_passes:
            add_outer_products(products, by_outputs, atoms, np.zeros_like(atoms), by_mixing)
        by_w, by_u, _ = self._senders.weight_gradients(self._by_products(by_sent), pushed)
        return by_w, by_u, by_mixing[0], by_radial

    def _by_rows(self, features: np.ndarray) -> np.ndarray:
        """Give the sender's features (N, F) the shape (N, rows, inputs)."""
        return features.reshape(len(features), -1, self._basis.mixing_shape[1])

    def _by_products(self, by_sent: np.ndarray) -> np.ndarray:
        """Turn a derivative by the values that are sent into that by the sender's features."""
        return _mixed(by_sent, self._basis.transposed_mixing).reshape(len(by_sent), -1)

    def _send(self, sent: np.ndarray, shifts: np.ndarray | None = None) -> np.ndarray:
        """Return what is received, or with ``shifts`` its change as the near pairs move."""
        return self._over_pairs(sent, shifts, self._basis.terms, self._row_count)

    def _send_back(self, by_received: np.ndarray, shifts: np.ndarray | None = None) -> np.ndarray:
        """Apply the transpose of the linear map `_send`."""
        terms = self._basis.transposed_terms
        return self._over_pairs(by_received, shifts, terms, self._sent.shape[1])

    def _over_pairs(
        self, values: np.ndarray, shifts: np.ndarray | None, terms: Terms, rows: int
    ) -> np.ndarray:
        """Run the kernel `send` over the near pairs, for a result with so many rows an atom."""
        basis = self._basis

        def sum_over(part: slice) -> np.ndarray:
            out = aligned_zeros((len(values), rows, values.shape[2]), basis.dtype)
            part_shifts = None if shifts is None else shifts[part]
            layout = *self._near.part(part), basis.table, basis.spacing, terms, part_shifts
            message_kernels.send(*layout, self._scratch(), values, out)
            return out

        first, *others = in_parts(sum_over, len(self._near_rows), least=THREAD_PAIRS)
        return sum(others, first)

    def _scratch(self) -> np.ndarray:
        """Return space for the harmonics of one SIMD value of pairs."""
        dtype = self._basis.dtype
        return np.empty((self._basis.terms.orders**2, HARMONIC_PARTS, lane_count(dtype)), dtype)


@compiled
def _mixed(values: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Multiply each order's rows of ``values`` (N, orders², inputs) by that order's matrix."""
    orders, panels, _, panel_width = matrices.shape
    count, rows, _ = values.shape
    out = np.empty((count, rows, panels * panel_width), values.dtype)
    rows_per_order = 2 * np.arange(orders) + 1
    for atom in range(count):
        row = atom * rows
        multiply(values, row, matrices, np.int64(0), rows_per_order, out, row, np.bool_(False))
    return out
