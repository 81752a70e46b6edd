"""One rank's atoms as LAMMPS holds them, and the whole cell for the rare steps that need it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from scipy.spatial import KDTree

from ase_uq.lammps.domain import Domain
from ase_uq.lammps.halo import Halo
from ase_uq.lammps.ranks import OnAllRanks


class Piece(NamedTuple):
    """A copy of one rank's atoms at one step."""

    step: int
    ids: np.ndarray
    atoms: Atoms

    @classmethod
    def of(cls, lmp: Any, domain: Domain, step: int) -> Piece:
        count = domain.count
        low, high, xy, yz, xz, periodic, _ = lmp.extract_box()
        cell = np.diag(np.subtract(high, low)) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
        positions = per_atom(lmp, "x", count).reshape(-1, 3) - low
        atoms = Atoms(cell=cell, pbc=np.array(periodic) > 0)
        atoms.arrays = {"numbers": domain.numbers[:count], "positions": positions}
        velocities = per_atom(lmp, "v", count).reshape(-1, 3) / (1000 * units.fs)
        atoms.arrays["momenta"] = velocities * atoms.get_masses()[:, None]
        return cls(step, per_atom(lmp, "id", count).copy(), atoms)

    def checksum(self, ranks: Any) -> float:
        """Return a number that changes if an atom moves, and not if it is wrapped or reordered."""
        fractions = self.atoms.positions @ np.linalg.inv(self.atoms.cell.array)
        own = float(np.sin(2 * np.pi * fractions + self.ids[:, None] * [1, 2, 3]).sum())
        return own if ranks is None else ranks.allreduce(own)

    def whole(self, ranks: Any) -> Atoms | None:
        """Return the atoms of all ranks in the order of their IDs; on other ranks than 0, None."""
        own = self.ids, self.atoms.arrays
        if (pieces := [own] if ranks is None else ranks.gather(own)) is None:
            return None
        order = np.argsort(np.concatenate([ids for ids, _ in pieces]))
        info = self.atoms.info | {"step": self.step}
        atoms = Atoms(cell=self.atoms.cell, pbc=self.atoms.pbc, info=info)
        atoms.arrays = {
            name: np.concatenate([arrays[name] for _, arrays in pieces])[order] for name in own[1]
        }
        return atoms


def per_atom(lmp: Any, name: str, count: int) -> np.ndarray:
    """Return the first rows of one of LAMMPS's arrays, which it lacks on a rank with no atoms.

    The rows of the ghosts follow those of the rank's atoms. Older versions give them only if asked.
    """
    return lmp.numpy.extract_atom(name, nelem=count) if count else np.empty(0, np.int32)


def total_charge(lmp: Any, ranks: Any, domain: Domain) -> float:
    """Return the sum of the charges of all ranks' atoms, or zero if their style has none."""
    if not lmp.extract_setting("q_flag"):
        return 0.0
    charge = float(per_atom(lmp, "q", domain.count).sum())
    return round(charge if ranks is None else ranks.allreduce(charge), 1)


def absent_atoms(lmp: Any, domain: Domain, cutoff: float) -> np.ndarray:
    """Return the rank's atoms (count,) that are excluded from all others, and so have no energy.

    That is how ``fix gcmc`` tries a deletion. It also takes the atom out of the group ``all``.
    """
    if not (absent := domain.lone.copy()).any():
        return absent
    positions = per_atom(lmp, "x", domain.total)
    gaps = KDTree(positions).query(positions[: domain.count][absent], 2)[0][:, 1]
    left_all = per_atom(lmp, "mask", domain.count)[absent] % 2 == 0
    absent[absent] = left_all | (gaps < cutoff - 1e-6)
    return absent


def check_no_pair_is_hidden(
    lmp: Any, ranks: Any, domain: Domain, absent: np.ndarray, cutoff: float
) -> None:
    """Raise an error if LAMMPS lists fewer pairs than there are."""
    ids = per_atom(lmp, "id", domain.total)
    gone = np.zeros(domain.total, dtype=int)
    gone[: domain.count] = absent
    here = Halo(ranks, ids, np.ones(len(ids), dtype=bool)).summed(gone) == 0
    positions = per_atom(lmp, "x", domain.total).reshape(-1, 3)
    own = positions[: domain.count][~absent]
    there = KDTree(own).count_neighbors(KDTree(positions[here]), cutoff - 1e-6) - len(own)
    hidden = max(there - domain.listed, 0)
    if hidden := hidden if ranks is None else ranks.allreduce(hidden):
        causes = ["special_bonds (give it lj/coul 1 1 1)"] * bool(lmp.extract_global("nbonds"))
        raise OnAllRanks(
            f"LAMMPS hides {(hidden + 1) // 2} pairs of atoms from the model, whose energy would "
            f"be wrong. The cause is {' or '.join([*causes, 'neigh_modify exclude'])}"
        )
