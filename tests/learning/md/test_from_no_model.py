"""Learning during MD makes a model from one structure and an oracle."""

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from chance import assert_fits
from helpers import SEED, labelled

from ase_uq import ActiveLearner, Guard, evaluate
from ase_uq.dynamics import Thermostat


def fresh_frames(calc, start, thermostat, seed):
    """Run under the default guard, and return some frames with EMT's labels."""
    atoms = start.copy()
    frames = []
    atoms.calc = calc
    dynamics = thermostat(atoms, np.random.default_rng(seed))
    dynamics.attach(lambda: frames.append(labelled(atoms, EMT())), interval=10)
    outcome = Guard().run(dynamics, 100)
    assert not outcome.stopped, outcome
    return frames[1:]


@pytest.mark.slow
def test_the_final_model_agrees_with_emt_on_runs_that_it_never_saw(tmp_path):
    start = bulk("Cu", cubic=True).repeat((2, 1, 1))
    thermostat = Thermostat(400, 5)
    run = ActiveLearner(oracle=EMT, directory=tmp_path, fit_options={"max_steps": 40}, seed=SEED)
    summary = run.learn_from_md(thermostat, start, steps=200, max_labels=90)
    assert (summary.finished, summary.steps) == (True, 200), summary

    calc = run.calculator
    frames = [a for seed in range(10) for a in fresh_frames(calc, start, thermostat, SEED + seed)]
    forces = np.array([atoms.get_forces() for atoms in frames])
    energies = [atoms.get_potential_energy() for atoms in frames]
    found = evaluate(calc, frames)
    assert found.forces.mae < 0.1 * abs(forces).mean()
    assert found.energy.mae < 0.2 * np.std(energies)
    assert found.forces.mae == pytest.approx(summary.force_mae, rel=0.5)
    assert_fits(found.forces.bar, 29, len(frames), widest=3)
