"""The unkind oracle of the tests has the habits that it is asked for, and no others."""

import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
from ase import units
from ase.build import bulk, molecule
from ase.calculators.calculator import CalculationFailed
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_stress
from chance import RISK
from helpers import SEED, labelled
from samples import alloys
from scipy import stats
from unkind import FATES, RANGES, UnkindOracle, hand_in

from ase_uq import ActiveLearner

unkind = partial(UnkindOracle, seed=SEED)


@pytest.fixture
def alloy():
    """Unsorted, strained, and with an atom outside the cell."""
    atoms = alloys(1, 60)[0].copy()
    atoms.symbols = "CuAuCuAgCuCuAuCu"
    atoms.positions[2] += 2 * atoms.cell[1]
    return atoms


def assert_labels_are_emts(atoms, results, room=1e-9):
    for name, expected in labelled(atoms, EMT()).calc.results.items():
        np.testing.assert_allclose(results[name], expected, atol=room, err_msg=name)


def test_with_no_habit_it_is_the_wrapped_calculator_and_counts_one_call(alloy):
    oracle = unkind()
    assert_labels_are_emts(alloy, labelled(alloy, oracle()).calc.results)
    assert oracle.calls == 1


def test_the_noise_has_the_stated_size():
    frames = alloys(100, 61)
    calc = unkind(energy_noise=0.01, force_noise=0.03)()
    energies = [calc.get_potential_energy(a) - a.get_potential_energy() for a in frames]
    forces = [calc.get_forces(a) - a.get_forces() for a in frames]
    assert stats.kstest(energies, stats.norm(0, 0.01).cdf).pvalue > RISK
    assert stats.kstest(np.ravel(forces), stats.norm(0, 0.03).cdf).pvalue > RISK


def test_an_answer_depends_on_the_seed_and_not_on_the_order_of_calls():
    frames = alloys(8, 62)
    oracle = unkind(energy_noise=0.01, unconverged=0.3, far_off=0.3)
    forwards = list(map(oracle().get_potential_energy, frames))
    backwards = list(map(oracle().get_potential_energy, frames[::-1]))
    reseeded = list(map(replace(oracle, seed=SEED + 1)().get_potential_energy, frames))
    assert forwards == backwards[::-1]
    assert not set(forwards) & set(reseeded)


def test_the_pulay_stress_is_the_gap_to_the_slope_of_the_energy(alloy):
    oracle = unkind(pulay=2.0, force_noise=0.1)
    alloy.calc = oracle()
    gap = alloy.get_stress() - calculate_numerical_stress(alloy, 1e-5)
    np.testing.assert_allclose(gap / units.GPa, [2, 2, 2, 0, 0, 0], atol=1e-3)
    np.testing.assert_allclose(oracle.plain().get_stress(alloy), alloy.get_stress(), atol=1e-12)
    np.testing.assert_allclose(oracle.plain().get_forces(alloy), EMT().get_forces(alloy))


def test_the_energy_jumps_only_where_the_mesh_changes():
    calc = unkind(mesh_jump=0.01, mesh_length=36)()
    cells = [bulk("Cu", a=a, cubic=True) for a in (3.5, 3.59, 3.61, 3.7)]  # ten span 36 Å at 3.6
    errors = [calc.get_potential_energy(a) - EMT().get_potential_energy(a) for a in cells]
    assert (abs(np.diff(errors)) > 1e-10).tolist() == [False, True, False]
    assert calc.get_potential_energy(molecule("N2")) == EMT().get_potential_energy(molecule("N2"))


def test_a_passing_failure_passes_and_a_lasting_one_lasts(alloy):
    passing = unkind(passing_failure=True)
    lasting = unkind(lasting_failure=True)
    for oracle in (passing, lasting, lasting):
        with pytest.raises(CalculationFailed):
            oracle().get_forces(alloy)
    assert_labels_are_emts(alloy, labelled(alloy, passing()).calc.results)
    assert passing.calls == lasting.calls == 2


def test_an_unconverged_label_says_so_and_one_far_off_does_not(alloy):
    rough = unkind(unconverged=True)()
    stray = unkind(far_off=True, far_off_by=-7)()
    assert abs(rough.get_forces(alloy) - EMT().get_forces(alloy)).max() > 0.05
    assert stray.get_potential_energy(alloy) == pytest.approx(EMT().get_potential_energy(alloy) - 7)
    assert (rough.converged, stray.converged) == (False, True)


@pytest.mark.parametrize("fate", FATES)
def test_a_rate_is_a_share_of_the_structures(fate):
    oracle = unkind(**{fate: 0.2})
    count = sum(oracle.fate(bulk("Cu", a=a)) == fate for a in np.linspace(3, 4, 400))
    assert stats.binomtest(count, 400, 0.2).pvalue > RISK


@pytest.mark.parametrize("habit", ["sort", "wrap", "turn"])
def test_rearranged_atoms_come_back_with_their_own_labels(alloy, habit):
    oracle = unkind(**{habit: True})
    before = alloy.copy()
    results = labelled(alloy, calc := oracle()).calc.results
    assert alloy == before != calc.atoms
    assert_labels_are_emts(calc.atoms, results)
    assert results["energy"] == pytest.approx(EMT().get_potential_energy(before))
    assert oracle.calls == 1


def test_random_mixes_repeat_and_have_each_habit_on_and_off():
    mixes = [UnkindOracle.drawn(SEED + seed) for seed in range(40)]
    for habit in RANGES:
        assert {bool(getattr(oracle, habit)) for oracle in mixes} == {False, True}
    assert UnkindOracle.drawn(SEED, pulay=9) == replace(mixes[0], pulay=9)


def test_a_pickled_calculator_gives_the_same_answer(alloy):
    calc = unkind(energy_noise=0.1)()
    copy = pickle.loads(pickle.dumps(calc))
    assert copy.get_potential_energy(alloy) == calc.get_potential_energy(alloy)


@pytest.mark.slow
def test_processes_share_their_answers_and_their_calls_through_a_log(alloy, tmp_path):
    oracle = unkind(energy_noise=0.1, passing_failure=True, log=tmp_path / "log")
    with pytest.raises(CalculationFailed):
        oracle().get_potential_energy(alloy)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        there = executor.submit(oracle().get_potential_energy, alloy).result()
    assert there == oracle().get_potential_energy(alloy)
    assert oracle.calls == 3


def test_as_a_learners_oracle_it_costs_one_call_for_each_label(tmp_path):
    oracle = unkind(force_noise=1e-4)
    for _ in range(2):
        found = ActiveLearner(oracle=oracle, directory=tmp_path).relax(molecule("N2"))
        assert oracle.calls == found.labels > 0


def test_a_charge_reaches_the_wrapped_xtb(tmp_path):
    xtb = partial(pytest.importorskip("tblite.ase").TBLite, verbosity=0)
    learner = ActiveLearner(oracle=unkind(xtb), directory=tmp_path)
    learner.relax(molecule("OH", magmoms=[0, 0], info={"charge": -1}), max_labels=1)
    (anion,) = learner.labelled
    expected = xtb(charge=-1).get_potential_energy(anion.copy())
    assert anion.get_potential_energy() == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def results(alloy):
    frames = [alloy.copy() for _ in range(12)]
    for job, atoms in enumerate(frames):
        atoms.rattle(0.05, seed=SEED + job)
        atoms.info = {"job": job, "charge": 0}
    return [labelled(atoms, EMT()) for atoms in frames]


def test_a_hand_in_is_rearranged_and_still_true(results):
    for batch in hand_in(results, SEED):
        for atoms in batch:
            assert_labels_are_emts(atoms, atoms.calc.results, room=2e-4)
            assert atoms.info == {"charge": 0}
            assert list(atoms.symbols) == sorted(atoms.symbols)
            assert abs(atoms.get_scaled_positions(wrap=False) - 0.5).max() < 0.5001
            assert not np.allclose(atoms.cell, results[0].cell)
            np.testing.assert_array_equal(atoms.get_forces(), atoms.get_forces().round(6))


def test_a_hand_in_holds_every_result_some_late_and_some_twice(results):
    batches = hand_in(results, SEED, anonymous=False, late=0.25, repeated=0.5)
    first, second = ([atoms.info["job"] for atoms in batch] for batch in batches)
    assert (len(first), len(second)) == (9, 3 + 6)
    assert set(first + second) == set(range(12))
    assert first != sorted(first)


def test_a_hand_in_with_no_habit_is_the_results(results):
    off = dict.fromkeys(["shuffle", "sort", "wrap", "turn", "anonymous", "late", "repeated"], False)
    assert hand_in(results, digits=None, **off) == [results]
