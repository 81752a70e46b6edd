"""Random questions for `learn_property`, each written as a user would write it for DFT."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from ase.build import add_adsorbate, bulk, fcc100, fcc111, molecule
from ase.calculators.emt import EMT
from ase.cluster import Octahedron
from ase.constraints import FixAtoms
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.stress import voigt_6_to_full_3x3_strain
from ase.vibrations import Vibrations
from systems import xtb

METALS = ("Cu", "Ag", "Au", "Ni", "Pd", "Pt", "Al")
SMALL_MOLECULES = ("H2O", "NH3", "H2CO", "CH4", "SH2", "PH3", "CH3Cl", "HCOOH", "C2H4", "H2O2")
TORSIONS = {
    "CH3CH2OH": (0, 1, 2, 3),
    "HCOOH": (2, 1, 0, 3),
    "trans-butane": (0, 1, 2, 3),
    "butadiene": (0, 1, 2, 3),
    "H2O2": (2, 0, 1, 3),
}
FMAX = 0.003
"""eV/Å. A looser relaxation would leave the true answer itself open by more than a tolerance."""


class Question(NamedTuple):
    title: str
    function: Callable[[Any], Any]
    tolerance: float
    reference: Callable[[], Any]
    start: Atoms
    """What an earlier relaxation in a used folder began with."""


def relaxed(atoms: Atoms, calculator: Any, cell: bool = False) -> Atoms:
    atoms = atoms.copy()
    atoms.calc = calculator
    BFGS(FrechetCellFilter(atoms) if cell else atoms, logfile=None).run(FMAX, 300)
    return atoms


def frequencies(atoms: Atoms, calculator: Any) -> np.ndarray:
    """Return those of the vibrations in cm⁻¹."""
    atoms = atoms.copy()
    atoms.calc = calculator
    with tempfile.TemporaryDirectory() as folder:
        vibrations = Vibrations(atoms, name=folder)
        vibrations.run()
        return vibrations.get_frequencies().real[6:]


def turned(atoms: Atoms, axis: tuple[int, ...], angle: float) -> Atoms:
    bonded = atoms.get_all_distances() < 1.65
    bonded[axis[1], axis[2]] = bonded[axis[2], axis[1]] = False
    copy = atoms.copy()
    copy.rotate_dihedral(*axis, angle, mask=np.linalg.matrix_power(bonded, 8)[axis[2]])
    return copy


def alloy(rng: np.random.Generator) -> Atoms:
    """Return a metal, or an ordered alloy of the L1₀ or L1₂ type, in a rough cubic cell."""
    host, guest = rng.choice(METALS[:6], 2, replace=False)
    count = rng.integers(3)
    lengths = [bulk(metal, cubic=True).cell[0, 0] for metal in (host, guest)]
    atoms = bulk(host, a=np.interp(count, (0, 4), lengths), cubic=True)
    atoms.symbols[[0, 3][:count]] = guest
    return atoms


def hessian_of_a_molecule(rng: np.random.Generator) -> Question:
    start = molecule(rng.choice(SMALL_MOLECULES))
    minimum = relaxed(start, xtb())
    name = start.get_chemical_formula()
    if rng.random() < 0.6:
        function = partial(frequencies, minimum)
        return Question(f"frequencies of {name}", function, rng.choice([5, 10, 20]), xtb, start)

    def zero_point_energy(calculator: Any) -> float:
        return frequencies(relaxed(start, calculator), calculator).sum() * units.invcm / 2

    return Question(f"zero-point energy of {name}", zero_point_energy, 0.002, xtb, start)


def hessian_of_a_cluster(rng: np.random.Generator) -> Question:
    start = Atoms(Octahedron(rng.choice(METALS), 2))
    start.symbols[rng.integers(6)] = rng.choice(METALS)
    function = partial(frequencies, relaxed(start, EMT()))
    return Question(f"frequencies of {start.get_chemical_formula()}", function, 3.0, EMT, start)


def elastic_constants(rng: np.random.Generator) -> Question:
    start = alloy(rng)
    crystal = relaxed(start, EMT(), cell=True)
    size = rng.choice([0.003, 0.01])

    def diagonal(calculator: Any) -> np.ndarray:
        stresses = []
        for strain in size * np.vstack([np.eye(6), -np.eye(6)]):
            atoms = crystal.copy()
            atoms.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True)
            stresses.append(calculator.get_stress(atoms))
        return np.diag(np.subtract(stresses[:6], stresses[6:])) / (2 * size * units.GPa)

    return Question(f"stiffness of {start.get_chemical_formula()}", diagonal, 3.0, EMT, start)


def force_constants(rng: np.random.Generator) -> Question:
    start = alloy(rng).repeat((2, 1, 1))
    start.rattle(0.02, rng=rng)

    def on_site(calculator: Any) -> np.ndarray:
        constants = []
        for atom, axis in np.ndindex(3, 3):
            forces = []
            for step in (-0.01, 0.01):
                atoms = start.copy()
                atoms.positions[atom, axis] += step
                forces.append(calculator.get_forces(atoms)[atom, axis])
            constants.append((forces[0] - forces[1]) / 0.02)
        return np.array(constants)

    return Question(f"force constants of {start.get_chemical_formula()}", on_site, 0.2, EMT, start)


def equation_of_state(rng: np.random.Generator) -> Question:
    start = alloy(rng)
    crystal = relaxed(start, EMT(), cell=True)
    scales = np.linspace(0.97, 1.03, rng.integers(7, 16))

    def bulk_modulus(calculator: Any) -> float:
        points = []
        for scale in scales:
            atoms = crystal.copy()
            atoms.set_cell(scale * crystal.cell, scale_atoms=True)
            points.append((atoms.get_volume(), calculator.get_potential_energy(atoms)))
        volumes, energies = np.transpose(points)
        curve = np.polynomial.Polynomial.fit(volumes, energies, 3)
        return crystal.get_volume() * curve.deriv(2)(crystal.get_volume()) / units.GPa

    return Question(f"modulus of {start.get_chemical_formula()}", bulk_modulus, 2.0, EMT, start)


def torsion_scan(rng: np.random.Generator) -> Question:
    name = rng.choice(list(TORSIONS))
    start = molecule(name)
    angles = np.linspace(0, 180, rng.integers(7, 20))
    frames = [turned(start, TORSIONS[name], angle) for angle in angles]

    def profile(calculator: Any) -> np.ndarray:
        energies = np.array([calculator.get_potential_energy(atoms) for atoms in frames])
        return energies - energies[0]

    return Question(f"torsion of {name}", profile, rng.choice([0.005, 0.02]), xtb, start)


def lattice(rng: np.random.Generator) -> Question:
    start = alloy(rng)
    start.set_cell(start.cell * [1, 1, rng.uniform(0.95, 1.0)] * rng.uniform(0.97, 1.03), True)

    def lengths(calculator: Any) -> np.ndarray:
        return relaxed(start, calculator, cell=True).cell.lengths()

    return Question(f"lattice of {start.get_chemical_formula()}", lengths, 0.003, EMT, start)


def point_defect(rng: np.random.Generator) -> Question:
    host, guest = rng.choice(METALS, 2, replace=False)
    crystal = relaxed(bulk(host, cubic=True), EMT(), cell=True).repeat(2)
    start = crystal[1:] if rng.random() < 0.5 else crystal.copy()
    start.symbols[0] = guest

    def formation(calculator: Any) -> float:
        perfect = calculator.get_potential_energy(crystal) * len(start) / len(crystal)
        return relaxed(start, calculator).get_potential_energy() - perfect

    return Question(f"defect {start.get_chemical_formula()}", formation, 0.02, EMT, start)


def adsorption(rng: np.random.Generator) -> Question:
    build, site = [(fcc111, "fcc"), (fcc100, "hollow")][rng.integers(2)]
    slab = build(rng.choice(METALS[:6]), (2, 2, 3), vacuum=6, periodic=True)
    slab.constraints = [FixAtoms(range(4))]
    start = slab.copy()
    add_adsorbate(start, rng.choice(METALS), 2.0, site)

    def binding(calculator: Any) -> float:
        both = [relaxed(atoms, calculator).get_potential_energy() for atoms in (start, slab)]
        return both[0] - both[1]

    return Question(f"adatom {start.get_chemical_formula()}", binding, 0.02, EMT, start)


def conformer(rng: np.random.Generator) -> Question:
    name, angle = [("CH3CH2OH", 115), ("HCOOH", 170), ("trans-butane", 115)][rng.integers(3)]
    start = molecule(name)
    other = turned(start, TORSIONS[name], angle + rng.uniform(-5, 5))

    def difference(calculator: Any) -> float:
        both = [relaxed(atoms, calculator).get_potential_energy() for atoms in (other, start)]
        return both[0] - both[1]

    return Question(f"conformers of {name}", difference, 0.005, xtb, start)


def bond_lengths(rng: np.random.Generator) -> Question:
    start = molecule(rng.choice(SMALL_MOLECULES))
    start.rattle(0.04, rng=rng)
    bonded = np.triu(start.get_all_distances() < 1.9, 1)

    def lengths(calculator: Any) -> np.ndarray:
        return relaxed(start, calculator).get_all_distances()[bonded]

    return Question(f"bonds of {start.get_chemical_formula()}", lengths, 0.003, xtb, start)


KINDS = {
    "Hessians": (hessian_of_a_molecule, hessian_of_a_molecule, hessian_of_a_cluster),
    "finite differences": (elastic_constants, force_constants),
    "scans": (equation_of_state, torsion_scan),
    "relaxations": (lattice, point_defect, adsorption, conformer, bond_lengths),
}
