"""Pulay stress: the gap between a code's printed stress and the slope of its printed energy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.storage.arrays import checked
from ase_uq.structures.geometry import has_stress

DIAGONAL = np.array([1.0, 1.0, 1.0, 0.0, 0.0, 0.0])


@dataclass(frozen=True)
class PulayStress:
    """A constant that a potential adds to the diagonal of its stress, and not to its energy.

    It comes from the basis set around the atoms, so vacuum has none. In a cell with more room than
    the bulk, such as a slab's, it acts only on the volume that the atoms would fill.
    It is false if there is none.
    """

    stress: float = 0.0
    """eV/Å³, as the printed stress less the energy's slope. Too low a cutoff makes it positive."""
    atom_volume: float = 0.0
    """The most Å³ that one atom fills."""

    def __bool__(self) -> bool:
        return bool(self.stress)

    def virial(self, atom_count: Any, volume: Any) -> Any:
        """Return the eV on each diagonal component of stress times volume. It takes arrays too."""
        return self.stress * np.minimum(volume, atom_count * self.atom_volume)

    def of(self, atoms: Atoms) -> np.ndarray:
        """Return its part of a structure's stress, Voigt (6,) in eV/Å³."""
        if not (self and has_stress(atoms)):
            return np.zeros(6)
        volume = atoms.cell.volume
        return DIAGONAL * self.virial(len(atoms), volume) / volume

    @classmethod
    def total(cls, parts: list[PulayStress], weight: float = 1.0) -> PulayStress:
        """Return that of a sum of potentials, each of which has this weight."""
        stress = weight * sum(part.stress for part in parts)
        return cls(stress, max(part.atom_volume for part in parts))

    @property
    def notes(self) -> list[str]:
        """The sentence that reports it, or nothing if there is none."""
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
        return cls(*checked(arrays, "pulay", (2,)).tolist()) if "pulay" in arrays else cls()
