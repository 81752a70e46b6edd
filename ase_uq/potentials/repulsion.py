"""The short-range core: where atoms come closer than in any training frame, ZBL takes over.

A network says nothing sensible there. Between the core radius and `INNER` times that, the two
atoms' network energies fade out and the screened nuclear repulsion of Ziegler, Biersack and
Littmark fades in. The core is zero on all training data, so training does not involve it.
"""

from __future__ import annotations

import numpy as np
from ase import units
from ase.data import covalent_radii

from ase_uq.structures.neighbors import Pairs, check_separation

OUTER = 0.85
INNER = 0.65
COINCIDENT = 0.01
"""Å. Closer than this, the direction of the force means nothing."""
_ZBL_HEIGHTS = np.array([0.18175, 0.50986, 0.28022, 0.02817])
_ZBL_RATES = np.array([3.19980, 0.94229, 0.40290, 0.20162])


def shortest_distances(numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return the shortest distance (Å) between each two elements, by atomic number; inf if none."""
    shortest = np.full((len(covalent_radii),) * 2, np.inf)
    np.minimum.at(shortest, tuple(numbers[pairs.ends].T), pairs.distances())
    return np.minimum(shortest, shortest.T)


def core_radii(shortest: np.ndarray) -> np.ndarray:
    """Return the distance (Å) at which the core sets in, for each two elements."""
    bonds = covalent_radii[:, None] + covalent_radii
    # A pair that was never seen may form a multiple bond, well under the sum of covalent radii.
    return OUTER * np.where(np.isfinite(shortest), np.minimum(shortest, bonds), 0.8 * bonds)


class Contacts:
    """The ``rows`` of the pairs that lie inside their core radius."""

    def __init__(
        self, numbers: np.ndarray, pairs: Pairs, radii: np.ndarray, rows: np.ndarray
    ) -> None:
        self._rows = rows
        close = Pairs(pairs.ends[self._rows], pairs.vectors[self._rows])
        check_separation(close, COINCIDENT)
        self._ends = close.ends
        elements = numbers[close.ends]
        r = close.distances()
        radius = radii[elements[:, 0], elements[:, 1]]
        self._directions = close.vectors / r[:, None]
        width = radius * (1 - INNER)
        t = np.clip((r - INNER * radius) / width, 0, 1)
        self._open = np.maximum(t**3 * (10 - 15 * t + 6 * t**2), 1e-30)
        self._opening = 30 * (t * (1 - t)) ** 2 / width
        self._zbl, self._zbl_slope = _zbl(elements, r)
        self.kept = np.ones(len(numbers))
        """The share (N,) of each atom's network energy that is kept."""
        np.multiply.at(self.kept, self._ends, self._open[:, None])

    def apply(
        self, energies: np.ndarray, pair_gradients: np.ndarray, own: np.ndarray | None
    ) -> np.ndarray:
        """Return the atoms' energies (N,) with the core, and add its part to ∂E/∂d (P, 3).

        ``own`` (N,) weighs each atom's energy in E.
        """
        energies = energies * self.kept
        weights = np.ones(self._ends.shape) if own is None else own[self._ends]
        slope = (weights * energies[self._ends]).sum(axis=1) * self._opening / self._open
        repulsion = self._zbl_slope * (1 - self._open) - self._zbl * self._opening
        slope += weights.mean(axis=1) * repulsion
        pair_gradients[self._rows] += slope[:, None] * self._directions
        np.add.at(energies, self._ends, (self._zbl * (1 - self._open) / 2)[:, None])
        return energies


def _zbl(elements: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the repulsion (eV) and its slope for pairs of atomic numbers (P, 2)."""
    rates = np.outer((elements**0.23).sum(axis=1) / 0.46850, _ZBL_RATES)
    coulomb = units.Hartree * units.Bohr * elements.prod(axis=1) / r
    terms = coulomb[:, None] * _ZBL_HEIGHTS * np.exp(-rates * r[:, None])
    return terms.sum(axis=1), -(terms * (rates + 1 / r[:, None])).sum(axis=1)
