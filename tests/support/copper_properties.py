"""Properties of copper as functions of a calculator, from ASE's own tools."""

from ase import units
from ase.build import bulk
from ase.optimize import BFGS
from scipy.optimize import brentq


def vacancy(calculator):
    crystal = bulk("Cu", a=3.59, cubic=True)
    atoms = crystal.repeat(2)[1:]
    atoms.calc = calculator
    BFGS(atoms, logfile=None).run(0.005)
    return atoms.get_potential_energy() - 31 / 4 * calculator.get_potential_energy(crystal)


def lattice_and_stiffness(calculator):
    a = brentq(lambda a: calculator.get_stress(bulk("Cu", a=a))[0], 3.4, 3.8, xtol=1e-6)
    low, high = (calculator.get_stress(bulk("Cu", a=a * own))[0] for own in (0.995, 1.005))
    return a, (high - low) / 0.03 / units.GPa
