"""Searches whose labels a person computes, or that meet a doubtful label."""

import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from copper_properties import vacancy
from helpers import SEED, with_labels
from unkind import UnkindOracle, hand_in, results_of_waiting

from ase_uq import ActiveLearner, AseUqWarning


@pytest.fixture
def start():
    atoms = bulk("Cu", a=3.7).repeat((2, 2, 1))
    atoms.symbols[1] = "Au"
    atoms.rattle(0.1, seed=SEED)
    return atoms


def test_results_that_come_back_turned_and_sorted_give_the_minimum(start, tmp_path):
    learner = ActiveLearner(directory=tmp_path / "by-hand")
    done = set()
    while not (found := learner.relax(start, cell=True)).converged:
        assert "single point" in found.reason
        for batch in hand_in(results_of_waiting(learner.directory, done), SEED):
            learner.add_labels(batch)
    assert np.linalg.norm(EMT().get_forces(found.atoms), axis=1).max() < 0.05
    direct = ActiveLearner(oracle=EMT, directory=tmp_path / "direct").relax(start, cell=True)
    assert found.atoms.get_potential_energy() == pytest.approx(
        direct.atoms.get_potential_energy(), abs=0.01
    )


def test_a_result_without_forces_is_left_out_and_its_rerun_is_taken(start, tmp_path):
    learner = ActiveLearner(directory=tmp_path)
    learner.relax(start)
    (result,) = results_of_waiting(tmp_path, set())
    with pytest.warns(AseUqWarning, match="has no forces, which job 1 needs"):
        learner.add_labels([with_labels(result, energy=result.get_potential_energy())])
    assert "job-000001" in learner.relax(start).reason
    learner.add_labels([result])
    found = learner.relax(start)
    assert "job-000002" in found.reason
    assert found.labels == 1


@pytest.mark.parametrize("shift", [0.0, 0.1])
def test_an_ion_and_its_molecule_each_get_their_own_label(tmp_path, shift):
    neutral = molecule("H2CO")
    neutral.info["charge"] = 0
    cation = neutral.copy()
    cation.info["charge"] = 1
    cation.translate(shift)

    def ionisation_energy(calculator):
        return calculator.get_potential_energy(cation) - calculator.get_potential_energy(neutral)

    learner = ActiveLearner(directory=tmp_path)
    done = set()
    results = []
    while not (found := learner.learn_property(ionisation_energy, tolerance=0.01)).converged:
        (result,) = results_of_waiting(tmp_path, done)
        result.calc.results["energy"] += 15.987 * result.info["charge"]
        results.insert(0, result)
        learner.add_labels(results)
    assert found.value == pytest.approx(15.987, abs=1e-4)


@pytest.mark.parametrize("job", [1, 2])
def test_a_label_that_is_far_off_is_held_back_until_it_is_dropped(calc, tmp_path, job):
    oracle = UnkindOracle(jobs={job: "far_off"})
    learner = ActiveLearner(calc, oracle=oracle, directory=tmp_path)
    with pytest.warns(AseUqWarning, match="held back"):
        found = learner.learn_property(vacancy, tolerance=0.02)
    assert not found.converged
    assert f"[{job}" in found.reason or f"{job}]" in found.reason
    calls = oracle.calls
    assert not learner.learn_property(vacancy, tolerance=0.02).converged
    assert oracle.calls == calls
    learner.drop_labels(list(learner._store.held_back))
    found = learner.learn_property(vacancy, tolerance=0.02)
    assert found.converged
    assert found.value == pytest.approx(vacancy(EMT()), abs=0.02)


def test_forces_that_are_bare_zeros_are_no_minimum(start, tmp_path):
    learner = ActiveLearner(directory=tmp_path)
    learner.relax(start)
    (result,) = results_of_waiting(tmp_path, set())
    result.calc.results["forces"][:] = 0
    with pytest.warns(AseUqWarning, match="all forces are exactly zero"):
        learner.add_labels([result])
    assert "held back" in learner.relax(start).reason
