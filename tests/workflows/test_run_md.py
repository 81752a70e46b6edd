"""`run_md`: what it returns, and what a resume remembers or refuses."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from helpers import SEED
from unkind import UnkindOracle

from ase_uq import AseUqError, InputError, Outcome, run_md

SETTINGS = {"temperature": 400, "timestep": 4, "tolerance": 3, "steps": 40, "interval": 5}
BRIEF = {"fit_options": {"max_steps": 20}, "seed": SEED}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Interrupting(EMT):
    """Ctrl-C comes during the second job, as long as the file ``armed`` exists."""

    def __init__(self, armed):
        super().__init__()
        self.armed = armed

    def calculate(self, *arguments):
        if self.armed.exists() and Path(self.directory).name == "000002":
            self.armed.unlink()
            raise KeyboardInterrupt
        super().calculate(*arguments)


def interrupting():
    armed = Path("armed").absolute()
    armed.touch()
    return lambda: Interrupting(armed)


def steps_in(path="md.extxyz"):
    return [atoms.info["step"] for atoms in ase.io.read(path, ":")]


def test_it_returns_the_guards_outcome_and_changes_nothing(calc, copper):
    before = copper.positions.copy()
    outcome = run_md(calc, copper, temperature=300, steps=20, alpha=0.2)
    assert isinstance(outcome, Outcome)
    assert (outcome.stopped, outcome.step, outcome.time, outcome.labels) == (False, 20, 40, 0)
    last = ase.io.read("md.extxyz")
    np.testing.assert_allclose(last.positions, outcome.atoms.positions, atol=1e-7)
    np.testing.assert_array_equal(copper.positions, before)
    assert calc.settings.alpha == 0.1
    with pytest.raises(InputError, match="exists"):
        run_md(calc, copper)


def test_a_resume_ends_at_the_runs_last_step(calc, copper):
    run_md(calc, copper, steps=40, max_atoms=64, format="vasp")
    ase.io.write("md.extxyz", ase.io.read("md.extxyz", ":2"))
    assert run_md(calc, copper, resume=True).step == 40
    assert steps_in() == [0, 10, 20, 30, 40]
    assert '"format": "vasp"' in ase.io.read("md.extxyz").info["labelling"]


@pytest.mark.parametrize("oracle", [None, "emt"])
def test_a_resume_with_other_moments_is_refused(calc, copper, oracle):
    run_md(calc, copper, steps=10, oracle=oracle)
    copper.set_initial_magnetic_moments([0.5] * 8)
    with pytest.raises(AseUqError, match="other magnetic moments"):
        run_md(calc, copper, steps=20, resume=True, oracle=oracle)
    assert steps_in() == [0, 10]


def test_a_run_with_default_settings_resumes(calc, copper):
    oracle = interrupting()
    with pytest.raises(KeyboardInterrupt):
        run_md(calc, copper, steps=50, oracle=oracle)
    outcome = run_md(calc, copper, resume=True, oracle=oracle)
    assert (outcome.stopped, outcome.step) == (False, 50)
    assert outcome.labels == len(list(Path("md-labels/jobs").iterdir()))


@pytest.mark.slow
def test_an_old_trajectory_stays_until_a_frame_exists_and_the_folder_is_remembered(calc, copper):
    run_md(calc, copper, steps=10)
    old = Path("md.extxyz").read_bytes()
    copper.symbols[0] = "Au"  # the model must learn this element before the first step
    oracle = interrupting()
    with pytest.raises(KeyboardInterrupt):
        run_md(calc, copper, force=True, oracle=oracle, directory="kept", **SETTINGS, **BRIEF)
    assert Path("md.extxyz").read_bytes() == old
    with pytest.raises(InputError, match="Name the oracle again"):
        run_md(calc, copper, resume=True)
    outcome = run_md(calc, copper, resume=True, oracle=oracle)
    assert steps_in() == list(range(0, 41, 5))
    assert ase.io.read("md.extxyz").info["thermostat_K"] == 400
    assert outcome.learning.retrainings
    with pytest.raises(InputError, match="pass its latest model"):
        run_md(calc, copper, resume=True)
    assert run_md(calc, copper, resume=True, oracle=oracle).labels == outcome.labels
    assert sorted(path.name for path in Path().iterdir()) == ["kept", "md-log.csv", "md.extxyz"]


def test_an_audit_with_a_failed_job_is_no_promise(calc, copper):
    oracle = UnkindOracle(jobs={4: "lasting_failure"})
    with pytest.warns(UserWarning, match="1 of 9 jobs failed"):
        summary = run_md(calc, copper, steps=100, interval=5, oracle=oracle).learning
    assert not summary.promise
    assert "1 of the 9 frames have no label" in summary.remark
