"""A signal for broken or compressed bonds: an atom's bonding compared with the training set.

In the second-moment model of bonding, an atom's energy goes as the root of its neighbour density:

    bonding = √(Σ (1 - r² / REACH²) · exp(-DENSITY_DECAY · (r / r₀ - 1)))

The sum is over the neighbours within `REACH` (4 Å), and r₀ is the sum of the two covalent radii. A
latent distance levels off as an atom loses its neighbours, and this does not. So it tells a bond
that is broken from one that is only stretched. In shapes, A counts all atoms.

A signal is a quantity that hints at the error and needs no label. A pair's ``closeness`` is
1 - r² / REACH².
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from ase_uq.potentials.base import REACH, Potential
from ase_uq.runtime.compiling import vectorised
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.uncertainty.signals.base import Signals, signal
from ase_uq.uncertainty.signals.neighborhood import of_all_atoms
from ase_uq.uncertainty.training_set import Reference

DENSITY_DECAY = 4.0
"""How fast a neighbour's density falls with the relative stretch of its bond; set by hand."""
LEAST_USUAL_BONDING = 0.1
"""An element with hardly any neighbours in training counts as having this much bonding."""


@signal
def bonding(signals: Signals) -> np.ndarray:
    """The root (A,) of each atom's neighbour density. One bond of usual length gives about 1."""
    return signals.joined(_bonding(*signals.neighborhood, signals.part.numbers, covalent_radii))


@signal
def bond_change(signals: Signals) -> np.ndarray:
    """The share (A,) by which `bonding` differs from the training median of the atom's element."""
    usual = signals.training.references["bonds"].usual
    return abs(signals.bonding / usual[signals.numbers] - 1)


@dataclass(frozen=True)
class UsualBonding(Reference):
    """The bonding of the training atoms, which `bond_change` compares with."""

    name = "bonds"

    usual: np.ndarray
    """The median `bonding` (119,) by atomic number. A new element has that of all atoms."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        """Take the medians over the training structures."""
        numbers, values = of_all_atoms(
            frames, lambda near, numbers: _bonding(*near, numbers, covalent_radii)
        )
        usual = np.full(ELEMENTS, np.median(values))
        for number in np.unique(numbers):
            usual[number] = np.median(values[numbers == number])
        return cls(np.maximum(usual, LEAST_USUAL_BONDING))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Check the arrays of a model file, and build the reference from them."""
        return cls(checked(arrays, "usual", (ELEMENTS,)))


@vectorised
def _bonding(
    ends: np.ndarray, closeness: np.ndarray, numbers: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """Return each atom's bonding, given the fields of a `Neighborhood` and the radii in Å."""
    densities = np.zeros(len(numbers))
    for pair in range(len(ends)):
        first = ends[pair, 0]
        second = ends[pair, 1]
        length = REACH * np.sqrt(1 - closeness[pair])
        stretch = length / (radii[numbers[first]] + radii[numbers[second]]) - 1
        density = closeness[pair] * np.exp(-DENSITY_DECAY * stretch)
        densities[first] += density
        densities[second] += density
    return np.sqrt(densities)
