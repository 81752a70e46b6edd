"""Bars on derived quantities of wrapped and pretrained models, which have no posterior."""

from itertools import pairwise

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.calculators.mixing import SumCalculator
from ase.calculators.singlepoint import SinglePointCalculator
from helpers import SEED
from scipy.optimize import brentq

from ase_uq import (
    CalculatorPotential,
    InputError,
    Potential,
    UncertainCalculator,
    crystal_properties,
    energy_difference,
    members,
    phonons,
    propagate,
    read_dataset,
)
from ase_uq.observables.crystal import Crystal
from ase_uq.observables.crystal_response import CrystalResponse
from ase_uq.uncertainty.pair_errors import Expansion, PairErrors, PartWeights


@pytest.fixture
def wrapped(known_errors):
    return known_errors(np.linspace(0.002, 0.02, 40))


@pytest.fixture(scope="module")
def sevennet():
    pytest.importorskip("sevenn")
    return UncertainCalculator.pretrained("sevennet")


def alloy():
    atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
    atoms.symbols[:2] = "Ag"
    atoms.rattle(0.1, seed=SEED)
    return atoms


def vacancy_energy(calc, symbol, repeat):
    crystal = bulk(symbol, cubic=True).repeat(repeat)
    return energy_difference(calc, crystal[1:], [(1 - 1 / len(crystal), crystal)])


def test_a_members_forces_and_stress_are_the_slopes_of_its_energy(wrapped):
    atoms = alloy()
    atoms.calc = members(wrapped, 2, SEED)[0]
    assert abs(atoms.get_forces() - wrapped.get_forces(atoms)).max() > 1e-3
    assert atoms.get_forces() == pytest.approx(calculate_numerical_forces(atoms, 1e-5), abs=1e-6)
    assert atoms.get_stress() == pytest.approx(calculate_numerical_stress(atoms, 1e-6), abs=1e-7)


def test_the_draws_have_the_force_bars_and_the_spreads_of_the_loadings(wrapped):
    frames = [alloy().repeat((1, 2, 1)), bulk("Cu", cubic=True)]
    errors = PairErrors(wrapped.model)
    of_pairs, of_angles = errors.loadings(frames)
    expansions = [Expansion(atoms) for atoms in frames]
    for weights, loadings in ((PartWeights(0, 1), of_angles), (PartWeights(1, 0), of_pairs)):
        draws = [
            [errors.drawn(one, (SEED, draw), weights) for one in expansions] for draw in range(300)
        ]
        differences = [first.energy - 4 * second.energy for first, second in draws]
        assert np.std(differences) == pytest.approx(np.linalg.norm([1, -4] @ loadings), rel=0.2)
    stresses = np.std([first.stress for first, _ in draws], axis=0)
    expected = np.linalg.norm(errors.stress_loadings(expansions[0]), axis=1)
    assert stresses == pytest.approx(expected, rel=0.2)
    force = np.sqrt(3 * np.mean([first.forces**2 for first, _ in draws]))
    bar = wrapped.get_property("force_uncertainty", frames[0]).mean()
    assert 0.7 * bar < force < 4 * bar


def test_the_bar_vanishes_with_the_change(wrapped):
    bars = []
    for move in (1e-2, 1e-4):
        moved = alloy()
        moved.positions[0, 0] += move
        bars.append(energy_difference(wrapped, moved, alloy()).uncertainty)
    assert bars[1] == pytest.approx(bars[0] / 100, rel=0.3)
    assert bars[0] < 0.01 * wrapped.get_property("uncertainty", alloy())


def test_a_vacancys_bar_does_not_grow_with_the_cell(wrapped):
    small, large = (vacancy_energy(wrapped, "Cu", repeat).uncertainty for repeat in (3, 5))
    assert large == pytest.approx(small, rel=0.1)


def test_an_atom_that_is_not_balanced_keeps_its_share_of_the_bar(wrapped):
    crystal = bulk("Cu", cubic=True).repeat(3)
    share = wrapped.get_property("uncertainty", crystal) / len(crystal)
    assert 0.5 * share < energy_difference(wrapped, crystal[1:], crystal).uncertainty < 10 * share


def test_emt_calibrated_on_dft_covers_the_differences_of_other_frames(data):
    frames = read_dataset(data / "periodic" / "mlearn_Cu_test.extxyz.gz")
    frames = [frames[index] for index in np.random.default_rng(SEED).permutation(len(frames))]
    calc = UncertainCalculator(CalculatorPotential(EMT())).calibrate(frames[:20])
    covered = []
    for final, initial in pairwise(frames[20:]):
        weight = len(final) / len(initial)
        found = energy_difference(calc, final, [(weight, initial)])
        true = final.get_potential_energy() - weight * initial.get_potential_energy()
        covered.append(abs(found.value - true) <= found.uncertainty)
    assert np.mean(covered) > 0.55


def test_propagate_says_that_its_coverage_is_not_measured(wrapped):
    def lattice_constant(calculator):
        return brentq(lambda a: calculator.get_stress(bulk("Cu", a=a))[0], 3.4, 3.8)

    found = propagate(wrapped, lattice_constant, members=8, seed=SEED)
    assert found.value == pytest.approx(lattice_constant(EMT()))
    assert 1e-4 < found.uncertainty < 0.2
    assert found.alpha is None
    assert "could not be measured" in found.basis


def test_propagate_says_when_only_a_variant_fails(wrapped):
    exact = EMT().get_potential_energy(bulk("Cu"))

    def fussy(calculator):
        energy = calculator.get_potential_energy(bulk("Cu"))
        if abs(energy - exact - wrapped.calibration.training.offsets[29]) > 1e-9:
            raise ValueError("out of range")
        return energy

    with pytest.raises(ValueError, match="failed on one of its plausible variants"):
        propagate(wrapped, fussy)


@pytest.mark.slow
def test_a_torsion_lies_in_its_bar(data):
    """Turning about a bond changes no bond's length, and hardly any distance within 2 Å."""
    scan = read_dataset(data / "molecules" / "acac_test_dihedral.extxyz.gz")
    calc = UncertainCalculator.pretrained("sevennet-l3i5")
    for atoms in scan[4::10]:
        found = energy_difference(calc, atoms, scan[0])
        true = atoms.get_potential_energy() - scan[0].get_potential_energy()
        assert abs(found.value - true) < found.uncertainty


def test_only_the_angles_see_a_change_of_stacking(wrapped):
    frames = [bulk("Cu", "hcp", a=3.6 / np.sqrt(2)), bulk("Cu", a=3.6)]
    of_pairs, of_angles = ([0.5, -1] @ part for part in PairErrors(wrapped.model).loadings(frames))
    assert np.linalg.norm(of_angles) > 5 * np.linalg.norm(of_pairs)


def test_a_draw_has_the_forces_of_its_energy(wrapped, alloy_sets):
    errors = PairErrors(wrapped.model)
    errors.measure(alloy_sets[2][:5])
    atoms = alloy_sets[2][0].copy()
    move = np.random.default_rng(SEED).normal(0, 1e-5, atoms.positions.shape)
    draws = []
    for step in (0, 1, -2):
        atoms.positions += step * move
        draws.append(errors.drawn(Expansion(atoms), [SEED], PartWeights(1, 1)))
    slope = (draws[1].energy - draws[2].energy) / 2
    assert slope == pytest.approx(-np.vdot(draws[0].forces, move), rel=1e-4)


def test_a_model_without_force_bars_names_what_is_lacking(alloy_sets):
    frames = [atoms.copy() for atoms in alloy_sets[1][:40]]
    for atoms, energy in zip(frames, np.linspace(0, 0.1, 40), strict=True):
        atoms.calc = SinglePointCalculator(atoms, energy=EMT().get_potential_energy(atoms) + energy)
    calc = UncertainCalculator(CalculatorPotential(EMT())).calibrate(frames)
    with pytest.raises(InputError, match="no bars on forces"):
        propagate(calc, lambda calculator: calculator.get_potential_energy(frames[0]))
    assert "no bars on forces" in energy_difference(calc, frames[0], frames[1]).basis
    table = crystal_properties(calc, bulk("Cu"), rows=["bulk modulus"])
    assert np.isinf(table["bulk modulus"].uncertainty)
    assert "no bars on forces" in str(table)


class Drawn(Potential):
    """One small draw of the pair potential."""

    properties = ("energy", "forces", "stress")

    def __init__(self, errors):
        self.errors = errors

    def predict(self, atoms):
        return self.errors.drawn(Expansion(atoms), [SEED], PartWeights(1, 0))


@pytest.mark.parametrize("atoms", [bulk("Cu"), bulk("CuAg", "cesiumchloride", a=3.05)])
def test_the_first_order_of_the_lattice_is_that_of_relaxing_again(known_errors, atoms):
    calc = known_errors(np.linspace(1e-4, 1e-3, 40))
    crystal = Crystal.of(atoms)
    crystal = crystal.at(crystal.relaxed(calc))
    errors = PairErrors(calc.model)
    errors.measure([crystal.atoms])
    changed = SumCalculator([EMT(), UncertainCalculator(Drawn(errors))])
    spread, gap = CrystalResponse(calc, crystal).signals(CalculatorPotential(changed))[0]

    def lattice_constant(calculator):
        def pressure(length):
            scaled = crystal.atoms.copy()
            scaled.set_cell([length] * 3, scale_atoms=True)
            return calculator.get_stress(scaled)[0]

        return brentq(pressure, 2.8, 3.8)

    change = abs(lattice_constant(changed) - lattice_constant(EMT()))
    # One draw may be small by chance, so the second order is held against the spread of all draws.
    assert gap == pytest.approx(change, rel=0.05, abs=0.05 * spread)


@pytest.mark.slow
def test_sevennets_small_changes_and_vacancies_have_useful_bars(sevennet):
    oxide = bulk("MgO", "rocksalt", a=4.25, cubic=True).repeat(2)
    moved = oxide.copy()
    moved.positions[0, 0] += 0.01
    assert energy_difference(sevennet, moved, oxide).uncertainty < 0.002
    # PBE gives these for the unrelaxed vacancies, in eV (cited from memory).
    for symbol, true in (("Cu", 1.1), ("Al", 0.7)):
        found = vacancy_energy(sevennet, symbol, 3)
        assert abs(found.value - true) < 2 * found.uncertainty < 2
        assert found.alpha == 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ase_uq.AseUqWarning")
def test_sevennets_bars_cover_the_moduli_of_dft(sevennet, data):
    frames = ase.io.read(data / "universal" / "moduli.extxyz.gz", ":")
    small = [atoms for atoms in frames if len(atoms) == 2]
    scores = []
    for index in np.random.default_rng(SEED).permutation(len(small))[:15]:
        rows = ["bulk modulus", "shear modulus"]
        for name, row in crystal_properties(sevennet, small[index], rows=rows).items():
            true = small[index].info[name.replace(" ", "_")]
            scores.append(abs(row.value - true) / row.uncertainty)
    assert np.mean(np.less(scores, 1)) > 0.65
    assert np.median(scores) > 0.1


@pytest.mark.slow
def test_a_table_says_which_bars_are_measured_and_ends_with_advice(sevennet):
    table = crystal_properties(sevennet, bulk("Al"), rows=["a", "C44", "shear modulus"])
    assert [row.alpha for row in table.values()] == [0.1, None, 0.1]
    assert "The bars of C44 are rough guides" in str(table)
    advice = str(table).splitlines()[-1]
    assert "C44; shear modulus" in advice
    assert "about 9 labels" in advice


@pytest.mark.slow
def test_sevennets_heat_capacity_has_a_measured_bar_and_its_frequencies_do_not(sevennet):
    found = phonons(sevennet, bulk("Si", a=5.47), supercell=3)
    heat_capacity = found.heat_capacity(300)
    # Silicon has 20.0 J/K for a mole of atoms (cited from memory).
    assert abs(heat_capacity.value - 40) < 2 * heat_capacity.uncertainty < 12
    assert heat_capacity.alpha == 0.1
    assert found.frequencies((0, 0, 0)).alpha is None
