"""Learning during MD: its start, its stops and its end."""

import json
import shutil

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from helpers import FIXTURES, SEED, each_backend

from ase_uq import ActiveLearner, AseUqError, Guard, InputError, run_md
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat, langevin
from ase_uq.errors import RunFolderError
from ase_uq.learning.md.rounds import MDRoundChoices
from ase_uq.structures.identity import structure_keys


@pytest.mark.slow
@pytest.mark.exhaustive
def test_from_one_structure_and_no_model(tmp_path):
    start = bulk("Cu", cubic=True).repeat((2, 1, 1))
    run = ActiveLearner(oracle=EMT, directory=tmp_path, fit_options={"max_steps": 60}, seed=SEED)
    summary = run.learn_from_md(
        Thermostat(400, 5), start, steps=1500, max_labels=90, audit_rate=0.01
    )
    assert (summary.finished, summary.steps) == (True, 1500)
    assert start.calc is None
    assert not start.get_momenta().any()
    # Until there are nine scores, every step is labelled.
    assert [(row["step"], row["labels"]) for row in run.history[:14]] == [
        (n, n + 1) for n in range(14)
    ]
    frames = ase.io.read(tmp_path / "walker-0.extxyz", ":")
    assert [atoms.info["step"] for atoms in frames] == sorted(
        {atoms.info["step"] for atoms in frames}
    )
    errors = [np.linalg.norm(a.get_forces() - EMT().get_forces(a), axis=1) for a in frames]
    assert np.max(errors) < 0.7
    assert np.mean(errors[-50:]) < 0.05
    assert summary.audit_coverage > 0.7


@each_backend
def test_audits_measure_the_bars_that_were_shown_and_move_alpha(learner, calc, copper):
    run = learner(oracle=EMT)
    run.learn_from_md(
        Thermostat(1500),
        copper,
        steps=400,
        guard=Guard(max_novelty=1e9),
        max_labels=4,
        audit_rate=0.02,
    )
    shares = []
    for atoms in run.labelled:
        errors = np.linalg.norm(calc.get_forces(atoms) - atoms.get_forces(), axis=1)
        shares.append(np.mean(errors <= calc.get_property("force_uncertainty", atoms)))
    assert [atoms.info["role"] for atoms in run.labelled] == ["calibration"] * 4
    assert run.history[0]["audit_coverage"] == pytest.approx(np.mean(shares))
    assert run.history[0]["alpha"] == pytest.approx(
        0.1 + MDRoundChoices().adaptation_rate * np.sum(np.array(shares) - 0.9)
    )
    assert run.calculator.settings.alpha == 0.1


def test_it_goes_on_from_the_last_trusted_state(learner, copper):
    momenta = np.zeros((8, 3))
    momenta[2] = [16, 15, 2]
    starts = []

    def thrown(atoms):
        starts.append(atoms.copy())
        atoms.set_momenta(momenta)
        return VelocityVerlet(atoms, units.fs)

    guard = Guard(max_novelty=3)
    run = learner(oracle=EMT, steps=50, calibration_share=0)
    summary = run.learn_from_md(thrown, copper, steps=300, guard=guard, max_labels=2, interval=1)
    outcome = guard.run(thrown(copper), 300)
    np.testing.assert_array_equal(run.labelled[0].positions, outcome.atoms.positions)
    np.testing.assert_array_equal(starts[1].positions, outcome.last_trusted.positions)
    assert np.abs(summary.walkers[0].get_momenta() - momenta).max() > 1
    assert (summary.finished, summary.labels, summary.reason) == (
        False,
        2,
        "the label budget is spent",
    )
    with pytest.raises(RunFolderError, match="max_novelty"):
        run.learn_from_md(thrown, starts[0], steps=300, guard=Guard(max_novelty=4))


def test_walkers_with_one_seed_part_ways(learner, copper):
    def dynamics(atoms):
        return langevin(atoms, 100, rng=np.random.default_rng(SEED))

    summary = learner(oracle=EMT).learn_from_md(dynamics, [copper, copper], steps=30)
    assert summary.steps == 60
    assert np.abs(summary.walkers[0].positions - summary.walkers[1].positions).max() > 1e-3


@pytest.mark.slow
def test_a_relaxation_learns_a_new_element_until_it_converges(learner, copper):
    copper.symbols[0] = "Au"
    run = learner(oracle=EMT, steps=100)
    summary = run.learn_from_md(
        lambda atoms: BFGS(atoms, logfile=None), copper, steps=100, max_labels=20
    )
    assert summary.finished
    assert 0 < summary.steps < 100
    assert np.abs(EMT().get_forces(summary.walkers[0])).max() < 0.2


def test_an_oracle_that_always_fails_ends_the_run(learner, copper, tmp_path):
    def broken():
        raise OSError("no licence server")

    def emt_once(calls=[]):  # noqa: B006
        calls.append(1)
        return EMT() if len(calls) == 1 else broken()

    hot = {
        "make_dynamics": Thermostat(9000),
        "atoms": copper,
        "steps": 5000,
        "guard": Guard(max_novelty=1),
    }
    with pytest.raises(AseUqError, match=r"round 1 failed.*no licence"):
        ActiveLearner(oracle=broken, directory=tmp_path / "new").learn_from_md(**hot)
    mended = ActiveLearner(oracle=emt_once, directory=tmp_path / "new")
    with (
        pytest.warns(UserWarning, match="failed"),
        pytest.raises(AseUqError, match=r"last 5 rounds.*no licence"),
    ):
        mended.learn_from_md(**hot)
    assert len(mended.labelled) == 1
    with pytest.raises(InputError, match="needs an oracle"):
        learner().learn_from_md(Thermostat(300), copper, steps=5)


def test_the_command_resumes_and_refuses_another_temperature(learner, copper, tmp_path, capsys):
    ase.io.write(tmp_path / "start.xyz", copper.copy())
    line = f"learn {learner().directory} --md {tmp_path}/start.xyz --oracle emt --walkers 2 --json"
    for steps in (20, 40):
        assert main(f"{line} --steps {steps}".split()) == 0
        assert json.loads(capsys.readouterr().out)["steps"] == 2 * steps
    assert main(f"{line} --temperature 900".split()) == 1
    assert "temperature (300.0, not 900.0)" in capsys.readouterr().err


def test_a_failed_label_does_not_trap_deterministic_dynamics(learner, copper):
    def emt_after_the_first(calls=[]):  # noqa: B006
        calls.append(1)
        return EMT() if len(calls) > 1 else 1 / 0

    copper.set_momenta(np.outer(np.arange(8) == 2, [16, 15, 2]))
    run = learner(oracle=emt_after_the_first, calibration_share=0)
    with pytest.warns(UserWarning, match="1 of 1 jobs failed"):
        summary = run.learn_from_md(
            lambda a: VelocityVerlet(a, units.fs),
            copper,
            steps=300,
            guard=Guard(max_novelty=3),
            max_labels=2,
        )
    assert (summary.labels, summary.failed, summary.rounds) == (1, 1, 3)


def test_starts_that_cannot_work_are_refused(learner, copper, alloy_sets, tmp_path):
    bare = ActiveLearner(calibration=alloy_sets[1][:9], oracle=EMT, directory=tmp_path / "bare")
    with pytest.raises(AseUqError, match="cannot go on"):
        bare.learn_from_md(Thermostat(300), alloy_sets[1][0], steps=5)
    copper.info["charge"] = 1
    # Without its training data, a model cannot take on another state.
    with pytest.raises(InputError, match="total charge"):
        run_md(
            copper.calc, copper, temperature=300, steps=5, oracle=EMT, output=tmp_path / "md.traj"
        )


def test_the_start_is_checked(learner):
    run = learner(oracle=EMT)
    run.learn_from_md(Thermostat(1), gold := bulk("Au", cubic=True), steps=1, max_labels=1)
    np.testing.assert_array_equal(run.labelled[0].positions, gold.positions)
    assert "never trained on" in run.history[0]["reason"]


def test_a_long_time_step_buys_no_label_and_can_be_changed(learner, copper):
    run = learner(oracle=EMT)
    with pytest.raises(AseUqError, match="time step of 100 fs"):
        run.learn_from_md(Thermostat(600, 100), copper, steps=20, max_labels=5)
    assert not run.labelled
    assert run.learn_from_md(Thermostat(600, 2), copper, steps=20, max_labels=5).finished


def test_a_resume_cannot_drop_a_ramp(learner, copper):
    ramp = Thermostat(300, final_temperature=900, ramp_steps=10)
    learner(oracle=EMT).learn_from_md(ramp, copper, steps=4, max_labels=4)
    with pytest.raises(AseUqError, match="final_temperature"):
        learner(oracle=EMT).learn_from_md(Thermostat(300), copper, steps=8, max_labels=8)


def test_an_older_folder_goes_on_with_langevin(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-md-2", tmp_path / "run")
    learner = ActiveLearner(directory=folder, oracle="emt")
    start = ase.io.read(FIXTURES / "models-2/structures.traj", 0)
    options = {"steps": 60, "max_labels": 5, "audit_rate": 0.02}
    with pytest.raises(RunFolderError, match=r"thermostat \(langevin, not bussi\)"):
        learner.learn_from_md(Thermostat(2500, 5, kind="bussi"), start, **options)
    assert learner.learn_from_md(Thermostat(2500, 5), start, **options).labels == 5
    stored = json.loads((folder / "run.json").read_text())["settings"]["md"]
    assert (stored["thermostat"], stored["dynamics"]) == ("langevin", "Langevin")


def test_walkers_without_a_thermostat_part_ways(learner, copper):
    thermostat = Thermostat(100, kind="nve")
    summary = learner(oracle="emt").learn_from_md(thermostat, [copper] * 2, steps=9, max_labels=2)
    assert abs(summary.walkers[0].positions - summary.walkers[1].positions).max() > 1e-3


@pytest.mark.slow
def test_a_run_that_does_not_get_on_ends_by_itself(learner, copper):
    summary = learner(oracle=EMT, steps=2).learn_from_md(
        Thermostat(600), copper, steps=400, guard=Guard(tolerance=1e-4)
    )
    assert not summary.finished
    assert "does not get on" in summary.reason
    assert summary.labels < 45


def test_every_label_trains_or_calibrates_the_final_model(learner, copper, alloy_sets):
    run = learner(oracle=EMT, steps=20)
    run.learn_from_md(
        Thermostat(3000, 4), copper, steps=60, guard=Guard(tolerance=0.5), max_labels=45
    )
    made = run.calculator.calibration
    used = {*made.keys.tolist(), *made.training.keys.tolist()}
    assert used >= set(structure_keys([*run.labelled, *alloy_sets[1]]).tolist())
    assert made.runs >= 10
