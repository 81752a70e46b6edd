"""Pulay stress: the gap between a code's printed stress and the strain derivative of its energy.

Plane-wave codes have one when their cutoff is too low. A potential that is trained on such labels
carries it as a separate constant, which `training.pulay_fit` measures.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.storage.arrays import checked
from ase_uq.structures.geometry import has_stress

DIAGONAL = np.array([1.0, 1.0, 1.0, 0.0, 0.0, 0.0])
"""The unit tensor in Voigt form."""


@dataclass(frozen=True)
class PulayStress:
    """A constant that a potential adds to the diagonal of its stress, and not to its energy.

    It comes from the basis set around the atoms, so vacuum has none. In a cell with more room than
    the bulk, such as a slab's, it acts only on the volume that the atoms would fill.
    An instance counts as false if its stress is zero.
    """

    stress: float = 0.0
    """eV/Å³: the printed stress minus the energy's slope. Too low a cutoff makes it positive."""
    atom_volume: float = 0.0
    """The largest volume in Å³ that one atom is taken to fill."""

    def __bool__(self) -> bool:
        return bool(self.stress)

    def virial(self, atom_count: Any, volume: Any) -> Any:
        """Return stress times filled volume, in eV. ``volume`` is in Å³, and arrays work too."""
        return self.stress * np.minimum(volume, atom_count * self.atom_volume)

    def of(self, atoms: Atoms) -> np.ndarray:
        """Return its part of a structure's stress, Voigt (6,) in eV/Å³."""
        if not (self and has_stress(atoms)):
            return np.zeros(6)
        volume = atoms.cell.volume
        return DIAGONAL * self.virial(len(atoms), volume) / volume

    @classmethod
    def total(cls, parts: list[PulayStress], weight: float = 1.0) -> PulayStress:
        """Return the Pulay stress of a sum of potentials, each of which has this weight."""
        stress = weight * sum(part.stress for part in parts)
        return cls(stress, max(part.atom_volume for part in parts))

    @property
    def notes(self) -> list[str]:
        """A list with the sentence that tells the user of it, or an empty list if it is zero."""
        if not self:
            return []
        return [
            f"the labels have a Pulay stress of {self.stress / units.GPa:.2g} GPa: their stress "
            "differs by that much from the slope of their energy, and so does the model's. "
            "A higher plane-wave cutoff removes it"
        ]

    def arrays(self) -> dict[str, np.ndarray]:
        """Return what a model file holds of it, which is nothing if there is none."""
        return {"pulay": np.array([self.stress, self.atom_volume])} if self else {}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> PulayStress:
        """Rebuild it from the arrays of a model file."""
        if "pulay" not in arrays:
            return cls()
        stress, atom_volume = checked(arrays, "pulay", (2,)).tolist()
        return cls(stress, atom_volume)
