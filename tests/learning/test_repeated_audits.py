"""An audit pays for no label twice, and promises only when it has them all."""

import json
import warnings
from functools import partial
from pathlib import Path

import pytest
from ase.calculators.emt import EMT
from oracles import picky

from ase_uq import AseUqError, AseUqWarning, InputError, audit, thermal_average
from ase_uq.cli import main

pytestmark = pytest.mark.usefixtures("frames")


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
        found = audit(calc, "md.extxyz", picky, labels=15)
    assert (len(found.labelled), found.missing, found.promise) == (12, 3, False)
    assert "promise" not in str(found)
    found = audit(calc, "md.extxyz", EMT, labels=15)
    assert (len(found.labelled), found.missing, found.promise) == (15, 0, True)
    assert "promise" in str(found)


def test_after_failed_jobs_the_command_gives_no_promise(model_path, capsys):
    command = ["audit", str(model_path), "md.extxyz", "--labels=15", "--oracle"]
    assert main([*command, "oracles:picky"]) == 0
    assert "promise" not in capsys.readouterr().out
    assert main([*command, "emt"]) == 0
    assert "promise" in capsys.readouterr().out


def test_an_audit_counts_each_frame_that_it_drew_though_they_name_one_run(calc, frames):
    for atoms in frames:
        atoms.info["run"] = 1
    found = audit(calc, frames, "emt", labels=12)
    assert found.promise
    assert not found.calculator.calibration.caveats


def test_an_average_is_not_corrected_with_the_jobs_that_happened_to_work(calc, frames):
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match="3 of the"):
        thermal_average(calc, frames, len, temperature=300, oracle=picky, labels=15)
