"""Which faults count against a job, and how its label is bought again or dropped."""

import errno
import os
import sys
from functools import partial
from pathlib import Path

import pytest
from ase.build import molecule
from ase.calculators.calculator import FileIOCalculator
from ase.calculators.emt import EMT
from helpers import SUPPORT
from oracles import Killer
from unkind import UnkindOracle

from ase_uq import AseUqWarning
from ase_uq.reference.running import run_job
from ase_uq.reference.workers import process_pool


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
    run = learner(oracle=UnkindOracle(jobs={2: "far_off"}, far_off_by=1.5))
    run.learn_from_pool(pool, 1, 4)
    spoilt = run.calculator.potential.fingerprint
    assert run.drop_labels([2]).labels == 3
    assert learner().calculator.potential.fingerprint != spoilt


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
        implemented_properties = ("energy", "forces", "stress")
        runs = []  # noqa: RUF012

        def calculate(self, atoms, *_):
            self.runs.append(Path(self.directory))
            self.atoms = atoms.copy()
            self.results = {"energy": 1.0}

    job("rooted", Rooted)
    assert (tmp_path / "rooted/made-here").exists()
    assert "single point" in job("relaxing", Relaxing).cause
    assert "SystemExit" in job("leaving", partial(sys.exit, 0)).cause
    assert "forces" in job("lcao", NoStress).labels
    assert "tprnfor" in job("with space", partial(EnergyOnly, command="none")).notes[0]
    assert [own.is_absolute() for own in EnergyOnly.runs] == [False]
    ion = molecule("OH", info={"charge": -1})
    assert "charge -1" in job("ion", EMT, ion).cause


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.slow
def test_a_full_disk_costs_no_job_under_a_time_limit(learner, pool):
    class Full(EMT):
        def calculate(self, *_):
            raise OSError(errno.ENOSPC, "the disk is full")

    with pytest.raises(OSError, match="No space"):
        learner(oracle=Full, time_limit=60).learn_from_pool(pool, 1, 2)
    assert learner(oracle=EMT).learn_from_pool(pool, 1, 2).labels == 2
