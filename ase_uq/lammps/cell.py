"""Reading one MPI rank's atoms from LAMMPS, and gathering the whole cell when it is needed.

This file also finds the atoms and pairs that LAMMPS leaves out of the neighbour list, since the
model's energy would be wrong without them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from scipy.spatial import KDTree

from ase_uq.lammps.domain import Domain
from ase_uq.lammps.halo import Halo
from ase_uq.lammps.ranks import CollectiveError

CUTOFF_MARGIN = 1e-6
"""Å. Pairs this close to the cutoff are not counted, since rounding decides if they are listed."""
PICOSECOND = 1000 * units.fs
"""The unit of time of LAMMPS's ``units metal``, in ASE's units."""


class LocalAtoms(NamedTuple):
    """A copy of one rank's atoms at one step, with their LAMMPS IDs and without ghosts."""

    step: int
    ids: np.ndarray
    atoms: Atoms

    @classmethod
    def of(cls, lmp: Any, domain: Domain, step: int) -> LocalAtoms:
        """Copy the box, positions and momenta from LAMMPS, with the box's corner as the origin."""
        count = domain.count
        low, high, xy, yz, xz, periodic, _ = lmp.extract_box()
        cell = np.diag(np.subtract(high, low)) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
        positions = per_atom(lmp, "x", count).reshape(-1, 3) - low
        atoms = Atoms(cell=cell, pbc=np.array(periodic) > 0)
        atoms.arrays = {"numbers": domain.numbers[:count], "positions": positions}
        velocities = per_atom(lmp, "v", count).reshape(-1, 3) / PICOSECOND
        atoms.arrays["momenta"] = velocities * atoms.get_masses()[:, None]
        return cls(step, per_atom(lmp, "id", count).copy(), atoms)

    def checksum(self, ranks: Any) -> float:
        """Return a number that changes if an atom moves, and not if it is wrapped or reordered."""
        fractions = self.atoms.positions @ np.linalg.inv(self.atoms.cell.array)
        # The sine ignores wrapping, and the IDs give each atom and axis another phase.
        local_sum = float(np.sin(2 * np.pi * fractions + self.ids[:, None] * [1, 2, 3]).sum())
        return local_sum if ranks is None else ranks.allreduce(local_sum)

    def gathered(self, ranks: Any) -> Atoms | None:
        """Return the atoms of all ranks in the order of their IDs; on other ranks than 0, None."""
        local = (self.ids, self.atoms.arrays)
        pieces = [local] if ranks is None else ranks.gather(local)
        if pieces is None:
            return None
        order = np.argsort(np.concatenate([ids for ids, _ in pieces]))
        info = self.atoms.info | {"step": self.step}
        atoms = Atoms(cell=self.atoms.cell, pbc=self.atoms.pbc, info=info)
        atoms.arrays = {
            name: np.concatenate([arrays[name] for _, arrays in pieces])[order]
            for name in self.atoms.arrays
        }
        return atoms


def per_atom(lmp: Any, name: str, count: int) -> np.ndarray:
    """Return a view of the first ``count`` rows of one of LAMMPS's per-atom arrays.

    The rows of the ghosts follow those of the local atoms, and older versions give them only if
    asked. A rank with no atoms has no such arrays, and gets an empty one.
    """
    return lmp.numpy.extract_atom(name, nelem=count) if count else np.empty(0, np.int32)


def total_charge(lmp: Any, ranks: Any, domain: Domain) -> float:
    """Return the sum of the charges of all ranks' atoms, or zero if their style has none."""
    if not lmp.extract_setting("q_flag"):
        return 0.0
    charge = float(per_atom(lmp, "q", domain.count).sum())
    return round(charge if ranks is None else ranks.allreduce(charge), 1)


def absent_atoms(lmp: Any, domain: Domain, cutoff: float) -> np.ndarray:
    """Return the mask (count,) of local atoms that LAMMPS excludes, and that so have no energy.

    That is how ``fix gcmc`` tries a deletion. It also takes the atom out of the group ``all``.
    """
    absent = domain.unpaired.copy()
    if not absent.any():
        return absent
    # An atom without listed neighbours may also be merely far from all others.
    positions = per_atom(lmp, "x", domain.total)
    distances, _ = KDTree(positions).query(positions[: domain.count][absent], 2)
    has_neighbor = distances[:, 1] < cutoff - CUTOFF_MARGIN
    # The lowest bit of an atom's group mask stands for the group "all".
    is_outside_all = per_atom(lmp, "mask", domain.count)[absent] % 2 == 0
    absent[absent] = is_outside_all | has_neighbor
    return absent


def check_no_pair_is_hidden(
    lmp: Any, ranks: Any, domain: Domain, absent: np.ndarray, cutoff: float
) -> None:
    """Raise an error on all ranks if the neighbour list lacks pairs within the cutoff (Å)."""
    ids = per_atom(lmp, "id", domain.total)
    absent_flags = np.zeros(domain.total, dtype=int)
    absent_flags[: domain.count] = absent
    is_present = Halo(ranks, ids, np.ones(len(ids), dtype=bool)).summed(absent_flags) == 0
    positions = per_atom(lmp, "x", domain.total).reshape(-1, 3)
    local_positions = positions[: domain.count][~absent]
    neighbors = KDTree(positions[is_present])
    with_self_pairs = KDTree(local_positions).count_neighbors(neighbors, cutoff - CUTOFF_MARGIN)
    true_pairs = with_self_pairs - len(local_positions)
    hidden = max(true_pairs - domain.listed_pairs, 0)
    if ranks is not None:
        hidden = ranks.allreduce(hidden)
    if hidden:
        cause = "neigh_modify exclude"
        if lmp.extract_global("nbonds"):
            cause = f"special_bonds (give it lj/coul 1 1 1) or {cause}"
        # A full neighbour list holds each pair twice, so the count is halved.
        raise CollectiveError(
            f"LAMMPS hides {(hidden + 1) // 2} pairs of atoms from the model, whose energy would "
            f"be wrong. The cause is {cause}"
        )
