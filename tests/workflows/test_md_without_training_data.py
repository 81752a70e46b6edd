"""A model that learns on the fly without its data keeps what it knew, on the oracle's zero."""

import json
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.cluster import Icosahedron
from helpers import SEED, force_mae
from samples import large, rattled

from ase_uq import CalculatorPotential, CorrectedPotential, Guard, UncertainCalculator, run_md
from ase_uq.cli import main
from ase_uq.learning.md.reservoir import Reservoir
from ase_uq.learning.md.trajectory_policy import TrajectoryPolicy, TrustedFrames
from ase_uq.learning.recall import search
from ase_uq.learning.recall.settings import RecallSettings
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.work import Start
from ase_uq.reference.labelling import Labelling
from ase_uq.structures.identity import structure_keys
from ase_uq.workflows.md import work_for_one_run

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHIFTS = {29: -3.0, 47: 2.0}
"""eV for each atom of copper and of silver."""
SHORT_SEARCH = RecallSettings(trials=250, md_atom_budget=40)


@pytest.fixture(autouse=True)
def a_short_search_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(RecallSettings, "from_stored", lambda stored: SHORT_SEARCH)


def shift_of(atoms):
    return sum(SHIFTS[number] for number in atoms.numbers)


class Shifted(EMT):
    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        self.results["energy"] += shift_of(atoms)
        self.results["free_energy"] = self.results["energy"]


def on_a_copper_cluster(calc, oracle, **options):
    """The model knows only crystals, so the run stops at once. It has no silver."""
    options = {"steps": 10, "interval": 1, "max_labels": 18, "seed": SEED} | options
    return run_md(calc, Icosahedron("Cu", 2), oracle=oracle, **options)


def assert_it_still_knows(first, latest, frames, shift=lambda atoms: 0.0):
    results = list(latest.predict(frames))
    true = [atoms.get_potential_energy() + shift(atoms) for atoms in frames]
    errors = abs(np.array([result.energy for result in results]) - true)
    bars = np.array([result.uncertainty for result in results])
    assert errors.mean() / len(frames[0]) < 0.005
    assert force_mae(latest.potential, frames) < 3 * force_mae(first.potential, frames)
    assert np.median(bars) / len(frames[0]) < 0.1
    assert np.isfinite(bars).all()
    assert np.mean(errors <= bars) > 0.75


def test_it_keeps_its_accuracy_its_elements_and_its_bars(calc, alloy_sets):
    outcome = on_a_copper_cluster(calc, EMT)
    assert outcome.learning.retrainings
    assert type(outcome.calculator.potential) is type(calc.potential)
    assert_it_still_knows(calc, outcome.calculator, alloy_sets[2][:40])
    assert not outcome.learning.zero_changes
    recalled = ase.io.read("md-labels/initial-recalled.traj", ":")
    assert not np.isin(structure_keys(recalled), outcome.calculator.calibration.keys).any()
    assert outcome.calculator.calibration.teacher is None


@pytest.mark.slow
def test_it_moves_what_it_knew_to_the_oracles_energy_zero(calc, alloy_sets):
    outcome = on_a_copper_cluster(calc, Shifted)
    assert_it_still_knows(calc, outcome.calculator, alloy_sets[2][:40], shift_of)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_without_a_label_for_the_zero_no_wrong_energy_has_a_small_bar(calc, alloy_sets):
    outcome = on_a_copper_cluster(calc, Shifted, max_labels=10, fit_options={"max_steps": 30})
    assert "no label ties" in str(outcome)
    frames = alloy_sets[2][:20]
    pairs = zip(frames, outcome.calculator.predict(frames), strict=True)
    covered = [
        abs(result.energy - atoms.get_potential_energy() - shift_of(atoms)) <= result.uncertainty
        for atoms, result in pairs
    ]
    assert np.mean(covered) > 0.75


def test_the_result_names_the_step_and_the_size_of_the_jump_also_after_a_resume(calc, copper):
    options = {"temperature": 8000, "tolerance": 0.15, "interval": 1, "max_labels": 18}
    options |= {"oracle": Shifted, "fit_options": {"max_steps": 20}, "seed": SEED}
    outcome = run_md(calc, copper, steps=40, **options)
    (change,) = outcome.learning.zero_changes
    frames = ase.io.read("md.extxyz", ":")
    jumps = np.diff([atoms.get_potential_energy() for atoms in frames])
    assert change["step"] == frames[jumps.argmin()].info["step"]
    assert change["energy"] == pytest.approx(shift_of(copper), abs=0.5)
    resumed = run_md(calc, copper, resume=True, oracle=Shifted)
    assert f"{change['energy']:+.4g} eV after step {change['step']}" in str(resumed)
    assert resumed.figures["zero_changes"] == [change]


def test_another_engine_is_told_of_the_jump_in_its_whole_cell(calc):
    folder = RunFolder("labels", Labelling(Shifted, max_atoms=16))
    first = Start(calc, fit_options={"max_steps": 20}, seed=SEED, needs_data=False)
    policy = TrajectoryPolicy(work_for_one_run(folder, first, None), Guard(), max_labels=16)
    policy.begin_in("lammps")
    atoms = large(a=3.65)
    atoms.info["step"] = 70
    frames = TrustedFrames(Reservoir(9, np.random.default_rng(SEED)))
    policy.learn_at(atoms, {"force_error": 1e-3}, frames)
    (change,) = policy.conclude(frames, 70, finished=False).zero_changes
    assert change["step"] == 70
    assert change["energy"] == pytest.approx(shift_of(atoms), rel=0.02)


def test_a_resume_with_a_model_of_another_zero_says_so(calc, copper, alloy_sets):
    run_md(calc, copper, steps=10)
    other = UncertainCalculator(CalculatorPotential(Shifted()))
    moved = [ase.Atoms(atoms, calculator=Shifted()) for atoms in alloy_sets[1][:30]]
    outcome = run_md(other.calibrate(moved), copper, steps=12, resume=True)
    (note,) = outcome.notes
    assert "after step 10" in note
    assert float(note.split()[-2]) == pytest.approx(shift_of(copper), abs=0.1)


@pytest.mark.slow
def test_it_does_not_pass_off_the_old_reference_as_a_contradicting_oracle(calc, alloy_sets):
    oracle = partial(LennardJones, sigma=2.3, epsilon=0.6, rc=5.0, smooth=True)
    outcome = on_a_copper_cluster(calc, oracle, fit_options={"max_steps": 30})
    assert "contradict" in str(outcome)
    frames = alloy_sets[2][:10]
    for atoms, result in zip(frames, outcome.calculator.predict(frames), strict=True):
        errors = np.linalg.norm(result.forces - oracle().get_forces(atoms), axis=1)
        assert np.median(errors) < np.median(result.force_uncertainty)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_corrected_model_keeps_what_it_knew(alloy_sets):
    base = CalculatorPotential(LennardJones(sigma=2.3, epsilon=0.1, rc=5.0, smooth=True))
    training = alloy_sets[0][:40]
    potential = CorrectedPotential(base, seed=SEED)
    potential.retrain(training, [], max_steps=200)
    calc = UncertainCalculator(potential).calibrate(alloy_sets[1][:20], training)
    assert_it_still_knows(calc, on_a_copper_cluster(calc, EMT).calculator, alloy_sets[2][:40])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:a cell of 2 atoms is too small")
def test_a_tuned_model_keeps_an_element_that_the_run_lacks():
    pytest.importorskip("chgnet")
    frames = rattled(
        lambda rng: bulk("AlAg", "cesiumchloride", a=rng.uniform(3.2, 3.3)), 32, 0, 0.2
    )
    potential = CorrectedPotential(CalculatorPotential("chgnet"), seed=SEED)
    potential.retrain(frames[:10], [], max_steps=60)
    calc = UncertainCalculator(potential).calibrate(frames[10:22], frames[:10])
    start = bulk("Al", a=4.0).repeat((2, 1, 1))
    outcome = run_md(calc, start, oracle=EMT, steps=2, max_labels=13, tolerance=0.01, seed=SEED)
    latest = outcome.calculator
    assert outcome.learning.retrainings
    assert latest.potential.elements == potential.elements
    assert force_mae(latest.potential, frames[22:]) < 3 * force_mae(potential, frames[22:])
    assert np.isfinite([result.uncertainty for result in latest.predict(frames[22:])]).all()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_data_of_a_released_model_file_are_recalled(version):
    calc = UncertainCalculator.load(FIXTURES / f"models-{version}" / "learned.uq")
    frames = search.recalled(calc.model, [Icosahedron("Cu", 2)], SEED, SHORT_SEARCH)
    assert {z for atoms in frames for z in atoms.numbers} == calc.potential.elements


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_pretrained_model_that_has_learned_names_the_oracle_as_its_reference(capsys):
    pytest.importorskip("chgnet")
    atoms = bulk("Al", a=3.7).repeat((2, 1, 1))
    atoms.rattle(0.1, seed=SEED)
    atoms.write("start.extxyz")
    line = "md chgnet start.extxyz --oracle emt --steps 2 --tolerance 0.01 --max-labels 12"
    main([*line.split(), "--max-steps", "5", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["reference"] == "the oracle"
    assert "PBE" not in " ".join(found["notes"])
    before = UncertainCalculator.pretrained("chgnet").get_potential_energy(atoms)
    jump = EMT().get_potential_energy(atoms) - before
    assert found["zero_changes"][0]["energy"] == pytest.approx(jump, abs=0.3)
