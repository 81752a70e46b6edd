"""Which products of moments are rotational invariants, and with which coefficients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from ase_uq.gmp.moments import solid_harmonics

Path = Sequence[Sequence[int]]
"""One to three factors, each an order l and the number of a mixed copy of the moments."""


def coupling_table(paths: Sequence[Path], copies: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return where each path's terms start, their factors (T, 3), and their coefficients (T,).

    A factor is ``row · copies + copy``, with the row of `solid_harmonics`, or -1 for none. The
    coefficients are the integrals of the harmonics' product over the sphere, scaled to unit length.
    """
    starts = [0]
    factors = []
    coefficients = []
    for path in paths:
        orders, own = np.array(path).T
        integrals = _integrals(tuple(orders.tolist()))
        places = np.argwhere(abs(integrals) > 1e-9)
        # Terms in a row then seldom share a factor, so none waits for the last one's sum.
        places = places[np.argsort(np.arange(len(places)) % (len(places) // 4 + 1), kind="stable")]
        rows = (places + orders**2) * copies + own
        factors.append(np.pad(rows, [(0, 0), (0, 3 - len(path))], constant_values=-1))
        coefficients.append(integrals[tuple(places.T)] / np.linalg.norm(integrals))
        starts.append(starts[-1] + len(places))
    return np.array(starts), np.concatenate(factors).copy(), np.concatenate(coefficients)


@cache
def _integrals(orders: tuple[int, ...]) -> np.ndarray:
    """Integrate on a grid that is exact for polynomials of this degree."""
    heights, weights = np.polynomial.legendre.leggauss(sum(orders) // 2 + 1)
    angles = np.linspace(0, 2 * np.pi, sum(orders) + 1, endpoint=False)
    result = np.zeros([2 * n + 1 for n in orders])
    harmonics = np.empty(((max(orders) + 1) ** 2, 4, 8))
    for z, weight in zip(heights, weights, strict=True):
        for angle in angles:
            across = np.sqrt(1 - z * z) * np.exp(1j * angle)
            direction = np.array([[across.real, across.imag, z]])
            solid_harmonics(direction, 0, max(orders) + 1, harmonics, False)
            product = np.array(weight)
            for n in orders:
                product = np.multiply.outer(product, harmonics[n * n : (n + 1) ** 2, 0, 0])
            result += product
    if abs(result).max() < 1e-9:
        raise ValueError(f"the orders {orders} give no invariant")
    return result
