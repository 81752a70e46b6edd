"""How the program of an input is started, and what is checked before any job."""

import json
import sys

import pytest
from ase.build import bulk
from espresso import write_silicon_input

from ase_uq import ActiveLearner, AseUqError, InputError, input_oracle
from ase_uq.cli import main
from ase_uq.reference import progress

RECORDER = """import json, sys
open(sys.argv[1], "a").write(json.dumps(sys.argv[2:]) + "\\n")
print(" " + "%" * 70, "Error in routine cell_base (1):", "the cell is too beautiful", "%" * 70)
sys.exit(3)
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ASE_ESPRESSO_COMMAND", raising=False)
    monkeypatch.setenv("ASE_CONFIG_PATH", str(tmp_path / "config.ini"))
    (tmp_path / "Si.upf").write_text('<PP_HEADER element="Si" z_valence="4.0"/>')
    (tmp_path / "recorder.py").write_text(RECORDER)
    return write_silicon_input(tmp_path)


def recording(path, *words):
    return input_oracle(path, command=[sys.executable, "recorder.py", path.parent / "log", *words])


def test_the_command_is_the_callers_then_ases_and_then_the_usual_one(path, monkeypatch):
    assert input_oracle(path).command == ("pw.x",)
    (path.parent / "config.ini").write_text("[espresso]\ncommand = mpirun -np 2 pw.x -nk 2\n")
    assert input_oracle(path).command == ("mpirun", "-np", "2", "pw.x", "-nk", "2")
    monkeypatch.setenv("ASE_ESPRESSO_COMMAND", "srun pw.x -in PREFIX.pwi > PREFIX.pwo")
    assert input_oracle(path).command == ("srun", "pw.x")
    assert input_oracle(path, command="'my pw.x' -nk 4").command == ("my pw.x", "-nk", "4")


@pytest.mark.parametrize("command", ["pw.x < in > out", "module load qe && pw.x", "pw.x | tee log"])
def test_a_command_that_needs_a_shell_is_refused(path, command):
    with pytest.raises(InputError, match="without a shell"):
        input_oracle(path, command=command)


def test_a_failed_job_quotes_the_code_and_names_its_folder(path):
    learner = ActiveLearner(oracle=recording(path, "$(touch x)", "a b"), directory="my run; $HOME")
    with pytest.raises(AseUqError, match=r"cell_base \(1\): the cell is too beautiful") as error:
        learner.relax(bulk("Si"))
    folder = path.parent / "my run; $HOME" / "jobs" / "000001.failed"
    assert str(folder) in str(error.value)
    assert (folder / "job.pwi").exists()
    words = json.loads((path.parent / "log").read_text())
    assert words == ["$(touch x)", "a b", "-in", "job.pwi"]


def test_a_run_folder_does_not_hold_the_command(path):
    with pytest.raises(AseUqError):
        ActiveLearner(oracle=recording(path), directory="run").relax(bulk("Si"))
    (path.parent / "log").unlink()
    stored = [file.read_bytes() for file in (path.parent / "run").rglob("*") if file.is_file()]
    assert not any(b"recorder" in content for content in stored)
    with pytest.raises(InputError, match="Name that input again"):
        ActiveLearner(directory="run").relax(bulk("Si"))
    assert not (path.parent / "log").exists()


def test_nothing_runs_for_an_element_that_the_input_lacks(path):
    pool = [bulk("Si", a=5.3 + 0.01 * step) for step in range(9)] + [bulk("Ge")]
    with pytest.raises(InputError, match=r"pool frame 9.* no pseudopotential for Ge"):
        ActiveLearner(oracle=recording(path)).learn_from_pool(pool, batch_size=2)
    assert not (path.parent / "log").exists()


def test_a_missing_program_or_pseudopotential_is_named(path, capsys):
    bulk("Si").write("si.cif")
    assert (
        main(["build", "si.cif", "--oracle", "si.pwi", "--command", "no-such-pw.x", "-o", "si.uq"])
        == 1
    )
    assert "there is no program 'no-such-pw.x'" in capsys.readouterr().err
    (path.parent / "Si.upf").unlink()
    with pytest.raises(InputError, match=r"Si\.upf, which does not exist"):
        ActiveLearner(oracle=recording(path)).relax(bulk("Si"))


def test_a_command_is_refused_for_an_oracle_that_is_no_input(path, capsys):
    bulk("Cu").write("cu.cif")
    assert main(["learn", "run", "--relax", "cu.cif", "--oracle", "emt", "--command", "pw.x"]) == 1
    assert "--command is for an --oracle that is the input" in capsys.readouterr().err


def test_proposed_jobs_are_folders_that_are_ready_to_submit(path, capsys):
    bulk("Si", cubic=True).write("pool.xyz")
    assert (
        main(
            ["learn", "run", "--pool", "pool.xyz", "--propose", "1", "--oracle", "si.pwi", "--json"]
        )
        == 0
    )
    (folder,) = json.loads(capsys.readouterr().out)["files"]
    assert sorted(file.name for file in (path.parent / folder).iterdir()) == ["Si.upf", "job.pwi"]
    assert "3 3 3 1 1 1" in (path.parent / folder / "job.pwi").read_text()


def test_slow_jobs_show_the_time_left(monkeypatch, capsys):
    clock = iter([0, 5, 600, 1800])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    batch = progress.Progress(3)
    for _ in range(3):
        batch.count_job()
    assert capsys.readouterr().err.splitlines() == [
        "2 of 3 jobs done in 10 min, about 5 min left for this batch",
        "3 of 3 jobs done in 30 min",
    ]
