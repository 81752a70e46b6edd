"""Error scales: guesses of the size of an error, which calibration turns into bars."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ase_uq.conformal.space import LatentSpace


@dataclass
class Evidence:
    """What is known of one structure without its labels. Distances are found when first used."""

    space: LatentSpace
    neighbors: int
    numbers: np.ndarray
    """(N,) atomic numbers."""
    latents: np.ndarray
    """(N, D)."""
    judged: np.ndarray
    """(N,): false for fixed atoms of a model that was not trained on them."""

    @cached_property
    def distance(self) -> float:
        mean = self.latents.mean(axis=0, keepdims=True, dtype=float)
        return float(self.space.structure_distances(mean, self.neighbors)[0])

    @property
    def repeats_a_reference(self) -> bool:
        return self.space.holds(self.latents.mean(axis=0, dtype=float))

    @cached_property
    def atom_distances(self) -> np.ndarray:
        return self.space.atom_distances(self.latents, self.numbers, self.neighbors)


class Scale(ABC):
    """Positive numbers that should be large where the error is. Their unit does not matter."""

    @abstractmethod
    def energy(self, evidence: Evidence) -> float:
        """Return the scale of the energy error of one atom of this structure."""

    @abstractmethod
    def forces(self, evidence: Evidence) -> np.ndarray:
        """Return the scale (N,) of each atom's force error."""


class LatentScale(Scale):
    """The mean distance to the nearest training latents (Hu et al., arXiv:2208.08337)."""

    def energy(self, evidence: Evidence) -> float:
        return evidence.distance

    def forces(self, evidence: Evidence) -> np.ndarray:
        return evidence.atom_distances


class ConstantScale(Scale):
    """The same bar everywhere: the baseline that any other scale has to beat."""

    def energy(self, evidence: Evidence) -> float:
        return 1.0

    def forces(self, evidence: Evidence) -> np.ndarray:
        return np.ones(len(evidence.numbers))


SCALES: dict[str, Scale] = {"latent": LatentScale(), "constant": ConstantScale()}
