import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from chance import assert_mean_coverage
from helpers import SEED, labelled
from oracles import Logged, calls

from ase_uq import ActiveLearner, Guard, InputError, audit, evaluate
from ase_uq.cli import main
from ase_uq.dynamics import langevin


@pytest.fixture
def hot_run(copper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dynamics = langevin(copper, 2000, 5, 0.05, np.random.default_rng(SEED))
    Guard(max_novelty=np.inf).run(dynamics, 900, "md.extxyz", interval=6)
    return tmp_path / "md.extxyz"


def test_the_new_bars_cover_the_rest_of_the_run(calc, hot_run):
    frames = ase.io.read(hot_run, ":")
    before = calc.model
    coverage = []
    truth = [labelled(atoms, EMT()) for atoms in frames]
    for atoms in truth:
        del atoms.info["predicted_energy"]
    for seed in range(16):
        found = audit(calc, frames, EMT, labels=29, seed=SEED + seed)
        drawn = {atoms.info["frame"] for atoms in found.labelled}
        rest = evaluate(found.calculator, [a for i, a in enumerate(truth) if i not in drawn])
        coverage.append([rest.energy.bar.coverage, rest.forces.bar.coverage])
    assert_mean_coverage(coverage, 29, len(frames) - 29)
    old = evaluate(calc, [truth[index] for index in drawn])
    assert found.evaluation.forces.bar.coverage == pytest.approx(old.forces.bar.coverage)
    assert calc.model is before
    assert len(list(found.directory.glob("jobs/*"))) <= len(frames)  # no frame was labelled twice


def test_it_resumes_and_grows_without_labelling_twice(calc, hot_run, tmp_path):
    oracle = partial(Logged, tmp_path / "log")
    first = audit(calc, hot_run, oracle, labels=10, directory="audit")
    with ThreadPoolExecutor(2) as executor:
        more = audit(calc, hot_run, oracle, labels=14, directory="audit", executor=executor)
    at_once = audit(calc, ase.io.iread(hot_run), "emt", labels=14)
    assert len(calls(tmp_path / "log")) == 14
    places = [[atoms.info["frame"] for atoms in own.labelled] for own in (first, more, at_once)]
    assert places[0] == places[1][:10]
    assert places[1] == places[2]
    other = audit(calc, ase.io.read(hot_run, "5:"), oracle, directory="audit")
    frames = {atoms.info["frame"] + 5 for atoms in other.labelled} | set(places[1])
    assert len(other.labelled) == 14
    assert len(calls(tmp_path / "log")) == len(frames)
    assert len(ActiveLearner(directory="audit").labelled) == len(frames)


def test_bad_input_is_refused_before_a_label_is_bought(calc, hot_run, alloy_sets, tmp_path):
    with pytest.raises(InputError, match="at least 9, and there are 5"):
        audit(calc, hot_run, EMT, labels=5)
    with pytest.raises(InputError, match="were not trained on"):
        audit(calc, alloy_sets[0] + [ase.io.read(hot_run)] * 20, EMT)
    with pytest.raises(InputError, match="takes no lables"):
        audit(calc, hot_run, EMT, lables=20)
    assert not list(tmp_path.glob("*audit*"))


def test_from_the_shell_people_can_run_the_jobs_themselves(model_path, hot_run, tmp_path, capsys):
    def run(*more):
        assert (
            main(["audit", str(model_path), str(hot_run), "--labels", "12", "--json", *more]) == 0
        )
        return json.loads(capsys.readouterr().out)

    files = run("--format", "vasp")["files"]
    results = [labelled(ase.io.read(file), EMT()) for file in reversed(files)]
    ase.io.write("some.extxyz", results[:10])
    ase.io.write("rest.extxyz", results[10:])
    assert len(run("--add-labels", "some.extxyz")["files"]) == 2
    own = run("--add-labels", "rest.extxyz", "-o", "audited.uq")
    direct = run("--oracle", "emt", "--directory", "direct")
    assert (own["labels"], own["files"], own["model"]) == (12, [], "audited.uq")
    mae = [found["evaluation"]["forces"]["mae"] for found in (own, direct)]
    assert mae[0] == pytest.approx(mae[1], rel=1e-3)
