"""The errors of the calibration structures, each with its error scale.

The scale guesses an error's size without a label, and an error divided by its scale is a conformal
score. Errors and scales are both stored, so that quantiles can be taken later for any miscoverage
rate α.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from ase_uq.storage.arrays import ELEMENTS, NamedArrays, checked

_PER_ATOM = ("numbers", "force_errors", "force_scales", "atom_distances")
"""The fields with one value for each atom. The others have one for each structure."""
_INTEGERS = ("sizes", "numbers", "units")
_MAY_BE_NAN = ("force_errors", "atom_distances", "stress_errors", "stress_scales")


@dataclass(frozen=True)
class CalibrationErrors(NamedArrays):
    """The absolute errors and the error scales of S structures with A atoms in all."""

    sizes: np.ndarray
    """The atom counts (S,)."""
    energy_errors: np.ndarray
    """The errors (S,) of the total energies, in eV."""
    energy_scales: np.ndarray
    """The error scales (S,) of the energies."""
    distances: np.ndarray
    """The latent distances (S,) from the training structures."""
    numbers: np.ndarray
    """The atomic numbers (A,)."""
    force_errors: np.ndarray
    """The length (A,) of each error vector in eV/Å; NaN where there is no label."""
    force_scales: np.ndarray
    """The error scales (A,) of the forces."""
    atom_distances: np.ndarray
    """The latent distances (A,) from the training atoms; NaN for ignored fixed atoms."""
    stress_errors: np.ndarray
    """The largest error (S,) of any component in eV/Å³; NaN where there is no label."""
    stress_scales: np.ndarray
    """The error scales (S,) of the stresses; NaN where no stress is defined."""
    units: np.ndarray
    """The MD run or block of time (S,) of each structure, or -1 for an independent one."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> CalibrationErrors:
        """Check the arrays of a model file, and build the record from them."""
        sizes = checked(arrays, "sizes", (None,), "i")
        columns = []
        for field in fields(cls):
            name = field.name
            length = int(sizes.sum()) if name in _PER_ATOM else len(sizes)
            kind = "i" if name in _INTEGERS else "f"
            columns.append(checked(arrays, name, (length,), kind, finite=name not in _MAY_BE_NAN))
        return cls(*columns)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def owners(self) -> np.ndarray:
        """The structure (A,) that each atom belongs to."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @cached_property
    def independent(self) -> np.ndarray:
        """A number (S,) that structures share if they are not independent of each other."""
        return np.where(self.units < 0, -1 - np.arange(len(self)), self.units)

    def counts(self) -> np.ndarray:
        """Return each structure's number of atoms of each element, (S, 119) by atomic number."""
        bins = self.owners * ELEMENTS + self.numbers
        counts = np.bincount(bins, minlength=len(self) * ELEMENTS)
        return counts.reshape(-1, ELEMENTS).astype(float)

    def unscaled(self) -> CalibrationErrors:
        """Return the same errors as a constant bar would score them."""
        ones = {"energy_scales": np.ones(len(self)), "force_scales": np.ones(len(self.numbers))}
        return replace(self, **ones)

    def select(self, chosen: np.ndarray) -> CalibrationErrors:
        """Return the structures where the mask (S,) is true."""
        chosen_atoms = chosen[self.owners]
        selected = {
            name: values[chosen_atoms if name in _PER_ATOM else chosen]
            for name, values in self.arrays().items()
        }
        return CalibrationErrors(**selected)
