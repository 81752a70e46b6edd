"""`build_potential`, with EMT as the reference."""

from functools import partial
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms
from helpers import SEED
from oracles import Logged, calls

from ase_uq import ActiveLearner, Guard, InputError, UncertainCalculator, build_potential
from ase_uq.cli import main
from ase_uq.dynamics import langevin
from ase_uq.errors import RunFolderError
from ase_uq.structures.geometry import fixed_atoms
from ase_uq.workflows.building.cells import large_cell, small_cells
from ase_uq.workflows.building.choices import BuildChoices

CHOICES = BuildChoices()
QUICK = {"use_sevennet": False, "fit_options": {"max_steps": 100}, "seed": SEED}


@pytest.fixture
def short_runs(tmp_path, monkeypatch):
    """Work in a new folder, with short runs of MD."""
    monkeypatch.chdir(tmp_path)
    short = {"steps_between_branches": 60, "branch_steps": 60, "held_out_steps": 100}
    short |= {"large_atoms": 100, "large_steps": 100, "longest_run": 200}
    monkeypatch.setattr(BuildChoices, "from_stored", lambda stored: BuildChoices(**short))


@pytest.mark.parametrize("crystal", [bulk("Cu"), bulk("Mg"), bulk("NaCl", "rocksalt", a=5.6)])
def test_the_small_cells_are_the_same_crystal_in_several_shapes(crystal):
    cells = small_cells(crystal, 32, CHOICES)
    assert len({tuple(np.sort(cell.cell.lengths()).round(2)) for cell in cells}) == len(cells) > 3
    assert max(cells[-1].cell.lengths()) > 1.3 * max(cells[0].cell.lengths())
    for cell in cells:
        assert len(cell) == 32
        assert cell.cell.handedness == 1
        as_copper = [
            Atoms(f"Cu{len(a)}", a.positions, cell=a.cell, pbc=True) for a in (cell, crystal)
        ]
        energies = [EMT().get_potential_energy(atoms) / len(atoms) for atoms in as_copper]
        assert energies[0] == pytest.approx(energies[1])


def test_a_slab_is_repeated_in_its_plane_and_keeps_its_fixed_layer():
    slab = fcc111("Cu", (1, 1, 3), vacuum=6, periodic=True)
    slab.set_constraint(FixAtoms([0]))
    for cell in [*small_cells(slab, 32, CHOICES), large_cell(slab, CHOICES)]:
        assert len(cell) >= 30
        assert cell.cell[2] == pytest.approx(slab.cell[2])
        assert (fixed_atoms(cell) == np.isclose(cell.positions[:, 2], slab.positions[0, 2])).all()


def test_a_molecule_or_a_charged_cell_is_not_repeated():
    ion = bulk("Si", cubic=True)
    ion.info["charge"] = 1
    for atoms in (molecule("H2O", vacuum=4, pbc=True), molecule("H2O"), ion):
        assert small_cells(atoms, 32, CHOICES) == [atoms]
        assert large_cell(atoms, CHOICES) == atoms


@pytest.mark.parametrize(
    ("atoms", "arguments", "cause"),
    [
        (bulk("Cu"), {"max_labels": 10}, "at least 20"),
        (bulk("Cu"), {"temperature": 0}, "temperature must be above zero"),
        (bulk("Cu"), {"tolerance": -1}, "tolerance must be above zero"),
        (bulk("Cu"), {"propose": True}, "name a DFT input"),
        (molecule("H2O"), {"pressure": 0}, "periodic"),
        (Atoms("Cu"), {}, "lone atom"),
    ],
)
def test_a_build_that_cannot_work_is_refused_before_any_job(atoms, arguments, cause, short_runs):
    with pytest.raises(InputError, match=cause):
        build_potential(atoms, "emt", directory="run", **arguments)
    assert not Path("run/jobs").exists()


def test_another_model_is_not_replaced(short_runs, capsys):
    bulk("Cu").write("cu.cif")
    ase.io.write("cu.uq", bulk("Cu"), format="traj")
    assert main(["build", "cu.cif", "--oracle", "emt", "-o", "cu.uq"]) == 1
    assert "cu.uq exists" in capsys.readouterr().err


@pytest.mark.slow
def test_a_crystal_at_constant_pressure_gets_the_references_forces_and_volume(short_runs):
    build = build_potential(
        bulk("Cu", a=3.7),
        "emt",
        temperature=600,
        pressure=0,
        max_labels=40,
        output="cu.uq",
        **QUICK,
    )
    assert build.converged, build.reason
    labelled = ActiveLearner(directory=build.directory).labelled
    assert len(labelled) == build.labels <= 40
    assert max(map(len, labelled)) == 32
    assert build.evaluation.reused == 0
    assert "Converged" in Path("cu.html").read_text()

    atoms = bulk("Cu", cubic=True).repeat(3)
    atoms.calc = UncertainCalculator.load("cu.uq")
    dynamics = langevin(atoms, 600, rng=np.random.default_rng(SEED), pressure=0)
    assert not Guard().run(dynamics, 300).stopped
    errors = atoms.get_forces() - EMT().get_forces(atoms)
    assert abs(errors).mean() < 2 * build.evaluation.forces.mae < 0.06
    assert abs(atoms.get_stress() - EMT().get_stress(atoms)).max() < 0.005


@pytest.mark.slow
def test_a_compressed_start_does_not_explode_under_the_first_model(short_runs):
    alloy = bulk("Cu", a=3.6, cubic=True)
    alloy.symbols[:2] = "Au"
    arguments = {"temperature": 800, "pressure": 0, "max_labels": 26, **QUICK}
    build = build_potential(alloy, "emt", **arguments)
    labelled = ActiveLearner(directory=build.directory).labelled
    volumes = [atoms.get_volume() / len(atoms) for atoms in labelled]
    assert 13.5 < max(volumes) < 22


@pytest.mark.slow
def test_an_interrupted_build_resumes_to_the_same_model_and_buys_nothing_twice(short_runs):
    cluster = Icosahedron("Cu", 2)
    arguments = {"max_labels": 20, "tolerance": 2, **QUICK}
    unbroken = build_potential(cluster, "emt", directory="unbroken", **arguments)
    log = Path("log").absolute()

    def interrupt(row):
        raise KeyboardInterrupt

    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            build_potential(cluster, partial(Logged, log), callback=interrupt, **arguments)
    resumed = build_potential(cluster, partial(Logged, log))
    assert resumed.calculator.potential.fingerprint == unbroken.calculator.potential.fingerprint
    assert len(calls(log)) == resumed.labels == unbroken.labels
    with pytest.raises(RunFolderError, match="temperature"):
        build_potential(cluster, "emt", temperature=900, directory="unbroken")


@pytest.mark.slow
def test_a_tolerance_that_is_missed_is_not_called_converged(short_runs):
    arguments = {"temperature": 900, "max_atoms": 16, "tolerance": 0.01, **QUICK}
    build = build_potential(bulk("Cu"), "emt", max_labels=20, **arguments)
    assert not build.converged
    assert "over the tolerance of 0.01" in build.reason
    assert "larger max_labels" in build.reason
    assert build.labels == 20
    assert build_potential(bulk("Cu"), "emt", max_labels=22, **arguments).labels == 22


@pytest.mark.slow
def test_a_large_structure_is_labelled_in_small_cells(short_runs):
    alloy = bulk("Cu", a=3.75, cubic=True).repeat(4)
    alloy.symbols[np.random.default_rng(SEED).random(len(alloy)) < 0.3] = "Ag"
    build = build_potential(alloy, "emt", max_atoms=64, max_labels=26, tolerance=2, **QUICK)
    assert max(map(len, ActiveLearner(directory=build.directory).labelled)) <= 64
    alloy.rattle(0.05, seed=SEED)
    forces = EMT().get_forces(alloy)
    assert np.linalg.norm(build.calculator.get_forces(alloy) - forces) < 0.3 * np.linalg.norm(
        forces
    )
