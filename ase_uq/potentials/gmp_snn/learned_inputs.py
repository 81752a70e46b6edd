"""The inputs of the default network: learned radial functions, and four-body invariants."""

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
from ase_uq.potentials.gmp_snn.inputs import SPACING, MixedRadial, centres_of, fitted_mixing
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs

WAVES, WARP = 8, 0.8
"""The fewest cosines that join the GMP functions, and how much denser they are at short range.
These two and `SHAPES` are part of the meaning of a saved model."""

# Where training starts. Chosen on validation frames of two molecules and four solids.
GMP_SIZE = 2.5
WAVE_SIZE = 0.6
WAVE_DAMPING = 0.85
PAIR_SIZE = 0.5
FEATURE_SIZE = 0.3


class InputShape(NamedTuple):
    """How wide the learned inputs are."""

    channels: int
    copies: int
    """Mixed copies of the moments, whose products are the features."""
    embedding: int
    """Numbers that stand for an element."""
    triples: tuple[tuple[int, int, int], ...]
    """The orders of the four-body products."""
    orders: int
    """How many there are, from l = 0, unless a descriptor is given."""
    epochs: int
    atom_steps: float
    """The default budget is that many passes over the data, up to this many atoms in all steps."""

    def paths(self, orders: int) -> list[Path]:
        """Return the features' factors. The first few paths already sum up the surroundings."""
        couples = list(combinations_with_replacement(range(self.copies), 2))
        paths: list[Path] = [[(0, 0)]]
        paths += [[(n, a), (n, b)] for a, b in couples for n in range(1, orders)]
        for index, triple in enumerate(own for own in self.triples if max(own) < orders):
            paths.append([(n, (index + slot) % self.copies) for slot, n in enumerate(triple)])
        return paths


_TRIPLES = (
    *((1, 1, 2), (2, 2, 2), (1, 2, 3), (2, 3, 3), (1, 1, 2), (2, 2, 2)),
    *((2, 2, 4), (1, 3, 4), (3, 3, 4), (2, 4, 4)),
)
SHAPES = {
    "standard": InputShape(16, 3, 4, _TRIPLES, 5, 200, 2.4e6),
    "large": InputShape(
        32, 2, 4, (*_TRIPLES, (1, 2, 3), (1, 4, 5), (2, 3, 5), (3, 4, 5)), 6, 500, 3.6e6
    ),
}


class RadialWeights(NamedTuple):
    """What training changes in the inputs. For a central element Z and a neighbour Z′,

        W[l, k, c] = δ_kc + Σ_ab codes[0, Z, a] codes[1, Z′, b] core[l, (b, k), (a, c)]

    so the weights do not grow with the number of elements, and a new one needs only its codes.
    """

    codes: np.ndarray
    """(2, 119, embedding)."""
    core: np.ndarray
    """(orders, embedding·functions, embedding·channels)."""
    mixing: np.ndarray
    """(orders, channels, copies·channels)."""

    def of_pairs(self, central: np.ndarray, neighbour: np.ndarray) -> np.ndarray:
        """Return W (pairs, orders, functions, channels)."""
        by_codes = self._by_codes()
        weights = self._code_products(central, neighbour) @ by_codes.reshape(len(by_codes), -1)
        weights = weights.reshape(-1, *by_codes.shape[1:])
        return weights + np.eye(*by_codes.shape[2:], dtype=weights.dtype)

    def gradients(self, elements: np.ndarray, by_pair: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Turn ∂loss/∂W, for all ordered pairs of the elements, into that by codes and core."""
        count = len(elements)
        width = self.codes.shape[2]
        by_codes = self._by_codes()
        by_pair = by_pair.reshape(count**2, -1)
        (central, neighbour) = self.codes[:, elements]
        products = self._code_products(np.repeat(elements, count), np.tile(elements, count))
        core = (products.T @ by_pair).reshape(width, width, *by_codes.shape[1:])
        both = (by_pair @ by_codes.reshape(width**2, -1).T).reshape(count, count, width, width)
        codes = np.zeros_like(self.codes)
        codes[0, elements] = np.einsum("ijab,jb->ia", both, neighbour)
        codes[1, elements] = np.einsum("ijab,ia->jb", both, central)
        return codes, core.transpose(2, 1, 3, 0, 4).reshape(self.core.shape)

    def _code_products(self, central: np.ndarray, neighbour: np.ndarray) -> np.ndarray:
        products = self.codes[0, central, :, None] * self.codes[1, neighbour, None]
        return products.reshape(len(products), -1)

    def _by_codes(self) -> np.ndarray:
        """Return the core as ((a, b), orders, functions, channels)."""
        (orders, rows, _) = self.core.shape
        width = self.codes.shape[2]
        core = self.core.reshape(orders, width, rows // width, width, -1).transpose(3, 1, 0, 2, 4)
        return core.reshape(width**2, *core.shape[2:])


@dataclass(frozen=True)
class LearnedInputs:
    """Maps a structure to inputs ``features - centres[Z]``; see `ase_uq.gmp.learned`."""

    descriptor: GMPDescriptor
    shape: InputShape
    whitening: np.ndarray
    """(orders, widths, widths): recombines the GMP functions, as `InputMap.mixing` does."""
    amplitudes: np.ndarray
    """(orders, waves): the size of each cosine."""
    sizes: np.ndarray
    """(paths,): what each path's features are multiplied by."""
    centres: np.ndarray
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
        (widths, waves) = _function_counts(descriptor)
        weights = _first_weights(shape, orders, widths + waves, np.unique(numbers), rng)
        paths = shape.paths(orders)
        whitening = GMP_SIZE * fitted_mixing(descriptor, numbers, pairs)
        ones = np.ones((orders, waves)), np.ones(len(paths)), np.empty(0)
        inputs = cls(descriptor, shape, whitening, *ones, weights)

        table = RadialTable(inputs.radial, descriptor.cutoff, SPACING)
        moments = Moments(pairs, *table.lookup(numbers), table.spacing).values[:, :, widths:]
        moments[:, 0] -= centres_of(numbers, moments[:, 0])[numbers]
        squares = np.add.reduceat(np.mean(moments**2, axis=(0, 2)), np.arange(orders) ** 2)
        spread = np.sqrt(squares / (2 * np.arange(orders) + 1) + 0.15**2)
        damping = WAVE_SIZE * WAVE_DAMPING ** np.linspace(0, 7, waves)
        inputs = replace(inputs, amplitudes=damping / spread[:, None])

        features = inputs.expand(numbers, pairs).features
        centres = centres_of(numbers, features)
        squares = np.mean((features - centres[numbers]) ** 2, axis=0).reshape(len(paths), -1)
        sizes = FEATURE_SIZE / np.sqrt(squares.mean(axis=1) + 0.1**2)
        return replace(inputs, sizes=sizes, centres=centres * np.repeat(sizes, shape.channels))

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
        phase = np.pi * (x + WARP * x * (1 - x)) * np.arange(waves)
        # The harmonics carry a factor r to the l, which this all but takes out again.
        power = (distances[:, None, None] ** 2 + 0.25) ** (-np.c_[:orders] / 2)
        cosines = self.amplitudes * np.cos(phase) * (1 - x**2) ** 2 * power
        return np.concatenate(
            [MixedRadial(self.descriptor, self.whitening)(number, distances), cosines], axis=2
        )

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Expansion:
        """Return the features, before centring."""
        return self.basis.expand(numbers, pairs)

    def project(self, values: np.ndarray) -> np.ndarray:
        return values

    def basis_of(self, weights: RadialWeights, dtype: Any) -> LearnedBasis:
        """Return the basis for other weights, which computes in this precision."""
        table = RadialTable(self.radial, self.descriptor.cutoff, SPACING, dtype)
        paths = self.shape.paths(len(self.amplitudes))
        return LearnedBasis(table, weights.of_pairs, weights.mixing, paths, self.sizes)

    @cached_property
    def basis(self) -> LearnedBasis:
        return self.basis_of(RadialWeights(*(own.astype(float) for own in self.weights)), float)

    def arrays(self) -> dict[str, np.ndarray]:
        fixed = {name: getattr(self, name) for name in ("whitening", "amplitudes", "sizes")}
        return fixed | {"centres": self.centres} | self.weights._asdict()

    @classmethod
    def from_arrays(
        cls, descriptor: GMPDescriptor, shape: InputShape, arrays: Mapping[str, np.ndarray]
    ) -> LearnedInputs:
        orders = max(descriptor.orders) + 1
        (widths, waves) = _function_counts(descriptor)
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
    return widths, WAVES + -(widths + WAVES) % CHANNEL_BLOCK


def _first_weights(
    shape: InputShape, orders: int, functions: int, elements: np.ndarray, rng: np.random.Generator
) -> RadialWeights:
    width = shape.embedding
    channels = shape.channels
    codes = rng.normal(size=(2, ELEMENTS, width))
    codes /= np.linalg.norm(codes, axis=2, keepdims=True)
    for side in codes:  # the elements at hand start as far apart as they can
        left, _, right = np.linalg.svd(side[elements], full_matrices=False)
        side[elements] = left @ right / np.linalg.norm(left, axis=1, keepdims=True)
    core = rng.normal(
        0, PAIR_SIZE / math.sqrt(functions), (orders, width * functions, width * channels)
    )
    turns = np.linalg.qr(rng.normal(size=(orders, shape.copies, channels, channels)))[0]
    return RadialWeights(codes, core, turns.swapaxes(1, 2).reshape(orders, channels, -1))
