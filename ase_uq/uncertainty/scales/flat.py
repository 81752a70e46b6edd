"""Two error scales that vary fully for forces, and are nearly flat for energies.

An error scale guesses an error's size, and calibration turns it into a bar. These follow the latent
distance from the training data, or the standard deviation that the potential predicts.
``scale="auto"`` takes one of them unless it fits a scale to labels. Near the data, a distance or a
deviation tells little of an energy's error, and a bar in proportion to it is less sharp than a
constant one. Far from the data, ``rule.py`` widens the bar.
"""

from __future__ import annotations

import numpy as np

from ase_uq.uncertainty.scales.deviation import DeviationScale
from ase_uq.uncertainty.scales.simple import LatentScale
from ase_uq.uncertainty.signals import Signals

FLAT_ENERGY_SUFFIX = "-forces"
"""Ends the name of a scale that follows its distance or deviation in full only for the forces."""
ENERGY_POWER = 0.15
"""The power that flattens the energy scale. It was set by hand, and saved models rely on it."""


class LatentForces(LatentScale):
    """The latent distance, flattened for energies."""

    name = LatentScale.name + FLAT_ENERGY_SUFFIX

    def energy(self, signals: Signals) -> np.ndarray:
        """Return the flattened latent distance of each structure."""
        return super().energy(signals) ** ENERGY_POWER


class DeviationForces(DeviationScale):
    """The predicted standard deviation, flattened for energies."""

    name = DeviationScale.name + FLAT_ENERGY_SUFFIX

    def energy(self, signals: Signals) -> np.ndarray:
        """Return the flattened deviation of each structure's energy per atom."""
        return super().energy(signals) ** ENERGY_POWER
