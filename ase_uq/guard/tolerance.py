"""The largest force and pressure errors to expect of a structure, and the default tolerances.

A 90% error bar is exceeded by a tenth of the errors, whereas a guard must stop for the worst of
thousands of atoms and steps. These estimates are therefore wider than the bars, and they do not
depend on the miscoverage rate α that the user has chosen.

In `Bars`, the ``usual_`` errors are the 90% bars. The ``estimates`` are the errors to expect beyond
the calibration data, which grow with a structure's distance from the training data.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ase import units

from ase_uq.uncertainty.bars import Bars

FORCE_TOLERANCE = 1.0
"""eV/Å. The default tolerance on the force error of any atom, which is the same for every model."""
STRAIN_TOLERANCE = 0.01
"""The default tolerance on the relative error of a cell length.

Two good functionals differ by about this much in a lattice constant.
"""
NO_LABEL_STRAIN_TOLERANCE = 0.07
"""The default strain tolerance for the calibrations that are shipped for pretrained models.

Their bars are too wide to show that any crystal is within 1%. ``benchmarks/no_labels.py strain``
measures what this limit lets pass.
"""
TAIL = 1.5
"""The factor from a 90% error bar to the largest error to expect."""


@dataclass(frozen=True)
class PressureErrorSettings:
    """How the pressure error is estimated for a model that was calibrated without stress."""

    virial_lever_arm: float = 3.0
    """Å. An atom's virial is taken to be off by its force error times this length."""
    least_volume_ratio: float = 1.02
    """Training volumes whose largest is under this factor times the smallest count as one."""


SETTINGS = PressureErrorSettings()


def force_errors(bars: Bars) -> np.ndarray:
    """Return the largest force error to expect for each atom, shape (N,), in eV/Å.

    It is the larger of the widened 90% bar and the estimate for atoms outside the calibration data.
    It is zero for the fixed atoms of a model that was trained on free atoms only.
    """
    errors = np.maximum(TAIL * bars.usual_force_errors, bars.estimates.worst)
    # This factor is 1, unless learning during MD has found that the true errors are smaller.
    errors *= bars.calibration.guard_factor
    return errors * bars.signals.judged if bars.signals.potential.free_atoms_only else errors


def pressure_error(bars: Bars) -> np.ndarray:
    """Return the largest pressure error to expect of one structure, shape (1,), in GPa.

    It is zero where no stress is defined, and infinite if the data cannot determine the pressure.
    """
    volume = bars.signals.volumes
    # ``pooled`` describes the whole calibration set.
    if bars.pooled.has_stress:
        error = TAIL * bars.usual_stress_errors
    elif _pressure_is_unknown(bars):
        error = np.full(1, np.inf)
    else:
        # The force errors are summed over the atoms, without their widening by TAIL.
        error = SETTINGS.virial_lever_arm * bars.signals.totals(force_errors(bars)) / TAIL / volume
    error = np.maximum(error, bars.estimates.virials / volume)
    return np.where(np.isnan(volume), 0.0, error / units.GPa)


def _pressure_is_unknown(bars: Bars) -> bool:
    """Tell whether the data have one volume, so that their forces say nothing of the pressure."""
    smallest, largest = bars.signals.training.references["cells"].volumes
    has_one_volume = largest < SETTINGS.least_volume_ratio * smallest
    # A potential that needs energy offsets was trained elsewhere, on other data than these.
    return not bars.signals.potential.needs_offsets and has_one_volume
