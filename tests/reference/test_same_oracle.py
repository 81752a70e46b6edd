"""A run folder keeps to its oracle."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from ase.build import molecule
from ase.calculators.lj import LennardJones
from helpers import FIXTURES
from oracles import Logged, calls

from ase_uq import ActiveLearner, AseUqError
from ase_uq.reference.signature import Signature

pytestmark = pytest.mark.usefixtures("frames")


def relax(oracle, **options):
    return ActiveLearner(oracle=oracle, directory="run", **options).relax(molecule("H2O"))


def test_another_oracle_is_refused_and_the_same_one_costs_one_job_once(tmp_path):
    first = relax("emt")
    with pytest.raises(AseUqError, match="labels of another oracle"):
        relax(LennardJones)
    for _ in range(2):
        with ThreadPoolExecutor(1) as executor:
            again = relax(partial(Logged, tmp_path / "log"), executor=executor)
        assert (again.labels, len(calls(tmp_path / "log"))) == (first.labels, 1)


def test_a_stored_folder_refuses_another_oracle():
    shutil.copytree(FIXTURES / "run-md-2", "run")
    with pytest.raises(AseUqError, match="labels of another oracle"):
        relax(LennardJones)


def test_a_signature_sees_each_way_to_set_an_oracle(monkeypatch):
    settings = {"epsilon": 1.0}
    Path("settings.json").write_text("{}")

    def oracle():
        import os

        from_file = json.loads(Path("settings.json").read_text())
        return LennardJones(**settings, **from_file, rc=float(os.environ.get("CUTOFF", 3)))

    for change in (
        lambda: settings.update(epsilon=2.0),
        lambda: monkeypatch.setenv("CUTOFF", "4"),
        lambda: Path("settings.json").write_text('{"sigma": 2}'),
    ):
        known = [Signature(oracle).todict()]
        assert Signature(oracle).is_among(known)
        change()
        assert not Signature(oracle).is_among(known)
