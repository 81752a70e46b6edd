"""Two groups of structures, each calibrated by itself (Mondrian conformal prediction).

After active learning, new chemistry has other errors than the old, so familiar and novel structures
get separate quantiles. A structure's group must be fixed before any structures are selected for
labelling. Both groupings here therefore depend only on the first model, the one that learning
started from. In shapes, S counts the structures.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import Potential, State, Supplied
from ase_uq.potentials.registry import packed, unpacked
from ase_uq.storage.arrays import prefixed, under
from ase_uq.uncertainty.latent.space import LatentSpace
from ase_uq.uncertainty.signals import Signals

FAMILIAR = 0
"""The group of structures like those that the first model was trained on."""
NOVEL = 1
"""The group of all other structures."""
GROUPS = (FAMILIAR, NOVEL)


@dataclass(frozen=True)
class ByElements:
    """A structure is novel if it holds an element that the first model did not know."""

    known: frozenset[int]
    """The atomic numbers that the first model knew."""

    def __call__(self, atoms: Atoms) -> int:
        """Return the group of one structure."""
        return FAMILIAR if self.known.issuperset(atoms.numbers.tolist()) else NOVEL

    def of(self, signals: Signals) -> np.ndarray:
        """Return the group (S,) of each measured structure."""
        # ``counts`` (S, 119) holds each structure's number of atoms, by atomic number.
        others = np.delete(signals.counts, list(self.known), axis=1)
        return np.where(others.any(axis=1), NOVEL, FAMILIAR)

    def fallback_elements(self, group: int, known: frozenset[int]) -> frozenset[int]:
        """Return the ``known`` elements that get a finite bar while a group has too few scores."""
        return known & self.known if group == NOVEL else known

    def state(self) -> State:
        """Return the header and the arrays that a model file stores."""
        return {"rule": "elements", "known": sorted(self.known)}, {}


@dataclass(frozen=True)
class ByFirstModel:
    """A structure is novel if it is out of distribution for the first model.

    That model is evaluated again for each bar.
    """

    potential: Potential
    space: LatentSpace
    """The training latents of the first model."""
    neighbors: int
    """The number of nearest training latents that a distance is averaged over."""
    cutoff: float
    """The latent distance beyond which a structure is novel."""

    def __call__(self, atoms: Atoms) -> int:
        """Return the group of one structure."""
        mean = self.potential.all_latents([atoms])[0].mean(axis=0, keepdims=True, dtype=float)
        return int(self._groups_of_mean_latents(mean)[0])

    def of(self, signals: Signals) -> np.ndarray:
        """Return the group (S,) of each measured structure."""
        return self._groups_of_mean_latents(signals.means_by(self.potential))

    def _groups_of_mean_latents(self, means: np.ndarray) -> np.ndarray:
        near = self.space.structure_distances(means, self.neighbors) <= self.cutoff
        return np.where(near, FAMILIAR, NOVEL)

    def fallback_elements(self, group: int, known: frozenset[int]) -> frozenset[int]:
        """Return the elements that get a finite bar while a group has too few scores: all known."""
        return known

    def state(self) -> State:
        """Return the header and the arrays that a model file stores."""
        potential, weights = packed(self.potential)
        header = {"rule": "first model", "neighbors": self.neighbors, "cutoff": self.cutoff}
        arrays = prefixed("potential", weights) | prefixed("space", self.space.arrays)
        return header | {"potential": potential}, arrays


Grouping = ByElements | ByFirstModel


def groups_of(frames: Sequence[Atoms], grouping: Grouping | None) -> np.ndarray:
    """Return the group (S,) of each structure."""
    return np.array([grouping(atoms) if grouping else FAMILIAR for atoms in frames], dtype=int)


def grouping_from_state(
    header: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
) -> Grouping:
    """Rebuild either kind of grouping from what its ``state`` returned."""
    if header["rule"] == "elements":
        return ByElements(frozenset(map(int, header["known"])))
    return ByFirstModel(
        unpacked(header["potential"], under("potential", arrays), supplied),
        LatentSpace(under("space", arrays)),
        max(1, int(header["neighbors"])),
        float(header["cutoff"]),
    )
