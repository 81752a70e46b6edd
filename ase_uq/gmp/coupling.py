"""Coefficients that combine one, two or three multipole moments into a rotational invariant.

For moments of the orders l₁, l₂ and l₃, the invariant is

    Σ_m₁m₂m₃ C[m₁, m₂, m₃] M[l₁m₁] M[l₂m₂] M[l₃m₃],    C ∝ ∫ Y_l₁m₁ Y_l₂m₂ Y_l₃m₃ dΩ

Most C are zero. This module lists the others, and the kernels of `products.py` sum over that list.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np

from ase_uq.gmp.moments import HARMONIC_PARTS, solid_harmonics
from ase_uq.gmp.simd import lane_count

Path = Sequence[Sequence[int]]
"""The one to three factors of an invariant. Each is an order l and the index of a copy.

The copies of the moments differ in how their channels are mixed; see `learned.py`.
"""
MAX_FACTORS = 3
NO_FACTOR = -1
"""Fills the unused places of a path that has fewer than three factors."""
ZERO_INTEGRAL = 1e-9
"""A smaller integral vanishes by symmetry, and is only rounding error."""


def coupling_table(paths: Sequence[Path], copies: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List the T non-zero terms of all paths, for moments that come in ``copies`` copies.

    Returns
    -------
    starts
        (paths + 1,): the first term of each path, and then T.
    factors
        (T, 3): each is ``row · copies + copy``, with the row of `solid_harmonics`, or `NO_FACTOR`.
    coefficients
        (T,): the C of each term. Those of one path form a vector of unit length.
    """
    starts = [0]
    factors = []
    coefficients = []
    for path in paths:
        integrals = _sphere_integrals(tuple(order for order, _ in path))
        path_factors, path_coefficients = _terms(path, integrals, copies)
        factors.append(path_factors)
        coefficients.append(path_coefficients)
        starts.append(starts[-1] + len(path_factors))
    return np.array(starts), np.concatenate(factors).copy(), np.concatenate(coefficients)


def covariant_table(
    products: Sequence[Sequence[Path]], sizes: np.ndarray, copies: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `coupling_table`, for products that turn with the structure as moments do.

    ``products[l]`` lists the products of the order l, and ``sizes`` (orders, products) holds a
    factor for each. Every component m of a product is one path of the result. The paths are sorted
    by their row lm, and then by product.
    """
    starts = [0]
    factors = []
    coefficients = []
    for order, paths in enumerate(products):
        for component, (index, path) in product(range(2 * order + 1), enumerate(paths)):
            orders = tuple(factor_order for factor_order, _ in path)
            integrals = _sphere_integrals((*orders, order))[..., component]
            path_factors, path_coefficients = _terms(path, integrals, copies)
            factors.append(path_factors)
            coefficients.append(sizes[order, index] * path_coefficients)
            starts.append(starts[-1] + len(path_factors))
    return np.array(starts), np.concatenate(factors).copy(), np.concatenate(coefficients)


def _terms(path: Path, integrals: np.ndarray, copies: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors and the coefficients of the non-zero ``integrals`` of one path."""
    orders, copy_indices = np.array(path).T
    m_indices = _interleaved(np.argwhere(abs(integrals) > ZERO_INTEGRAL))
    # The rows of order l start at l².
    factors = (m_indices + orders**2) * copies + copy_indices
    padding = [(0, 0), (0, MAX_FACTORS - len(path))]
    coefficients = integrals[tuple(m_indices.T)] / np.linalg.norm(integrals)
    return np.pad(factors, padding, constant_values=NO_FACTOR), coefficients


def _interleaved(terms: np.ndarray) -> np.ndarray:
    """Reorder sorted terms by taking one from each quarter of the list in turn.

    Successive terms then seldom share a factor, so the CPU need not wait for one term's sum
    before it adds the next.
    """
    quarter = len(terms) // 4 + 1
    return terms[np.argsort(np.arange(len(terms)) % quarter, kind="stable")]


@cache
def _sphere_integrals(orders: tuple[int, ...]) -> np.ndarray:
    """Return ∫ Y_l₁m₁ Y_l₂m₂ ... dΩ up to a constant factor, with one axis for each m.

    The grid is Gauss-Legendre in cos θ and even in φ, and is exact for polynomials of this degree.
    """
    degree = sum(orders)
    heights, weights = np.polynomial.legendre.leggauss(degree // 2 + 1)
    angles = np.linspace(0, 2 * np.pi, degree + 1, endpoint=False)
    integrals = np.zeros([2 * order + 1 for order in orders])
    # The axes are the row lm, the value and its three derivatives, and the SIMD lane. Only the
    # value in the first lane is used.
    harmonics = np.empty(((max(orders) + 1) ** 2, HARMONIC_PARTS, lane_count(np.float64)))
    for z, weight in zip(heights, weights, strict=True):
        for angle in angles:
            in_plane = np.sqrt(1 - z * z) * np.exp(1j * angle)
            direction = np.array([[in_plane.real, in_plane.imag, z]])
            solid_harmonics(direction, 0, max(orders) + 1, harmonics, False)
            integrand = np.array(weight)
            for order in orders:
                rows = slice(order * order, (order + 1) ** 2)
                integrand = np.multiply.outer(integrand, harmonics[rows, 0, 0])
            integrals += integrand
    if abs(integrals).max() < ZERO_INTEGRAL:
        raise ValueError(f"the orders {orders} give no invariant")
    return integrals
