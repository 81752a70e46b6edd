"""How large the true errors of a structure may be, in the units that a guard is set in.

A bar leaves a tenth of the errors outside, and a guard must stop for the worst of thousands. So
these are wider. They do not depend on α.
"""

from __future__ import annotations

import numpy as np
from ase import units

from ase_uq.uncertainty.bars import Bars

FORCE_TOLERANCE = 1.0
"""eV/Å, for every model."""
STRAIN_TOLERANCE = 0.01
"""A share of the cell's length. Two good functionals differ by about that in a lattice constant."""
NO_LABEL_STRAIN_TOLERANCE = 0.07
"""The same for shipped bars, which are too wide to show that any crystal is within 1%.
``benchmarks/no_labels.py strain`` measures what this limit lets pass."""
TAIL = 1.5
"""Multiplies an atom's 90% bar."""
LEVER = 3.0
"""Å. With no stress labels, an atom's virial may be off by its force error times this."""


def force_errors(bars: Bars) -> np.ndarray:
    """Return how far each atom's force (N,) may be off, in eV/Å; zero if it is not judged."""
    errors = np.maximum(TAIL * bars.usual_force_errors, bars.estimates.worst)
    errors *= bars.calibration.guard_factor
    return errors * bars.signals.judged if bars.signals.potential.free_atoms_only else errors


def pressure_error(bars: Bars) -> np.ndarray:
    """Return how far the pressure (1,) may be off, in GPa; zero where no stress is defined."""
    volume = bars.signals.volumes
    if bars.pooled.has_stress:
        error = TAIL * bars.usual_stress_errors
    elif _pressure_is_unknown(bars):
        error = np.full(1, np.inf)
    else:
        error = LEVER * bars.signals.totals(force_errors(bars)) / TAIL / volume
    error = np.maximum(error, bars.estimates.virials / volume)
    return np.where(np.isnan(volume), 0.0, error / units.GPa)


def _pressure_is_unknown(bars: Bars) -> bool:
    """Forces in cells of one volume say nothing of how the energy changes with it."""
    least, most = bars.signals.training.references["cells"].volumes
    return not bars.signals.potential.needs_offsets and most < 1.02 * least
