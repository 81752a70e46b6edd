"""The repulsive core of the built-in potential, for atoms closer than in any training frame.

A network says nothing sensible there. Inside a pair's core radius, the two atoms' network energies
fade out, and the screened nuclear repulsion of Ziegler, Biersack and Littmark (ZBL) fades in. The
core is zero on all training data, so training does not involve it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ase import units
from ase.data import covalent_radii

from ase_uq.structures.neighbors import Pairs, check_separation


@dataclass(frozen=True)
class CoreSettings:
    """Where the repulsive core takes over from the network. The values were set by hand."""

    outer_fraction: float = 0.85
    """The core radius, as a share of the pair's shortest training distance or of the sum of its
    covalent radii, whichever is smaller."""
    inner_fraction: float = 0.65
    """Below this fraction of the core radius, only the ZBL repulsion is left."""
    unseen_bond_fraction: float = 0.8
    """The shortest distance assumed for a pair that was never seen, over the sum of its covalent
    radii. Such a pair may form a multiple bond, which is well under that sum."""
    min_separation: float = 0.01
    """Å. Closer atoms are refused, since the direction of their force means nothing."""


CORE = CoreSettings()

# The universal ZBL screening function is Σ height · exp(-rate · r / a), with the screening length
# a = _ZBL_LENGTH / (Z₁^_ZBL_POWER + Z₂^_ZBL_POWER) in Å.
_ZBL_HEIGHTS = np.array([0.18175, 0.50986, 0.28022, 0.02817])
_ZBL_RATES = np.array([3.19980, 0.94229, 0.40290, 0.20162])
_ZBL_LENGTH = 0.46850
_ZBL_POWER = 0.23


def shortest_distances(numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return the shortest distance (Å) between each two elements, by atomic number; inf if none."""
    shortest = np.full((len(covalent_radii),) * 2, np.inf)
    np.minimum.at(shortest, tuple(numbers[pairs.ends].T), pairs.distances())
    return np.minimum(shortest, shortest.T)


def core_radii(shortest: np.ndarray) -> np.ndarray:
    """Return the core radius (119, 119) in Å of each two elements, given `shortest_distances`."""
    bonds = covalent_radii[:, None] + covalent_radii
    if_seen = np.minimum(shortest, bonds)
    if_unseen = CORE.unseen_bond_fraction * bonds
    return CORE.outer_fraction * np.where(np.isfinite(shortest), if_seen, if_unseen)


class Contacts:
    """The core's terms for the pairs of one structure that lie inside their core radius.

    ``rows`` are the indices of those pairs among ``pairs``, and ``radii`` are the `core_radii`.
    """

    def __init__(
        self, numbers: np.ndarray, pairs: Pairs, radii: np.ndarray, rows: np.ndarray
    ) -> None:
        self._rows = rows
        close = Pairs(pairs.ends[self._rows], pairs.vectors[self._rows])
        check_separation(close, CORE.min_separation)
        self._ends = close.ends
        elements = numbers[close.ends]
        r = close.distances()
        radius = radii[elements[:, 0], elements[:, 1]]
        self._directions = close.vectors / r[:, None]
        width = radius * (1 - CORE.inner_fraction)
        t = np.clip((r - CORE.inner_fraction * radius) / width, 0, 1)
        # The switch rises smoothly from 0 (only ZBL) to 1 (only the network). `apply` divides by
        # it, so it never quite reaches zero.
        self._switch = np.maximum(t**3 * (10 - 15 * t + 6 * t**2), 1e-30)
        self._switch_slope = 30 * (t * (1 - t)) ** 2 / width
        self._zbl, self._zbl_slope = _zbl(elements, r)
        self.kept = np.ones(len(numbers))
        """The share (N,) of each atom's network energy that is kept."""
        np.multiply.at(self.kept, self._ends, self._switch[:, None])

    def apply(
        self, energies: np.ndarray, pair_gradients: np.ndarray, atom_weights: np.ndarray | None
    ) -> np.ndarray:
        """Return the atoms' energies (N,) in eV with the core applied.

        The core's derivative by the pair vectors is added to ``pair_gradients`` (P, 3) in place.
        ``atom_weights`` (N,) multiply the atoms' energies in that derivative; None means all ones.
        """
        energies = energies * self.kept
        weights = np.ones(self._ends.shape) if atom_weights is None else atom_weights[self._ends]
        slope = (weights * energies[self._ends]).sum(axis=1) * self._switch_slope / self._switch
        repulsion = self._zbl_slope * (1 - self._switch) - self._zbl * self._switch_slope
        slope += weights.mean(axis=1) * repulsion
        pair_gradients[self._rows] += slope[:, None] * self._directions
        np.add.at(energies, self._ends, (self._zbl * (1 - self._switch) / 2)[:, None])
        return energies


def _zbl(elements: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the repulsion (eV) and its slope for pairs of atomic numbers (P, 2)."""
    rates = np.outer((elements**_ZBL_POWER).sum(axis=1) / _ZBL_LENGTH, _ZBL_RATES)
    coulomb = units.Hartree * units.Bohr * elements.prod(axis=1) / r
    terms = coulomb[:, None] * _ZBL_HEIGHTS * np.exp(-rates * r[:, None])
    return terms.sum(axis=1), -(terms * (rates + 1 / r[:, None])).sum(axis=1)
