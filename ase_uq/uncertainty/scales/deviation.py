"""Error scales from the standard deviation that a potential itself predicts.

An error scale guesses an error's size, and calibration turns it into a bar. Ensembles, dropout and
IB-UQ (a network with an information bottleneck) predict a deviation. In shapes, S counts the
structures and A all their atoms.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from ase_uq.storage.arrays import checked
from ase_uq.uncertainty.conformal.baselines import RawQuantiles
from ase_uq.uncertainty.conformal.quantiles import Quantiles
from ase_uq.uncertainty.scales.base import Scale
from ase_uq.uncertainty.signals import Signals


@dataclass(frozen=True)
class DeviationFloors:
    """Lower limits on a predicted deviation. All were set by hand."""

    tiny: float = 1e-6
    """eV or eV/Å, added in quadrature. An ensemble agrees exactly on a symmetric site."""
    share_of_usual: float = 0.2
    """The floor as a share of the median deviation. It holds if the labels' noise is unknown."""
    large_quantile: float = 0.95
    """The quantile that stands for a large deviation."""
    vanishing_share: float = 0.01
    """A deviation under this share of a large one has vanished, and is left out of the median."""


FLOORS = DeviationFloors()


class RawDeviationScale(Scale):
    """The predicted deviation, taken as that of a Gaussian without any calibration."""

    name = "raw-deviation"
    needs = "deviations"
    quantiles: ClassVar[type[Quantiles]] = RawQuantiles

    def energy(self, signals: Signals) -> np.ndarray:
        """Return the deviation (S,) of the energy in eV per atom."""
        return np.hypot(signals.deviations.energy / signals.sizes, FLOORS.tiny)

    def forces(self, signals: Signals) -> np.ndarray:
        """Return the deviation (A,) of each force in eV/Å."""
        return np.hypot(signals.deviations.forces, FLOORS.tiny)


class DeviationScale(RawDeviationScale):
    """The predicted deviation, with a floor, as the scale of a conformal bar.

    ``floors`` (2,) are the lowest scales of an energy and of a force. Labels have noise even where
    a potential predicts no deviation at all. Without a floor, those few scores would be huge, and
    would set the quantile for all.
    """

    name = "deviation"
    quantiles = Quantiles

    def __init__(self, floors: np.ndarray | None = None) -> None:
        self.floors = np.zeros(2) if floors is None else floors

    def energy(self, signals: Signals) -> np.ndarray:
        """Return the deviation (S,) in eV per atom, or its floor."""
        return np.maximum(super().energy(signals), self.floors[0])

    def forces(self, signals: Signals) -> np.ndarray:
        """Return the deviation (A,) in eV/Å, or its floor."""
        return np.maximum(super().forces(signals), self.floors[1])

    @classmethod
    def fitted(cls, signals: Signals, energy_errors: np.ndarray, force_errors: np.ndarray) -> Self:
        """Set the floors from the usual deviations and the noise of the force labels."""
        raw = RawDeviationScale()
        usual = np.array(
            [_usual_deviation(raw.energy(signals)), _usual_deviation(raw.forces(signals))]
        )
        return cls(np.maximum(FLOORS.share_of_usual * usual, [0, signals.training.noise]))

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the floors, for a model file."""
        return {"floors": self.floors}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild the scale from what `arrays` returned."""
        return cls(checked(arrays, "floors", (2,)))


def _usual_deviation(deviations: np.ndarray) -> float:
    """Return the median of the deviations that do not vanish. A few huge ones spoil a mean."""
    vanishing = FLOORS.vanishing_share * np.quantile(deviations, FLOORS.large_quantile)
    return float(np.median(deviations[deviations > vanishing]))
