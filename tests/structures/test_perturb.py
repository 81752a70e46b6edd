"""Random rattles, strains and defects."""

import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.constraints import FixAtoms
from helpers import SEED

from ase_uq.structures import perturb
from ase_uq.structures.neighbors import find_pairs


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


@pytest.fixture
def crystal():
    return bulk("Cu", a=3.6).repeat(3)


def test_a_rattle_is_that_of_ase_and_leaves_fixed_atoms(crystal, rng):
    crystal.constraints = [FixAtoms([0])]
    start = crystal.get_positions()
    expected = crystal.copy()
    expected.rattle(0.1, rng=np.random.default_rng(SEED))
    displacements = perturb.rattle(crystal, 0.1, rng)
    np.testing.assert_array_equal(crystal.positions, expected.positions)
    np.testing.assert_array_equal(crystal.positions[0], start[0])
    np.testing.assert_allclose(crystal.positions[1:], (start + displacements)[1:])


def test_a_hard_rattle_can_be_kept_free_of_collisions(crystal, rng):
    start = crystal.get_positions()
    perturb.rattle_without_collisions(crystal, 0.6, rng, closest=2.0)
    assert find_pairs(crystal, 4.0).distances().min() >= 2.0
    assert abs(crystal.positions - start).max() > 0.2


def test_a_strain_carries_the_atoms_along_and_does_not_rotate(crystal, rng):
    strained = crystal.copy()
    perturb.strain(strained, rng, shear=0.05, stretch=0.05)
    deformation = np.linalg.solve(crystal.cell.array, strained.cell.array)
    assert abs(deformation - np.eye(3)).max() > 1e-3
    np.testing.assert_allclose(deformation, deformation.T, atol=1e-12)
    np.testing.assert_allclose(strained.positions, crystal.positions @ deformation, atol=1e-12)


def test_the_stretch_is_clipped(crystal, rng):
    lengths = crystal.cell.lengths()
    perturb.strain(crystal, rng, shear=0.0, stretch=1e6, largest_stretch=0.02)
    np.testing.assert_allclose(abs(crystal.cell.lengths() / lengths - 1), 0.02)


def test_a_molecule_is_not_strained(rng):
    water = molecule("H2O", vacuum=3)
    strained = water.copy()
    perturb.strain(strained, rng, shear=0.05, stretch=0.05)
    assert strained == water


def test_a_vacancy_takes_one_atom(crystal, rng):
    sites = set(map(tuple, crystal.positions))
    perturb.make_vacancy(crystal, rng)
    assert len(sites - set(map(tuple, crystal.positions))) == 1


def test_a_cleft_has_the_given_width_in_an_oblique_cell(crystal, rng):
    heights = crystal.cell.volume / crystal.cell.areas()
    perturb.cleave(crystal, 8.0, rng)
    added = crystal.cell.volume / crystal.cell.areas() - heights
    np.testing.assert_allclose(np.sort(added), [0, 0, 8], atol=1e-9)
