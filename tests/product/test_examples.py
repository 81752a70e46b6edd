import re

import numpy as np
import pytest
from chance import assert_fits

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_drop_in_calculator_then_guarded_md(run_example, capsys):
    atoms = run_example("drop_in_calculator.py")["atoms"]
    assert atoms.cell[0, 0] == pytest.approx(3.59, abs=0.01)
    assert 0 < atoms.calc.get_property("uncertainty", atoms) < 0.05 * len(atoms)
    assert run_example("guarded_md.py")["errors"].max() < 1
    assert re.search("300 K: finished.*\n5000 K: stopped", capsys.readouterr().out)


@pytest.mark.exhaustive
def test_the_fluorine_loop(run_example):
    results = run_example("learn_fluorine.py", "400")
    assert results["evaluation"].energy.mae < 0.3
    drawn = sum(atoms.info["role"] == "calibration" for atoms in results["learner"].labelled)
    assert_fits(results["evaluation"].energy.bar, drawn, len(results["new_test"]))
    assert results["evaluation"].infinite_bars == 0


@pytest.mark.exhaustive
def test_learning_on_the_fly(run_example):
    results = run_example("learn_on_the_fly.py", "18")
    assert (results["summary"].labels, results["summary"].finished) == (18, False)
    calc = results["learner"].calculator
    last = results["summary"].walkers[0]
    assert 0 < calc.get_property("force_uncertainty", last).max() < np.inf


@pytest.mark.exhaustive
def test_the_ibuq_potential(run_example):
    results = run_example("ibuq_potential.py")
    assert results["confidence"] < 0.1
    assert results["error"] < results["bar"] < np.inf


def test_ibuq_regression(run_example):
    deviations = run_example("ibuq_regression.py")["deviations"]
    assert deviations[2:].min() > 3 * deviations[:2].max()


def test_an_ibuq_operator(run_example):
    deviations = run_example("ibuq_operator.py")["deviations"]
    assert deviations["rough"] > 5 * deviations["smooth"]


@pytest.mark.exhaustive
def test_a_barrier_with_its_band(run_example):
    results = run_example("barrier_with_band.py")
    barrier = results["barrier"]
    assert abs(barrier.value - results["truth"].max()) < 2 * barrier.uncertainty < 0.4


@pytest.mark.filterwarnings("ignore:.*time series")
def test_the_properties_of_molybdenum(run_example, data):
    path = str(data / "periodic/mlearn_Mo_train.extxyz.gz")
    table = run_example("molybdenum_properties.py", path, "400")["table"]
    # DFT's values, from the strained cells of the same data.
    for name, expected in (("lattice constant", 3.168), ("C11, C12, C44", [480, 163, 108])):
        assert np.all(abs(table[name].value - expected) < 2 * table[name].uncertainty)
        assert np.all(table[name].uncertainty < np.array(expected))
