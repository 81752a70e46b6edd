"""What is known of some structures without their labels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numba import njit

from ase_uq.conformal.space import LatentSpace
from ase_uq.neighbors import Pairs
from ase_uq.threads import in_parts

REACH = 4.0
"""Å. An atom's force comes from the energies of the atoms around it, so their novelty counts."""


class Deviations(NamedTuple):
    """A potential's own standard deviations, for S structures with A atoms in all."""

    energy: np.ndarray
    """(S,) in eV."""
    forces: np.ndarray
    """(A,) in eV/Å, for one component."""
    confidence: np.ndarray | None = None
    """(A,) from 0 to 1, if the method has one."""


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

    def around(self, values: np.ndarray) -> np.ndarray:
        """Return the root mean square (A, 2) of values (A, 2) over each atom and those near it."""
        ends, vectors = self.source.pairs()
        squares = np.ones((len(values), 3))
        np.square(values, out=squares[:, :2])
        sums = in_parts(lambda at: _gather(ends[at], vectors[at], squares), len(ends), least=10_000)
        total = sum(sums, squares)
        return np.sqrt(total[:, :2] / total[:, 2:])

    @cached_property
    def means(self) -> np.ndarray:
        """(S, D): each structure's mean latent."""
        return self.averages(self.latents)

    @cached_property
    def distances(self) -> np.ndarray:
        """(S,): the paper's d."""
        return self.space.structure_distances(self.means, self.neighbors, self.device)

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


@njit(cache=True, nogil=True)
def _gather(ends: np.ndarray, vectors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Add up the values (A, 3) of each atom's neighbours, with weights that fade smoothly."""
    sums = np.zeros_like(values)
    for pair in range(len(ends)):
        room = (
            1 - (vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2) / REACH**2
        )
        if room > 0:
            i, j = ends[pair, 0], ends[pair, 1]
            for column in range(3):
                sums[i, column] += room * room * values[j, column]
                sums[j, column] += room * room * values[i, column]
    return sums
