"""Run folders of formats 3 and 4 open whole and go on, through documented calls and commands alone.

`fixtures/inputs-3` holds the model and the structures that they began with, and their results.
"""

import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from helpers import FIXTURES

from ase_uq import ActiveLearner, UncertainCalculator, audit, run_md, screen
from ase_uq.cli import main

INPUTS = FIXTURES / "inputs-3"
RELEASED = json.loads((INPUTS / "expected.json").read_bytes())
MD = (
    "md model.uq start.extxyz --temperature 3000 --timestep 4 --tolerance 0.35 --steps 100"
    " --interval 5 --oracle emt --max-steps 60 --training training.traj --resume --json"
)


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.fixture
def model():
    return UncertainCalculator.load(INPUTS / "model.uq")


@pytest.fixture
def cells():
    return ase.io.read(INPUTS / "frames.traj", ":")


@pytest.fixture
def bought(monkeypatch):
    """The energy of each calculation that EMT makes from now on."""
    energies = []
    calculate = EMT.calculate

    def noted(self, *arguments, **options):
        calculate(self, *arguments, **options)
        energies.append(self.results["energy"])

    monkeypatch.setattr(EMT, "calculate", noted)
    return energies


def new_among(bought, task):
    """Count the new labels. One old one may be repeated, to show that the oracle is the same."""
    old = [np.isclose(energy, RELEASED[task]["energies"], 0, 1e-9).any() for energy in bought]
    assert sum(old) <= 1, "finished labels were bought again"
    return len(old) - sum(old)


def assert_begins_with_released_labels(labelled, task):
    expected = RELEASED[task]["energies"]
    energies = [atoms.get_potential_energy() for atoms in labelled[: len(expected)]]
    assert energies == pytest.approx(expected, abs=1e-9)


def test_an_audit_gives_its_result_again(copy_of, model, cells, bought):
    found = audit(model, cells, "emt", labels=10, directory=copy_of("audit-3"))
    expected = RELEASED["audit"]
    assert new_among(bought, "audit") == 0
    assert_begins_with_released_labels(found.labelled, "audit")
    assert [atoms.info["frame"] for atoms in found.labelled] == expected["frames"]
    assert found.promise == expected["promise"]
    assert found.evaluation.forces.mae == pytest.approx(expected["force_mae"], rel=1e-4)
    bar = found.calculator.get_property("uncertainty", cells[0])
    assert bar == pytest.approx(expected["uncertainty"], rel=1e-3)


def test_an_audit_grows_by_new_labels_alone(copy_of, model, cells, bought):
    found = audit(model, cells, "emt", labels=14, directory=copy_of("audit-3"))
    assert new_among(bought, "audit") == 4
    assert_begins_with_released_labels(found.labelled, "audit")
    assert len({atoms.info["frame"] for atoms in found.labelled}) == 14


def test_a_screening_selects_the_same_again(copy_of, model, cells, bought):
    folder = copy_of("screen-3")
    found = screen(model, cells, lowest=3, oracle="emt", max_labels=20, directory=folder)
    assert new_among(bought, "screen") == 0
    assert found.labels == len(RELEASED["screen"]["energies"])
    assert found.selected == RELEASED["screen"]["selected"]


def test_a_relaxation_ends_in_the_same_minimum(copy_of, cells, bought):
    learner = ActiveLearner(oracle="emt", directory=copy_of("search-3"))
    assert_begins_with_released_labels(learner.labelled, "search")
    found = learner.relax(cells[0], fmax=0.02)
    expected = RELEASED["search"]
    assert new_among(bought, "search") == 0
    assert found.converged
    assert found.atoms.get_potential_energy() == pytest.approx(expected["energy"], abs=1e-9)
    np.testing.assert_allclose(found.atoms.positions, expected["positions"], atol=1e-9)


def test_a_relaxation_goes_on_to_smaller_forces(copy_of, cells, bought):
    learner = ActiveLearner(oracle="emt", directory=copy_of("search-3"))
    found = learner.relax(cells[0], fmax=0.002)
    assert new_among(bought, "search") > 0
    assert_begins_with_released_labels(learner.labelled, "search")
    assert np.linalg.norm(EMT().get_forces(found.atoms.copy()), axis=1).max() < 0.002


def test_a_run_by_hand_opens_with_its_labels_and_its_model(copy_of, cells):
    learner = ActiveLearner(directory=copy_of("manual-3"))
    assert_begins_with_released_labels(learner.labelled, "manual")
    assert [row["labels"] for row in learner.history] == [len(learner.labelled)]
    energy = learner.calculator.get_potential_energy(cells[0])
    assert energy == pytest.approx(RELEASED["manual"]["energy"], abs=1e-6)


def test_a_run_by_hand_still_waits_for_the_same_structures(copy_of, cells):
    proposed = ActiveLearner(directory=copy_of("manual-3")).propose(cells, 4)
    for atoms, waiting in zip(proposed, ase.io.read(INPUTS / "waiting.traj", ":"), strict=True):
        np.testing.assert_allclose(atoms.positions, waiting.positions, atol=1e-7)
        written = ase.io.read(atoms.info["file"])
        np.testing.assert_allclose(written.positions, waiting.positions, atol=1e-7)


def test_a_run_by_hand_takes_its_waiting_results_and_one_of_an_earlier_round(copy_of, cells):
    learner = ActiveLearner(directory=copy_of("manual-3"))
    results = [*ase.io.read(INPUTS / "waiting.traj", ":"), ase.io.read(INPUTS / "late.traj")]
    learner.add_labels(results)
    expected = RELEASED["manual"]["energies"] + [atoms.get_potential_energy() for atoms in results]
    energies = [atoms.get_potential_energy() for atoms in learner.labelled]
    assert sorted(energies) == pytest.approx(sorted(expected), abs=1e-9)
    retrained = learner.calculator.get_potential_energy(cells[0])
    assert retrained != pytest.approx(RELEASED["manual"]["energy"], abs=1e-9)


def test_md_that_was_killed_while_labelling_ends_whole(copy_of, bought, monkeypatch, capsys):
    monkeypatch.chdir(copy_of("md-oracle-3"))
    shutil.copy(INPUTS / "model.uq", "model.uq")
    before = ase.io.read("md.extxyz", ":")
    assert main(MD.split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["step"], found["stopped"], found["failed"]) == (100, False, 0)
    assert found["labels"] == len(RELEASED["md"]["energies"]) + new_among(bought, "md")
    assert_begins_with_released_labels(ActiveLearner(directory="md-labels").labelled, "md")
    after = ase.io.read("md.extxyz", ":")
    assert after[: len(before)] == before
    assert [atoms.info["step"] for atoms in after] == list(range(0, 101, 5))
    errors = [atoms.get_forces() - EMT().get_forces(atoms) for atoms in after[len(before) :]]
    assert np.linalg.norm(errors, axis=2).max() < 0.35


def test_md_that_began_with_the_default_time_step_and_guard_resumes(copy_of, monkeypatch, capsys):
    """Format 3 stored such settings as they were given, and its frames as they were resolved."""
    monkeypatch.chdir(copy_of("md-oracle-3"))
    shutil.copy(INPUTS / "model.uq", "model.uq")
    header = json.loads(Path("md-labels/run.json").read_bytes())
    header["settings"]["md"] |= {"timestep": "none", "tolerance": "None"}
    Path("md-labels/run.json").write_text(json.dumps(header))
    trajectory = Path("md.extxyz").read_text()
    Path("md.extxyz").write_text(trajectory.replace("guard_tolerance=0.35", "guard_tolerance=1.0"))
    line = "md model.uq start.extxyz --oracle emt --resume --steps 100 --json"
    assert main(line.split()) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 100


def test_a_folder_of_format_4_answers_all_its_questions_again(copy_of, model, cells, bought):
    folder = copy_of("run-4")
    expected = json.loads((FIXTURES / "run-4.json").read_bytes())
    learner = ActiveLearner(directory=folder)
    energies = [atoms.get_potential_energy() for atoms in learner.labelled]
    assert energies == pytest.approx(expected["energies"], abs=1e-9)
    assert learner.relax(cells[0]).atoms.get_potential_energy() == expected["relaxed"]
    assert learner.relax(cells[1][:-1]).reason.endswith("job-000016.vasp waits for a single point")
    assert not bought
    found = audit(model, cells, "emt", directory=folder)
    assert [atoms.info["frame"] for atoms in found.labelled] == expected["frames"]
    assert len(bought) <= 1 + len(set(cells[0].numbers))  # the dropped label, and the oracle's test
    found = screen(model, cells, lowest=2, oracle="emt", directory=folder)
    assert found.selected == expected["selected"]


def test_md_of_format_4_goes_on_in_its_folder(copy_of, model, cells):
    output = copy_of("md-oracle-4") / "md.extxyz"
    outcome = run_md(model, cells[0].copy(), steps=30, output=output, resume=True, oracle="emt")
    assert [atoms.info["step"] for atoms in ase.io.read(output, ":")] == [0, 10, 20, 30]
    assert outcome.atoms.info["thermostat_K"] == 200
    assert outcome.labels == len(list(output.parent.glob("kept/jobs/*"))) > 3
