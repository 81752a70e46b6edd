"""Error scales: guesses of the size of an error, which calibration turns into bars."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np

from ase_uq.model.distances import Evidence


class Scale(ABC):
    """Positive numbers that should be large where the error is. Their unit does not matter."""

    needs: ClassVar[str | None] = None
    """What it asks for besides latents: ``"features"``, ``"deviations"`` or ``"labels"``."""

    @abstractmethod
    def energy(self, evidence: Evidence) -> np.ndarray:
        """Return the scale (S,) of each structure's energy error, for one of its atoms."""

    @abstractmethod
    def forces(self, evidence: Evidence) -> np.ndarray:
        """Return the scale (A,) of each atom's force error."""

    @classmethod
    def fitted(
        cls, evidence: Evidence, energy_errors: np.ndarray, force_errors: np.ndarray
    ) -> Self:
        """If it needs labels, learn from errors (S,) and (A,), of which any may be NaN."""
        raise NotImplementedError

    def arrays(self) -> dict[str, np.ndarray]:
        """Return what was fitted."""
        return {}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls()


class LatentScale(Scale):
    """The mean distance to the nearest training latents (Hu et al., arXiv:2208.08337)."""

    def energy(self, evidence: Evidence) -> np.ndarray:
        return evidence.distances

    def forces(self, evidence: Evidence) -> np.ndarray:
        return evidence.atom_distances


class FeatureScale(Scale):
    """The same distance among GMP features."""

    needs = "features"

    def energy(self, evidence: Evidence) -> np.ndarray:
        return evidence.features.distances

    def forces(self, evidence: Evidence) -> np.ndarray:
        return evidence.features.atom_distances


class MahalanobisScale(Scale):
    """The Mahalanobis distance of the last hidden layer."""

    def energy(self, evidence: Evidence) -> np.ndarray:
        return evidence.mahalanobis

    def forces(self, evidence: Evidence) -> np.ndarray:
        return evidence.atom_mahalanobis


class DeviationScale(Scale):
    """The potential's own standard deviation, in eV for one atom and in eV/Å."""

    needs = "deviations"
    FLOOR = 1e-6
    """Members of an ensemble agree exactly on a force that is zero by symmetry."""

    def energy(self, evidence: Evidence) -> np.ndarray:
        return np.hypot(evidence.deviations.energy / evidence.sizes, self.FLOOR)

    def forces(self, evidence: Evidence) -> np.ndarray:
        return np.hypot(evidence.deviations.forces, self.FLOOR)


class ConstantScale(Scale):
    """The same bar everywhere: the baseline that any other scale has to beat."""

    def energy(self, evidence: Evidence) -> np.ndarray:
        return np.ones(len(evidence.sizes))

    def forces(self, evidence: Evidence) -> np.ndarray:
        return np.ones(len(evidence.numbers))
