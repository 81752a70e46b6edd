"""How much more or less bonding an atom has than the training atoms of its element.

In the second-moment model of bonding, an atom's energy goes as the root of its neighbour density.
A distance levels off as an atom loses its neighbours, and this does not: it tells a bond that is
broken from one that is only stretched.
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

DECAY = 4.0
"""Of a neighbour's density, over the sum of the two covalent radii."""
FAINTEST = 0.1
"""An element that has hardly any neighbours in training counts as having this much bonding."""


@signal
def bonding(signals: Signals) -> np.ndarray:
    """(A,): the root of the neighbour density. One bond of the usual length gives about 1."""
    return signals.joined(_bonding(*signals.neighborhood, signals.part.numbers, covalent_radii))


@signal
def bond_change(signals: Signals) -> np.ndarray:
    """(A,): the share by which `bonding` differs from the training atoms' median."""
    usual = signals.training.references["bonds"].usual
    return abs(signals.bonding / usual[signals.numbers] - 1)


@dataclass(frozen=True)
class Bonds(Reference):
    name = "bonds"

    usual: np.ndarray
    """(119,): the median `bonding`."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        numbers, values = of_all_atoms(
            frames, lambda near, numbers: _bonding(*near, numbers, covalent_radii)
        )
        usual = np.full(ELEMENTS, np.median(values))
        for number in np.unique(numbers):
            usual[number] = np.median(values[numbers == number])
        return cls(np.maximum(usual, FAINTEST))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(checked(arrays, "usual", (ELEMENTS,)))


@vectorised
def _bonding(
    ends: np.ndarray, closeness: np.ndarray, numbers: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    densities = np.zeros(len(numbers))
    for pair in range(len(ends)):
        first = ends[pair, 0]
        second = ends[pair, 1]
        length = REACH * np.sqrt(1 - closeness[pair])
        stretch = length / (radii[numbers[first]] + radii[numbers[second]]) - 1
        density = closeness[pair] * np.exp(-DECAY * stretch)
        densities[first] += density
        densities[second] += density
    return np.sqrt(densities)
