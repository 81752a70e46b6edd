"""`screen`, against the labels of all candidates."""

import csv
import json
from functools import partial

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.optimize import BFGS
from helpers import SEED, labelled
from oracles import Logged, calls
from scipy.stats import false_discovery_control

from ase_uq import CalculatorPotential, InputError, UncertainCalculator, screen
from ase_uq.cli import main
from ase_uq.learning.screening.strategies import conformal_selection


@pytest.fixture(scope="module")
def alloys():
    rng = np.random.default_rng(SEED)
    frames = []
    for _ in range(150):
        atoms = bulk("Cu", a=3.86, cubic=True).repeat((2, 2, 1))
        atoms.symbols = rng.permutation(["Cu", "Au"] * 8)
        atoms.rattle(0.01, rng=rng)
        frames.append(labelled(atoms, EMT()))
    return frames, np.array([atoms.get_potential_energy() for atoms in frames])


@pytest.fixture
def poor(tmp_path, monkeypatch):
    """It cannot tell copper from gold, and has another energy zero."""
    monkeypatch.chdir(tmp_path)
    return UncertainCalculator(CalculatorPotential(LennardJones(sigma=2.4, epsilon=0.2, rc=3.5)))


def test_the_step_is_benjamini_and_hochbergs():
    rng = np.random.default_rng(SEED)
    for _ in range(50):
        drawn = rng.permutation(200)[:60].tolist()
        false = np.array([index for index in drawn if rng.random() < (index / 200) ** 4], dtype=int)
        others = np.setdiff1d(np.arange(200), drawn)
        p = (1 + np.sum(false[:, None] < others, axis=0)) / 61
        expected = others[false_discovery_control(p) <= 0.1].tolist()
        found = conformal_selection(list(range(200)), drawn, set(drawn) - set(false), 0.1)
        assert found[: len(expected)] == expected  # the labelled hits let it go a little further


def test_few_picks_are_false_whatever_the_score_is():
    rng = np.random.default_rng(SEED)
    shares = []
    for _ in range(2000):
        true = rng.random(120) < np.linspace(0.98, 0.5, 120)
        drawn = rng.permutation(120)[:30].tolist()
        hits = {index for index in drawn if true[index]}
        picks = [*hits, *conformal_selection(list(range(120)), drawn, hits, 0.1)]
        shares.append(np.mean(~true[picks]))
    assert 0.03 < np.mean(shares) < 0.1 + 3 * np.std(shares) / 2000**0.5


def test_a_poor_model_is_mended_and_finds_most(poor, alloys):
    frames, energies = alloys
    threshold = np.median(energies)
    found = screen(poor, frames, below=threshold, max_labels=50, seed=SEED)
    assert found.labels <= 50
    assert np.sum(energies[found.selected] < threshold) > max(55, 0.65 * len(found.selected))
    assert found.basis.startswith("promise")
    rows = list(csv.DictReader((found.directory / "screening.csv").read_text().splitlines()))
    assert [int(row["index"]) for row in rows if row["selected"] == "True"] == sorted(
        found.selected
    )
    assert sum(bool(row["reference"]) for row in rows) == found.labels


@pytest.mark.parametrize("question", [{"lowest": 3}, {"below": 1.3}])
def test_it_resumes_and_goes_on_with_more_labels(poor, alloys, tmp_path, question):
    frames, energies = alloys
    question = question if "lowest" in question else {"below": np.median(energies)}
    run = partial(screen, poor, frames, oracle=partial(Logged, tmp_path / "log"), **question)
    for budget in (20, 50):
        first = run(max_labels=budget)
        again = run(max_labels=budget)
        assert first.selected == again.selected
        assert first.labels == again.labels == len(calls(tmp_path / "log")) <= budget
    if "lowest" in question:
        assert energies[again.selected] == pytest.approx(np.sort(energies)[:3], abs=0.01)


def test_too_few_labels_say_so(poor, alloys):
    frames, energies = alloys
    found = screen(poor, frames, below=np.median(energies), max_labels=4)
    assert (energies[found.selected] < np.median(energies)).all()
    assert "too few" in found.basis
    assert "too few" in screen(poor, frames, lowest=5, max_labels=4).basis


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either below or lowest"),
        ({"below": np.nan}, "must be a number"),
        ({"lowest": 500}, "from 500"),
        ({"lowest": 1, "quantity": lambda atoms: atoms.get_forces()}, "one finite number"),
        ({"lowest": 1, "quantity": lambda atoms: BFGS(atoms, logfile=None).run(1e-4)}, "not move"),
    ],
)
def test_bad_input_costs_no_label(poor, alloys, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        screen(poor, alloys[0][:20], oracle=EMT, **options)
    assert not list(tmp_path.iterdir())


def test_from_the_shell_with_jobs_that_one_runs_oneself(poor, alloys, tmp_path, capsys):
    frames, energies = alloys
    ase.io.write("candidates.traj", [atoms.copy() for atoms in frames[:40]])
    line = "screen emt candidates.traj --lowest 2 --json -o best.extxyz"
    added = ""
    for _ in range(10):
        assert main((line + added).split()) == 0
        if not (files := (found := json.loads(capsys.readouterr().out))["files"]):
            break
        ase.io.write("results.traj", [labelled(ase.io.read(path), EMT()) for path in files])
        added = " --add-labels results.traj"
    assert found["selected"] == np.argsort(energies[:40])[:2].tolist()
    assert [atoms.info["candidate"] for atoms in ase.io.read("best.extxyz", ":")] == found[
        "selected"
    ]
