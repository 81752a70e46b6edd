"""A run whose process is killed goes on as if it had not been."""

import os
import signal
import subprocess
import sys
import time

import ase.io
import killed_run
import pytest
from helpers import SUPPORT
from oracles import calls, name

from ase_uq import ActiveLearner

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("task", ["pool", "md"])
def test_a_run_killed_at_every_stage_ends_like_an_undisturbed_one(
    learner, gold_pool, tmp_path, task
):
    ase.io.write(tmp_path / "pool.traj", gold_pool[:60])
    folder = learner("killed-run").directory
    for place in ("committing", "labelling", "training", "saving"):
        process = subprocess.run([sys.executable, killed_run.__file__, folder, task, place])
        assert process.returncode == -signal.SIGKILL
    resumed = killed_run.learn(folder, task)
    undisturbed = killed_run.learn(learner("calm").directory, task)

    names = [name(atoms) for atoms in resumed.labelled]
    assert names == [name(atoms) for atoms in undisturbed.labelled]
    assert sorted(call[0] for call in calls(folder.with_suffix(".log"))) == sorted(names)
    assert resumed.history == undisturbed.history
    assert len(resumed.history) > 1
    assert resumed.model_path.read_bytes() == undisturbed.model_path.read_bytes()
    for path in undisturbed.directory.glob("walker-*"):
        assert path.read_bytes() == (folder / path.name).read_bytes()


def test_a_second_process_is_refused_and_a_killed_driver_loses_no_running_job(
    learner, gold_pool, tmp_path
):
    ase.io.write(tmp_path / "pool.traj", gold_pool[:60])
    folder = learner().directory
    log = tmp_path / "log"
    command = [sys.executable, "-m", "ase_uq", "learn", folder, "--pool", tmp_path / "pool.traj"]
    command += ["--rounds", "1", "--batch-size", "12", "--oracle", "oracles:slow_emt"]
    place = {"cwd": SUPPORT, "env": os.environ | {"ORACLE_LOG": str(log)}}
    with subprocess.Popen([*command, "--workers", "2"], **place) as driver:
        try:
            while len(calls(log)) < 2:
                assert driver.poll() is None
                time.sleep(0.05)
            with pytest.raises(RuntimeError, match="in use by another"):
                ActiveLearner(directory=folder)
        finally:
            driver.kill()
    subprocess.run(command, check=True, **place)
    labelled = ActiveLearner(directory=folder).labelled
    assert len(labelled) == 12
    assert sorted(call[0] for call in calls(log)) == sorted(map(name, labelled))
