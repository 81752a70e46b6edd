"""The weights that turn fixed radial functions into learned ones, for each pair of elements.

They are W and U of `ase_uq.gmp.learned`. A table of 119 rows is indexed by atomic number.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ase_uq.storage.arrays import ELEMENTS, checked

# These two are part of the meaning of a saved model.
WAVE_WARP = 0.8
"""The cosines oscillate (1 + this) times as fast at r = 0 as on average."""
SOFTENING = 0.25
"""Å². It is added to r² where the cosines are divided by a power of r, to keep them finite."""

INITIAL_CORE_SIZE = 0.5
"""The first size of the part of W that depends on the elements, chosen on validation frames."""


def waves(distances: np.ndarray, cutoff: float, amplitudes: np.ndarray, orders: Any) -> np.ndarray:
    """Return cosines (distances, orders, waves) that are densest at short range, and end smoothly.

    They are for solid harmonics of these ``orders``, and have ``amplitudes`` (orders, waves).
    """
    x = np.minimum(distances / cutoff, 1)[:, None, None]
    phase = np.pi * (x + WAVE_WARP * x * (1 - x)) * np.arange(amplitudes.shape[1])
    # The harmonics carry a factor r to the power l, which this almost takes out again.
    power = (distances[:, None, None] ** 2 + SOFTENING) ** (-np.c_[orders] / 2)
    return amplitudes * np.cos(phase) * (1 - x**2) ** 2 * power


class Dimensions(NamedTuple):
    """The sizes of `RadialWeights`."""

    orders: int
    functions: int
    """The number of fixed radial functions."""
    embedding: int
    """The length of the code that stands for an element."""
    channels: int
    copies: int
    received: int
    """The number of further channels that messages fill."""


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
    """(orders, channels + received channels, copies·channels): it makes the copies."""

    @classmethod
    def random(
        cls, dimensions: Dimensions, elements: np.ndarray, rng: np.random.Generator
    ) -> RadialWeights:
        """Draw unit codes, a small random core, and an orthogonal mixing for each copy."""
        orders, functions, width, channels, copies, received = dimensions
        codes = rng.normal(size=(2, ELEMENTS, width))
        codes /= np.linalg.norm(codes, axis=2, keepdims=True)
        for side in codes:  # the elements at hand start as far apart as they can
            left, _, right = np.linalg.svd(side[elements], full_matrices=False)
            side[elements] = left @ right / np.linalg.norm(left, axis=1, keepdims=True)
        scale = INITIAL_CORE_SIZE / math.sqrt(functions)
        core = rng.normal(0, scale, (orders, width * functions, width * channels))
        inputs = channels + received
        rotations = np.linalg.qr(rng.normal(size=(orders, copies, inputs, channels)))[0]
        return cls(codes, core, rotations.swapaxes(1, 2).reshape(orders, inputs, -1))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], dimensions: Dimensions) -> RadialWeights:
        """Take the weights from the arrays of a model file, checking their shapes."""
        orders, functions, width, channels, copies, received = dimensions
        return cls(
            checked(arrays, "codes", (2, ELEMENTS, width)),
            checked(arrays, "core", (orders, width * functions, width * channels)),
            checked(arrays, "mixing", (orders, channels + received, copies * channels)),
        )

    def astype(self, dtype: Any) -> RadialWeights:
        """Return the weights in this precision. Arrays that already have it are not copied."""
        return RadialWeights(*(np.asarray(array, dtype) for array in self))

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
