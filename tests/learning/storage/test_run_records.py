"""Plans and records keep their form on disk, and those of old run folders are upgraded."""

import json
import shutil

import ase.io
import pytest
from helpers import FIXTURES

from ase_uq import ActiveLearner, Guard
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat
from ase_uq.errors import RunFolderError
from ase_uq.learning.md.model_policy import settings_for
from ase_uq.learning.storage import records
from ase_uq.learning.storage.folder import RunFolder


def read(path):
    return json.loads(path.read_bytes())


JOBS = {"round": 3, "jobs": [5], "roles": ["training"]}
CLOSED = JOBS | {"keys": [7], "labelled": [], "labels": 5, "failed": 0}
RETRAINED = CLOSED | {"training": 9, "calibration": 0, "retired": [-2], "learned": []}
RETRAINED |= {"batch_energy_mae": None, "batch_force_mae": None}
MD = read(FIXTURES / "run-md-3/rounds/0001/record.json") | JOBS
del MD["first_job"]
CHECK = {"jobs": [5], "largest": [0.0], "tolerance": None, "missed": False, "broke_off": False}
CHECK |= {"energy_mae": 0.1, "energy_coverage": 1.0}
FROM_POOL = RETRAINED | {"pool_indices": [3], "flagged": None}


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        (records.Plan, JOBS | {"task": "audit"}),
        (records.Plan, RETRAINED | {"task": "manual", "keys": [], "roles": []}),
        (records.PoolPlan, FROM_POOL | {"task": "pool"}),
        (records.PoolPlan, FROM_POOL | {"task": "manual", "request": ["#ab", 1, "random"]}),
        (records.SearchPlan, CLOSED | {"task": "neb", "search": "#ab"}),
        (records.AmendPlan, CLOSED | {"task": "amend"}),
        (records.AmendPlan, RETRAINED | {"task": "amend", "dropped": [], "effort": "usual"}),
        (records.MDPlan, MD),
        (records.MDPlan, MD | {"stage": "rehearsal", "harmless": False}),
        (records.MDPlan, MD | {"stage": "check", "objections": 0, "check": CHECK}),
    ],
)
def test_a_record_is_written_as_it_was_read(kind, content):
    record = records.as_record(content)
    assert type(record.plan) is kind
    assert json.loads(json.dumps(record.todict())) == content


def test_a_round_of_format_1_gets_the_fields_that_it_lacks(tmp_path):
    folder = RunFolder(shutil.copytree(FIXTURES / "run-md-1", tmp_path / "run"))
    with folder.open():
        record = folder.records[-1]
    assert record.plan.walkers == [records.Walker(step=2)]
    assert record.plan.reasons == record.true_shares == []
    assert record.plan.own_file is None
    assert record.retraining.retired == record.retraining.learned == []


def test_an_open_round_of_format_1_is_finished_and_the_folder_becomes_format_4(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-md-1", tmp_path / "run")
    (folder / "rounds/0002/record.json").unlink()
    learner = ActiveLearner(directory=folder, oracle="emt")
    start = ase.io.read(FIXTURES / "models-1/structures.traj", 0)
    learner.learn_from_md(Thermostat(2500, 5), start, steps=3, max_labels=5, audit_rate=0.02)
    assert [row["step"] for row in learner.history[:2]] == [1, 2]
    assert read(folder / "run.json")["format_version"] == 4
    first = "rounds/0001/record.json"
    assert read(folder / first).items() >= read(FIXTURES / "run-md-1" / first).items()


@pytest.mark.parametrize(
    ("name", "guard"),
    [
        ("run-md-1", Guard(max_force_uncertainty=0.6, max_novelty=3.5)),
        ("run-md-2", Guard(tolerance=0.7)),
    ],
)
def test_a_folder_gives_back_the_guard_that_it_began_with(name, guard):
    settings = settings_for(RunFolder(FIXTURES / name), {}, [])
    assert vars(settings.make_guard()) == vars(guard)


def test_a_resumed_run_keeps_its_guard_and_refuses_another(tmp_path):
    learner = ActiveLearner(directory=tmp_path / "run", oracle="emt", fit_options={"max_steps": 1})
    run = Thermostat(300), ase.io.read(FIXTURES / "models-1/structures.traj", 0)
    guard = Guard(max_novelty=2, tolerance=float("inf"))
    learner.learn_from_md(*run, steps=5, max_labels=1, guard=guard)
    assert learner.learn_from_md(*run, steps=5, max_labels=2).labels == 2
    with pytest.raises(RunFolderError, match="max_novelty"):
        learner.learn_from_md(*run, steps=5, guard=Guard(tolerance=0.7))


def test_a_record_that_lacks_a_field_is_named_as_damaged(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-md-2", tmp_path / "run")
    content = {name: value for name, value in MD.items() if name != "kinds"}
    (folder / "rounds/0002/record.json").write_text(json.dumps(content))
    with pytest.raises(RunFolderError, match=r"record\.json is damaged.*kinds"):
        ActiveLearner(directory=folder)


def test_an_older_trajectory_holds_a_resume_to_its_time_step_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    atoms = ase.io.read(FIXTURES / "models-2/structures.traj", 0).copy()
    atoms.info = {"step": 4, "timestep_fs": 1.0}
    ase.io.write("start.xyz", atoms)
    ase.io.write("md.extxyz", atoms)
    model = str(FIXTURES / "run-md-2/rounds/0000/model.uq")
    line = ["md", model, "start.xyz", "--resume", "--steps", "5", "--final-temperature", "400"]
    assert main([*line, "--timestep", "2"]) == 1
    assert "pass --timestep 1, as before" in capsys.readouterr().err
    assert main([*line, "--timestep", "1"]) == 0
