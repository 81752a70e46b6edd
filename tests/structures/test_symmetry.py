"""Averaging over a structure's symmetry keeps what a real potential gives, and removes the rest."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from helpers import SEED

from ase_uq.structures.symmetry import Symmetry


def vacancy():
    atoms = bulk("Cu", cubic=True).repeat(2)
    del atoms[0]
    return atoms


def adatom():
    atoms = fcc111("Cu", (2, 2, 2), vacuum=5)
    add_adsorbate(atoms, "Au", 2.0, "ontop")
    return atoms


# Each has as many symmetric ways to move its atoms as it has free Wyckoff parameters.
CASES = {
    "ammonia": (molecule("NH3"), 3),
    "ethane": (molecule("C2H6"), 3),
    "carbon dioxide": (molecule("CO2"), 1),
    "hydrogen cyanide": (molecule("HCN"), 3),
    "icosahedron": (Icosahedron("Cu", 2), 1),
    "supercell": (bulk("Cu", "hcp", a=2.5).repeat((2, 2, 1)), 0),
    "vacancy": (vacancy(), 2),
    "adatom": (adatom(), 7),
}


@pytest.mark.parametrize(("atoms", "freedoms"), CASES.values(), ids=CASES)
def test_only_the_symmetric_moves_are_left(atoms, freedoms):
    atoms = atoms.copy()
    atoms.rotate(37, np.random.default_rng(SEED).normal(size=3), rotate_cell=True)
    symmetry = Symmetry(atoms)
    unit_moves = np.eye(3 * len(atoms)).reshape(-1, len(atoms), 3)
    projector = np.array([symmetry.averaged_vectors(move).ravel() for move in unit_moves])
    assert np.trace(projector) == pytest.approx(freedoms, abs=1e-4)
    forces = EMT().get_forces(atoms)
    assert symmetry.averaged_vectors(forces) == pytest.approx(forces, abs=1e-3)
    atoms.positions += 0.01 * forces
    assert symmetry.holds_for(atoms)
    atoms.rattle(0.001, seed=SEED)
    assert not symmetry.holds_for(atoms)


def test_magnetic_order_makes_a_cubic_cell_tetragonal():
    atoms = bulk("Ni", cubic=True)
    stress = np.arange(1.0, 7.0)
    assert Symmetry(atoms).averaged_stress(stress) == pytest.approx([2, 2, 2, 0, 0, 0])
    atoms.set_initial_magnetic_moments(np.where(atoms.positions[:, 2] < 0.1, 1, -1))
    assert Symmetry(atoms).averaged_stress(stress) == pytest.approx([1.5, 1.5, 3, 0, 0, 0])


def test_a_shear_breaks_it_and_an_expansion_does_not():
    symmetry = Symmetry(bulk("Cu"))
    assert symmetry.holds_for(bulk("Cu", a=3.8))
    assert not symmetry.holds_for(Atoms("Cu", cell=bulk("Cu").cell * [1, 1, 1.001], pbc=True))
