"""The guard judges an error in the stress by the strain that it causes."""

import numpy as np
import pytest
from ase import units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.morse import MorsePotential
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from helpers import SEED, with_labels
from samples import rattled

from ase_uq import CalculatorPotential, Guard, InputError, UncertainCalculator
from ase_uq.dynamics import Thermostat, langevin
from ase_uq.guard import stiffness as module
from ase_uq.guard.stiffness import stiffness

LATTICE = {"Cu": 3.59, "Al": 3.99}
"""Å, by EMT. Their bulk moduli are 135 and 40 GPa."""


def crystal(symbol):
    return bulk(symbol, a=LATTICE[symbol], cubic=True)


def strained(symbol, rng):
    atoms = crystal(symbol)
    atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.025, (3, 3))), scale_atoms=True)
    return atoms


def off_by(symbol, gigapascals):
    """Return a crystal with EMT as its model, calibrated on labels with another pressure."""
    frames = [
        with_labels(
            atoms,
            energy=atoms.get_potential_energy(),
            forces=atoms.get_forces() + 0.01,
            stress=atoms.get_stress() + gigapascals * units.GPa * np.array([1, 1, 1, 0, 0, 0]),
        )
        for atoms in rattled(lambda rng: strained(symbol, rng), 40, 0, 0.1)
    ]
    atoms = crystal(symbol)
    atoms.rattle(0.04, seed=SEED)
    atoms.calc = UncertainCalculator(CalculatorPotential(EMT()), scale="constant").calibrate(frames)
    return atoms


def at_pressure(atoms):
    return Thermostat(30, pressure=0)(atoms, np.random.default_rng(SEED))


@pytest.mark.parametrize(
    "make",
    [
        at_pressure,
        lambda atoms: langevin(atoms, 100, pressure=0),
        lambda atoms: BFGS(FrechetCellFilter(atoms), logfile=None),
    ],
)
def test_copper_whose_stress_is_10_gpa_off_is_stopped_before_its_cell_moves(make):
    atoms = off_by("Cu", 10)
    outcome = Guard().run(make(atoms), 5)
    assert (outcome.stopped, outcome.step) == (True, 0)
    assert "tolerance of 1% on the strain" in outcome.reason
    assert "--strain-tolerance" in outcome.reason
    assert not Guard(tolerance=10, strain_tolerance=0.1).run(make(atoms), 2).stopped
    assert not Guard().run(Thermostat(30)(off_by("Cu", 10)), 2).stopped


def test_one_error_passes_in_a_stiff_crystal_and_stops_a_soft_one():
    assert not Guard().run(at_pressure(off_by("Cu", 1.5)), 3).stopped
    assert Guard().run(at_pressure(off_by("Al", 1.5)), 3).stopped


def test_a_strain_tolerance_holds_beside_a_limit_on_the_bars():
    atoms = off_by("Cu", 10)
    assert not Guard(max_novelty=1e9).run(at_pressure(atoms), 1).stopped
    assert Guard(max_novelty=1e9, strain_tolerance=0.01).run(at_pressure(atoms), 1).stopped
    with pytest.raises(InputError, match=r"1% is 0\.01"):
        Guard(strain_tolerance=1)


def test_the_stiffness_is_three_times_the_curvature_of_the_energy():
    volumes = crystal("Cu").cell.volume * np.array([0.98, 0.9925, 1.005])
    energies = [EMT().get_potential_energy(bulk("Cu", a=np.cbrt(v), cubic=True)) for v in volumes]
    modulus = 2 * np.polyfit(volumes, energies, 2)[0] * volumes[1] / units.GPa
    found = stiffness(CalculatorPotential(EMT()), crystal("Cu"))
    assert found == pytest.approx(3 * modulus, rel=0.02)


def test_a_layered_crystal_is_as_soft_as_its_gaps_and_a_slab_is_not():
    potential = CalculatorPotential(EMT())
    layers = fcc111("Cu", (1, 1, 1), a=3.45, vacuum=2.2, periodic=True)
    assert stiffness(potential, layers) < 10
    slab = fcc111("Cu", (1, 1, 1), a=3.45, vacuum=4, periodic=True)
    assert stiffness(potential, slab) > 50


def test_a_molecular_crystal_is_not_as_stiff_as_its_bonds():
    """These molecules have a stiff bond along each axis, and do not feel each other."""
    atoms = molecule("N2", cell=[3.3, 3.3, 3.3], pbc=True).repeat((3, 1, 1))
    atoms.positions[1::2] = atoms.positions[::2] + 1.1 * np.eye(3)
    bonds = MorsePotential(epsilon=10, r0=1.2, rho0=3, rcut1=1.3, rcut2=1.5)
    assert stiffness(CalculatorPotential(bonds), atoms) == module.SETTINGS.least_stiffness


def test_a_calm_run_measures_its_stiffness_seldom(monkeypatch):
    calls = []
    monkeypatch.setattr(module, "stiffness", lambda *a: calls.append(1) or stiffness(*a))
    assert not Guard().run(at_pressure(off_by("Cu", 0.5)), 30).stopped
    assert len(calls) == 1
