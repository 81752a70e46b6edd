"""The files that a release stored keep opening."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import ase.io
import numpy as np
import pytest
from ase.build import bulk, fcc111, molecule
from ase.calculators.lj import LennardJones
from helpers import FIXTURES

from ase_uq import ActiveLearner, AseUqWarning, Guard, UncertainCalculator
from ase_uq.dynamics import Thermostat
from ase_uq.ibuq import IBUQDeepONet, IBUQRegressor
from ase_uq.uncertainty.file import MODEL


def stored(version):
    folder = FIXTURES / f"models-{version}"
    expected = json.loads((folder / "expected.json").read_bytes())
    return folder, ase.io.read(folder / "structures.traj", ":"), expected


def assert_predicts(calc, frames, expected, version):
    """An older file's default bars have today's rule, so only their conformal part must stay."""
    for name, values in expected.items():
        for atoms, value in zip(frames, values, strict=True):
            found = calc.get_property(name, atoms)
            if name.endswith("uncertainty") and version < 3:
                assert_bar_stands(calc.results_of(atoms).bars, name, value, version)
            else:
                np.testing.assert_allclose(found, value, rtol=1e-6, atol=1e-9, err_msg=name)


def assert_bar_stands(bars, name, before, version):
    signals = bars.signals
    quantiles = bars.pooled
    if name == "uncertainty":
        conformal = quantiles.energy_bars(bars.energy_scales, signals.sizes)
    elif name == "force_uncertainty":
        conformal = quantiles.force_bars(bars.force_scales, signals.numbers)
    else:
        conformal = quantiles.stress * bars.stress_scales
    assert (getattr(bars, name) >= conformal * (1 - 1e-9)).all()
    shares = conformal / before
    if name == "force_uncertainty":  # the quantile now counts both structures and atoms
        assert (shares < 1.5).all()
        assert version == 2 or (shares > 0.98).all()
    elif version == 2:  # its bar was the larger of this and an earlier rule's estimate
        assert (shares < 1 + 1e-6).all()
    else:
        np.testing.assert_allclose(shares, 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("version", "path"),
    [(int(p.parent.name[-1]), p) for p in sorted(FIXTURES.glob("models-*/*.uq"))],
    ids=lambda value: getattr(value, "stem", value),
)
def test_a_model_file_predicts_what_it_did_also_when_saved_again(version, path, tmp_path):
    _, frames, expected = stored(version)
    wrapped = LennardJones(sigma=2.3, epsilon=0.2, rc=5.0, smooth=True)
    given = {"calculator": wrapped} if path.stem == "wrapped" else {}
    calc = UncertainCalculator.load(path, **given)
    assert_predicts(calc, frames, expected[path.stem], version)
    calc.save(tmp_path / "again.uq")
    again = UncertainCalculator.load(tmp_path / "again.uq", **given)
    assert_predicts(again, frames, expected[path.stem], version)


@pytest.mark.parametrize("name", ["messages-and-fixed-charges", "states-and-learned-charges"])
def test_a_model_with_optional_parts_predicts_what_it_did(name):
    folder = FIXTURES / "parts-4"
    expected = json.loads((folder / "expected.json").read_bytes())[name]
    calc = UncertainCalculator.load(folder / f"{name}.uq")
    assert_predicts(calc, ase.io.read(folder / f"{name}.traj", ":"), expected, 4)


@pytest.mark.parametrize("kept", [1.0, 0.0])
def test_a_correction_that_faded_as_one_opens_without_its_size_error(kept, tmp_path):
    """The stored correction has strength 0, so a copy of the file gets the full one."""
    folder, frames, _ = stored(2)
    header, arrays = MODEL.read(folder / "corrected.uq", lambda *contents: contents)
    header["potential"]["settings"]["form"] = [kept, 1.0, 0.5]
    header["calibration"] = None
    replace(MODEL, version=2).write(tmp_path / "old.uq", header, arrays)
    with nullcontext() if kept else pytest.warns(AseUqWarning, match="Fit it again"):
        potential = UncertainCalculator.load(tmp_path / "old.uq").potential
    for atoms in frames[:2]:  # like its labels
        parts = potential.correction.network.predict(atoms), potential.base.predict(atoms)
        before = parts[0].energy + kept * parts[1].energy
        assert potential.predict(atoms).energy == pytest.approx(before, abs=1e-9)
    inside = potential.predict(bulk("Cu", a=3.6)).energy
    slabs = [fcc111("Cu", (1, 1, layers), a=3.6, vacuum=8) for layers in (32, 64)]
    thin, thick = (potential.predict(slab).energy - len(slab) * inside for slab in slabs)
    assert thin == pytest.approx(thick, abs=1e-6)
    near = frames[0].copy()
    far = molecule("CO")
    near.pbc = False
    far.symbols = "Cu2"
    far.translate(near.positions.max(axis=0) + 10)
    apart = potential.predict(near).energy + potential.predict(far).energy
    assert potential.predict(near + far).energy == pytest.approx(apart, abs=1e-9)


def test_a_file_of_format_1_that_the_second_release_saved_again_opens_as_the_first():
    folder, frames, _ = stored(1)
    first = UncertainCalculator.load(folder / "dropout.uq")
    again = UncertainCalculator.load(FIXTURES / "dropout-1-saved-as-2.uq")
    assert Guard().limits(again) == Guard().limits(first)
    for one, other in zip(first.predict(frames), again.predict(frames), strict=True):
        assert (one.energy, one.uncertainty) == (other.energy, other.uncertainty)
        np.testing.assert_array_equal(one.force_uncertainty, other.force_uncertainty)


@pytest.mark.parametrize(
    ("kind", "name"), [(IBUQRegressor, "regressor"), (IBUQDeepONet, "deeponet")]
)
def test_an_estimator_of_format_1_predicts_what_it_did(kind, name):
    folder, _, expected = stored(1)
    found = kind.load(folder / f"{name}.ibuq").predict(expected[name]["x"], return_std=True)
    np.testing.assert_allclose(found, [expected[name][k] for k in ("mean", "deviation")], 1e-4)


def test_a_model_with_the_groups_of_a_pool_predicts_what_it_did():
    calc = UncertainCalculator.load(FIXTURES / "run-1/rounds/0001/model.uq")
    water = molecule("H2O")
    assert calc.get_potential_energy(water) == pytest.approx(2.614548721, abs=1e-7)
    assert calc.get_property("uncertainty", water) == pytest.approx(0.0070798746, rel=1e-5)
    assert 0.999 < calc.get_property("force_uncertainty", water)[0] / 0.22552767 < 1.5


def test_a_pool_run_of_format_1_goes_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-1", tmp_path / "run")
    summary = ActiveLearner(directory=folder).learn_from_pool(FIXTURES / "pool-1.traj", 2, 4)
    assert (summary.rounds, summary.labels) == (2, 8)


def test_an_md_run_of_format_1_opens_whole_and_goes_on(tmp_path):
    _, frames, expected = stored(1)
    folder = shutil.copytree(FIXTURES / "run-md-1", tmp_path / "run")
    learner = ActiveLearner(directory=folder, oracle="emt")
    assert_predicts(learner.calculator, frames, expected["run-md-1"], 1)
    assert len(learner.labelled) == 4
    before = learner.history
    summary = learner.learn_from_md(
        Thermostat(2500, 5), frames[0], steps=300, max_labels=8, audit_rate=0.02
    )
    assert learner.history[: len(before)] == before
    assert summary.steps > before[-1]["step"]
    assert summary.labels > 4
    assert learner.calculator.calibrated


def test_an_md_run_of_format_2_opens_whole_and_goes_on(tmp_path):
    _, frames, expected = stored(2)
    folder = shutil.copytree(FIXTURES / "run-md-2", tmp_path / "run")
    learner = ActiveLearner(directory=folder, oracle="emt", fit_options={"max_steps": 10})
    assert_predicts(learner.calculator, frames, expected["run-md-2"], 2)
    assert len(learner.labelled) == expected["run-md-2-labels"]
    before = learner.history
    summary = learner.learn_from_md(
        Thermostat(2500, 5), frames[0], steps=60, max_labels=6, audit_rate=0.02
    )
    assert learner.history[: len(before)] == before
    assert summary.labels > expected["run-md-2-labels"]


def test_an_md_run_of_format_3_opens_whole_and_goes_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-md-3", tmp_path / "run")
    learner = ActiveLearner(directory=folder, oracle="emt")
    start = bulk("Cu", cubic=True).repeat(2)
    expected = json.loads((FIXTURES / "run-md-3.json").read_bytes())
    assert learner.calculator.get_potential_energy(start) == pytest.approx(expected["energy"])
    assert [len(atoms) for atoms in learner.labelled] == expected["sizes"]
    learner.learn_from_md(
        Thermostat(2500, 5), start, steps=60, max_labels=len(expected["sizes"]) + 2
    )
    assert len(learner.labelled) > len(expected["sizes"])
    assert max(map(len, learner.labelled)) <= 8
