"""Bars count what is independent, and no derived quantity claims more than it knows."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.optimize import BFGS
from helpers import SEED, labelled
from samples import alloys, off_by, rattled

from ase_uq import (
    CalculatorPotential,
    InputError,
    UncertainCalculator,
    energy_difference,
    members,
    propagate,
    split,
    thermal_average,
)
from ase_uq.dynamics import langevin
from ase_uq.uncertainty.conformal.quantile import hierarchical_quantile


def test_nine_in_ten_atoms_are_covered_whatever_the_sizes_of_the_cells():
    """One cell in ten is large, and its errors are three times as large."""
    rng, covered, atoms = np.random.default_rng(SEED), 0, 0
    for _ in range(400):
        large = rng.random(140) < 0.1
        owners = np.repeat(np.arange(140), np.where(large, 108, 4))
        scores = rng.lognormal(size=len(owners)) * np.where(large, 3, 1)[owners]
        known = owners < 80
        bar = hierarchical_quantile(scores[known], owners[known], 0.1)
        covered, atoms = covered + np.sum(scores[~known] <= bar), atoms + np.sum(~known)
    assert 0.9 < covered / atoms < 0.99


def in_runs(count, length):
    """Frames on which EMT errs by 1, 2, 3 ... meV an atom in each run, under the key ``series``."""
    runs = np.repeat(np.arange(count), length)
    frames = off_by(alloys(len(runs), 40), 1e-3 * (1 + runs))
    for run, atoms in zip(runs, frames, strict=True):
        atoms.info["series"] = int(run)
    return frames


def constant_bar(frames):
    calc = UncertainCalculator(CalculatorPotential(EMT()), scale="constant")
    calc.calibrate(frames, alloys(20, 41))
    return calc.get_property("uncertainty", frames[0]) / len(frames[0]), calc.calibration.caveats


def test_runs_count_in_the_quantile():
    frames = in_runs(10, 8)
    # Of 75 frames it is the 69th, and of 10 runs it is the worst.
    frames[-8:] = frames[-8:-5]
    assert constant_bar(frames) == (pytest.approx(0.009), [])
    (grouped,) = split(frames, (1.0,), group_by="series")
    assert constant_bar(grouped) == (pytest.approx(0.010), [])


def test_with_too_few_runs_the_bars_are_called_an_estimate():
    calibration, _ = split(in_runs(2, 15), (0.5, 0.5), group_by="series")
    bar, (caveat,) = constant_bar(calibration)
    assert 0.0009 < bar < 0.0021
    assert "1 of the 9 independent runs" in caveat
    assert "estimate" in caveat


def test_the_runs_are_stored(calc, tmp_path):
    frames = alloys(40, 42)
    for index, atoms in enumerate(frames):
        atoms.info["run"] = index // 10
    calc.calibrate(frames).save(tmp_path / "model.uq")
    again = UncertainCalculator.load(tmp_path / "model.uq")
    assert again.calibration.caveats == calc.calibration.caveats != []
    assert again.quantiles.energy == calc.quantiles.energy


def test_a_difference_between_unfamiliar_alloys_is_an_estimate_that_covers(calc):
    def with_silver(count):
        def build(rng):
            atoms = bulk("Cu", a=3.65, cubic=True).repeat((2, 1, 1))
            atoms.symbols[rng.permutation(8)[:count]] = "Ag"
            return atoms

        return rattled(build, 40, count, 0.1)

    held = []
    for final, initial in zip(with_silver(3), with_silver(1), strict=True):
        found = energy_difference(calc, final, initial)
        assert found.kind == "estimate"
        assert found.uncertainty < 2
        truth = final.get_potential_energy() - initial.get_potential_energy()
        held.append(abs(found.value - truth) <= found.uncertainty)
    assert np.mean(held) >= 0.65


def test_no_bar_is_zero(calc, copper):
    assert 0 < energy_difference(calc, copper, copper).uncertainty < 1e-9


def test_a_function_that_ignores_its_calculator_is_refused(calc, copper):
    with pytest.raises(InputError, match="never used the calculator"):
        propagate(calc, lambda calculator: copper.get_potential_energy())


def test_a_relaxation_that_the_members_cannot_move_is_unbounded(calc):
    vacancy = bulk("Cu", a=3.62, cubic=True).repeat(2)[1:]

    def distance(calculator, fmax):
        atoms = vacancy.copy()
        atoms.calc = calculator
        BFGS(atoms, logfile=None).run(fmax=fmax, steps=100)
        return atoms, atoms.get_distance(0, 1)

    vacancy = distance(calc, 1e-4)[0].copy()
    loose = propagate(calc, lambda own: distance(own, 0.5)[1], members=4)
    assert loose.uncertainty == np.inf
    assert "converge it more tightly" in loose.basis
    assert 1e-5 < propagate(calc, lambda own: distance(own, 1e-4)[1], members=4).uncertainty < 1


def test_too_many_members_are_refused_at_once(calc):
    with pytest.raises(InputError, match="at most 1,000"):
        members(calc, 10**8)


@pytest.fixture
def run(copper):
    dynamics = langevin(copper, 300, rng=np.random.default_rng(SEED))
    frames = [copper.copy() for _ in range(40) if dynamics.run(10)]
    for atoms in frames:
        atoms.info["thermostat_K"] = 300
    return frames


def test_an_event_that_was_not_seen_is_bounded_by_the_length_of_the_run(calc, run):
    found = thermal_average(calc, run, lambda a: a.get_distance(0, 1) < 1.5, temperature=300)
    assert found.value == 0
    assert np.log(10) / len(run) * 0.999 < found.uncertainty < 1


def test_a_model_error_is_never_cut_off_at_zero(calc, run):
    def squares(atoms):
        return ((atoms.positions - run[0].positions) ** 2).ravel()

    found = thermal_average(calc, run, squares, temperature=300)
    assert (found.model_error > 1e-4 * found.value).all()


def test_frames_of_another_temperature_or_of_a_ramp_are_refused(calc, run):
    with pytest.raises(InputError, match="made at 300 K"):
        thermal_average(calc, run, len, temperature=1500)
    run[0].info |= {"final_thermostat_K": 900, "ramp_steps": 100, "step": 10}
    with pytest.raises(InputError, match="ramp"):
        thermal_average(calc, run, len, temperature=300)


class Springs(Calculator):
    implemented_properties = ("energy", "forces")

    def __init__(self, sites, stiffness):
        super().__init__(stiffness=stiffness)
        self.sites = sites.positions.copy()

    def calculate(self, atoms=None, properties=None, system_changes=None):
        super().calculate(atoms)
        moves, stiffness = atoms.positions - self.sites, self.parameters.stiffness
        self.results = {"energy": stiffness / 2 * np.sum(moves**2), "forces": -stiffness * moves}


@pytest.mark.parametrize(("repeat", "stiffness", "holds"), [(1, 3.6, True), (2, 7.0, False)])
def test_an_average_holds_the_terms_left_out_or_is_unbounded(repeat, stiffness, holds, tmp_path):
    sites, rng = bulk("Cu", cubic=True).repeat(repeat), np.random.default_rng(SEED)
    heat = units.kB * 500

    def exact_run(count):
        moves = rng.normal(0, np.sqrt(heat / 3), (count, len(sites), 3))
        return [Atoms(sites.numbers, sites.positions + own, cell=sites.cell) for own in moves]

    frames = [labelled(atoms, Springs(sites, stiffness)) for atoms in exact_run(24)]
    calc = UncertainCalculator(CalculatorPotential(Springs(sites, 3.0))).calibrate(frames)
    covered = []
    for run in range(9 if holds else 1):
        found = thermal_average(
            calc,
            exact_run(1000 if holds else 60),
            lambda atoms: np.mean(np.sum((atoms.positions - sites.positions) ** 2, axis=1)),
            temperature=500,
            oracle=lambda: Springs(sites, stiffness),
            labels=30,
            directory=tmp_path / f"audit-{run}",
        )
        error = abs(found.value - 3 * heat / stiffness)
        assert found.value > 0
        assert error < 2 * found.uncertainty
        assert found.uncertainty < 0.01 if holds else found.uncertainty == np.inf
        covered.append(error < found.uncertainty)
    assert np.mean(covered) >= 2 / 3  # any one run may miss a 90% bar
