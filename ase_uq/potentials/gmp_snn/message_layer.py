"""The weights and the dimensions of the built-in potential's layer of messages.

`ase_uq.gmp.messages` explains the layer, and evaluates it. A table of 119 rows is indexed by atomic
number.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ase_uq.gmp.coupling import Path, coupling_table, covariant_table
from ase_uq.gmp.expansion import RadialTable
from ase_uq.gmp.learned import LearnedBasis
from ase_uq.gmp.message_kernels import Terms
from ase_uq.gmp.messages import MessageBasis, MessageExpansion
from ase_uq.potentials.gmp_snn.inputs import centres_of
from ase_uq.potentials.gmp_snn.radial_weights import Dimensions, RadialWeights, waves
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under


class MessageShape(NamedTuple):
    """The dimensions of the layer. They are part of the meaning of a saved model."""

    channels: int = 16
    """The number of scalars, of vectors and of tensors that an atom sends."""
    copies: int = 2
    """The number of mixed copies of the sender's moments."""
    cutoff: float = 4.0
    """Å. The range of a message, unless the descriptor's cutoff is shorter."""
    functions: int = 8
    """The number of cosines from which the radial functions of the messages are mixed."""
    spacing: float = 0.1
    """Å between the knots of their table."""
    orders: int = 4
    """The fewest angular orders that the descriptor must have."""
    products: tuple[tuple[Path, ...], ...] = (
        ([(0, 0)], [(1, 0), (1, 1)], [(2, 0), (2, 1)], [(1, 0), (1, 1), (2, 0)]),
        ([(1, 0)], [(1, 1), (2, 0)], [(2, 1), (3, 0)], [(0, 1), (1, 0)]),
        ([(2, 0)], [(1, 0), (1, 1)], [(2, 0), (2, 1)], [(1, 1), (3, 0)]),
    )
    """For each order that is sent, the products that it is mixed from. A factor is an order and a
    copy of the sender's moments."""
    paths: tuple[tuple[int, int, int], ...] = (
        (0, 0, 0),
        (0, 1, 1),
        (0, 2, 2),
        (0, 3, 3),
        (1, 0, 1),
        (1, 1, 0),
        (1, 1, 2),
        (1, 2, 1),
        (2, 0, 2),
        (2, 1, 1),
        (2, 2, 0),
    )
    """The order that is sent, that of the harmonic and that which is received, for each path."""

    def sender_dimensions(self, receiver: Dimensions) -> Dimensions:
        """Return the sizes of the sender's radial weights, given those of the receiver's."""
        return receiver._replace(channels=self.channels, copies=self.copies, received=0)

    def terms(self) -> Terms:
        """Return the coupling coefficients of the paths."""
        starts, rows, coefficients = coupling_table(
            [[(order, 0) for order in path] for path in self.paths], copies=1
        )
        _, of_harmonics, received = np.transpose(self.paths)
        # This factor gives each component of the result the size of one that was sent.
        coefficients = coefficients * np.repeat(np.sqrt(2 * received + 1), np.diff(starts))
        return Terms(starts, rows, coefficients, (-1.0) ** of_harmonics, of_harmonics.max() + 1)


MESSAGES = MessageShape()


@dataclass(frozen=True)
class InitialSizes:
    """The sizes at which training starts, chosen on validation frames."""

    received: float = 0.3
    """The root mean square of what an atom receives."""
    spread_floor: float = 0.1
    """Added in quadrature to each spread, so that uniform data are not blown up."""
    wave_damping: float = 0.7
    """Faster cosines start with rising powers of this."""


INITIAL_SIZES = InitialSizes()


@dataclass(frozen=True)
class MessageLayer:
    """All fitted numbers of the layer, except those with which a receiver mixes what it gets."""

    sender: RadialWeights
    """The weights that make the sender's moments."""
    sizes: np.ndarray
    """(orders, products): the constant factor on each of the sender's products."""
    centres: np.ndarray
    """(119, inputs): each element's mean scalar products at the start of training."""
    mixing: np.ndarray
    """(orders, inputs, channels): it turns the products into the values that are sent."""
    amplitudes: np.ndarray
    """(paths,): the constant factor on each path's radial functions."""
    radial: np.ndarray
    """(paths, functions, channels): it mixes the cosines into those functions."""

    @classmethod
    def random(
        cls, receiver: Dimensions, elements: np.ndarray, rng: np.random.Generator
    ) -> MessageLayer:
        """Draw the first weights. The constant factors are 1, until the next two methods run."""
        sender = RadialWeights.random(MESSAGES.sender_dimensions(receiver), elements, rng)
        orders, inputs, channels = _mixing_shape()
        damping = INITIAL_SIZES.wave_damping ** np.arange(MESSAGES.functions)
        radial = rng.normal(size=(len(MESSAGES.paths), MESSAGES.functions, channels))
        return cls(
            sender,
            sizes=np.ones((orders, inputs // channels)),
            centres=np.zeros((ELEMENTS, inputs)),
            mixing=rng.normal(0, 1 / math.sqrt(inputs), (orders, inputs, channels)),
            amplitudes=np.ones(len(MESSAGES.paths)),
            radial=radial * (damping / np.linalg.norm(damping))[:, None],
        )

    def with_scaled_products(self, numbers: np.ndarray, sample: MessageExpansion) -> MessageLayer:
        """Return a copy in which the products of these sample atoms have the spread 1."""
        products = sample.products.copy()
        centres = centres_of(numbers, products[:, 0])
        products[:, 0] -= centres[numbers]
        spread = _spread_by_order(products.reshape(*products.shape[:2], -1, MESSAGES.channels))
        return replace(
            self, sizes=1 / spread, centres=centres / spread[0].repeat(MESSAGES.channels)
        )

    def with_scaled_messages(self, _: np.ndarray, sample: MessageExpansion) -> MessageLayer:
        """Return a copy in which what these sample atoms receive has its initial size."""
        spread = _spread_by_order(sample.received)
        received_orders = np.transpose(MESSAGES.paths)[2]
        return replace(self, amplitudes=INITIAL_SIZES.received / spread[received_orders])

    def basis(self, receiver: LearnedBasis, cutoff: float) -> MessageBasis:
        """Return the tables for the kernels. ``cutoff`` is that of the descriptor, in Å."""
        reach = min(MESSAGES.cutoff, cutoff)
        harmonic_orders = np.transpose(MESSAGES.paths)[1]

        def functions(_: int, distances: np.ndarray) -> np.ndarray:
            amplitudes = np.outer(self.amplitudes, np.ones(MESSAGES.functions))
            return waves(distances, reach, amplitudes, harmonic_orders)

        # The functions are the same for all elements, so any atomic number will do.
        table = RadialTable(functions, reach, MESSAGES.spacing).lookup(np.array([0]))[1]
        # In float64, the functions fill one block of the table.
        pieces = table[0, :, :, 0]
        terms = covariant_table(MESSAGES.products, self.sizes, MESSAGES.copies)
        weights = self.sender.astype(receiver.table.dtype)
        sender = LearnedBasis(receiver.table, weights, MESSAGES.channels, terms)
        basis = MessageBasis(receiver, sender, self.centres, pieces, reach, MESSAGES.terms())
        basis.set_weights(self.mixing, self.radial)
        return basis

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays for a model file."""
        own = {name: values for name, values in vars(self).items() if name != "sender"}
        return own | prefixed("sender", self.sender._asdict())

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], receiver: Dimensions) -> MessageLayer:
        """Rebuild the layer from what `arrays` returned, checking the shapes."""
        orders, inputs, channels = _mixing_shape()
        paths = len(MESSAGES.paths)
        dimensions = MESSAGES.sender_dimensions(receiver)
        return cls(
            RadialWeights.from_arrays(under("sender", arrays), dimensions),
            checked(arrays, "sizes", (orders, inputs // channels)),
            checked(arrays, "centres", (ELEMENTS, inputs)),
            checked(arrays, "mixing", (orders, inputs, channels)),
            checked(arrays, "amplitudes", (paths,)),
            checked(arrays, "radial", (paths, MESSAGES.functions, channels)),
        )


def _mixing_shape() -> tuple[int, int, int]:
    """Return the orders that are sent, the products of each with all channels, and the channels."""
    products = MESSAGES.products
    return len(products), len(products[0]) * MESSAGES.channels, MESSAGES.channels


def _spread_by_order(values: np.ndarray) -> np.ndarray:
    """Return the root mean square (orders, ...) of values (N, orders², ..., channels)."""
    squares = np.mean(values**2, axis=(0, -1))
    orders = range(math.isqrt(len(squares)))
    means = [squares[order**2 : (order + 1) ** 2].mean(axis=0) for order in orders]
    return np.sqrt(np.array(means) + INITIAL_SIZES.spread_floor**2)
