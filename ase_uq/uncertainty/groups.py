"""Two groups of structures, each calibrated by itself (Mondrian conformal prediction).

After active learning, new chemistry has other errors than the old. A group must be fixed before
any selection, so both rules here depend only on the first model.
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

FAMILIAR, NOVEL = GROUPS = (0, 1)


@dataclass(frozen=True)
class ByElements:
    """A structure is novel if it holds an element that the first model did not know."""

    known: frozenset[int]

    def __call__(self, atoms: Atoms) -> int:
        return FAMILIAR if self.known.issuperset(atoms.numbers.tolist()) else NOVEL

    def of(self, signals: Signals) -> np.ndarray:
        """Return the group (S,) of each measured structure."""
        others = np.delete(signals.counts, list(self.known), axis=1)
        return np.where(others.any(axis=1), NOVEL, FAMILIAR)

    def fallback_elements(self, group: int, known: frozenset[int]) -> frozenset[int]:
        """Return which known elements get a bar while this group has too few scores of its own."""
        return known & self.known if group == NOVEL else known

    def state(self) -> State:
        return {"rule": "elements", "known": sorted(self.known)}, {}


@dataclass(frozen=True)
class ByFirstModel:
    """A structure is novel if the first model flags it. That model is run for each bar."""

    potential: Potential
    space: LatentSpace
    neighbors: int
    cutoff: float

    def __call__(self, atoms: Atoms) -> int:
        mean = self.potential.all_latents([atoms])[0].mean(axis=0, keepdims=True, dtype=float)
        return int(self._of_means(mean)[0])

    def of(self, signals: Signals) -> np.ndarray:
        return self._of_means(signals.means_by(self.potential))

    def _of_means(self, means: np.ndarray) -> np.ndarray:
        near = self.space.structure_distances(means, self.neighbors) <= self.cutoff
        return np.where(near, FAMILIAR, NOVEL)

    def fallback_elements(self, group: int, known: frozenset[int]) -> frozenset[int]:
        return known

    def state(self) -> State:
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
    if header["rule"] == "elements":
        return ByElements(frozenset(map(int, header["known"])))
    return ByFirstModel(
        unpacked(header["potential"], under("potential", arrays), supplied),
        LatentSpace(under("space", arrays)),
        max(1, int(header["neighbors"])),
        float(header["cutoff"]),
    )
