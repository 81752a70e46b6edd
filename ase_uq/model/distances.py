"""What is known of some structures without their labels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from ase_uq.latent.space import LatentSpace
from ase_uq.potentials.base import REACH, Deviations
from ase_uq.runtime.compiling import compiled
from ase_uq.structures.neighbors import Pairs


class Source(Protocol):
    """What only some scales need, and the potential has to compute."""

    def pairs(self) -> Pairs:
        """Return at least the pairs within `REACH`, with atoms numbered through all structures."""

    def deviations(self) -> Deviations: ...

    def in_features(self, evidence: Evidence) -> Evidence:
        """Return the same structures with GMP features in the place of latents."""


@dataclass
class Evidence:
    """S structures with A atoms in all. Each measure is computed when it is first used."""

    space: LatentSpace
    neighbors: int
    sizes: np.ndarray
    """(S,) atom counts."""
    numbers: np.ndarray
    """(A,) atomic numbers."""
    latents: np.ndarray
    """(A, D)."""
    judged: np.ndarray
    """(A,): false for fixed atoms of a model that was not trained on them."""
    source: Source
    device: str = "cpu"
    """Where the searches run."""

    def averages(self, values: np.ndarray) -> np.ndarray:
        """Average values (A, ...) over the atoms of each structure."""
        if len(self.sizes) == 1:  # the case of MD, where microseconds count
            return np.add.reduce(values, dtype=float, keepdims=True) / len(values)
        totals = np.add.reduceat(values, np.cumsum(self.sizes) - self.sizes, dtype=float)
        return (totals.T / self.sizes).T

    def around(self) -> np.ndarray:
        """Return (A, 4): the root mean squares of `atom_distances` and of `atom_mahalanobis` over
        each atom and those near it, and then the two themselves."""
        return _around(*self.source.pairs(), self.atom_distances, self.atom_mahalanobis)

    @cached_property
    def means(self) -> np.ndarray:
        """(S, D): each structure's mean latent."""
        return self.averages(self.latents)

    @cached_property
    def distances(self) -> np.ndarray:
        """(S,): the paper's d."""
        return self.space.structure_distances(self.means, self.neighbors, self.device)

    @cached_property
    def mahalanobis(self) -> np.ndarray:
        """(S,): of the mean latents, from those of the reference."""
        return self.space.structure_mahalanobis(self.means)

    @cached_property
    def atom_distances(self) -> np.ndarray:
        """(A,): the same for each atom, among its own element."""
        return self.space.atom_distances(
            self._atom_points, self.numbers, self.neighbors, self.device
        )

    @cached_property
    def atom_mahalanobis(self) -> np.ndarray:
        """(A,): from the reference atoms of the same element."""
        return self.space.atom_mahalanobis(self._atom_points, self.numbers)

    @cached_property
    def deviations(self) -> Deviations:
        return self.source.deviations()

    @cached_property
    def features(self) -> Evidence:
        return self.source.in_features(self)

    @cached_property
    def _atom_points(self) -> np.ndarray:
        return self.space.standardised(self.latents, "atom")


@compiled
def _around(
    ends: np.ndarray, vectors: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    out, weights = np.empty((len(first), 4)), np.ones(len(first))
    for atom in range(len(out)):
        out[atom, 2], out[atom, 3] = first[atom], second[atom]
        out[atom, 0], out[atom, 1] = first[atom] ** 2, second[atom] ** 2
    for pair in range(len(ends)):
        squared = vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2
        if squared < REACH**2:
            weight = (1 - squared / REACH**2) ** 2
            for side in range(2):
                own, other = ends[pair, side], ends[pair, 1 - side]
                out[own, 0] += weight * first[other] ** 2
                out[own, 1] += weight * second[other] ** 2
                weights[own] += weight
    for atom in range(len(out)):
        for column in range(2):
            out[atom, column] = np.sqrt(out[atom, column] / weights[atom])
    return out
