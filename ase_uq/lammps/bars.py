"""The inputs of the error bars for a cell that LAMMPS has divided among MPI ranks.

Error bars are computed from `Signals`, which are measures such as an atom's distance from the
training data. Here each rank measures its local atoms, and the ranks exchange sums and a few
numbers for the atoms at their borders. The rest is the calculator's code, so the bars are those
that ASE gives. Ghosts are a rank's copies of the atoms around its local ones, and a fragment is a
group of atoms that are linked by short distances.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.lammps.domain import Domain
from ase_uq.lammps.ghosts import DomainGhosts
from ase_uq.lammps.halo import Halo
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.neighbors import forces_and_virials
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.signals.base import Part, Signals
from ase_uq.uncertainty.signals.fragments import Apart, Formulas
from ase_uq.uncertainty.signals.neighborhood import label_fragments
from ase_uq.uncertainty.training_set import surroundings_reach

MOST_ATOMS_PER_ELEMENT = 1000
"""A larger fragment's formula is scaled down to about this count, so that listing it is cheap."""


class DividedCell(Signals):
    """The `Signals` of one rank's ``atoms``, from their ``latents`` and pair ``gradients``.

    The latents (count, D) are the network's last hidden layer for the local atoms, and the
    gradients (P, 3) are ∂E/∂d for the pair vectors d. ``ids`` are those of the local atoms and then
    the ghosts. Per-atom values cover only the local atoms, and values for the structure are the
    same on all ranks. Reading a signal is a collective call.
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
        coulomb_forces: np.ndarray | float,
    ) -> None:
        self._ranks = ranks
        self._domain = domain
        self._ids = ids
        self._pairs = domain.with_ghosts()
        rows = max(len(ids), 1)
        self._halo = Halo(ranks, ids, domain.border_mask(self._pairs))
        # LAMMPS adds up the forces on ghosts only after the pair style has returned.
        forces = forces_and_virials(*self._pairs, gradients, rows)[0][: len(ids)]
        forces = self.joined(self._halo.summed(forces)) + coulomb_forces
        # The energy of 0.0 is a placeholder.
        predictions = [Prediction(0.0, latents, forces)]
        training = model.calibration.training
        # This is the number of nearest training latents that a distance is averaged over.
        neighbors = model.settings.neighbors
        super().__init__(model.potential, training, neighbors, [atoms], predictions)
        self.sizes = self.summed(np.array([domain.count]))

    def find_part(self) -> Part:
        """Return the local atoms and their ghosts, with the pairs between them."""
        # The kernels need at least one atom, even on an empty rank.
        numbers = self._domain.all_numbers if len(self._ids) else self._domain.numbers[:1]
        return Part(numbers, np.array([self._domain.count]), self._pairs)

    def joined(self, values: np.ndarray) -> np.ndarray:
        """Return the rows of the local atoms, from values for those and the ghosts."""
        return values[: self._domain.count]

    def with_neighbors(self, values: np.ndarray) -> np.ndarray:
        """Extend values for the local atoms by those of the ghosts, which other ranks supply."""
        rows = np.zeros((len(self._ids), *values.shape[1:]))
        rows[: len(values)] = values
        return self._halo.summed(rows)

    def shared(self, value: Any) -> list[Any]:
        """Return the list of every rank's value."""
        return [value] if self._ranks is None else self._ranks.allgather(value)

    def means_by(self, potential: Potential) -> np.ndarray:
        """Return the mean latent vector (1, D) of the whole cell in another model."""
        model = potential.model  # type: ignore[attr-defined]
        ghosts = DomainGhosts(self._ranks, self._domain, self._ids) if model.has_messages else None
        latents = model.forward(self._domain.numbers, self._domain.pairs, ghosts=ghosts).latents
        return self.averages(self.joined(latents))

    @cached_property
    def apart(self) -> dict[int, Apart]:
        """The cell's fragments, if some lie beyond the model's range of the rest.

        The key is the index of the structure, which is always 0 here. Only the formulas are found.
        The gaps between the fragments are not measured, and count as wider than any in the training
        data.
        """
        if self._is_one_fragment(self._fragment_labels(self.neighborhood.ends)):
            return {}
        near = self._pairs.distances() < surroundings_reach(self.potential)
        labels = self._fragment_labels(self._pairs.ends[near])
        if self._is_one_fragment(labels):
            return {}
        return {0: self._formulas(labels)}

    def _formulas(self, labels: np.ndarray) -> Formulas:
        """Return the distinct formulas of the fragments that the atoms' labels (count,) define."""
        # ``counts[0]`` is the whole cell's number of atoms of each element.
        elements = np.flatnonzero(self.counts[0])
        by_fragment = Halo(self._ranks, labels, np.ones(len(labels), dtype=bool))
        one_hot = (self.numbers[:, None] == elements).astype(int)
        counts = np.unique(by_fragment.summed(one_hot), axis=0)
        counts = np.unique(np.concatenate(self.shared(counts)), axis=0)
        # Large counts are scaled down in the same ratio, and each stays odd or even.
        divisors = np.maximum(counts.max(axis=1, keepdims=True) // MOST_ATOMS_PER_ELEMENT, 1)
        halves_rounded_up = -(-(counts // 2) // divisors)
        counts = halves_rounded_up * 2 + counts % 2
        return Formulas([np.repeat(elements, row) for row in counts])

    def _fragment_labels(self, ends: np.ndarray) -> np.ndarray:
        """Return for each atom the lowest ID that the links (P, 2) join it to, on any rank."""
        pieces = label_fragments(ends, len(self._ids))
        labels = self._ids.astype(np.int64)
        while True:
            lowest = labels.copy()
            np.minimum.at(lowest, pieces, labels)
            before = labels
            labels = self._halo.lowest(lowest[pieces])
            if self._is_one_fragment(self.joined(labels)) or not self.anywhere(labels != before):
                return self.joined(labels)

    def _is_one_fragment(self, labels: np.ndarray) -> bool:
        """Tell whether the atoms of all ranks have the same fragment label."""
        extremes = [labels.min(), labels.max()] if len(labels) else []
        return len({label for of_rank in self.shared(extremes) for label in of_rank}) < 2
