"""How large the true errors of a structure may be, in the units that a guard is set in.

A bar leaves a tenth of the errors outside, and a guard must stop for the worst of thousands. So
these are wider. They do not depend on α. The factors were chosen on benchmarks/guard.py.
"""

from __future__ import annotations

import numpy as np
from ase import units

from ase_uq.model.results import Bars

TAIL, SHIFT_TAIL = 2.0, 1.0
"""Multiply an atom's 90% bar, and the estimate of its error outside the calibration data."""
LEVER = 3.0
"""Å. With no stress labels, an atom's virial may be off by its force error times this."""


def force_errors(bars: Bars) -> np.ndarray:
    """Return how far each atom's force (N,) may be off, in eV/Å; zero if it is not judged."""
    errors = np.zeros(len(bars.distances.numbers))
    if bars.quantiles.has_forces:
        errors = bars.quantiles.usual_force_factors[bars.distances.numbers] * bars.force_scales
    errors *= TAIL
    if bars.estimates is not None:
        errors = np.maximum(errors, SHIFT_TAIL * bars.estimates.forces)
    return errors * bars.distances.judged if bars.distances.potential.free_atoms_only else errors


def pressure_error(bars: Bars) -> np.ndarray:
    """Return how far the pressure (1,) may be off, in GPa; zero where no stress is defined."""
    volume = bars.distances.volumes
    if bars.pooled.has_stress:
        error = TAIL * bars.pooled.usual_stress_factor * bars.stress_scales
    else:
        error = LEVER * force_errors(bars).sum() / TAIL / volume
    if bars.estimates is not None:
        error = np.maximum(error, bars.estimates.virials / volume)
    return np.where(np.isnan(volume), 0.0, error / units.GPa)
