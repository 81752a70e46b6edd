"""Each command that buys labels, with only its required arguments, is killed and resumed."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter

import ase.io
import pytest
from ase.build import bulk
from helpers import SUPPORT
from oracles import calls

from ase_uq.cli import main

ORACLE = "--oracle oracles:deadly_at_the_third_job --json"
slow = pytest.mark.slow
exhaustive = [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.fixture
def run_in(frames, copper, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with the inputs. It is killed once, if the folder is "killed"."""
    hop = bulk("Cu", cubic=True).repeat((2, 2, 1))
    inputs = {"start.xyz": copper.copy(), "Cu.cif": bulk("Cu", a=3.7), "run.extxyz": frames}
    inputs |= {"first.xyz": hop[1:], "last.xyz": hop[1:]}
    inputs["last.xyz"].positions[0] = hop.positions[0]

    def run(name, line, resume=""):
        folder = tmp_path / name
        folder.mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("ORACLE_FOLDER", str(folder))
        for file, content in inputs.items():
            ase.io.write(file, content)
        if name == "killed":
            environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(SUPPORT), *sys.path])}
            command = [sys.executable, "-m", "ase_uq", *f"{line} {ORACLE}".split()]
            assert subprocess.run(command, env=environment).returncode == -signal.SIGKILL
        else:
            (folder / "killed").touch()
        assert main(f"{line} {ORACLE} {resume}".split()) == 0
        jobs = Counter(call[2] for call in calls(folder / "calls"))
        assert set(jobs.values()) == {1}
        assert not list(folder.glob("*/repeats"))
        printed = capsys.readouterr().out.replace(str(folder), "")
        return json.loads(printed, parse_float=lambda text: round(float(text), 4))

    return run


@pytest.mark.parametrize(
    "line",
    [
        pytest.param("audit {model} run.extxyz", marks=slow),
        pytest.param("screen {model} run.extxyz --lowest 3", marks=slow),
        pytest.param("learn run --relax start.xyz", marks=slow),
        pytest.param("learn run --neb first.xyz last.xyz", marks=exhaustive),
        pytest.param("properties {model} Cu.cif", marks=exhaustive),
        pytest.param("learn run --pool run.extxyz", marks=exhaustive),
        pytest.param("learn run --md start.xyz", marks=exhaustive),
    ],
)
def test_it_gives_the_result_of_an_unbroken_run(run_in, model_path, line):
    line = line.format(model=model_path)
    assert run_in("killed", line) == run_in("unbroken", line)


@pytest.mark.slow
def test_md_reaches_its_last_step(run_in, model_path):
    found = run_in("killed", f"md {model_path} start.xyz", "--resume")
    assert (found["stopped"], found["step"]) == (False, 10_000)
