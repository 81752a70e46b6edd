"""The signals of a cell that is divided among ranks.

Each rank measures its own atoms, which is the costly part, and the ranks then share a few numbers
for each atom. From there on the way is the calculator's, so the bars are those that ASE gives.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.lammps.domain import Domain
from ase_uq.potentials.base import Prediction
from ase_uq.structures.neighbors import forces_and_virials
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.signals.base import Part, Signals


class GatheredCell(Signals):
    """The whole cell, from the ``latents`` (count, D) and pair ``gradients`` (P, 3) of this rank.

    Making it and reading a signal are collective calls. Every rank gets the same values.
    """

    def __init__(
        self,
        lmp: Any,
        domain: Domain,
        model: CalibratedModel,
        latents: np.ndarray,
        gradients: np.ndarray,
    ) -> None:
        self._ranks, self._domain, count = lmp.get_mpi_comm(), domain, domain.count
        ids = lmp.numpy.extract_atom("id")[: domain.total] if count else np.empty(0, int)
        all_ids = np.concatenate(self.shared(ids[:count].copy()))
        self._order = np.argsort(all_ids)
        self._places = np.searchsorted(all_ids[self._order], ids)
        self._pairs = domain.with_ghosts()
        self.here = self._places[:count]
        self.atoms = self._gathered_atoms(lmp)
        """In the order of their IDs."""
        training, neighbors = model.calibration.training, model.settings.neighbors
        predictions = [Prediction(0.0, latents, self._summed_forces(gradients))]
        super().__init__(model.potential, training, neighbors, [self.atoms], predictions)

    def find_part(self) -> Part:
        places = self._places if len(self._places) else np.zeros(1, int)  # kernels need a row
        sizes = np.array([self._domain.count])
        return Part(self.numbers[places], sizes, self._pairs, places)

    def joined(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate(self.shared(values[: self._domain.count]))[self._order]

    def shared(self, value: Any) -> list[Any]:
        return [value] if self._ranks is None else self._ranks.allgather(value)

    def _summed_forces(self, gradients: np.ndarray) -> np.ndarray:
        """LAMMPS adds up the forces on ghosts only after the pair style has returned."""
        forces = np.zeros((len(self._order), 3))
        if len(self._places):
            local = forces_and_virials(*self._pairs, gradients, len(self._places))[0]
            np.add.at(forces, self._places, local)
        return forces if self._ranks is None else self._ranks.allreduce(forces)

    def _gathered_atoms(self, lmp: Any) -> Atoms:
        numbers = self.joined(self._domain.numbers)
        positions, velocities = (
            self.joined(lmp.numpy.extract_atom(name) if self._domain.count else np.empty((0, 3)))
            for name in "xv"
        )
        low, high, xy, yz, xz, periodic, _ = lmp.extract_box()
        cell = np.diag(np.subtract(high, low)) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
        atoms = Atoms(numbers, positions - low, cell=cell, pbc=np.array(periodic) > 0)
        atoms.set_velocities(velocities / (1000 * units.fs))
        return atoms
