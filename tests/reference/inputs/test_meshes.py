"""k-meshes follow the cell, and stay the same where energies are compared."""

from pathlib import Path

import numpy as np
import pytest
from ase.build import bulk, fcc111, make_supercell, molecule
from espresso import write_silicon_input
from helpers import SEED

from ase_uq.errors import OtherOracleError
from ase_uq.observables.crystal import Crystal
from ase_uq.reference.inputs.meshes import MeshedCell, at_density, shared_within_search
from ase_uq.reference.jobs import Job, JobResult
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.store import LabelStore


def store_for(folder, mesh="4 4 4"):
    path = write_silicon_input(folder, {"4 4 4": mesh})
    (folder / "run").mkdir(exist_ok=True)
    return LabelStore(folder / "run", Labelling(str(path)))


def meshes(jobs):
    return [tuple(job.settings["kpts"]) for job in jobs]


def scaled(atoms, factor):
    copy = atoms.copy()
    copy.set_cell(atoms.cell * factor, scale_atoms=True)
    return copy


def test_no_supercell_gets_wider_spaced_points_than_the_input(tmp_path):
    dft_input = store_for(tmp_path).labelling.dft_input
    crystal = dft_input.atoms
    spacing = crystal.cell.reciprocal().lengths().max() / 4
    rng = np.random.default_rng(SEED)
    for _ in range(30):
        matrix = np.triu(rng.integers(0, 3, (3, 3)), 1) + np.diag(rng.integers(1, 5, 3))
        cell = make_supercell(crystal, matrix)
        mesh = np.array(dft_input.meshed(cell).mesh)
        lengths = cell.cell.reciprocal().lengths()
        assert (lengths / mesh < 1.021 * spacing).all()
        assert (lengths > spacing * (mesh - 1)).all()  # and none is wasted
    assert dft_input.meshed(crystal).mesh == (4, 4, 4)
    assert dft_input.meshed(crystal.repeat((1, 2, 4))).mesh == (4, 2, 1)


def test_vacuum_gets_one_point():
    assert at_density(fcc111("Al", (1, 1, 3), vacuum=4, periodic=True), 30).mesh == (12, 12, 1)
    assert at_density(molecule("H2O", vacuum=3, pbc=True), 30).mesh == (1, 1, 1)
    assert at_density(molecule("H2O"), 30).mesh == (1, 1, 1)


def test_the_vacuum_of_an_input_does_not_count_as_density():
    slab = fcc111("Al", (1, 1, 3), vacuum=20, periodic=True)
    assert at_density(bulk("Al"), MeshedCell.of(slab, (6, 6, 1)).density).mesh == (7, 7, 7)


def test_a_breathing_cell_keeps_its_mesh_also_in_a_later_process(tmp_path):
    # At the input's density, a cube of 6.11 Å is where two points give way to three.
    cube = bulk("Si", a=6.15, cubic=True)
    store = store_for(tmp_path)
    assert store.labelling.dft_input.meshed(scaled(cube, 0.98)).mesh == (3, 3, 3)
    first = store.register([Job(scaled(cube, factor)) for factor in (1, 0.98, 0.9)])
    assert meshes(first) == [(2, 2, 2), (2, 2, 2), (3, 3, 3)]
    again = store_for(tmp_path).register([Job(scaled(cube, f)) for f in (0.9, 0.98, 0.97)])
    assert [job.number for job in again] == [3, 2, 4]
    assert meshes(again)[2] == (2, 2, 2)


def test_a_search_keeps_its_mesh_over_a_large_strain_but_not_in_a_supercell(tmp_path):
    cube = bulk("Si", a=6.15, cubic=True)
    store = store_for(tmp_path)
    search = store.register([Job(cube)])
    later = [Job(scaled(cube, 0.8)), Job(scaled(cube, 0.8)[1:]), Job(cube.repeat(2))]
    assert meshes(store.with_meshes(later, search)) == [(2, 2, 2), (2, 2, 2), (1, 1, 1)]


@pytest.mark.parametrize("facet", [(1, 0, 0), (1, 1, 0), (1, 1, 1)])
def test_a_slab_has_the_mesh_of_its_bulk_in_the_plane(facet):
    slab, stack = next(Crystal.of(bulk("Al"))._cuts(facet))
    for density in np.linspace(10, 40, 25):
        perfect = at_density(stack, density)
        mesh = shared_within_search(at_density(slab, density), [perfect])
        assert mesh == (*perfect.mesh[:2], 1)


def test_other_k_points_are_refused_once_there_are_labels(tmp_path):
    store_for(tmp_path, "2 2 2").register([Job(bulk("Si", a=5.0))])
    store = store_for(tmp_path)
    (job,) = store.register([Job(bulk("Si"))])
    store.commit([(job, JobResult({"energy": -1.0}))])
    with pytest.raises(OtherOracleError, match="other k-points"):
        store_for(tmp_path, "6 6 6").register([Job(bulk("Si", cubic=True))])


@pytest.mark.parametrize(
    ("crystal", "is_centred"),
    [
        (bulk("Si"), True),
        (bulk("Si", "hcp", a=2.6), True),
        (bulk("Si", cubic=True), False),
        (bulk("Si", "sc", a=2.6), False),
    ],
)
def test_a_shift_that_breaks_the_symmetry_is_given_up_where_the_cell_moves(
    crystal, is_centred, tmp_path
):
    store = store_for(tmp_path)
    strained = crystal.copy()
    strained.set_cell(crystal.cell @ (np.eye(3) + 0.004 * np.ones((3, 3))), scale_atoms=True)
    (first,) = store.register([Job(strained, needs=["stress"])])
    strained.set_cell(crystal.cell @ np.diag([1.2, 1, 1]), scale_atoms=True)
    (later,) = store.with_meshes([Job(strained)], [first])
    assert later.settings == first.settings
    written = Path(store.write_out(first).info["file"], "job.pwi").read_text().split()[-6:]
    mesh = np.array(first.settings["kpts"])
    assert list(map(int, written)) == ([*2 * mesh, 0, 0, 0] if is_centred else [*mesh, 1, 1, 1])
    (fixed_cell,) = store.with_meshes([Job(crystal)])
    assert fixed_cell.settings.keys() == {"kpts"}
