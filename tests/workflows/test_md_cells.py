"""The cell of an MD run: supercells, too small cells, and learning at constant pressure."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixBondLengths

from ase_uq import AseUqError, AseUqWarning, Guard, InputError, run_md
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat, langevin
from ase_uq.learning.md.integrators import dynamics_at, state_reader
from ase_uq.learning.storage.records import Walker
from ase_uq.learning.storage.upgrade import upgraded_settings
from ase_uq.structures.supercells import check_large_enough, repeat_counts, supercell


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "oracle",
    ["", pytest.param("--oracle emt", marks=[pytest.mark.slow, pytest.mark.exhaustive])],
)
def test_one_atom_is_refused_and_its_supercell_runs_and_resumes(model_path, capsys, oracle):
    bulk("Cu").write("one.cif")
    line = f"md {model_path} one.cif --max-novelty 1e9 --interval 1 {oracle}"
    assert main(line.split()) == 1
    message = capsys.readouterr().err
    assert "too small" in message
    assert "--repeat 5 5 5" in message
    assert main(f"{line} --repeat 2 --steps 2".split()) == 0
    assert main(f"{line} --resume --steps 3".split()) == 0
    assert main(f"{line} --resume --steps 4 --repeat 2 2 2".split()) == 0
    assert main(f"{line} --resume --steps 5 --repeat 3".split()) == 1
    assert "pass --repeat 2 2 2" in capsys.readouterr().err
    frames = ase.io.read("md.extxyz", ":")
    assert [len(atoms) for atoms in frames] == [8] * 5
    assert abs(frames[-1].get_forces()).max() > 0.01


def test_the_copies_of_a_moving_cell_move_apart(calc, copper):
    copper.set_momenta(np.random.default_rng(0).normal(size=(8, 3)))
    last = run_md(calc, copper, repeat=(1, 2, 1), steps=3).atoms
    assert abs(last.get_momenta()[:8] - last.get_momenta()[8:]).max() > 0.1
    resumed = run_md(calc, last, resume=True, steps=4)
    assert (resumed.step, len(resumed.atoms)) == (4, 16)


@pytest.mark.parametrize("periodic", [False, True])
def test_a_slab_is_repeated_in_its_plane_with_its_fixed_atoms(periodic):
    slab = fcc111("Cu", (1, 1, 3), vacuum=6, periodic=periodic)
    slab.set_constraint(FixAtoms([0]))
    repeated = supercell(slab, repeat_counts(slab, 2))
    assert len(repeated) == 12
    assert repeated.constraints[0].index.tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize(
    ("change", "repeat", "cause"),
    [
        ({}, (2, 2), "one number or three"),
        ({}, 0, "repeat"),
        ({}, 1.5, "repeat"),
        ({}, 1000, "would have over"),
        ({"pbc": False}, 2, "only a periodic"),
        ({"pbc": [True, True, False]}, (2, 2, 2), "only a periodic"),
        ({"info": {"charge": 1}}, 2, "total charge"),
        ({"constraints": [FixBondLengths([(0, 1)])]}, 2, "only FixAtoms"),
    ],
)
def test_what_cannot_be_repeated_is_refused(calc, copper, change, repeat, cause):
    for name, value in change.items():
        setattr(copper, name, value)
    with pytest.raises(InputError, match=cause):
        run_md(calc, copper, repeat=repeat, steps=1)


def test_molecules_are_large_enough_and_a_primitive_cell_hardly_is():
    for atoms in (molecule("H2"), molecule("H2O", vacuum=4, pbc=True), bulk("Cu", cubic=True)):
        check_large_enough(atoms)
    with pytest.warns(AseUqWarning, match="too small.*--repeat 4 4 4"):
        check_large_enough(bulk("Si"))
    with pytest.raises(InputError, match="lone atom"):
        check_large_enough(Atoms("Cu"))


@pytest.mark.parametrize("make", [Thermostat(300), lambda atoms: langevin(atoms, 300)])
def test_learning_buys_no_label_of_one_atom(learner, make):
    run = learner(oracle=EMT)
    with pytest.raises(AseUqError, match="too small for MD"):
        run.learn_from_md(make, bulk("Cu"), steps=5)
    assert not run.labelled


def test_constraints_at_constant_pressure_are_refused_before_any_file(calc, copper, tmp_path):
    copper.set_constraint(FixAtoms([0]))
    for oracle in (None, EMT):
        with pytest.raises(InputError, match="FixAtoms cannot hold"):
            run_md(calc, copper, pressure=0, oracle=oracle)
    assert not list(tmp_path.iterdir())


def test_learning_keeps_the_barostat_and_the_strain_tolerance(learner, copper, tmp_path):
    thermostat = Thermostat(100, pressure=0)
    options = {"max_labels": 3, "guard": Guard(strain_tolerance=0.2)}
    learner(oracle=EMT).learn_from_md(thermostat, copper, steps=4, **options)
    summary = learner(oracle=EMT).learn_from_md(thermostat, copper, steps=8, max_labels=3)
    stored = json.loads((tmp_path / "run/run.json").read_text())["settings"]["md"]
    assert (stored["cell_shape"], stored["strain_tolerance"]) == ("auto", 0.2)
    assert summary.steps == 8
    plan = json.loads(max((tmp_path / "run").glob("rounds/*/plan.json")).read_text())
    assert plan["walkers"][0]["state"]["cell"]["first_cell"] == copper.cell.array.tolist()


def test_an_older_folder_keeps_its_shape(copper, tmp_path):
    old = {"md": {"friction": 0.01, "pressure": 0.0}}
    assert upgraded_settings(old, tmp_path)["md"]["cell_shape"] == "fixed"
    walker = Walker(step=5, state={"p_eps": 0.1})
    for _ in range(2):
        dynamics = dynamics_at(
            lambda atoms: langevin(atoms, 300, pressure=0),
            copper,
            walker,
            np.random.default_rng(0),
            None,
        )
        dynamics.run(3)
        walker.state = state_reader(dynamics)()
    assert copper.cell.array / copper.cell[1, 1] == pytest.approx(np.diag([2, 1, 1]), abs=1e-12)
