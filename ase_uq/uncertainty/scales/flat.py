"""The default scales where none can be learned. Their energy scale is nearly flat.

In distribution, a distance or a deviation tells little of an energy's error, and a bar in
proportion to it is less sharp than a constant one. Outside, the rule widens the bar.
"""

from __future__ import annotations

import numpy as np

from ase_uq.uncertainty.scales.deviation import DeviationScale
from ase_uq.uncertainty.scales.simple import LatentScale
from ase_uq.uncertainty.signals import Signals

FLAT = "-forces"
POWER = 0.15


class LatentForces(LatentScale):
    name = LatentScale.name + FLAT

    def energy(self, signals: Signals) -> np.ndarray:
        return super().energy(signals) ** POWER


class DeviationForces(DeviationScale):
    name = DeviationScale.name + FLAT

    def energy(self, signals: Signals) -> np.ndarray:
        return super().energy(signals) ** POWER
