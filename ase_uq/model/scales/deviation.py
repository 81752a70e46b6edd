"""A potential's own standard deviation as the error scale."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from ase_uq.conformal.baselines import RawQuantiles
from ase_uq.conformal.quantiles import Quantiles
from ase_uq.model.distances import Distances
from ase_uq.model.scales.base import Scale

TINY = 1e-6
"""Members of an ensemble agree exactly on a force that is zero by symmetry."""


class RawDeviationScale(Scale):
    """The deviation in eV for one atom and in eV/Å, taken as a Gaussian's."""

    name, needs = "raw-deviation", "deviations"
    quantiles: ClassVar[type[Quantiles]] = RawQuantiles

    def energy(self, distances: Distances) -> np.ndarray:
        return np.hypot(distances.deviations.energy / distances.sizes, TINY)

    def forces(self, distances: Distances) -> np.ndarray:
        return np.hypot(distances.deviations.forces, TINY)


class DeviationScale(RawDeviationScale):
    """The deviation, calibrated."""

    name, quantiles = "deviation", Quantiles
