"""What an error in the stress does to a cell: a strain, through the model's own stiffness."""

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
    """How a stiffness is measured, and for how long it is good."""

    squeeze: float = 0.005
    """The strain that it is measured over. Single precision resolves that well."""
    least: float = 3.0
    """GPa, for a bulk modulus of 1 GPa. Only a gas is softer, or a cell that is torn apart."""
    softening: float = 6.0
    """It falls by at most this power of the volume. Most solids have a power of 4 to 5."""


SETTINGS = StiffnessSettings()


def stiffness(potential: Potential, atoms: Atoms) -> float:
    """Return the GPa per strain along the softest direction, as the cell is squeezed evenly.

    That is three times the bulk modulus of a cubic crystal. Molecules are moved whole, since a cell
    does not shrink by its covalent bonds. Nothing relaxes, so a liquid or an open framework is
    softer than this says.
    """
    filled = filled_axes(atoms)
    if not has_stress(atoms) or not filled.any():
        return SETTINGS.least
    arms = _from_the_centres(atoms)
    squeezed = atoms.copy()
    squeezed.cell = atoms.cell.array * (1 - SETTINGS.squeeze)
    squeezed.positions = atoms.positions - SETTINGS.squeeze * (atoms.positions - arms)

    def stress_between_molecules(frame: Atoms) -> np.ndarray:
        prediction = potential.predict_with_stress(frame)
        if prediction.stress is None or prediction.forces is None:
            return np.zeros((3, 3))
        within = arms.T @ prediction.forces / frame.cell.volume
        return voigt_6_to_full_3x3_stress(prediction.stress) + (within + within.T) / 2

    change = stress_between_molecules(atoms) - stress_between_molecules(squeezed)
    directions = np.linalg.qr(atoms.cell.array[filled].T)[0]
    softest = np.linalg.eigvalsh(directions.T @ np.nan_to_num(change) @ directions)[0]
    return max(float(softest) / SETTINGS.squeeze / units.GPa, SETTINGS.least)


@lru_cache(1)
def stiffness_of(bars: Bars) -> float:
    """Return the `stiffness` of one whole structure. It costs two more calls of the model."""
    return stiffness(bars.signals.potential, bars.signals.frames[0])


def strain_error(bars: Bars) -> np.ndarray:
    """Return by what share (1,) of its length the cell of one whole structure may be off."""
    return pressure_error(bars) / stiffness_of(bars)


class KnownStiffness:
    """The latest stiffness of a run. It spares most steps a new measurement."""

    def __init__(self) -> None:
        self._subject: tuple[str, int] | None = None
        self._stiffness = SETTINGS.least
        self._volume = 1.0

    def keeps_within(self, bars: Bars, tolerance: float, measure: Callable[[], float]) -> bool:
        """Tell whether the `strain_error` is within the tolerance, if need be by a new measure."""
        error = pressure_error(bars)[0]
        if error <= tolerance * SETTINGS.least:
            return True
        volume = bars.signals.volumes[0]
        subject = bars.signals.potential.fingerprint, int(bars.signals.sizes[0])
        left = min(volume / self._volume, self._volume / volume) ** SETTINGS.softening
        if subject == self._subject and error <= tolerance * self._stiffness * left:
            return True
        self._subject = subject
        self._stiffness = measure()
        self._volume = volume
        return bool(error / self._stiffness <= tolerance)


def _from_the_centres(atoms: Atoms) -> np.ndarray:
    """Return each atom's place (N, 3) in its molecule, which is zero if it belongs to none."""
    try:
        owners, positions, _ = units_of(atoms, len(atoms))
    except InputError:  # an endless polymer
        return np.zeros((len(atoms), 3))
    sums = np.stack([np.bincount(owners, column) for column in positions.T], axis=1)
    return positions - (sums / np.bincount(owners)[:, None])[owners]
