"""The errors and the scales of labelled structures, from which any α takes its quantiles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from ase_uq.storage.arrays import ELEMENTS, NamedArrays, checked

_OF_STRESS = ("stress_errors", "stress_scales")
_PER_ATOM = ("numbers", "force_errors", "force_scales", "atom_distances")


@dataclass(frozen=True)
class CalibrationErrors(NamedArrays):
    """S calibration structures with A atoms in all. Errors are absolute, in eV and eV/Å."""

    sizes: np.ndarray
    energy_errors: np.ndarray
    energy_scales: np.ndarray
    distances: np.ndarray
    numbers: np.ndarray
    """(A,), like the rest from here on."""
    force_errors: np.ndarray
    """The length of each error vector; NaN where there is no label."""
    force_scales: np.ndarray
    atom_distances: np.ndarray
    """NaN for atoms that are not judged."""
    stress_errors: np.ndarray
    """(S,): the largest component, in eV/Å³; NaN where there is no label."""
    stress_scales: np.ndarray
    """(S,); NaN where no stress is defined."""
    units: np.ndarray
    """(S,): the run or the block of time that a structure shares with others, or -1."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> CalibrationErrors:
        sizes = checked(arrays, "sizes", (None,), "i")
        return cls(
            *(
                checked(
                    arrays,
                    name,
                    (int(sizes.sum()) if name in _PER_ATOM else len(sizes),),
                    "i" if name in ("sizes", "numbers", "units") else "f",
                    finite=name not in ("force_errors", "atom_distances", *_OF_STRESS),
                )
                for name in (field.name for field in fields(cls))
            )
        )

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
        """Return (S, 119): the atoms of each element."""
        cells = self.owners * ELEMENTS + self.numbers
        return (
            np.bincount(cells, minlength=len(self) * ELEMENTS).reshape(-1, ELEMENTS).astype(float)
        )

    def unscaled(self) -> CalibrationErrors:
        """Return the same errors as a constant bar would score them."""
        ones = {"energy_scales": np.ones(len(self)), "force_scales": np.ones(len(self.numbers))}
        return replace(self, **ones)

    def select(self, chosen: np.ndarray) -> CalibrationErrors:
        """Return the structures where the mask (S,) is true."""
        atoms = chosen[self.owners]
        return CalibrationErrors(
            **{k: v[atoms if k in _PER_ATOM else chosen] for k, v in self.arrays().items()}
        )
