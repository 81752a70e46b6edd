"""The default scales where none can be learned. Their energy scale is a constant.

In distribution, a distance or a deviation tells little of an energy's error, and makes its bar less
sharp than a constant one. Outside it, `ase_uq.model.shift` widens the bar.
"""

from __future__ import annotations

import numpy as np

from ase_uq.model.distances import Distances
from ase_uq.model.scales.deviation import DeviationScale
from ase_uq.model.scales.simple import LatentScale

FLAT = "-forces"


class LatentForces(LatentScale):
    name = LatentScale.name + FLAT

    def energy(self, distances: Distances) -> np.ndarray:
        return np.ones(len(distances.sizes))


class DeviationForces(DeviationScale):
    name = DeviationScale.name + FLAT

    def energy(self, distances: Distances) -> np.ndarray:
        return np.ones(len(distances.sizes))
