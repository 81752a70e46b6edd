"""A potential's own standard deviation as the error scale."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np

from ase_uq.storage.arrays import checked
from ase_uq.uncertainty.conformal.baselines import RawQuantiles
from ase_uq.uncertainty.conformal.quantiles import Quantiles
from ase_uq.uncertainty.scales.base import Scale
from ase_uq.uncertainty.signals import Signals

TINY = 1e-6
"""Members of an ensemble agree exactly on a force that is zero by symmetry."""
FLOOR_SHARE = 0.2
"""Of the usual deviation. It holds where the noise of the labels is not known."""


class RawDeviationScale(Scale):
    """The deviation in eV for one atom and in eV/Å, taken as a Gaussian's."""

    name = "raw-deviation"
    needs = "deviations"
    quantiles: ClassVar[type[Quantiles]] = RawQuantiles

    def energy(self, signals: Signals) -> np.ndarray:
        return np.hypot(signals.deviations.energy / signals.sizes, TINY)

    def forces(self, signals: Signals) -> np.ndarray:
        return np.hypot(signals.deviations.forces, TINY)


class DeviationScale(RawDeviationScale):
    """The deviation, calibrated. ``floors`` (2,) are the least for an energy and for a force.

    Labels have noise where a potential has no doubt at all. Without a floor, those few scores
    would be huge, and set the quantile for all.
    """

    name = "deviation"
    quantiles = Quantiles

    def __init__(self, floors: np.ndarray | None = None) -> None:
        self.floors = np.zeros(2) if floors is None else floors

    def energy(self, signals: Signals) -> np.ndarray:
        return np.maximum(super().energy(signals), self.floors[0])

    def forces(self, signals: Signals) -> np.ndarray:
        return np.maximum(super().forces(signals), self.floors[1])

    @classmethod
    def fitted(cls, signals: Signals, energy_errors: np.ndarray, force_errors: np.ndarray) -> Self:
        raw = RawDeviationScale()
        usual = np.array([_usual(raw.energy(signals)), _usual(raw.forces(signals))])
        return cls(np.maximum(FLOOR_SHARE * usual, [0, signals.training.noise]))

    def arrays(self) -> dict[str, np.ndarray]:
        return {"floors": self.floors}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(checked(arrays, "floors", (2,)))


def _usual(deviations: np.ndarray) -> float:
    """Return the median of those that do not vanish. A few can be huge, so a mean will not do."""
    return float(np.median(deviations[deviations > 0.01 * np.quantile(deviations, 0.95)]))
