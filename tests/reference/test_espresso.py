"""A real file-based DFT code as the oracle. `.ci/codes` installs it."""

import json
import runpy
import shutil
import subprocess

import ase.io
import numpy as np
import pytest
from ase import Atoms
from espresso import HYDROGEN
from helpers import ROOT

from ase_uq import ActiveLearner, AseUqWarning
from ase_uq.cli import main

EXAMPLES = ROOT / "examples"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("pw.x"), reason="Quantum ESPRESSO is not here"),
]


@pytest.fixture
def make(tmp_path, monkeypatch):
    (folder := tmp_path / "my project").mkdir()
    subprocess.run(
        "ld1.x", input=HYDROGEN, text=True, cwd=tmp_path, check=True, capture_output=True
    )
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ESPRESSO_PSEUDO", str(tmp_path))
    shutil.copy(EXAMPLES / "espresso_oracle.py", folder)
    return runpy.run_path("espresso_oracle.py")["make"]


def dimer(length):
    return Atoms("H2", [(1, 1, 1), (1, 1, 1 + length)], cell=[4, 4, 4.5], pbc=True)


def test_two_workers_label_each_structure_with_its_own_result(make, capsys):
    ase.io.write("pool.extxyz", [dimer(length) for length in (0.65, 0.75, 0.85, 1.0)])
    dimer(0.9).write("start.extxyz")
    line = "--oracle espresso_oracle:make --workers 2 --json"
    assert main(f"learn run --pool pool.extxyz --batch-size 4 --max-steps 5 {line}".split()) == 0
    labelled = ActiveLearner(directory="run").labelled
    assert len(labelled) == 4
    for atoms in labelled:
        direct = atoms.copy()
        direct.calc = make()
        np.testing.assert_allclose(atoms.get_forces(), direct.get_forces(), atol=5e-3)
        np.testing.assert_allclose(atoms.get_stress(), direct.get_stress(), atol=1e-4)
    capsys.readouterr()
    assert main(f"learn relax --relax start.extxyz {line}".split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["converged"], found
    relaxed = ase.io.read(found["file"])
    assert relaxed.get_distance(0, 1) == pytest.approx(0.78, abs=0.04)
    assert np.linalg.norm(make().get_forces(relaxed), axis=1).max() < 0.05
    # Along the long axis of its cell it is on a saddle, so it must have turned.
    assert abs(relaxed.get_distance(0, 1, vector=True)[2]) < 0.4


def test_an_input_without_forces_is_named(make):
    def bare():
        calculator = make()
        calculator.parameters["input_data"] = {"ecutwfc": 15}
        return calculator

    with pytest.warns(AseUqWarning, match="tprnfor"):
        ActiveLearner(oracle=bare, fit_options={"max_steps": 2}).learn_from_pool([dimer(0.8)], 1, 1)
