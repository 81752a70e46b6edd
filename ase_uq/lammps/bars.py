"""The bars of a cell that is divided among ranks.

Each rank measures its own atoms, which is the costly part. The ranks then share a few numbers for
each atom, and the calculator's own code turns them into bars. So they are the bars that ASE gives.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.lammps.domain import Domain
from ase_uq.potentials.base import Prediction
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.results import Results
from ase_uq.uncertainty.shift import Estimates, Strangeness, fragment_roots, of_structures


class Whole:
    """The whole cell, which every rank holds. Making it is a collective call."""

    def __init__(self, lmp: Any, domain: Domain, ghosts: int) -> None:
        self._ranks, self._domain, count = lmp.get_mpi_comm(), domain, domain.count
        ids = lmp.numpy.extract_atom("id")[: count + ghosts] if count else np.empty(0, int)
        every = np.concatenate(self._shared(ids[:count].copy()))
        self._order = np.argsort(every)
        self._places = np.searchsorted(every[self._order], ids)
        self.mine = self._places[:count]
        """The place of each of this rank's atoms, in the order of their IDs."""
        parts = (
            [lmp.numpy.extract_atom(name)[:count] for name in "xv"] if count else [np.empty((0, 6))]
        )
        state = self.joined(np.column_stack([domain.numbers[:count], *parts]))
        low, high, xy, yz, xz, periodic, _ = lmp.extract_box()
        cell = np.diag(np.subtract(high, low)) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
        self.atoms = Atoms(
            state[:, 0].astype(int), state[:, 1:4] - low, cell=cell, pbc=np.array(periodic) > 0
        )
        self.atoms.set_velocities(state[:, 4:] / (1000 * units.fs))

    def joined(self, values: np.ndarray) -> np.ndarray:
        """Turn values for this rank's atoms into those for all."""
        return np.concatenate(self._shared(values))[self._order]

    def largest(self, value: float) -> float:
        """Return the largest of the ranks' values, or NaN if any is."""
        return float(np.max(self._shared(value)))

    def results(self, model: CalibratedModel, latents: np.ndarray) -> Results:
        """Return the bars of all atoms, from the latents (count, D) of this rank's."""
        domain, count, training = self._domain, self._domain.count, model.calibration.training
        mine = np.zeros(len(self.atoms), dtype=bool)
        mine[self.mine] = True
        pairs, numbers = domain.in_whole(self._places, mine), domain.numbers[:count]
        results = model.results([self.atoms], [Prediction(0.0, None, pairs=pairs)])
        bars, space, own = results.bars, training.space, np.zeros((count, 5))
        distances = bars.distances
        if count:
            points = space.standardised(latents, "atom")
            own[:, 0] = space.atom_distances(points, numbers, distances.neighbors)
            own[:, 1] = space.atom_mahalanobis(points, numbers)
        if training.surroundings is not None:
            found, sums = training.surroundings.measured(
                domain.numbers, np.array([count]), domain.pairs
            )
            own[:, 2:] = found[:count]
            structure = of_structures(sum(self._shared(sums)), distances.sizes)
            structure[0, 2] = self._fragments(fragment_roots(*pairs, len(mine)))
        every = self.joined(own)
        distances.pairs = pairs
        distances.means = np.sum(self._shared(latents.sum(axis=0)[None]), axis=0) / len(mine)
        distances.atom_nearest, distances.atom_mahalanobis = every[:, 0].copy(), every[:, 1].copy()
        if training.surroundings is not None:
            distances.strangeness = Strangeness(every[:, 2:].copy(), structure)
        # What depends on an atom's neighbours is right only on its own rank.
        bars.force_scales = self.joined(bars.force_scales[self.mine])
        if (estimates := bars.estimates) is not None:
            columns = np.c_[estimates.forces, estimates.shares, estimates.virial_shares]
            forces, shares, virials = self.joined(columns[self.mine]).T
            totals = shares.sum()[None], forces, virials.sum()[None]
            bars.estimates = Estimates(*totals, estimates.strangeness, shares, virials)
        return results

    def _fragments(self, roots: np.ndarray) -> int:
        links = np.flatnonzero(roots != np.arange(len(roots)))
        ends = np.concatenate(self._shared(np.c_[links, roots[links]].astype(np.int32)))
        return int(
            np.sum(
                fragment_roots(ends, np.zeros((len(ends), 3)), len(roots)) == np.arange(len(roots))
            )
        )

    def _shared(self, value: Any) -> list[Any]:
        return [value] if self._ranks is None else self._ranks.allgather(value)
