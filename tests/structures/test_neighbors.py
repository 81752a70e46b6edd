import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.neighborlist import neighbor_list
from helpers import SEED

from ase_uq import InputError
from ase_uq.structures.neighbors import NeighborList, find_pairs


def assert_matches_ase(pairs, atoms, cutoff):
    def ordered(first, second, vectors):
        rows = np.column_stack([first, second, vectors])
        return rows[np.lexsort(np.round(rows, 6).T)]

    ends = np.vstack([pairs.ends, pairs.ends[:, ::-1]])
    found = ordered(*ends.T, np.vstack([pairs.vectors, -pairs.vectors]))
    np.testing.assert_allclose(found, ordered(*neighbor_list("ijD", atoms, cutoff)), atol=1e-9)


@pytest.mark.parametrize("seed", range(16))
def test_pairs_match_ase_in_any_cell(seed):
    rng = np.random.default_rng(SEED + seed)
    cell = np.diag(rng.uniform(2, 9, 3)) + rng.normal(0, 0.7, (3, 3))
    pbc = [bool(seed >> axis & 1) for axis in range(3)]
    atoms = Atoms("H9", rng.normal(0, 8 if seed > 8 else 2, (9, 3)), cell=cell, pbc=pbc)
    assert_matches_ase(find_pairs(atoms, 5.0), atoms, 5.0)


def test_a_slab_needs_no_third_cell_vector():
    atoms = Atoms("C2", [[0, 0, 0], [1.2, 0.7, 0.1]], cell=[[2.4, 0, 0], [1.2, 2.1, 0], [0, 0, 0]])
    atoms.pbc = [True, True, False]
    assert_matches_ase(find_pairs(atoms, 5.0), atoms, 5.0)


def test_the_list_is_reused_while_atoms_and_cell_move_and_changes_no_bit():
    rng = np.random.default_rng(SEED)
    atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
    neighbors = NeighborList(5.0)
    for _ in range(60):
        atoms.rattle(0.02, rng=rng)
        atoms.set_cell(atoms.cell @ (0.997 * np.eye(3) + rng.normal(0, 0.003, (3, 3))), True)
        for reused, fresh in zip(neighbors.pairs(atoms), find_pairs(atoms, 5.0), strict=True):
            np.testing.assert_array_equal(reused, fresh)
    assert_matches_ase(neighbors.pairs(atoms), atoms, 5.0)
    assert 1 < neighbors.builds < 15


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (Atoms("H", pbc=True), "periodic .* no cell"),
        (Atoms("H", cell=[0.05] * 3, pbc=True), "cell is too small"),
        (Atoms("H", cell=[0.25] * 3, pbc=True), "over 10,000 neighbours"),
        (Atoms("H2", [[0, 0, 0], [np.nan, 0, 0]]), "atom 1 is NaN"),
        (Atoms("H2", [[0, 0, 0], [1e30, 0, 0]]), "atom 1 is NaN or beyond"),
        (Atoms(), "no atoms"),
    ],
)
def test_absurd_geometry_is_refused(atoms, message):
    with pytest.raises(InputError, match=message):
        find_pairs(atoms, 5.5)
