"""What calibration needs of an error scale."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np

from ase_uq.uncertainty.conformal.quantiles import Quantiles
from ase_uq.uncertainty.signals import Signals

SCALES: dict[str, type[Scale]] = {}
"""The values of ``scale=``. Defining a subclass with a ``name`` adds it."""


class Scale(ABC):
    """Positive numbers that should be large where the error is. Their unit does not matter."""

    name: ClassVar[str]
    """In ``scale=`` and in model files."""
    needs: ClassVar[str | None] = None
    """What it asks for besides latents: ``"features"``, ``"deviations"`` or ``"labels"``."""
    quantiles: ClassVar[type[Quantiles]] = Quantiles
    """The way from its scores to bars."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            SCALES[cls.name] = cls

    @abstractmethod
    def energy(self, signals: Signals) -> np.ndarray:
        """Return the scale (S,) of each structure's energy error, for one of its atoms."""

    @abstractmethod
    def forces(self, signals: Signals) -> np.ndarray:
        """Return the scale (A,) of each atom's force error."""

    def stress(self, signals: Signals, forces: np.ndarray) -> np.ndarray:
        """Return the scale (S,) of each structure's stress error, given that of `forces`."""
        return signals.totals(forces) / signals.volumes

    @classmethod
    def fitted(cls, signals: Signals, energy_errors: np.ndarray, force_errors: np.ndarray) -> Self:
        """Learn from some calibration structures, and their errors (S,) and (A,).

        Any error may be NaN. All are, unless it needs labels; those structures are then not scored.
        """
        return cls()

    def arrays(self) -> dict[str, np.ndarray]:
        """Return what was fitted."""
        return {}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls()
