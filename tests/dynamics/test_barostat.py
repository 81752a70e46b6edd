"""Constant pressure: the ensemble, the cell's shape, and what is refused."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixBondLengths, FixCartesian, FixCom, Hookean
from helpers import SEED

from ase_uq import InputError
from ase_uq.dynamics import DynamicsState, Thermostat, barostat, langevin
from ase_uq.dynamics.barostat import CellState
from ase_uq.dynamics.flow import Pattern

KINDS = ["bussi", "langevin"]


class Elastic(Calculator):
    """Free atoms in a cell whose logarithmic strain ε costs V₀ (K (tr ε)² / 2 + G |dev ε|²)."""

    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, atoms, bulk_modulus, shear_modulus):
        super().__init__()
        self.cell = atoms.cell.copy()
        self.bulk_modulus = bulk_modulus * units.GPa
        self.shear_modulus = shear_modulus * units.GPa

    def strain(self, atoms):
        deformation = np.linalg.solve(self.cell.array, atoms.cell.array)
        squares, axes = np.linalg.eigh(deformation.T @ deformation)
        return axes * np.log(squares) / 2 @ axes.T

    def get_property(self, name, atoms=None, allow_calculation=True):
        if name != "stress":
            return np.zeros((len(atoms), 3)) if name == "forces" else 0.0
        strain = self.strain(atoms)
        swelling = np.trace(strain) * np.eye(3)
        stress = self.bulk_modulus * swelling + 2 * self.shear_modulus * (strain - swelling / 3)
        return stress * self.cell.volume / atoms.cell.volume


def elastic(bulk_modulus, shear_modulus):
    atoms = bulk("Cu", cubic=True)
    atoms.calc = Elastic(atoms, bulk_modulus, shear_modulus)
    return atoms


def made(atoms, *arguments, **options):
    atoms.calc = atoms.calc or EMT()
    return Thermostat(*arguments, **options)(atoms, np.random.default_rng(SEED))


def distortion(atoms, start):
    """Return the greatest stretch over the least, less one."""
    stretches = np.linalg.svd(np.linalg.solve(start.cell.array, atoms.cell.array))[1]
    return stretches[0] / stretches[-1] - 1


def mean_stress(dynamics, steps):
    """Return it (6,) in GPa, with the kinetic part."""
    atoms = dynamics.atoms
    stresses = [atoms.get_stress(include_ideal_gas=True) for _ in dynamics.irun(steps)]
    return np.mean(stresses, axis=0) / units.GPa


def disordered(size=2):
    """Return copper at a liquid's density, on random places that keep 2 Å apart."""
    rng = np.random.default_rng(SEED)
    atoms = Atoms(cell=[3.8 * size] * 3, pbc=True)
    while len(atoms) < 4 * size**3:
        atoms.append("Cu")
        atoms.positions[-1] = rng.random(3) @ atoms.cell
        if len(atoms) > 1 and atoms.get_distances(-1, range(len(atoms) - 1), mic=True).min() < 1.9:
            atoms.pop()
    return atoms


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cell_shape", ["free", "fixed"])
def test_the_cell_has_its_exact_distribution(kind, cell_shape, monkeypatch):
    """In ln V, the weight is a Gaussian times V^(N + 1). Each shear strain is a Gaussian."""
    quick = barostat.BarostatSettings(usual_stiffness=0.5, damping_time=100)
    monkeypatch.setattr(barostat, "SETTINGS", quick)
    atoms = elastic(4, 8)
    dynamics = made(atoms, 900, 5, 0.1, pressure=0, kind=kind, cell_shape=cell_shape)
    strains = np.array([atoms.calc.strain(atoms) for _ in dynamics.irun(5000)])[100:]
    thermal = units.kB * 900 / atoms.calc.cell.volume
    swelling = np.trace(strains, axis1=1, axis2=2)
    variance = thermal / atoms.calc.bulk_modulus
    assert swelling.mean() == pytest.approx((len(atoms) + 1) * variance, rel=0.12)
    assert swelling.var() == pytest.approx(variance, rel=0.25)
    shears = np.square(strains).sum(axis=(1, 2)) - swelling**2 / 3
    expected = 5 * thermal / (2 * atoms.calc.shear_modulus) if cell_shape == "free" else 0
    assert shears.mean() == pytest.approx(expected, rel=0.2, abs=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("modulus", "pressure"), [(3, 1), (3000, 0), (400, 300)])
def test_soft_and_stiff_matter_reach_their_pressure_and_never_turn(kind, modulus, pressure):
    atoms = elastic(modulus, modulus).repeat(3)
    atoms.calc = Elastic(atoms, modulus, modulus)
    start = atoms.copy()
    dynamics = made(atoms, 30, 10, pressure=pressure, kind=kind, cell_shape="free")
    least = min(atoms.cell.volume for _ in dynamics.irun(300))
    stress = mean_stress(dynamics, 400)
    np.testing.assert_allclose(stress, [-pressure] * 3 + [0] * 3, atol=0.15 + 0.002 * pressure)
    assert least > 0.8 * atoms.cell.volume
    deformation = np.linalg.solve(start.cell.array, atoms.cell.array)
    np.testing.assert_allclose(deformation, deformation.T, atol=1e-12)


def test_hcp_copper_ends_with_no_mean_stress(cases):
    atoms = ase.io.read(cases / "hcp-short-c.extxyz")
    dynamics = made(atoms, 300, 8, pressure=0)
    dynamics.run(100)
    ratios = []
    dynamics.attach(lambda: ratios.append(3 * atoms.cell[2, 2] / atoms.cell.lengths()[:2].mean()))
    assert abs(mean_stress(dynamics, 600)).max() < 0.3
    assert np.mean(ratios) == pytest.approx(1.632, abs=0.012)


@pytest.mark.parametrize("make", [langevin, lambda atoms, *a, **k: Thermostat(*a, **k)(atoms)])
@pytest.mark.parametrize(
    ("build", "cell_shape", "changes"),
    [
        (lambda: bulk("Cu", cubic=True), None, True),
        (lambda: bulk("Cu", cubic=True), "fixed", False),
        (disordered, None, False),
        (disordered, "free", True),
    ],
)
def test_a_crystal_changes_shape_and_a_liquid_does_not(make, build, cell_shape, changes):
    atoms = build()
    atoms.calc = EMT()
    make(atoms, 2000, pressure=0, cell_shape=cell_shape).run(10)
    assert atoms.cell.volume != pytest.approx(build().cell.volume)
    assert (distortion(atoms, build()) > 1e-9) == changes


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_melt_gets_its_shape_back_and_its_glass_relaxes():
    atoms = bulk("Cu", cubic=True).repeat(2)
    atoms.symbols[np.random.default_rng(SEED).permutation(32)[:14]] = "Ag"
    start = atoms.copy()
    dynamics = made(atoms, 2200, 8, pressure=0)
    distortions = [distortion(atoms, start) for _ in dynamics.irun(900)]
    assert max(distortions) < 1.2
    assert distortions[-1] < 0.05
    atoms.set_cell(atoms.cell @ np.diag([1.03, 1, 0.97]), scale_atoms=True)
    dynamics.set_temperature(100)
    assert any(dynamics.state.pattern.is_solid for _ in dynamics.irun(5000))
    dynamics.run(200)
    assert abs(mean_stress(dynamics, 400)).max() < 0.3


def benzene():
    atoms = molecule("C6H6", cell=[7.2, 7.2, 3.8], pbc=True)
    atoms.rotate(20, "x")
    return atoms.repeat((2, 2, 3))


def alloy():
    atoms = bulk("Cu", cubic=True).repeat(3)
    atoms.symbols[np.random.default_rng(SEED).permutation(108)[:50]] = "Au"
    return atoms


def skewed():
    atoms = bulk("Si").repeat(2)
    atoms.set_cell([[1, 0, 0], [3, 1, 0], [2, -4, 1]] @ atoms.cell.array)
    return atoms


@pytest.mark.parametrize(
    "build", [benzene, alloy, skewed, lambda: bulk("AlN", "wurtzite", a=3.1, c=5).repeat(2)]
)
def test_warm_crystals_are_solid_from_the_start(build):
    atoms = build()
    atoms.rattle(0.1, seed=SEED)
    assert Pattern.at_the_start(atoms).is_solid


def later(pattern, atoms, picoseconds, move):
    """Yield the pattern every 50 fs, while ``move`` gives the next positions."""
    for _ in range(20 * picoseconds):
        atoms.positions = move()
        pattern = pattern.after(50, atoms)
        yield pattern


@pytest.mark.parametrize(("diffusion", "most_solid"), [(0.3, 0), (0.01, 0.25)])
def test_a_glass_is_a_solid_and_a_viscous_liquid_is_not(diffusion, most_solid):
    """The diffusion constant is in Å²/ps. The glass also drifts as a whole."""
    rng = np.random.default_rng(SEED)
    atoms = disordered(3)
    sites = atoms.get_positions()

    def vibrate():
        sites[:] += 0.05
        return sites + rng.normal(0, 0.1, sites.shape)

    def diffuse():
        return atoms.positions + rng.normal(0, np.sqrt(0.1 * diffusion), sites.shape)

    glass = list(later(Pattern.at_the_start(atoms), atoms, 5, vibrate))
    assert not glass[0].is_solid
    assert all(pattern.is_solid for pattern in glass[45:])
    liquid = list(later(glass[-1], atoms, 60, diffuse))[600:]
    assert np.mean([pattern.is_solid for pattern in liquid]) <= most_solid


def test_a_lattice_stays_solid_while_ions_wander_through_it():
    rng = np.random.default_rng(SEED)
    atoms = bulk("CaF2", "fluorite", a=5.5, cubic=True).repeat(2)
    is_mobile = (atoms.symbols == "F")[:, None]
    sites = atoms.get_positions()

    def hop():
        sites[atoms.symbols == "F"] = rng.permutation(sites[atoms.symbols == "F"])
        return sites + rng.normal(0, np.where(is_mobile, 0.4, 0.15), sites.shape)

    assert all(pattern.is_solid for pattern in later(Pattern.at_the_start(atoms), atoms, 2, hop))


def test_a_slab_relaxes_in_its_plane_and_keeps_its_vacuum():
    slab = fcc111("Cu", (2, 2, 3), a=3.75, vacuum=6, periodic=True)
    slab.rotate(30, "x", rotate_cell=True)
    start = slab.copy()
    dynamics = made(slab, 100, 8, pressure=0)
    areas = [slab.cell.area(2) for _ in dynamics.irun(100)]
    np.testing.assert_allclose(slab.cell[2], start.cell[2], atol=1e-9)
    assert np.mean(areas) < 0.94 * start.cell.area(2)
    with pytest.raises(InputError, match="depend on its width"):
        made(start, 100, pressure=1)
    with pytest.raises(InputError, match="no axis can relax"):
        made(molecule("H2O", vacuum=5, pbc=True), 100, pressure=0)


def test_a_gas_is_no_vacuum():
    gas = bulk("Cu", a=20, cubic=True).repeat(2)
    made(gas, 300, pressure=0.1).run(20)
    assert gas.cell.volume < 0.999 * 40**3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "constraint",
    [FixAtoms([0]), FixBondLengths([(0, 1)]), FixCartesian(0), FixCom(), Hookean(0, 1, 5, 3)],
)
def test_constraints_are_refused(kind, constraint):
    atoms = bulk("Cu", cubic=True)
    atoms.set_constraint(constraint)
    with pytest.raises(InputError, match=f"{type(constraint).__name__} cannot hold"):
        made(atoms, 300, pressure=0, kind=kind)


@pytest.mark.parametrize("options", [{"cell_shape": "free"}, {"cell_shape": "any", "pressure": 0}])
def test_a_cell_shape_that_makes_no_sense_is_refused(options):
    with pytest.raises(InputError, match="cell shape"):
        Thermostat(300, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_dynamics_go_on_from_their_state_as_if_unbroken(kind):
    thermostat = Thermostat(600, 10, pressure=1, kind=kind)
    atoms = bulk("Cu", cubic=True)
    atoms.calc = EMT()
    unbroken = thermostat(atoms, np.random.default_rng(SEED))
    unbroken.run(7)
    resumed = atoms.copy()
    resumed.calc = EMT()
    stored = CellState.fromdict(json.loads(json.dumps(unbroken.state.todict())))
    second = thermostat(resumed, np.random.default_rng(1), DynamicsState(7, stored))
    unbroken.rng = np.random.default_rng(1)
    unbroken.run(10)
    second.run(10)
    np.testing.assert_allclose(resumed.cell, atoms.cell, atol=1e-9)
    np.testing.assert_allclose(resumed.positions, atoms.positions, atol=1e-9)
