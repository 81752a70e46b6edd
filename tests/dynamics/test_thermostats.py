"""The dynamics of the commands: what they sample, and what they leave alone."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator
from ase.constraints import FixAtoms, FixBondLengths
from helpers import SEED

from ase_uq import InputError
from ase_uq.dynamics import Thermostat, langevin


class Pushed(Calculator):
    """Free atoms, with the same force on each."""

    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, force=0.0):
        super().__init__()
        self.force = force

    def get_property(self, name, atoms=None, allow_calculation=True):
        forces = np.full((len(atoms), 3), self.force)
        return {"forces": forces, "stress": np.zeros(6)}.get(name, 0.0)


def gas():
    atoms = bulk("Ar", a=6.0, cubic=True).repeat(2)
    atoms.calc = Pushed()
    return atoms


def made(thermostat, atoms):
    return thermostat(atoms, np.random.default_rng(SEED))


@pytest.mark.parametrize("pressure", [None, 0.02])
def test_the_default_deflects_no_atom_and_langevin_does(pressure):
    def memory(make):
        dynamics = make(atoms := gas())
        before = atoms.get_momenta().ravel()
        dynamics.run(300)
        return np.corrcoef(before, atoms.get_momenta().ravel())[0, 1]

    unsheared = {"pressure": pressure, "cell_shape": "fixed"} if pressure else {}
    assert memory(Thermostat(300, **unsheared)) == pytest.approx(1)
    assert memory(Thermostat(300, pressure=pressure)) > 0.98
    assert memory(Thermostat(300, pressure=pressure, kind="langevin")) < 0.5
    assert memory(lambda atoms: langevin(atoms, 300, pressure=pressure)) < 0.5


def test_the_kinetic_energy_is_canonical():
    dynamics = made(Thermostat(300, friction=1.0), atoms := gas())
    kinetic = np.array([atoms.get_kinetic_energy() for _ in dynamics.irun(3000)]) / units.kB / 300
    assert kinetic.mean() == pytest.approx((3 * 32 - 3) / 2, rel=0.015)
    assert kinetic.var() == pytest.approx((3 * 32 - 3) / 2, rel=0.15)


@pytest.mark.parametrize("boxed", [False, True])
def test_each_motion_of_a_small_molecule_gets_its_share(boxed):
    """With no forces, nothing but the thermostat can spread the energy of one motion."""
    atoms = molecule("H2O", vacuum=5, pbc=boxed)
    atoms.calc = Pushed()
    atoms.set_momenta([[0, 0, 0], [0.3, 0, 0], [-0.3, 0, 0]])
    dynamics = made(Thermostat(300, friction=1.0), atoms)
    squares = np.mean([atoms.get_momenta() ** 2 for _ in dynamics.irun(3000)], axis=0)
    masses = atoms.get_masses()[:, None]
    np.testing.assert_allclose(
        squares / (masses * (1 - masses / masses.sum())), units.kB * 300, 0.2
    )


@pytest.mark.parametrize("kind", [None, "nve"])
@pytest.mark.parametrize("build", [gas, lambda: molecule("CH4")])
@pytest.mark.parametrize("constraints", [[], [FixBondLengths([(0, 1)])]])
def test_the_centre_of_mass_rests(kind, build, constraints):
    atoms = build()
    atoms.calc = Pushed(0.01)
    centre = atoms.get_center_of_mass()
    atoms.set_velocities(np.full((len(atoms), 3), 0.02))
    atoms.constraints = [own.copy() for own in constraints]
    made(Thermostat(300, kind=kind), atoms).run(30)
    np.testing.assert_allclose(atoms.get_center_of_mass(), centre, atol=1e-9)
    assert atoms.get_temperature() > 10


def test_fixed_atoms_stay_and_a_lone_atom_moves():
    atoms = gas()
    atoms.set_constraint(FixAtoms(range(31)))
    made(Thermostat(300), atoms).run(20)
    assert (atoms.positions != gas().positions).any(axis=1).tolist() == [False] * 31 + [True]
    made(Thermostat(300), lone := Atoms("Ar", calculator=Pushed())).run(20)
    assert 0 < lone.get_temperature() < np.inf


def test_nve_keeps_the_energy(copper):
    energies = [
        copper.get_total_energy() for _ in made(Thermostat(300, kind="nve"), copper).irun(99)
    ]
    assert np.ptp(energies) < 2e-3


@pytest.mark.parametrize(
    "options",
    [{"kind": "berendsen"}, {"friction": 0}, {"kind": "nve", "pressure": 0}],
)
def test_dynamics_that_make_no_sense_are_refused(options):
    with pytest.raises(InputError):
        Thermostat(300, **options)


def test_pressure_and_a_ramp(copper):
    dynamics = Thermostat(100, 5, 0.1, pressure=8, final_temperature=900, ramp_steps=300)(copper)
    rows = [
        (copper.get_temperature(), -copper.get_stress(include_ideal_gas=True)[:3].mean())
        for _ in dynamics.irun(900)
    ]
    kelvin, pressure = np.transpose(rows)
    assert kelvin[:50].mean() < 300
    assert kelvin[300:].mean() == pytest.approx(900, rel=0.15)
    assert pressure[300:].mean() / units.GPa == pytest.approx(8, abs=1)
