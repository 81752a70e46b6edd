"""The default inputs of the built-in network: learned radial functions and four-body invariants.

Fixed radial functions, which are the Gaussian multipole (GMP) ones and some cosines ("waves"), are
mixed into channels by weights that depend on the two elements of a pair. Products of two or three
of the resulting moments are the features; the recipe for one such product is a "path". This module
holds the weights and scalings, and `ase_uq.gmp.learned` holds the kernels. A product of three
moments involves an atom and three neighbours, and so is "four-body". "Widths" counts the GMP
functions, and a table of 119 rows is indexed by atomic number.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from ase_uq.gmp.coupling import Path
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.gmp.expansion import Expansion, Moments, RadialTable
from ase_uq.gmp.learned import CHANNEL_BLOCK, LearnedBasis
from ase_uq.potentials.gmp_snn.inputs import KNOT_SPACING, MixedRadial, centres_of, fitted_mixing
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs

# These three and `SHAPES` are part of the meaning of a saved model.
MIN_WAVES = 8
"""The fewest cosines that join the GMP functions. More are added to fill a block of channels."""
WAVE_WARP = 0.8
"""The cosines oscillate (1 + this) times as fast at r = 0 as on average."""
SOFTENING = 0.25
"""Å². It is added to r² where the cosines are divided by a power of r, to keep them finite."""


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
    pair_size: float = 0.5
    """The size of the random part of the radial weights, which depends on the two elements."""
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


class RadialWeights(NamedTuple):
    """The trained weights that mix radial function k of order l into channel c.

    For a central element Z and a neighbour Z′, they are

        W[l, k, c] = δ_kc + Σ_ab codes[0, Z, a] codes[1, Z′, b] core[l, (b, k), (a, c)]

    so the weights do not grow with the number of elements, and a new one needs only its codes.
    """

    codes: np.ndarray
    """(2, 119, embedding): each element's code as a central atom and as a neighbour."""
    core: np.ndarray
    """(orders, embedding·functions, embedding·channels)."""
    mixing: np.ndarray
    """(orders, channels, copies·channels): it makes the copies of the moments."""

    def of_pairs(self, central: np.ndarray, neighbour: np.ndarray) -> np.ndarray:
        """Return W (pairs, orders, functions, channels) for these pairs of atomic numbers."""
        by_codes = self._by_codes()
        weights = self._code_products(central, neighbour) @ by_codes.reshape(len(by_codes), -1)
        weights = weights.reshape(-1, *by_codes.shape[1:])
        return weights + np.eye(*by_codes.shape[2:], dtype=weights.dtype)

    def gradients(self, elements: np.ndarray, by_pair: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Turn ∂loss/∂W, for all ordered pairs of elements, into ∂loss/∂codes and ∂loss/∂core."""
        count = len(elements)
        width = self.codes.shape[2]
        by_codes = self._by_codes()
        by_pair = by_pair.reshape(count**2, -1)
        central, neighbour = self.codes[:, elements]
        products = self._code_products(np.repeat(elements, count), np.tile(elements, count))
        core = (products.T @ by_pair).reshape(width, width, *by_codes.shape[1:])
        by_products = (by_pair @ by_codes.reshape(width**2, -1).T).reshape(
            count, count, width, width
        )
        codes = np.zeros_like(self.codes)
        codes[0, elements] = np.einsum("ijab,jb->ia", by_products, neighbour)
        codes[1, elements] = np.einsum("ijab,ia->jb", by_products, central)
        return codes, core.transpose(2, 1, 3, 0, 4).reshape(self.core.shape)

    def _code_products(self, central: np.ndarray, neighbour: np.ndarray) -> np.ndarray:
        """Return the outer product of the two codes of each pair, as (pairs, embedding²)."""
        products = self.codes[0, central, :, None] * self.codes[1, neighbour, None]
        return products.reshape(len(products), -1)

    def _by_codes(self) -> np.ndarray:
        """Return the core as ((a, b), orders, functions, channels)."""
        orders, rows, _ = self.core.shape
        width = self.codes.shape[2]
        core = self.core.reshape(orders, width, rows // width, width, -1).transpose(3, 1, 0, 2, 4)
        return core.reshape(width**2, *core.shape[2:])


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
        orders = max(descriptor.orders) + 1
        widths, waves = _function_counts(descriptor)
        weights = _initial_weights(shape, orders, widths + waves, np.unique(numbers), rng)
        paths = shape.paths(orders)
        whitening = INITIAL_SCALES.gmp_size * fitted_mixing(descriptor, numbers, pairs)
        inputs = cls(
            descriptor,
            shape,
            whitening,
            amplitudes=np.ones((orders, waves)),
            sizes=np.ones(len(paths)),
            centres=np.empty(0),
            weights=weights,
        )
        return inputs._with_scaled_waves(numbers, pairs)._with_scaled_features(numbers, pairs)

    def _with_scaled_waves(self, numbers: np.ndarray, pairs: Pairs) -> LearnedInputs:
        """Replace amplitudes of 1 by those that give these atoms' moments their initial size."""
        orders, waves = self.amplitudes.shape
        widths = len(self.descriptor.sigmas)
        table = RadialTable(self.radial, self.descriptor.cutoff, KNOT_SPACING)
        moments = Moments(pairs, *table.lookup(numbers), table.spacing).values[:, :, widths:]
        moments[:, 0] -= centres_of(numbers, moments[:, 0])[numbers]
        # Order l has 2l + 1 components, which start at index l².
        squares = np.add.reduceat(np.mean(moments**2, axis=(0, 2)), np.arange(orders) ** 2)
        components = 2 * np.arange(orders) + 1
        spread = np.sqrt(squares / components + INITIAL_SCALES.wave_spread_floor**2)
        powers = np.linspace(0, INITIAL_SCALES.max_damping_power, waves)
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
        orders, waves = self.amplitudes.shape
        x = np.minimum(distances / self.descriptor.cutoff, 1)[:, None, None]
        phase = np.pi * (x + WAVE_WARP * x * (1 - x)) * np.arange(waves)
        # The harmonics carry a factor r to the power l, which this almost takes out again.
        power = (distances[:, None, None] ** 2 + SOFTENING) ** (-np.c_[:orders] / 2)
        cosines = self.amplitudes * np.cos(phase) * (1 - x**2) ** 2 * power
        gmp_functions = MixedRadial(self.descriptor, self.whitening)(number, distances)
        return np.concatenate([gmp_functions, cosines], axis=2)

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Expansion:
        """Return the features, before centring."""
        return self.basis.expand(numbers, pairs)

    def project(self, values: np.ndarray) -> np.ndarray:
        """Return the values unchanged. Unlike `InputMap`, these inputs need no projection."""
        return values

    def basis_of(self, weights: RadialWeights, dtype: Any) -> LearnedBasis:
        """Return the basis for other weights, which computes in this precision."""
        table = RadialTable(self.radial, self.descriptor.cutoff, KNOT_SPACING, dtype)
        paths = self.shape.paths(len(self.amplitudes))
        return LearnedBasis(table, weights.of_pairs, weights.mixing, paths, self.sizes)

    @cached_property
    def basis(self) -> LearnedBasis:
        """The tables from which the kernels compute the features, in float64."""
        weights = RadialWeights(*(array.astype(float) for array in self.weights))
        return self.basis_of(weights, float)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays for a model file."""
        fixed = {name: getattr(self, name) for name in ("whitening", "amplitudes", "sizes")}
        return fixed | {"centres": self.centres} | self.weights._asdict()

    @classmethod
    def from_arrays(
        cls, descriptor: GMPDescriptor, shape: InputShape, arrays: Mapping[str, np.ndarray]
    ) -> LearnedInputs:
        """Rebuild the inputs from what `arrays` returned, checking the shapes."""
        orders = max(descriptor.orders) + 1
        widths, waves = _function_counts(descriptor)
        paths = len(shape.paths(orders))
        channels = shape.channels
        width = shape.embedding
        weights = RadialWeights(
            checked(arrays, "codes", (2, ELEMENTS, width)),
            checked(arrays, "core", (orders, width * (widths + waves), width * channels)),
            checked(arrays, "mixing", (orders, channels, shape.copies * channels)),
        )
        return cls(
            descriptor,
            shape,
            checked(arrays, "whitening", (orders, widths, widths)),
            checked(arrays, "amplitudes", (orders, waves)),
            checked(arrays, "sizes", (paths,)),
            checked(arrays, "centres", (ELEMENTS, paths * channels)),
            weights,
        )


def _function_counts(descriptor: GMPDescriptor) -> tuple[int, int]:
    """Return the number of GMP functions and of cosines."""
    widths = len(descriptor.sigmas)
    # The kernels need a number of functions that is a multiple of CHANNEL_BLOCK.
    padding = -(widths + MIN_WAVES) % CHANNEL_BLOCK
    return widths, MIN_WAVES + padding


def _initial_weights(
    shape: InputShape, orders: int, functions: int, elements: np.ndarray, rng: np.random.Generator
) -> RadialWeights:
    """Draw unit codes, a small random core, and an orthogonal mixing for each copy."""
    width = shape.embedding
    channels = shape.channels
    codes = rng.normal(size=(2, ELEMENTS, width))
    codes /= np.linalg.norm(codes, axis=2, keepdims=True)
    for side in codes:  # the elements at hand start as far apart as they can
        left, _, right = np.linalg.svd(side[elements], full_matrices=False)
        side[elements] = left @ right / np.linalg.norm(left, axis=1, keepdims=True)
    scale = INITIAL_SCALES.pair_size / math.sqrt(functions)
    core = rng.normal(0, scale, (orders, width * functions, width * channels))
    rotations = np.linalg.qr(rng.normal(size=(orders, shape.copies, channels, channels)))[0]
    return RadialWeights(codes, core, rotations.swapaxes(1, 2).reshape(orders, channels, -1))
