"""The signals of a cell that is divided among ranks.

Each rank measures its own atoms. The ranks exchange sums, and a few numbers for the atoms at their
borders. From there on the way is the calculator's, so the bars are those that ASE gives.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.lammps.domain import Domain
from ase_uq.lammps.halo import Halo
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.neighbors import forces_and_virials
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.signals.base import Part, Signals
from ase_uq.uncertainty.signals.fragments import Apart, Formulas
from ase_uq.uncertainty.signals.neighborhood import first_linked
from ase_uq.uncertainty.training_set import surroundings_reach

MOST_LISTED = 1000
"""The atoms of one element that stand for a larger fragment."""


class DividedCell(Signals):
    """One rank's ``atoms``, with the ``latents`` (count, D) and pair ``gradients`` (P, 3).

    ``ids`` are those of its atoms and then its ghosts. Values for atoms are for its own alone, and
    values for the structure are the same on all ranks. Reading a signal is a collective call.
    """

    def __init__(
        self,
        ranks: Any,
        domain: Domain,
        ids: np.ndarray,
        atoms: Atoms,
        model: CalibratedModel,
        latents: np.ndarray,
        gradients: np.ndarray,
    ) -> None:
        self._ranks = ranks
        self._domain = domain
        self._ids = ids
        self._pairs = domain.with_ghosts()
        rows = max(len(ids), 1)
        self._halo = Halo(ranks, ids, domain.at_the_border(self._pairs))
        # LAMMPS adds up the forces on ghosts only after the pair style has returned.
        forces = forces_and_virials(*self._pairs, gradients, rows)[0][: len(ids)]
        predictions = [Prediction(0.0, latents, self.joined(self._halo.summed(forces)))]
        training = model.calibration.training
        neighbors = model.settings.neighbors
        super().__init__(model.potential, training, neighbors, [atoms], predictions)
        self.sizes = self.summed(np.array([domain.count]))

    def find_part(self) -> Part:
        numbers = self._domain.all_numbers if len(self._ids) else self._domain.numbers[:1]
        return Part(numbers, np.array([self._domain.count]), self._pairs)  # kernels need a row

    def joined(self, values: np.ndarray) -> np.ndarray:
        return values[: self._domain.count]

    def with_neighbors(self, values: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(self._ids), *values.shape[1:]))
        rows[: len(values)] = values
        return self._halo.summed(rows)

    def shared(self, value: Any) -> list[Any]:
        return [value] if self._ranks is None else self._ranks.allgather(value)

    def means_by(self, potential: Potential) -> np.ndarray:
        model = potential.model  # type: ignore[attr-defined]
        latents = model.forward(self._domain.numbers, self._domain.pairs).latents
        return self.averages(self.joined(latents))

    @cached_property
    def apart(self) -> dict[int, Apart]:
        """The gaps between fragments are not measured, and count as wider than any in the data."""
        if self._is_whole(self._fragments(self.neighborhood.ends)):
            return {}
        near = self._pairs.distances() < surroundings_reach(self.potential)
        if self._is_whole(labels := self._fragments(self._pairs.ends[near])):
            return {}
        elements = np.flatnonzero(self.counts[0])
        each = Halo(self._ranks, labels, np.ones(len(labels), dtype=bool))
        counts = np.unique(each.summed(1 * (self.numbers[:, None] == elements)), axis=0)
        counts = np.unique(np.concatenate(self.shared(counts)), axis=0)
        # Smaller counts in the same ratio, which stay odd or even.
        fewer = np.maximum(counts.max(axis=1, keepdims=True) // MOST_LISTED, 1)
        counts = -(-(counts // 2) // fewer) * 2 + counts % 2
        return {0: Formulas([np.repeat(elements, row) for row in counts])}

    def _fragments(self, ends: np.ndarray) -> np.ndarray:
        """Return for each atom the lowest ID that the links (P, 2) join it to, on any rank."""
        pieces = first_linked(ends, len(self._ids))
        labels = self._ids.astype(np.int64)
        while True:
            lowest = labels.copy()
            np.minimum.at(lowest, pieces, labels)
            before = labels
            labels = self._halo.lowest(lowest[pieces])
            if self._is_whole(self.joined(labels)) or not self.anywhere(labels != before):
                return self.joined(labels)

    def _is_whole(self, labels: np.ndarray) -> bool:
        extremes = [labels.min(), labels.max()] if len(labels) else []
        return len({label for own in self.shared(extremes) for label in own}) < 2
