"""Structures that EMT labels. `ASE_UQ_TEST_SEED` gives other draws of them."""

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import SEED, labelled, with_labels


def rattled(build, count, seed, size):
    rng = np.random.default_rng(SEED + seed)
    frames = []
    for _ in range(count):
        atoms = build(rng)
        atoms.rattle(size * rng.uniform(0.3, 1), rng=rng)
        frames.append(labelled(atoms, EMT()))
    return frames


def strained_alloy(rng):
    atoms = bulk("Cu", a=3.65, cubic=True).repeat((2, 1, 1))
    atoms.symbols[rng.permutation(8)[: rng.integers(3)]] = "Ag"
    atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True)
    return atoms


def alloys(count, seed):
    return rattled(strained_alloy, count, seed, 0.15)


def off_by(frames, errors):
    """Return frames on which EMT errs by just so much: in eV an atom, and in eV/Å on each atom."""
    return [
        with_labels(
            atoms,
            energy=atoms.get_potential_energy() + error * len(atoms),
            forces=atoms.get_forces() + np.array([error, 0, 0]),
        )
        for atoms, error in zip(frames, np.broadcast_to(errors, len(frames)), strict=True)
    ]


def alloy_training():
    return alloys(150, 0)


def large(size=(3, 3, 3), a=3.8):
    atoms = bulk("Cu", a=a, cubic=True).repeat(size)
    atoms.rattle(0.06, seed=SEED)
    return atoms


def breathing_copper(count, seed, oracle, spread=0.015):
    """Cells of 8 atoms whose lattice constants vary by this share, with the oracle's labels."""

    def build(rng):
        return bulk("Cu", a=3.6 * (1 + spread * rng.uniform(-1, 1)), cubic=True).repeat((2, 1, 1))

    return [labelled(atoms, oracle()) for atoms in rattled(build, count, seed, 0.1)]
