"""The fresh runs that measure and calibrate the final model."""

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from chance import assert_fits
from helpers import SEED

from ase_uq import Guard, evaluate
from ase_uq.dynamics import Thermostat
from ase_uq.learning.md import fresh_runs


def test_the_final_bars_are_those_of_fresh_runs(learner, copper):
    run = learner(oracle=EMT, steps=30)
    thermostat = Thermostat(900, 5, 0.05)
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


def test_the_final_guard_follows_what_its_stops_showed(learner, copper):
    run = learner(oracle=EMT)
    guard = Guard(tolerance=0.45)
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


def test_fresh_runs_that_blow_up_are_no_success(learner, copper, monkeypatch):
    monkeypatch.setattr(fresh_runs, "has_blown_up", lambda atoms, dynamics: dynamics.nsteps >= 20)
    run = learner(oracle=EMT)
    summary = run.learn_from_md(Thermostat(300), copper, steps=40, guard=Guard(tolerance=50))
    assert not summary.finished
    assert "broke down" in summary.reason
