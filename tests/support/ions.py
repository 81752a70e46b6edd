"""Made-up references with a long range or with several states, written from their formulas."""

from itertools import product

import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator, all_changes
from ase.neighborlist import neighbor_list
from helpers import SEED, labelled, with_labels
from scipy.special import erfc

COULOMB = units.Hartree * units.Bohr
STATES = [{"charge": 0}, {"charge": 1, "multiplicity": 2}, {"charge": 0, "multiplicity": 3}]


def point_charges(atoms, charges):
    """Return the energy and the forces of a neutral periodic cell, by the textbook Ewald sum."""
    alpha = 0.45
    i, j, r, d = neighbor_list("ijdD", atoms, 9.0)
    pairs = COULOMB * charges[i] * charges[j]
    energy = (pairs * erfc(alpha * r) / r).sum() / 2
    energy -= COULOMB * alpha / np.sqrt(np.pi) * charges @ charges
    slopes = -erfc(alpha * r) / r**2 - 2 * alpha / np.sqrt(np.pi) * np.exp(-((alpha * r) ** 2)) / r
    forces = np.zeros((len(atoms), 3))
    np.add.at(forces, i, (pairs * slopes / r)[:, None] * d)
    ranges = [range(-n, n + 1) for n in (0.6 * atoms.cell.lengths()).astype(int) + 1]
    waves = 2 * np.pi * np.array([n for n in product(*ranges) if any(n)]) @ atoms.cell.reciprocal()
    squares = (waves**2).sum(axis=1)
    weights = 2 * np.pi * COULOMB / atoms.cell.volume * np.exp(-squares / (4 * alpha**2)) / squares
    phases = np.exp(1j * atoms.positions @ waves.T)
    factors = charges @ phases
    forces += 2 * charges[:, None] * ((phases * factors.conj()).imag * weights) @ waves
    return energy + weights @ abs(factors) ** 2, forces


def salt_label(atoms, screening=1.0):
    """Label NaCl by a Born-Mayer repulsion and a share of the energy of unit charges."""
    energy, forces = point_charges(atoms, np.where(atoms.numbers == 11, 1.0, -1.0))
    i, r, d = neighbor_list("idD", atoms, 5.5)
    repulsion = 1200 * np.exp(-r / 0.32)
    forces *= screening
    np.add.at(forces, i, -(repulsion / 0.32 / r)[:, None] * d)
    return with_labels(atoms, energy=screening * energy + repulsion.sum() / 2, forces=forces)


def salts(count, seed, screening=1.0):
    """Long cells of NaCl whose ions are moved against each other in waves, which polarise them."""
    rng = np.random.default_rng(SEED + seed)
    frames = []
    for _ in range(count):
        atoms = bulk("NaCl", "rocksalt", a=5.6, cubic=True).repeat((4, 1, 1))
        wave = np.sin(2 * np.pi * (atoms.get_scaled_positions()[:, 0] + rng.random()))
        atoms.positions[:, 0] += rng.normal(0, 0.1) * wave * np.where(atoms.numbers == 11, 1, -1)
        atoms.rattle(0.1, rng=rng)
        frames.append(salt_label(atoms, screening))
    return frames


def ion_pairs(distances):
    """Na⁺ and Cl⁻ at these distances, with a Born-Mayer repulsion."""
    frames = []
    for r in distances:
        repulsion = 1200 * np.exp(-r / 0.32)
        slope = COULOMB / r**2 - repulsion / 0.32
        atoms = Atoms("NaCl", [(0, 0, 0), (r, 0, 0)])
        forces = [(slope, 0, 0), (-slope, 0, 0)]
        frames.append(with_labels(atoms, energy=repulsion - COULOMB / r, forces=np.array(forces)))
    return frames


class Springs(Calculator):
    """Springs between all atoms of water, whose lengths and energy depend on charge and spin."""

    implemented_properties = ("energy", "forces")
    sets_charge_and_spin = True

    def __init__(self, stiffness=8.0, ionisation=12.0):
        super().__init__()
        self.parameters.update(stiffness=stiffness, ionisation=ionisation)

    def check_state(self, atoms, tol=1e-15):
        return all_changes

    def calculate(self, atoms=None, properties=None, system_changes=all_changes):
        super().calculate(atoms, properties, system_changes)
        charge = atoms.info.get("charge", 0)
        is_triplet = atoms.info.get("multiplicity") == 3
        rest = molecule("H2O").get_all_distances() * (1 + 0.08 * charge - 0.05 * is_triplet)
        vectors = atoms.positions[None] - atoms.positions[:, None]
        lengths = np.linalg.norm(vectors, axis=2)
        pulls = self.parameters.stiffness * (lengths - rest)
        energy = (pulls * (lengths - rest)).sum() / 4
        self.results = {
            "energy": energy + self.parameters.ionisation * charge + 7.0 * is_triplet,
            "forces": np.einsum("ij,ijx->ix", pulls / (lengths + np.eye(3)), vectors),
        }


def waters(count, seed, states=STATES):
    """Rattled water. Each of the ``count`` geometries is labelled in all the states."""
    rng = np.random.default_rng(SEED + seed)
    frames = []
    for _ in range(count):
        atoms = molecule("H2O")
        atoms.rattle(0.05, rng=rng)
        for state in states:
            atoms.info = dict(state)
            frames.append(labelled(atoms, Springs()))
    return frames
