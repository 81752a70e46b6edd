"""The Coulomb energy of a model's fixed charges, in a cell that is divided among MPI ranks.

The model sums it itself, exactly as in ASE, so a LAMMPS script needs no charges and no
``kspace_style``. The ranks exchange only the structure factor.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.lammps.cell import LocalAtoms, per_atom, total_charge
from ase_uq.lammps.domain import Domain
from ase_uq.lammps.ranks import CollectiveError
from ase_uq.potentials.coulomb import Coulomb, ewald_sum
from ase_uq.potentials.gmp_snn.charges import FixedCharges
from ase_uq.potentials.gmp_snn.model import GMPModel


def coulomb_of_rank(
    lmp: Any, ranks: Any, domain: Domain, absent: np.ndarray, model: GMPModel
) -> Coulomb:
    """Return the energies and forces of the local atoms, and the virial of the whole cell.

    Atoms in the mask ``absent`` carry no charge. All ranks must call this.
    """
    assert isinstance(model.charges, FixedCharges)
    atoms = LocalAtoms.of(lmp, domain, step=0).atoms
    if not atoms.pbc.all():
        raise CollectiveError("a model with long-range electrostatics needs 'boundary p p p'")

    def summed(values: np.ndarray) -> np.ndarray:
        return values if ranks is None else ranks.allreduce(values)

    charges = model.charges.table[atoms.numbers] * ~absent
    of_elements, count = summed(np.array([charges.sum(), np.count_nonzero(~absent)]))
    # As in ASE, the charges are shifted evenly to the total that the cell states.
    charges += ~absent * (total_charge(lmp, ranks, domain) - of_elements) / max(count, 1)
    parts = ewald_sum(atoms.positions, atoms.cell.array, charges, model.cloud_width, summed)
    return Coulomb(*(model.charges.screening * part for part in parts))


def add_forces(lmp: Any, ranks: Any, coulomb: Coulomb) -> np.ndarray:
    """Add the Coulomb forces to those in LAMMPS. Return the virial (3, 3) that it will then lack.

    LAMMPS takes a pair style's virial to be the sum of position times force, which for these forces
    is not the derivative by the strain. The result has the sign of that derivative.
    """
    count = len(coulomb.forces)
    counted = np.zeros((3, 3))
    if count:
        per_atom(lmp, "f", count)[:] += coulomb.forces
        # LAMMPS fills the upper triangle with the products of a later axis of the force and an
        # earlier axis of the position.
        counted = per_atom(lmp, "x", count).T @ coulomb.forces
    return coulomb.virials[0] + (counted if ranks is None else ranks.allreduce(counted))
