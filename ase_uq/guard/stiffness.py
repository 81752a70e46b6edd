"""The strain that an error in the stress causes in a cell that is free to move.

The guard's limit for a moving cell is on this strain: the expected pressure error divided by the
stiffness that the model itself predicts for the structure.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from ase import Atoms, units
from ase.stress import voigt_6_to_full_3x3_stress

from ase_uq.errors import InputError
from ase_uq.guard.tolerance import pressure_error
from ase_uq.potentials.base import Potential
from ase_uq.structures.cutting.units import units_of
from ase_uq.structures.geometry import has_stress
from ase_uq.structures.vacuum import filled_axes
from ase_uq.uncertainty.bars import Bars


@dataclass(frozen=True)
class StiffnessSettings:
    """How a stiffness is measured, and how far a measurement carries over to other volumes."""

    test_strain: float = 0.005
    """The compression over which it is measured. Single precision resolves that well."""
    least_stiffness: float = 3.0
    """GPa, which is a bulk modulus of 1 GPa. Only a gas is softer, or a cell that is torn apart."""
    softening_exponent: float = 6.0
    """The stiffness falls by at most this power of the volume. Most solids have 4 to 5."""


SETTINGS = StiffnessSettings()


def stiffness(potential: Potential, atoms: Atoms) -> float:
    """Return the stress per strain in GPa along the softest direction, under even compression.

    That is three times the bulk modulus of a cubic crystal. Molecules are moved whole, since a cell
    does not shrink by its covalent bonds. Nothing relaxes, so a liquid or an open framework is
    softer than this says.
    """
    # A filled axis is one that runs through no vacuum.
    filled = filled_axes(atoms)
    if not has_stress(atoms) or not filled.any():
        return SETTINGS.least_stiffness
    offsets = _offsets_from_molecule_centres(atoms)
    squeezed = atoms.copy()
    squeezed.cell = atoms.cell.array * (1 - SETTINGS.test_strain)
    squeezed.positions = atoms.positions - SETTINGS.test_strain * (atoms.positions - offsets)

    def stress_between_molecules(frame: Atoms) -> np.ndarray:
        prediction = potential.predict_with_stress(frame)
        if prediction.stress is None or prediction.forces is None:
            return np.zeros((3, 3))
        intramolecular = offsets.T @ prediction.forces / frame.cell.volume
        atomic_stress = voigt_6_to_full_3x3_stress(prediction.stress)
        return atomic_stress + (intramolecular + intramolecular.T) / 2

    change = stress_between_molecules(atoms) - stress_between_molecules(squeezed)
    directions = np.linalg.qr(atoms.cell.array[filled].T)[0]
    softest = np.linalg.eigvalsh(directions.T @ np.nan_to_num(change) @ directions)[0]
    return max(float(softest) / SETTINGS.test_strain / units.GPa, SETTINGS.least_stiffness)


@lru_cache(1)
def stiffness_of(bars: Bars) -> float:
    """Return the `stiffness` of one whole structure. It costs two more calls of the model."""
    return stiffness(bars.signals.potential, bars.signals.frames[0])


def strain_error(bars: Bars) -> np.ndarray:
    """Return the relative error to expect in a cell length of one structure, shape (1,)."""
    return pressure_error(bars) / stiffness_of(bars)


class StiffnessCache:
    """The latest stiffness that a run has measured, which spares most steps a new measurement."""

    def __init__(self) -> None:
        self._model_and_size: tuple[str, int] | None = None
        self._stiffness = SETTINGS.least_stiffness
        self._volume = 1.0

    def keeps_within(self, bars: Bars, tolerance: float, measure: Callable[[], float]) -> bool:
        """Tell whether the `strain_error` is within the tolerance.

        ``measure`` returns the present stiffness in GPa. It is called only if neither the least
        possible stiffness nor the cached one, lowered for the change of volume, settles the
        question.
        """
        error = pressure_error(bars)[0]
        if error <= tolerance * SETTINGS.least_stiffness:
            return True
        volume = bars.signals.volumes[0]
        model_and_size = bars.signals.potential.fingerprint, int(bars.signals.sizes[0])
        volume_ratio = min(volume / self._volume, self._volume / volume)
        softening = volume_ratio**SETTINGS.softening_exponent
        if (
            model_and_size == self._model_and_size
            and error <= tolerance * self._stiffness * softening
        ):
            return True
        self._model_and_size = model_and_size
        self._stiffness = measure()
        self._volume = volume
        return bool(error / self._stiffness <= tolerance)


def _offsets_from_molecule_centres(atoms: Atoms) -> np.ndarray:
    """Return each atom's offset (N, 3) in Å from its molecule's centre; zero in a network."""
    try:
        # The units are molecules, ions and single atoms. No molecule is split by the cell's faces.
        molecule_of_atom, positions, _ = units_of(atoms, len(atoms))
    except InputError:  # an endless polymer
        return np.zeros((len(atoms), 3))
    sums = np.stack([np.bincount(molecule_of_atom, column) for column in positions.T], axis=1)
    centres = sums / np.bincount(molecule_of_atom)[:, None]
    return positions - centres[molecule_of_atom]
