"""After learning in MD, the guard expects errors as large as those that its stops really had."""

import ase.io
import numpy as np
import pytest
from helpers import FIXTURES
from scipy.optimize import bisect

from ase_uq import ActiveLearner, Guard, UncertainCalculator
from ase_uq.dynamics import Thermostat
from ase_uq.learning.md.model_policy import ModelPolicy
from ase_uq.learning.md.rounds import Rounds
from ase_uq.learning.md.settings import MDSettings
from ase_uq.learning.md.tracks import WalkerFiles
from ase_uq.learning.md.walkers import Walkers
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.reference.jobs import Job, JobResult

STORED = FIXTURES / "run-md-2"
TOLERANCE = 0.7


@pytest.fixture
def campaign(tmp_path):
    training = ase.io.read(STORED / "initial-training.traj", ":")
    learner = ActiveLearner(
        UncertainCalculator.load(STORED / "rounds/0000/model.uq"),
        training=training,
        calibration=ase.io.read(STORED / "initial-calibration.traj", ":"),
        directory=tmp_path / "run",
        fit_options={"max_steps": 1},
    )
    rounds = Rounds(learner._run, max_labels=None)
    settings = MDSettings(tolerance=TOLERANCE, steps=1)
    track = WalkerFiles(tmp_path, 1)
    return ModelPolicy(Walkers(rounds, Thermostat(300), training[:1], settings, track))


def expected_error(atoms):
    """Return the force error that a guard expects: the tolerance under which it objects."""
    return bisect(lambda limit: 1 if Guard(tolerance=limit).objection(atoms) else -1, 1e-6, 1e3)


def label_round(campaign, role, kind, errors_of, count, stage=None):
    """Run a round whose labels are the model's own forces, with a known error on one atom."""
    md = campaign.walkers
    folder = campaign.walkers.run.folder
    batch = md.rounds.new_batch(count)
    for index in range(count):
        atoms = md.starts[0].copy()
        atoms.rattle(0.03, seed=100 * len(folder.records) + index)
        batch.add(Job(atoms), role, kind)
    plan = md.commit(batch, stage=stage)
    for index, job in enumerate(folder.jobs(plan)):
        atoms = job.atoms.copy()
        atoms.calc = md.run.model
        labels = {
            "energy": atoms.get_potential_energy() + 0.01,
            "forces": atoms.get_forces() + 1e-6,
        }
        labels["forces"][0, 0] += errors_of(index, atoms)
        folder.store.commit([(job, JobResult(labels))])
    campaign.finish_round(plan)


def factor_after(campaign, shares, check_error=0.05):
    """Stop with these shares of the expected error, check on fresh runs, and return the factor."""

    def stop_error(index, atoms):
        return shares[index] * expected_error(atoms)

    label_round(campaign, TRAINING, "stop", stop_error, len(shares))
    np.testing.assert_allclose(campaign.walkers.rounds.records[-1].true_shares, shares, rtol=1e-3)
    label_round(campaign, CALIBRATION, "check", lambda *_: check_error, 12, stage="check")
    return campaign.walkers.run.load().calibration.guard_factor


@pytest.mark.parametrize(
    ("shares", "factor"),
    [
        pytest.param([0.2] * 9 + [0.6] + [0.3] * 9, 0.75, id="a quarter over the worst stop"),
        pytest.param([0.9] + [0.48] * 19, 0.6, id="only the latest 19 count"),
        pytest.param([0.48] * 18, 1.0, id="18 are too few"),
        pytest.param([0.1] * 19, 0.5, id="never under a half"),
        pytest.param([0.1] * 18 + [1.5], 1.0, id="never over one"),
    ],
)
def test_the_factor_follows_the_true_errors_at_the_stops(campaign, shares, factor):
    assert factor_after(campaign, shares) == pytest.approx(factor, rel=1e-3)


def test_a_model_that_misses_the_tolerance_keeps_the_full_guard(campaign):
    assert factor_after(campaign, [0.48] * 19, check_error=1.1 * TOLERANCE) == 1
    assert campaign.check.missed
