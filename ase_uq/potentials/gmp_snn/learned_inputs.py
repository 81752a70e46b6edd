"""The default inputs of the built-in network: learned radial functions and four-body invariants.

Fixed radial functions, which are the Gaussian multipole (GMP) ones and some cosines ("waves"), are
mixed into channels by weights that depend on the two elements of a pair. Products of two or three
of the resulting moments are the features; the recipe for one such product is a "path". This module
holds the weights and scalings, and `ase_uq.gmp.learned` holds the kernels. A product of three
moments involves an atom and three neighbours, and so is "four-body". "Widths" counts the GMP
functions, and a table of 119 rows is indexed by atomic number.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, cast

import numpy as np

from ase_uq.gmp.coupling import Path, coupling_table
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.gmp.expansion import Expansion, Moments, RadialTable
from ase_uq.gmp.learned import CHANNEL_BLOCK, LearnedBasis
from ase_uq.gmp.messages import MessageBasis, MessageExpansion
from ase_uq.potentials.gmp_snn.inputs import KNOT_SPACING, MixedRadial, centres_of, fitted_mixing
from ase_uq.potentials.gmp_snn.message_layer import MESSAGES, MessageLayer
from ase_uq.potentials.gmp_snn.radial_weights import Dimensions, RadialWeights, waves
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.structures.neighbors import Pairs

# This and `SHAPES` are part of the meaning of a saved model.
MIN_WAVES = 8
"""The fewest cosines that join the GMP functions. More are added to fill a block of channels."""


@dataclass(frozen=True)
class InitialScales:
    """The sizes at which training starts, chosen on validation frames of molecules and solids."""

    gmp_size: float = 2.5
    """The factor on the whitened GMP functions."""
    wave_size: float = 0.6
    """The root mean square of the moments of the slowest cosine."""
    wave_damping: float = 0.85
    """Faster cosines are multiplied by rising powers of this."""
    max_damping_power: int = 7
    """The power that the fastest cosine gets."""
    wave_spread_floor: float = 0.15
    """Added in quadrature to the spread of those moments, so that uniform data are not blown up."""
    feature_size: float = 0.3
    """The root mean square of each path's features."""
    feature_spread_floor: float = 0.1
    """Added in quadrature to the spread of those features."""


INITIAL_SCALES = InitialScales()


class InputShape(NamedTuple):
    """The dimensions of the learned inputs for one size of potential, and its default budget."""

    channels: int
    """The number of learned radial functions for each angular order."""
    copies: int
    """The number of mixed copies of the moments, whose products are the features."""
    embedding: int
    """The length of the learned code that stands for an element."""
    triples: tuple[tuple[int, int, int], ...]
    """The angular orders of the three factors of each four-body product."""
    orders: int
    """The number of angular orders, from l = 0, unless a descriptor is given."""
    epochs: int
    """The passes over the data in a default fit."""
    atom_steps: float
    """The limit on a default fit, as atoms per batch times steps."""
    message_layers: int = 0
    """1 if the atoms pass messages before the products are formed."""

    def dimensions(self, descriptor: GMPDescriptor) -> Dimensions:
        """Return the sizes of the radial weights for this descriptor."""
        orders = max(descriptor.orders) + 1
        functions = sum(_function_counts(descriptor))
        received = self.message_layers * MESSAGES.channels
        return Dimensions(orders, functions, self.embedding, self.channels, self.copies, received)

    def paths(self, orders: int) -> list[Path]:
        """Return the factors of each path, as (angular order, copy).

        The two-body path comes first, then the three-body and the four-body ones. The first few
        paths thus already describe the surroundings well.
        """
        paths: list[Path] = [[(0, 0)]]
        for first, second in combinations_with_replacement(range(self.copies), 2):
            paths += [[(order, first), (order, second)] for order in range(1, orders)]
        triples = [triple for triple in self.triples if max(triple) < orders]
        for index, triple in enumerate(triples):
            paths.append(
                [(order, (index + slot) % self.copies) for slot, order in enumerate(triple)]
            )
        return paths


_STANDARD_TRIPLES = (
    (1, 1, 2),
    (2, 2, 2),
    (1, 2, 3),
    (2, 3, 3),
    (1, 1, 2),  # a repeated triple is formed from other copies
    (2, 2, 2),
    (2, 2, 4),
    (1, 3, 4),
    (3, 3, 4),
    (2, 4, 4),
)
SHAPES = {
    "standard": InputShape(
        channels=16,
        copies=3,
        embedding=4,
        triples=_STANDARD_TRIPLES,
        orders=5,
        epochs=200,
        atom_steps=2.4e6,
    ),
    "large": InputShape(
        channels=32,
        copies=2,
        embedding=4,
        triples=(*_STANDARD_TRIPLES, (1, 2, 3), (1, 4, 5), (2, 3, 5), (3, 4, 5)),
        orders=6,
        epochs=500,
        atom_steps=3.6e6,
    ),
}
"""The shape for each value of the ``size`` argument of `GMPPotential`."""


@dataclass(frozen=True)
class LearnedInputs:
    """Maps a structure to inputs ``features - centres[Z]``; see `ase_uq.gmp.learned`."""

    descriptor: GMPDescriptor
    shape: InputShape
    whitening: np.ndarray
    """(orders, widths, widths): recombines the GMP functions so their moments are uncorrelated."""
    amplitudes: np.ndarray
    """(orders, waves): the size of each cosine."""
    sizes: np.ndarray
    """(paths,): what each path's features are multiplied by."""
    centres: np.ndarray
    """(119, features): the mean features of each element at the start of training."""
    weights: RadialWeights
    messages: MessageLayer | None = None

    @classmethod
    def fitted(
        cls,
        descriptor: GMPDescriptor,
        shape: InputShape,
        numbers: np.ndarray,
        pairs: Pairs,
        rng: np.random.Generator,
    ) -> LearnedInputs:
        """Fit the scalings to a sample of training atoms, and draw the first weights."""
        dimensions = shape.dimensions(descriptor)
        orders = dimensions.orders
        _, wave_count = _function_counts(descriptor)
        weights = RadialWeights.random(dimensions, np.unique(numbers), rng)
        paths = shape.paths(orders)
        whitening = INITIAL_SCALES.gmp_size * fitted_mixing(descriptor, numbers, pairs)
        inputs = cls(
            descriptor,
            shape,
            whitening,
            amplitudes=np.ones((orders, wave_count)),
            sizes=np.ones(len(paths)),
            centres=np.empty(0),
            weights=weights,
        )
        inputs = inputs._with_scaled_waves(numbers, pairs)
        if shape.message_layers:
            layer = MessageLayer.random(dimensions, np.unique(numbers), rng)
            inputs = replace(inputs, messages=layer)
            for scaled in (MessageLayer.with_scaled_products, MessageLayer.with_scaled_messages):
                layer = scaled(
                    layer, numbers, cast(MessageExpansion, inputs.expand(numbers, pairs))
                )
                inputs = replace(inputs, messages=layer)
        return inputs._with_scaled_features(numbers, pairs)

    def _with_scaled_waves(self, numbers: np.ndarray, pairs: Pairs) -> LearnedInputs:
        """Replace amplitudes of 1 by those that give these atoms' moments their initial size."""
        orders, wave_count = self.amplitudes.shape
        widths = len(self.descriptor.sigmas)
        table = RadialTable(self.radial, self.descriptor.cutoff, KNOT_SPACING)
        moments = Moments(pairs, *table.lookup(numbers), table.spacing).values[:, :, widths:]
        moments[:, 0] -= centres_of(numbers, moments[:, 0])[numbers]
        # Order l has 2l + 1 components, which start at index l².
        squares = np.add.reduceat(np.mean(moments**2, axis=(0, 2)), np.arange(orders) ** 2)
        components = 2 * np.arange(orders) + 1
        spread = np.sqrt(squares / components + INITIAL_SCALES.wave_spread_floor**2)
        powers = np.linspace(0, INITIAL_SCALES.max_damping_power, wave_count)
        damping = INITIAL_SCALES.wave_size * INITIAL_SCALES.wave_damping**powers
        return replace(self, amplitudes=damping / spread[:, None])

    def _with_scaled_features(self, numbers: np.ndarray, pairs: Pairs) -> LearnedInputs:
        """Replace sizes of 1 by those that give these atoms' features their initial size."""
        features = self.expand(numbers, pairs).features
        centres = centres_of(numbers, features)
        squares = np.mean((features - centres[numbers]) ** 2, axis=0).reshape(len(self.sizes), -1)
        spread = np.sqrt(squares.mean(axis=1) + INITIAL_SCALES.feature_spread_floor**2)
        sizes = INITIAL_SCALES.feature_size / spread
        return replace(self, sizes=sizes, centres=centres * np.repeat(sizes, self.shape.channels))

    @property
    def size(self) -> int:
        """The number of features of one atom."""
        return len(self.sizes) * self.shape.channels

    def radial(self, number: int, distances: np.ndarray) -> np.ndarray:
        """Return the fixed functions (distances, orders, functions) that are mixed by learning.

        They are the element's GMP functions, and cosines that are densest at short range.
        """
        orders = np.arange(len(self.amplitudes))
        cosines = waves(distances, self.descriptor.cutoff, self.amplitudes, orders)
        gmp_functions = MixedRadial(self.descriptor, self.whitening)(number, distances)
        return np.concatenate([gmp_functions, cosines], axis=2)

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Expansion:
        """Return the `Expansion` that holds the features, before centring."""
        return self.basis.expand(numbers, pairs)

    def project(self, values: np.ndarray) -> np.ndarray:
        """Return the values unchanged. Unlike `InputMap`, these inputs need no projection."""
        return values

    def basis_in(self, dtype: Any) -> LearnedBasis | MessageBasis:
        """Return the tables from which the kernels compute the features in this precision."""
        cutoff = self.descriptor.cutoff
        table = RadialTable(self.radial, cutoff, KNOT_SPACING, dtype)
        paths = self.shape.paths(len(self.amplitudes))
        starts, factors, coefficients = coupling_table(paths, self.shape.copies)
        terms = starts, factors, coefficients * np.repeat(self.sizes, np.diff(starts))
        basis = LearnedBasis(table, self.weights.astype(dtype), self.shape.channels, terms)
        return self.messages.basis(basis, cutoff) if self.messages else basis

    @cached_property
    def basis(self) -> LearnedBasis | MessageBasis:
        """Those tables in float64."""
        return self.basis_in(np.float64)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays for a model file."""
        fixed = {name: getattr(self, name) for name in ("whitening", "amplitudes", "sizes")}
        messages = prefixed("messages", self.messages.arrays()) if self.messages else {}
        return fixed | {"centres": self.centres} | self.weights._asdict() | messages

    @classmethod
    def from_arrays(
        cls, descriptor: GMPDescriptor, shape: InputShape, arrays: Mapping[str, np.ndarray]
    ) -> LearnedInputs:
        """Rebuild the inputs from what `arrays` returned, checking the shapes."""
        dimensions = shape.dimensions(descriptor)
        orders = dimensions.orders
        widths, wave_count = _function_counts(descriptor)
        paths = len(shape.paths(orders))
        messages = None
        if shape.message_layers:
            messages = MessageLayer.from_arrays(under("messages", arrays), dimensions)
        return cls(
            descriptor,
            shape,
            checked(arrays, "whitening", (orders, widths, widths)),
            checked(arrays, "amplitudes", (orders, wave_count)),
            checked(arrays, "sizes", (paths,)),
            checked(arrays, "centres", (ELEMENTS, paths * shape.channels)),
            RadialWeights.from_arrays(arrays, dimensions),
            messages,
        )


def _function_counts(descriptor: GMPDescriptor) -> tuple[int, int]:
    """Return the number of GMP functions and of cosines."""
    widths = len(descriptor.sigmas)
    # The kernels need a number of functions that is a multiple of CHANNEL_BLOCK.
    padding = -(widths + MIN_WAVES) % CHANNEL_BLOCK
    return widths, MIN_WAVES + padding
