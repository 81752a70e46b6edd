"""What a run folder has lost is rebuilt from its jobs, or named."""

import os
import shutil

import pytest
from ase.calculators.emt import EMT

from ase_uq import ActiveLearner, AseUqError, AseUqWarning, Guard
from ase_uq.dynamics import Thermostat


def test_lost_files_are_rebuilt_or_named(learner, pool):
    run = learner(oracle=EMT)
    run.learn_from_pool(pool, 1, 4)
    database = run.directory / "labels.db"
    energies = [a.get_potential_energy() for a in run.labelled]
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


def test_a_prediction_is_not_restored_as_a_label(learner, copper):
    events = iter([None, RuntimeError("no convergence")])

    def oracle():
        if error := next(events, None):
            raise error
        return EMT()

    run = learner(oracle=oracle)
    guard = Guard(tolerance=50)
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
