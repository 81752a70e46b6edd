"""Jobs of an oracle: their folders, their workers and their failures."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
from ase.calculators.emt import EMT
from distributed import Client, LocalCluster
from helpers import labelled
from oracles import Deadly, Faulty, Logged, calls

from ase_uq import ActiveLearner, AseUqError, AseUqWarning, InputError
from ase_uq.reference.oracles import NamedOracle
from ase_uq.reference.running import MAX_STARTS, STARTS, run_job


@pytest.fixture
def pool(gold_pool):
    return [atoms.copy() for atoms in gold_pool[:40]]


def test_an_oracle_that_cannot_be_copied_labels_each_job_in_its_own_folder(learner, pool, tmp_path):
    run = learner(oracle=lambda: Logged(tmp_path / "log"))
    run.learn_from_pool(pool, rounds=2, batch_size=3)
    folders = [str(run.directory / "jobs" / f"00000{job}") for job in range(1, 7)]
    assert [call[2] for call in calls(tmp_path / "log")] == folders
    assert [call[3] for call in calls(tmp_path / "log")] == folders
    for atoms in run.labelled:
        np.testing.assert_allclose(atoms.get_forces(), EMT().get_forces(atoms), atol=1e-12)
        np.testing.assert_allclose(atoms.get_stress(), EMT().get_stress(atoms), atol=1e-12)


@pytest.mark.slow
def test_failed_jobs_are_recorded_and_the_rest_go_on(learner, pool):
    run = learner(oracle=Faulty, time_limit=5)  # room for a good job on a busy machine
    with pytest.warns(AseUqWarning, match="5 of 8 jobs failed"):
        summary = run.learn_from_pool(pool, rounds=2, batch_size=8)
    assert (summary.labels, summary.failed) == (11, 5)
    causes = ("out of scratch space", "NaN", "did not converge", "time limit", "died")
    for job, cause in enumerate(causes, 2):
        assert cause in run.failures[job]
    assert run.history[-1]["training"] + run.history[-1]["calibration"] == 300 + 11


def test_a_broken_set_up_spends_no_budget(learner, pool):
    def broken():
        raise OSError("no licence server")

    with pytest.raises(AseUqError, match=r"all 4 jobs of round 1 failed.*no licence"):
        learner(oracle=broken).learn_from_pool(pool, rounds=5, batch_size=4)
    with pytest.raises(InputError, match="needs the oracle"):
        learner().learn_from_pool([labelled(a, EMT()) for a in pool], rounds=5, batch_size=4)
    learner(oracle="emt").learn_from_pool(pool, rounds=1, batch_size=4)
    with pytest.raises(AseUqError, match=r"had to repeat job.*no licence"):
        learner(oracle=broken).learn_from_pool(pool, rounds=5, batch_size=4)

    class Expired(EMT):
        def calculate(self, *arguments):
            if int(os.path.basename(self.directory)) > 4:
                broken()
            super().calculate(*arguments)

    with pytest.raises(AseUqError, match=r"all 4 jobs of round 2 failed.*no licence"):
        learner(oracle=Expired).learn_from_pool(pool, rounds=5, batch_size=4)
    summary = learner(oracle="emt").learn_from_pool(pool, rounds=2, batch_size=4)
    assert (summary.labels, summary.failed) == (8, 0)


def test_a_job_that_keeps_killing_its_process_is_given_up(pool, tmp_path):
    (tmp_path / STARTS).write_text("." * MAX_STARTS)
    assert "died 5 times" in run_job(EMT, pool[0], tmp_path, None).cause


@pytest.mark.slow
def test_a_broken_process_pool_loses_nothing(learner, pool, tmp_path):
    oracle = partial(Deadly, tmp_path / "log", 3)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        run = learner(oracle=oracle, executor=executor)
        with pytest.raises(AseUqError, match="executor lost a job"):
            run.learn_from_pool(pool, rounds=1, batch_size=5)
    assert len(run.labelled) == 2
    assert learner(oracle=oracle).learn_from_pool(pool, rounds=1, batch_size=5).labels == 5
    assert len(calls(tmp_path / "log")) == 5


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
@pytest.mark.slow
def test_dask_finishes_the_round_when_a_worker_is_killed(learner, pool, tmp_path):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        run = learner(oracle=partial(Deadly, tmp_path / "log", 4), executor=client.get_executor())
        summary = run.learn_from_pool(pool, rounds=1, batch_size=10)
    assert (tmp_path / "killed").exists()
    assert (summary.labels, summary.failed) == (10, 0)
    done = calls(tmp_path / "log")
    assert len({call[0] for call in done}) == len(done) == 10


@pytest.mark.slow
def test_xtb_by_name_sees_the_charge_and_can_be_timed_after_use(water_frames, tmp_path):
    ion = water_frames[0].copy()
    ion.set_initial_charges([1, 0, 0])
    ion.set_initial_magnetic_moments([1, 0, 0])
    expected = NamedOracle("xtb")().get_potential_energy(ion)
    assert expected > NamedOracle("xtb")().get_potential_energy(water_frames[0]) + 10
    run = ActiveLearner(
        oracle="tblite", directory=tmp_path, time_limit=60, fit_options={"max_steps": 2}
    )
    run.learn_from_pool([ion], rounds=1, batch_size=1)
    assert run.labelled[0].get_potential_energy() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["vasp", "oracles:absent", "absent:make"])
def test_an_unknown_oracle_is_named(name):
    with pytest.raises(InputError, match=name):
        NamedOracle(name)
