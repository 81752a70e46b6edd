"""The sums of the Coulomb energy, against reference values, other codes and finite differences."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from helpers import SEED
from ions import COULOMB, point_charges

from ase_uq import InputError
from ase_uq.potentials.coulomb import coulomb_of

NARROW = 0.2
"""Å. Clouds this narrow do not overlap, and so interact like point charges."""


def point_energy(atoms, charges):
    self_energy = COULOMB * charges @ charges / (2 * NARROW * np.sqrt(np.pi))
    return coulomb_of(atoms, charges, NARROW).energies.sum() - self_energy


def skewed(pbc=True, total=0.0):
    rng = np.random.default_rng(SEED)
    atoms = bulk("NaCl", "rocksalt", a=5.6).repeat((2, 1, 2))
    atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.03, (3, 3))), scale_atoms=True)
    atoms.rattle(0.1, rng=rng)
    atoms.pbc = pbc
    charges = rng.normal(size=len(atoms))
    return atoms, charges - charges.mean() + total / len(atoms)


@pytest.mark.parametrize(
    ("structure", "madelung"),
    [("rocksalt", 1.747565), ("cesiumchloride", 1.762675), ("zincblende", 1.638055)],
)
def test_the_madelung_constants(structure, madelung):
    atoms = bulk("NaCl", structure, a=5.6)
    energy = point_energy(atoms, np.array([1.0, -1.0]))
    assert -energy * atoms.get_distance(0, 1, mic=True) / COULOMB == pytest.approx(
        madelung, abs=2e-6
    )


def test_the_madelung_constant_of_a_square_layer():
    atoms = Atoms("NaCl", [(0, 0, 0), (2, 2, 0)], cell=[4, 4, 0], pbc=[True, True, False])
    energy = point_energy(atoms, np.array([1.0, -1.0]))
    assert -energy * np.sqrt(8) / COULOMB == pytest.approx(1.615543, abs=2e-6)


def test_it_agrees_with_the_textbook_sum():
    atoms, charges = skewed()
    energy, forces = point_charges(atoms, charges)
    assert point_energy(atoms, charges) == pytest.approx(energy, abs=1e-4)
    np.testing.assert_allclose(coulomb_of(atoms, charges, NARROW).forces, forces, atol=1e-4)


def test_a_charged_cell_agrees_with_pymatgen():
    ewald = pytest.importorskip("pymatgen.analysis.ewald")
    from pymatgen.core import Structure

    atoms, charges = skewed(total=1.0)
    structure = Structure(atoms.cell[:], atoms.numbers, atoms.get_scaled_positions())
    structure.add_oxidation_state_by_site(charges.tolist())
    theirs = ewald.EwaldSummation(structure, compute_forces=True)
    # A background fills the clouds too, and so adds a little that point charges lack.
    in_clouds = 2 * np.pi * COULOMB * NARROW**2 / atoms.cell.volume
    assert point_energy(atoms, charges) == pytest.approx(theirs.total_energy, abs=in_clouds / 100)
    np.testing.assert_allclose(coulomb_of(atoms, charges, NARROW).forces, theirs.forces, atol=1e-4)


@pytest.mark.parametrize(
    ("pbc", "total"), [(True, 0.0), (True, 2.0), ([True, False, True], 0.0), (False, 1.0)]
)
def test_forces_and_virial_are_derivatives(pbc, total):
    atoms, charges = skewed(pbc, total)
    rng = np.random.default_rng(SEED)
    move = rng.normal(size=(len(atoms), 3))
    strain = rng.normal(size=(3, 3)) * atoms.pbc.any()

    def energy(step):
        changed = atoms.copy()
        changed.positions += step * move
        changed.set_cell(atoms.cell @ (np.eye(3) + step * strain), scale_atoms=True)
        return coulomb_of(changed, charges, 1.25).energies.sum()

    _, forces, virials = coulomb_of(atoms, charges, 1.25)
    expected = np.vdot(virials[0], strain) - np.vdot(forces, move)
    assert (energy(1e-5) - energy(-1e-5)) / 2e-5 == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("pbc", "total"), [(True, 1.0), ([True, False, True], 0.0)])
def test_a_repeated_cell_has_the_repeated_energy(pbc, total):
    atoms, charges = skewed(pbc, total)
    once = coulomb_of(atoms, charges, 1.25).energies.sum()
    repeated = coulomb_of(atoms.repeat((3, 1, 2)), np.tile(charges, 6), 1.25).energies.sum()
    assert repeated == pytest.approx(6 * once, abs=1e-9 if pbc is True else 1e-6)


def test_a_molecule_is_the_limit_of_a_wide_box():
    atoms, charges = skewed(False)
    charges -= (
        atoms.positions
        @ np.linalg.lstsq(atoms.positions - atoms.positions.mean(axis=0), charges, rcond=None)[0]
    )
    charges -= charges.mean()  # it now has neither a charge nor a dipole
    alone = coulomb_of(atoms, charges, 1.25).energies.sum()
    atoms.cell = [90, 90, 90]
    atoms.pbc = True
    assert coulomb_of(atoms, charges, 1.25).energies.sum() == pytest.approx(alone, abs=1e-4)


def test_a_wire_and_a_charged_slab_are_refused():
    wire, charges = skewed([True, False, False])
    slab, _ = skewed([True, True, False])
    slab.info["charge"] = 1
    for atoms in (wire, slab):
        with pytest.raises(InputError, match="pbc=True"):
            coulomb_of(atoms, charges, 1.25)
