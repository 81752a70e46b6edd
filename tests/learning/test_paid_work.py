"""No file is lost, no label is paid for twice, and a folder keeps to its oracle."""

import itertools
import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from helpers import FIXTURES, SEED
from oracles import Logged, calls

from ase_uq import (
    ActiveLearner,
    AseUqError,
    AseUqWarning,
    InputError,
    audit,
    evaluate,
    thermal_average,
)
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat
from ase_uq.reference.signature import Signature
from ase_uq.storage.archive import Archive


@pytest.fixture(autouse=True)
def frames(copper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, run = np.random.default_rng(SEED), [copper.copy() for _ in range(30)]
    for atoms in run:
        atoms.rattle(0.05, rng=rng)
    ase.io.write("md.extxyz", run)
    return run


class Picky(EMT):
    def calculate(self, *arguments):
        if int(Path(self.directory).name) in (3, 5, 7):
            raise RuntimeError("no convergence")
        super().calculate(*arguments)


def relax(oracle, **options):
    return ActiveLearner(oracle=oracle, directory="run", **options).relax(molecule("H2O"))


def test_a_model_replaces_only_a_model(calc):
    before = Path("md.extxyz").read_bytes()
    with pytest.raises(InputError, match="is no ase-uq model file"):
        calc.save("md.extxyz")
    assert Path("md.extxyz").read_bytes() == before
    for name in ("model", "model", "model.uq"):
        calc.save(name)
    with pytest.raises(InputError, match="is no estimator file"):
        Archive("estimator", 1).write("model.uq", {}, {})
    Path("model.uq").write_bytes(Path("model").read_bytes()[:100])
    calc.save("model.uq")
    assert Path("model.uq").read_bytes() == Path("model").read_bytes()


def test_an_estimator_replaces_no_data():
    from ase_uq.ibuq import IBUQRegressor

    with pytest.raises(InputError, match="is no ase-uq IBUQRegressor file"):
        IBUQRegressor.load(FIXTURES / "models-1" / "regressor.ibuq").save("md.extxyz")


def test_the_log_of_lammps_replaces_no_input(capsys):
    Path("in.melt").write_text("pair_style ase_uq\npair_coeff * * model.uq Cu\n")
    assert main(["lammps", "in.melt", "--log", "md.extxyz"]) == 1
    assert "is no log of LAMMPS" in capsys.readouterr().err


def test_an_audited_model_survives_its_own_audit(model_path, capsys):
    def run(model, labels):
        assert main(["audit", model, "md.extxyz", "--oracle=emt", "--json", labels]) == 0
        return json.loads(capsys.readouterr().out)

    first = Path(run(str(model_path), "--labels=10")["model"])
    before = first.read_bytes()
    second = run(str(first), "--labels=20")
    assert (Path(second["model"]).name, second["labels"]) == ("model-2.uq", 20)
    assert first.read_bytes() == before


def test_the_same_audit_resumes_and_another_gets_its_own_folder(calc):
    paid = []

    def oracle():
        paid.append(1)
        return EMT()

    first = audit(calc, "md.extxyz", oracle, labels=10)
    assert audit(calc, "md.extxyz", oracle, labels=10).directory == first.directory
    assert len(paid) == 10
    assert audit(calc, "md.extxyz", "emt", labels=10).directory == first.directory
    rival = partial(EMT, asap_cutoff=True)
    other = audit(calc, "md.extxyz", rival, labels=10)
    assert other.directory.name == "ase-uq-audit-2"
    assert audit(calc, "md.extxyz", rival, labels=10).directory == other.directory
    with pytest.raises(AseUqError, match="another oracle"):
        audit(calc, "md.extxyz", rival, labels=10, directory=first.directory)


def test_an_audit_promises_only_once_every_frame_has_its_label(calc):
    with pytest.warns(AseUqWarning, match="3 of 15 jobs failed"):
        found = audit(calc, "md.extxyz", Picky, labels=15)
    assert (len(found.labelled), found.missing, found.promise) == (12, 3, False)
    assert "promise" not in str(found)
    found = audit(calc, "md.extxyz", EMT, labels=15)
    assert (len(found.labelled), found.missing, found.promise) == (15, 0, True)
    assert "promise" in str(found)


def test_after_failed_jobs_the_command_gives_no_promise(model_path, capsys):
    command = ["audit", str(model_path), "md.extxyz", "--labels=15", "--oracle"]
    assert main([*command, f"{__name__}:Picky"]) == 0
    assert "promise" not in capsys.readouterr().out
    assert main([*command, "emt"]) == 0
    assert "promise" in capsys.readouterr().out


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


@pytest.mark.parametrize(
    "size",
    [
        "walkers",
        "images",
        "workers",
        "rounds",
        "batch-size",
        "max-labels",
        "max-steps",
        "steps",
        "propose",
    ],
)
def test_learn_refuses_a_huge_size_at_once(size, capsys):
    assert main(["learn", "run", "--md=md.extxyz", "--oracle=emt", f"--{size}={10**13}"]) == 1
    assert "must be at most" in capsys.readouterr().err
    assert not Path("run").exists()


def test_python_refuses_huge_sizes(calc, frames):
    learner, endless = ActiveLearner(oracle=EMT), itertools.repeat(frames[0])
    for call in (
        lambda: learner.learn_from_md(Thermostat(300), endless, steps=10),
        lambda: learner.neb(endless),
        lambda: learner.relax(frames[0], max_labels=10**13),
        lambda: learner.learn_from_pool(frames, rounds=10**9),
        lambda: learner.propose(frames, 10**9),
        lambda: audit(calc, frames, EMT, labels=10**9),
    ):
        with pytest.raises(InputError, match="must be at most"):
            call()


def test_an_audit_counts_each_frame_that_it_drew_though_they_name_one_run(calc, frames):
    for atoms in frames:
        atoms.info["run"] = 1
    found = audit(calc, frames, "emt", labels=12)
    assert found.promise
    assert not found.calculator.calibration.caveats


def test_an_average_is_not_corrected_with_the_jobs_that_happened_to_work(calc, frames):
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match="3 of the"):
        thermal_average(calc, frames, len, temperature=300, oracle=Picky, labels=15)


@pytest.mark.parametrize("name", ["mine.json", "mine.txt", "mine.html"])
def test_a_report_replaces_only_a_report(calc, alloy_sets, name):
    evaluation = evaluate(calc, alloy_sets[2][:12])
    Path(name).write_text("my data")
    with pytest.raises(InputError, match="is no report"):
        evaluation.save(name)
    assert Path(name).read_text() == "my data"
    for _ in range(2):
        evaluation.save(f"new-{name}")
