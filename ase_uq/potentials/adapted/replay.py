"""Structures unlike the labels, on which a network is held to what it knew before tuning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
from ase import Atoms

from ase_uq.data.composition import energies_by_element
from ase_uq.structures import perturb
from ase_uq.structures.neighbors import find_pairs

RATTLE, STRAIN, GAP = (0.3, 0.8), 0.05, 8.0
"""The spread of the moves in Å, that of a change in length, and the width of a cleft in Å."""
CLOSEST = 0.9
"""No two atoms come closer than this share of the shortest distance in their source."""
MOST_STEPS, MELTING = 0.6, 0.25
"""The largest share of the steps, and the eV that an atom takes to melt, roughly."""


def replay_share(frames: Sequence[Atoms], energies: np.ndarray) -> float:
    """Return the share of the steps that should see a variation, given the labels' energies in eV.

    Labels that span more than the heat of melting show disorder themselves. To hold the network to
    its base there would only fight them.
    """
    numbers = [atoms.numbers for atoms in frames]
    zero = energies_by_element(numbers, energies)
    above = [
        (energy - zero[own].sum()) / len(own) for energy, own in zip(energies, numbers, strict=True)
    ]
    return MOST_STEPS / (1 + (np.ptp(np.quantile(above, [0.1, 0.9])) / MELTING) ** 2)


def variations(frames: Sequence[Atoms], rng: np.random.Generator) -> Iterator[Atoms]:
    """Yield copies without end: disordered and strained, cleaved, or with an atom taken out."""
    for change in cycle((_disordered, _cleaved, _disordered, _with_vacancy)):
        atoms = frames[int(rng.integers(len(frames)))].copy()
        atoms.constraints = []
        yield change(atoms, rng)


def _disordered(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    closest = CLOSEST * find_pairs(atoms, 4.0).distances().min(initial=4.0)
    if atoms.pbc.all():
        perturb.strain(atoms, rng, shear=STRAIN / 3, stretch=STRAIN / 2, largest_stretch=STRAIN)
    perturb.rattle_without_collisions(atoms, rng.uniform(*RATTLE), rng, closest=closest)
    return atoms


def _cleaved(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    if not atoms.pbc.all():
        return _disordered(atoms, rng)
    perturb.cleave(atoms, GAP, rng)
    return atoms


def _with_vacancy(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    if len(atoms) < 8 or not atoms.pbc.any():
        return _disordered(atoms, rng)
    perturb.make_vacancy(atoms, rng)
    return atoms
