"""The interface of an error scale, and the registry of all scales.

An error scale guesses the size of an error from a structure's signals: quantities that need no
label, such as the distance from the training data. Calibration finds the factor that turns it into
a bar. In shapes, S counts the structures and A all their atoms.
"""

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
    """A guess of the size of an error: positive numbers that are large where the error is.

    Their unit does not matter, since the calibrated factor absorbs it.
    """

    name: ClassVar[str]
    """The name in ``scale=`` and in model files."""
    needs: ClassVar[str | None] = None
    """What it needs besides latents: the network's input ``"features"``, the standard
    ``"deviations"`` that the potential predicts, or ``"labels"`` to be fitted on."""
    quantiles: ClassVar[type[Quantiles]] = Quantiles
    """The class that turns its scores into bars."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            SCALES[cls.name] = cls

    @abstractmethod
    def energy(self, signals: Signals) -> np.ndarray:
        """Return the scale (S,) of each structure's energy error per atom."""

    @abstractmethod
    def forces(self, signals: Signals) -> np.ndarray:
        """Return the scale (A,) of each atom's force error."""

    def stress(self, signals: Signals, forces: np.ndarray) -> np.ndarray:
        """Return the scale (S,) of each structure's stress error, given that of `forces`."""
        return signals.totals(forces) / signals.volumes

    @classmethod
    def fitted(cls, signals: Signals, energy_errors: np.ndarray, force_errors: np.ndarray) -> Self:
        """Fit the scale to some calibration structures and their absolute errors (S,) and (A,).

        Any error may be NaN, and all are unless the scale needs labels. Structures whose errors a
        scale has seen are not scored afterwards.
        """
        return cls()

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the fitted numbers, for a model file."""
        return {}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild the scale from what `arrays` returned."""
        return cls()
