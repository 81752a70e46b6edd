"""A thermal average claims no more than its run and its labels show."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import Calculator
from helpers import SEED, labelled

from ase_uq import CalculatorPotential, InputError, UncertainCalculator, thermal_average
from ase_uq.dynamics import langevin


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
        moves = atoms.positions - self.sites
        stiffness = self.parameters.stiffness
        self.results = {"energy": stiffness / 2 * np.sum(moves**2), "forces": -stiffness * moves}


@pytest.mark.parametrize(("repeat", "stiffness", "holds"), [(1, 3.6, True), (2, 7.0, False)])
def test_an_average_holds_the_terms_left_out_or_is_unbounded(repeat, stiffness, holds, tmp_path):
    sites = bulk("Cu", cubic=True).repeat(repeat)
    rng = np.random.default_rng(SEED)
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
