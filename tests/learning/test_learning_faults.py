"""Learning with real codes, damaged folders, and dynamics that keep a state."""

import errno
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk, molecule
from ase.calculators.calculator import FileIOCalculator
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces
from ase.io.trajectory import Trajectory
from ase.md.nose_hoover_chain import MTKNPT, IsotropicMTKNPT, NoseHooverChainNVT
from ase.md.velocitydistribution import thermalize_momenta
from chance import assert_fits
from helpers import SEED, SUPPORT
from oracles import Killer

from ase_uq import ActiveLearner, AseUqError, AseUqWarning, Guard, UncertainCalculator, evaluate
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat
from ase_uq.learning.md import fresh_runs
from ase_uq.learning.md import walkers as on_the_fly
from ase_uq.learning.md.bias import BiasedCalculator
from ase_uq.reference.jobs import run_job
from ase_uq.reference.workers import process_pool
from ase_uq.storage.lock import locked


@pytest.fixture
def pool(gold_pool):
    return [atoms.copy() for atoms in gold_pool[1:40:2]]


def test_the_final_bars_are_those_of_fresh_runs(learner, copper):
    run, thermostat = learner(oracle=EMT, steps=30), Thermostat(900, 5, 0.05)
    summary = run.learn_from_md(thermostat, copper, steps=300, max_labels=90)
    assert summary.finished
    assert summary.force_mae < summary.force_error < 0.7
    assert "29 frames of fresh runs" in str(summary)
    copper.calc = calc = run.calculator
    assert (calc.quantiles.count, calc.calibration.runs) == (29 + 9, 10 + 3)
    dynamics = thermostat(copper, np.random.default_rng(SEED + 5))
    frames = [copper.copy() for _ in range(100) if dynamics.run(10)]
    for atoms in frames:
        atoms.calc = EMT()
    fresh = evaluate(calc, frames).forces
    assert_fits(fresh.bar, 29, len(frames), widest=2)
    assert fresh.mae == pytest.approx(summary.force_mae, rel=0.3)
    assert len(list(run.directory.glob("rounds/*/model.uq"))) == 2


@pytest.mark.slow
def test_it_learns_on_when_fresh_runs_miss_the_tolerance(learner, copper):
    class Noisy(EMT):
        """The model cannot learn this, and its first calibration set does not show it."""

        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results["forces"] = self.results["forces"] + np.eye(8, 3)

    summary = learner(oracle=Noisy).learn_from_md(Thermostat(100), copper, steps=60, max_labels=90)
    assert not summary.finished
    assert "misses the tolerance" in summary.reason
    assert summary.labels > 29


def test_a_small_budget_says_that_nothing_was_measured(learner, copper):
    summary = learner(oracle=EMT).learn_from_md(Thermostat(100), copper, steps=20, max_labels=9)
    assert summary.force_error is None
    assert "budget did not allow" in str(summary)


def test_the_start_is_checked(learner):
    run = learner(oracle=EMT)
    run.learn_from_md(Thermostat(1), gold := bulk("Au", cubic=True), steps=1, max_labels=1)
    np.testing.assert_array_equal(run.labelled[0].positions, gold.positions)
    assert "never trained on" in run.history[0]["reason"]


@pytest.mark.parametrize("kind", [NoseHooverChainNVT, IsotropicMTKNPT, MTKNPT])
@pytest.mark.parametrize("opened", [False, True])
def test_a_thermostat_and_its_trajectory_go_on_through_each_stop(
    learner, copper, kind, opened, tmp_path, monkeypatch
):
    monkeypatch.setattr(on_the_fly, "SEGMENT_STEPS", 7)
    writers = []

    def make(atoms, name="own.traj"):
        thermalize_momenta(atoms, 300, rng=np.random.default_rng(SEED))
        writers.append(Trajectory(tmp_path / name, "w", atoms) if opened else None)
        more = {} if kind is NoseHooverChainNVT else {"pressure_au": 0.0, "pdamp": 300 * units.fs}
        options = {"tdamp": 20 * units.fs, "trajectory": writers[-1] if opened else tmp_path / name}
        return kind(atoms, 2 * units.fs, 300, **more, **options)

    guard = Guard(max_novelty=1e9)
    summary = learner(oracle=EMT).learn_from_md(make, copper, steps=30, guard=guard, max_labels=1)
    make(copper, "whole.traj").run(30)
    for writer in writers if opened else ():
        writer.close()
    np.testing.assert_allclose(summary.walkers[0].positions, copper.positions, atol=1e-8)
    assert len(ase.io.read(tmp_path / "own.traj", ":")) == 31


def test_a_long_time_step_buys_no_label_and_can_be_changed(learner, copper):
    run = learner(oracle=EMT)
    with pytest.raises(AseUqError, match="time step of 100 fs"):
        run.learn_from_md(Thermostat(600, 100), copper, steps=20, max_labels=5)
    assert not run.labelled
    assert run.learn_from_md(Thermostat(600, 2), copper, steps=20, max_labels=5).finished


def test_the_bias_climbs_the_distance_and_its_frames_never_calibrate(learner, calc, copper):
    weights = np.random.default_rng(SEED).normal(size=(8, 64))

    class Along(EMT):
        def calculate(self, atoms, *_):
            self.atoms = atoms.copy()
            self.results = {"energy": (weights * calc.potential.latents(atoms)).sum()}

    probe = copper.copy()
    probe.calc = Along()
    forces = calc.potential.along_latents(probe, weights).forces
    np.testing.assert_allclose(forces, calculate_numerical_forces(probe, 1e-4), atol=1e-4)

    def reached(bias):
        run = learner(f"run-{bias}", oracle=EMT)
        options = {"guard": Guard(max_novelty=1e9), "bias": bias, "audit_rate": 0.01}
        run.learn_from_md(Thermostat(100, 5), copper, steps=300, max_labels=3, **options)
        frames = ase.io.read(run.directory / "walker-0.extxyz", ":")
        np.testing.assert_allclose(frames[2].get_forces(), calc.get_forces(frames[2]), atol=1e-5)
        spread = np.mean([calc.results_of(a).bars.signals.atom_mahalanobis for a in frames[5:]])
        return spread, {atoms.info["role"] for atoms in run.labelled}

    plain, biased = reached(0), reached(0.6)
    assert biased[0] > plain[0]  # the two runs share their noise
    assert (plain[1], biased[1]) == ({"calibration"}, {"training"})


def test_the_bias_has_its_share_of_the_force_and_points_away_from_the_data(calc, copper):
    forces = copper.get_forces()
    pull = BiasedCalculator.around(calc, 0.6).get_forces(copper) - forces
    usual_pull, usual_force = np.linalg.norm([pull, forces], axis=2).mean(axis=1)
    assert usual_pull == pytest.approx(0.6 * usual_force, rel=0.1)
    pulled = copper.copy()
    pulled.positions += 1e-3 * pull
    before, after = (calc.results_of(a).bars.signals.atom_mahalanobis for a in (copper, pulled))
    assert after.sum() > before.sum()


def test_pressure_and_a_ramp(copper):
    dynamics = Thermostat(100, 5, 0.1, pressure=8, final_temperature=900, ramp_steps=300)(copper)
    rows = [
        (copper.get_temperature(), -copper.get_stress(include_ideal_gas=True)[:3].mean())
        for _ in dynamics.irun(900)
    ]
    kelvin, pressure = np.transpose(rows)
    assert kelvin[:50].mean() < 300
    assert kelvin[300:].mean() == pytest.approx(900, rel=0.15)
    assert pressure[300:].mean() / units.GPa == pytest.approx(8, abs=1)


def test_lost_files_are_rebuilt_or_named(learner, pool):
    run = learner(oracle=EMT)
    run.learn_from_pool(pool, 1, 4)
    database, energies = (
        run.directory / "labels.db",
        [a.get_potential_energy() for a in run.labelled],
    )
    for damage in (database.unlink, lambda: os.truncate(database, 5000)):
        damage()
        assert [a.get_potential_energy() for a in learner().labelled] == energies
    database.unlink()
    shutil.move(run.directory / "jobs", run.directory / "away")
    with pytest.raises(AseUqError, match=r"labels\.db is missing"):
        learner()
    shutil.move(run.directory / "away", run.directory / "jobs")
    os.truncate(first := run.directory / "initial-training.traj", 3000)
    with pytest.raises(AseUqError, match=r"initial-training\.traj is damaged"):
        ActiveLearner(directory=run.directory, oracle=EMT).learn_from_pool(pool, 2, 4)
    first.unlink()
    with pytest.raises(AseUqError, match=r"initial-training\.traj is missing"):
        ActiveLearner(directory=run.directory)


@pytest.mark.slow
def test_only_the_guilty_job_fails_and_it_can_be_retried(learner, pool, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    with process_pool(2) as executor, pytest.warns(AseUqWarning, match="1 of 4 jobs failed"):
        learner(oracle=Killer, executor=executor).learn_from_pool(pool, 1, 4)
    assert list(learner().failures) == [2]
    summary = learner(oracle=EMT).retry_failed()
    assert (summary.labels, summary.failed) == (4, 0)


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), OSError(errno.ENOSPC, "the disk is full")])
def test_a_stop_from_outside_is_not_the_fault_of_a_job(learner, pool, stop):
    class Stopped(EMT):
        def calculate(self, *_):
            raise stop

    run = learner(oracle=Stopped)
    for _ in range(6):
        with pytest.raises(type(stop)):
            run.learn_from_pool(pool, 1, 2)
    assert learner(oracle=EMT).learn_from_pool(pool, 1, 2).labels == 2


def test_a_label_that_is_a_little_off_can_be_dropped(learner, pool):
    class Jumpy(EMT):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results["free_energy"] += 1.5 * str(self.directory).endswith("2")

    run = learner(oracle=Jumpy)
    run.learn_from_pool(pool, 1, 4)
    spoilt = run.calculator.potential.fingerprint
    assert run.drop_labels([2]).labels == 3
    assert learner().calculator.potential.fingerprint != spoilt


def test_the_pool_is_ranked_by_its_worst_atom(learner, calc):
    crystal = bulk("Cu", a=3.65, cubic=True).repeat(3)
    crystal.rattle(0.07)
    flawed, strained = crystal.copy(), crystal.copy()
    flawed.set_distance(0, 1, 1.7)
    strained.set_cell(crystal.cell * 1.05, scale_atoms=True)
    for selection, expected in (("diverse", flawed), ("distance", strained)):
        run = learner(selection, calibration_share=0)
        chosen = run.propose([crystal, strained, flawed], 1, selection=selection)
        np.testing.assert_array_equal(chosen[0].positions, expected.positions)


def test_what_real_codes_do_in_a_job(pool, tmp_path):
    def job(name, oracle, atoms=pool[0]):
        return run_job(oracle, atoms, tmp_path / name, None)

    class Rooted(EMT):
        def __init__(self):
            super().__init__()
            Path("made-here").touch()

    class Relaxing(EMT):
        def calculate(self, atoms, *rest):
            atoms.rattle(0.05)
            super().calculate(atoms, *rest)

    class NoStress(EMT):
        def get_property(self, name, *rest, **more):
            return self.absent if name == "stress" else super().get_property(name, *rest, **more)

    class EnergyOnly(FileIOCalculator):
        implemented_properties, runs = ("energy", "forces", "stress"), []

        def calculate(self, atoms, *_):
            self.runs.append(Path(self.directory))
            self.atoms, self.results = atoms.copy(), {"energy": 1.0}

    job("rooted", Rooted)
    assert (tmp_path / "rooted/made-here").exists()
    assert "single point" in job("relaxing", Relaxing).cause
    assert "SystemExit" in job("leaving", partial(sys.exit, 0)).cause
    assert "forces" in job("lcao", NoStress).labels
    assert "tprnfor" in job("with space", partial(EnergyOnly, command="none")).notes[0]
    assert [own.is_absolute() for own in EnergyOnly.runs] == [False]
    ion = molecule("OH", info={"charge": -1})
    assert "charge -1" in job("ion", EMT, ion).cause


def test_proposals_take_the_options_of_a_writer_and_any_text(learner, pool):
    for atoms in pool:
        atoms.info["note"] = "two\nlines"
    assert ase.io.read(learner().propose(pool, 1)[0].info["file"]).info["note"] == "two\nlines"
    options = {"pseudopotentials": {"Cu": "Cu.upf", "Ag": "Ag.upf"}}
    own = learner().propose(pool, 1, format="espresso-in", write_options=options)[0]
    assert "Cu.upf" in Path(own.info["file"]).read_text()


def test_md_resumes_only_the_same_run(model_path, copper, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    copper.copy().write("start.xyz")
    line = "start.xyz --pressure 1 --final-temperature 400 --ramp-steps 20 --resume --json --steps"
    assert main(f"md {model_path} {line} 10".split()) == 0
    for model, more, cause in (
        (model_path, "--temperature 500", "--temperature 300"),
        (model_path, "--alpha 0.3", "--alpha 0.1"),
    ):
        assert main(f"md {model} {line} 20 {more}".split()) == 1
        assert cause in capsys.readouterr().err
    with locked(tmp_path / ".md.extxyz.lock", 1):
        assert main(f"md {model_path} {line} 20".split()) == 1
    assert "another running process" in capsys.readouterr().err
    assert main(f"md {model_path} {line} 20".split()) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 20
    assert ase.io.read("md.extxyz").get_volume() != copper.get_volume()


@pytest.mark.slow
def test_sigterm_saves_the_training_so_far(alloy_sets, tmp_path):
    ase.io.write(tmp_path / "data.traj", alloy_sets[0])
    script = (
        "import os, signal, sys; from ase_uq.cli import main\n"
        "from ase_uq.potentials.training.trainer import Trainer; keep = Trainer._checkpoint\n"
        "Trainer._checkpoint = lambda *a: (keep(*a), os.kill(os.getpid(), signal.SIGTERM))\n"
        "sys.exit(main('train data.traj --max-steps 400'.split()))"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 130
    assert UncertainCalculator.load(tmp_path / "model.uq").calibrated


def test_the_final_guard_follows_what_its_stops_showed(learner, copper):
    run, guard = learner(oracle=EMT), Guard(tolerance=0.45)
    run.learn_from_md(Thermostat(2500, 5), copper, steps=400, guard=guard, max_labels=90)
    calc = run.calculator
    copper.calc = calc
    dynamics = Thermostat(2500, 5)(copper, np.random.default_rng(SEED + 3))
    outcome = guard.run(dynamics, 400, run.directory / "fresh.traj")
    frames = ase.io.read(run.directory / "fresh.traj", ":-1")
    assert (
        max(np.linalg.norm(a.get_forces() - EMT().get_forces(a), axis=1).max() for a in frames)
        < 0.45
    )
    assert outcome.step > 20


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.slow
def test_a_full_disk_costs_no_job_under_a_time_limit(learner, pool):
    class Full(EMT):
        def calculate(self, *_):
            raise OSError(errno.ENOSPC, "the disk is full")

    with pytest.raises(OSError, match="No space"):
        learner(oracle=Full, time_limit=60).learn_from_pool(pool, 1, 2)
    assert learner(oracle=EMT).learn_from_pool(pool, 1, 2).labels == 2


def test_a_prediction_is_not_restored_as_a_label(learner, copper):
    events = iter([None, RuntimeError("no convergence")])

    def oracle():
        if error := next(events, None):
            raise error
        return EMT()

    run, guard = learner(oracle=oracle), Guard(tolerance=50)
    with pytest.warns(AseUqWarning, match="failed"):
        run.learn_from_md(
            Thermostat(300), copper, steps=12, max_labels=8, audit_rate=0.5, guard=guard
        )
    events = iter([None, KeyboardInterrupt()])  # the changed oracle first repeats a job
    with pytest.raises(KeyboardInterrupt):
        run.retry_failed()
    (run := learner(oracle=EMT)).retry_failed()
    for atoms in run.labelled:
        assert atoms.get_potential_energy() == pytest.approx(EMT().get_potential_energy(atoms))


def test_a_resume_cannot_drop_a_ramp(learner, copper):
    ramp = Thermostat(300, final_temperature=900, ramp_steps=10)
    learner(oracle=EMT).learn_from_md(ramp, copper, steps=4, max_labels=4)
    with pytest.raises(AseUqError, match="final_temperature"):
        learner(oracle=EMT).learn_from_md(Thermostat(300), copper, steps=8, max_labels=8)


def test_fresh_runs_that_blow_up_are_no_success(learner, copper, monkeypatch):
    monkeypatch.setattr(fresh_runs, "has_blown_up", lambda atoms, dynamics: dynamics.nsteps >= 20)
    run = learner(oracle=EMT)
    summary = run.learn_from_md(Thermostat(300), copper, steps=40, guard=Guard(tolerance=50))
    assert not summary.finished
    assert "broke down" in summary.reason
