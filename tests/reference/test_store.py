"""One folder's labels serve all its questions, and pass the same checks."""

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import SEED
from unkind import UnkindOracle

from ase_uq import ActiveLearner, AseUqWarning, audit, screen
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.store import LabelStore


@pytest.fixture
def alloy():
    atoms = bulk("Cu", a=3.7, cubic=True).repeat((2, 1, 1))
    atoms.symbols[[1, 4, 6]] = "Ag"
    atoms.rattle(0.1, seed=SEED)
    return atoms


def test_no_question_buys_a_label_that_another_has_bought(calc, learner, frames, tmp_path):
    oracle = UnkindOracle()
    folder = tmp_path / "run"
    audit(calc, frames, oracle, labels=12, directory=folder)
    screen(calc, frames, lowest=3, oracle=oracle, max_labels=10, directory=folder)
    run = learner(oracle=oracle)
    run.learn_from_pool(frames, rounds=1, batch_size=30)
    run.relax(frames[0], max_labels=2)
    assert len(set(oracle.asked)) == oracle.calls == len(run.labelled) == 32
    assert run.history[-1]["labels"] == 32


def test_the_labels_of_an_audit_stay_out_of_training(calc, learner, frames, pool, tmp_path):
    audit(calc, frames, "emt", labels=12, directory=tmp_path / "run")
    run = learner(oracle="emt")
    run.learn_from_pool(pool, rounds=1, batch_size=4)
    assert run.history[-1]["training"] + run.history[-1]["calibration"] == 304


@pytest.mark.parametrize("habit", ["sort", "wrap", "turn"])
def test_an_oracle_that_rearranges_the_atoms_gives_the_true_label(alloy, tmp_path, habit):
    store = LabelStore(tmp_path, Labelling(UnkindOracle(seed=SEED, **{habit: True})))
    (label,) = store.request([Job(alloy)], Judge(None)).labels.values()
    np.testing.assert_allclose(label.results["forces"], EMT().get_forces(alloy), atol=1e-8)
    np.testing.assert_allclose(label.results["stress"], EMT().get_stress(alloy), atol=1e-8)


class SortsInSecret(EMT):
    """Returns the forces of the atoms sorted by element, and leaves no other sign of that."""

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        order = np.argsort(atoms.get_chemical_symbols(), kind="stable")
        self.results["forces"] = self.results["forces"][order]


def test_forces_that_were_sorted_in_secret_end_a_relaxation(calc, alloy, tmp_path):
    learner = ActiveLearner(calc, oracle=SortsInSecret, directory=tmp_path)
    with pytest.warns(AseUqWarning, match="sorted by element"):
        found = learner.relax(alloy)
    assert not found.converged
    assert "held back" in found.reason


class Scaled(EMT):
    def calculate(self, *arguments):
        super().calculate(*arguments)
        self.results["energy"] = self.results["free_energy"] = self.parameters.get("level", 0.0)


def test_the_settings_of_a_job_reach_its_calculator(alloy, tmp_path):
    store = LabelStore(tmp_path, Labelling(Scaled))
    delivery = store.request([Job(alloy), Job(alloy, settings={"level": 0.5})], Judge(None))
    assert [job.results["energy"] for job in delivery.labels.values()] == [0.0, 0.5]
