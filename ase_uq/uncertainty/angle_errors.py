"""The part of a model's random error that depends on the angles between an atom's neighbours.

A torsion, or a change from cubic to hexagonal stacking, leaves nearly all distances as they are, so
a random pair potential hardly sees it. This part is a random multiple of each atom's

    Q_l = Σ_m (Σ_j w(r_j) Y_lm(direction to j))²

for a few orders l, with other multiples for each element. These are Steinhardt's order parameters,
squared and not normalised. The form was chosen on torsions and on close-packed metals. In shapes,
N counts the atoms and L the orders.
"""

from __future__ import annotations

import numpy as np

from ase_uq.gmp.expansion import Moments, RadialTable
from ase_uq.structures.neighbors import Pairs, forces_and_virials

ORDERS = range(3, 7)
"""The orders l. Lower ones mostly see a missing neighbour, as the pair potential already does."""
CUTOFF = 4.5
"""Å. A neighbour's weight w is (1 - r² / this²)²."""
KNOT_SPACING = 0.05
"""Å between the knots of the table of those weights."""
SHORTEST = 0.3
"""Å. A nearer neighbour counts less, so that the weights stay finite."""


def _weights(_: int, distances: np.ndarray) -> np.ndarray:
    """Return w (distances, orders, 1) for any element, over the rˡ of the solid harmonics."""
    powers = np.maximum(distances, SHORTEST)[:, None] ** -np.arange(ORDERS.stop)
    return ((1 - (distances[:, None] / CUTOFF) ** 2) ** 2 * powers)[:, :, None]


_TABLE = RadialTable(_weights, CUTOFF, KNOT_SPACING)
_IS_OF_ORDER = np.sqrt(np.arange(ORDERS.stop**2)).astype(int)[:, None] == ORDERS
"""(rows, L): whether a row lm of the moments belongs to each of the orders."""


class Angles:
    """The order parameters of one structure, from its atomic numbers and its pairs."""

    def __init__(self, numbers: np.ndarray, pairs: Pairs) -> None:
        self._numbers = numbers
        is_near = pairs.distances() < CUTOFF
        self._pairs = Pairs(pairs.ends[is_near], pairs.vectors[is_near])
        self._moments = Moments(self._pairs, *_TABLE.lookup(0 * numbers), _TABLE.spacing)
        self.values = self._moments.values[:, :, 0] ** 2 @ _IS_OF_ORDER
        """(N, L): each atom's Q_l."""

    def derivatives(self, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the forces (N, 3) and the virials (N, 3, 3) of Σ ``heights`` (N, L) · `values`."""
        by_moment = 2 * self._moments.values * (heights @ _IS_OF_ORDER.T)[:, :, None]
        gradients = self._moments.pair_gradients(by_moment)
        return forces_and_virials(*self._pairs, gradients, len(self._numbers))

    def force_variances(self) -> np.ndarray:
        """Return each atom's mean square force (N,), if each random multiple has the variance 1."""
        variances = np.zeros(len(self._numbers))
        for number in np.unique(self._numbers):
            for of_order in np.eye(len(ORDERS)):
                forces, _ = self.derivatives(np.outer(self._numbers == number, of_order))
                variances += (forces**2).sum(axis=1)
        return variances
