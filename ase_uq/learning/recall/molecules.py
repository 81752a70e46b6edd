"""Guesses at the molecules in a model's training data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from ase import Atoms
from ase.collections import g2
from ase.data import covalent_radii

from ase_uq.errors import InputError
from ase_uq.learning.recall.settings import RECALL
from ase_uq.structures.cutting.units import units_of

VALENCES = {1: 1, 5: 3, 6: 4, 7: 3, 8: 2, 9: 1, 14: 4, 15: 3, 16: 2, 17: 1, 35: 1, 53: 1}
"""The usual number of bonds, by atomic number."""
TETRAHEDRAL = -1 / 3
"""The cosine of the angle between two bonds."""


def molecules_in(structures: Sequence[Atoms]) -> Iterator[Atoms]:
    """Yield one lone molecule of each formula that the structures hold."""
    found = {}
    for atoms in structures:
        with suppress(InputError):
            owners, positions, _ = units_of(atoms, RECALL.atoms)
            for owner in np.flatnonzero(np.bincount(owners) > 1):
                molecule = Atoms(atoms.numbers[owners == owner], positions[owners == owner])
                found[molecule.get_chemical_formula()] = molecule
    yield from found.values()


def isomers(numbers: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[Atoms]:
    """Yield those of a formula in ASE's collection, and up to ``count`` random open chains."""
    for molecule in g2:
        if sorted(molecule.numbers) == sorted(numbers):
            yield Atoms(molecule.numbers, molecule.positions)
    if len(numbers) <= RECALL.atoms and VALENCES.keys() >= set(numbers.tolist()):
        yield from filter(None, (_grown(numbers, rng) for _ in range(count)))


def _grown(numbers: np.ndarray, rng: np.random.Generator) -> Atoms | None:
    """Bond each atom to a random earlier one with a bond to spare. Ends, as hydrogen, come last."""
    order = sorted(rng.permutation(numbers).tolist(), key=lambda number: VALENCES[number] == 1)
    spare = np.array([VALENCES[number] for number in order])
    positions = np.zeros((len(order), 3))
    bonds: list[list[np.ndarray]] = [[] for _ in order]
    for atom in range(1, len(order)):
        if not spare[:atom].any():
            return None
        partner = rng.choice(atom, p=spare[:atom] / spare[:atom].sum())
        ways = rng.normal(size=(RECALL.directions, 3))
        ways /= np.linalg.norm(ways, axis=1, keepdims=True)
        length = covalent_radii[[order[atom], order[partner]]].sum()
        places = positions[partner] + length * ways
        bending = sum((ways @ bond - TETRAHEDRAL) ** 2 for bond in bonds[partner])
        gaps = np.linalg.norm(places[:, None] - positions[:atom], axis=2)
        best = np.argmin(bending + (gaps**-6).sum(axis=1))
        positions[atom] = places[best]
        bonds[partner].append(ways[best])
        bonds[atom].append(-ways[best])
        spare[[atom, partner]] -= 1
    return Atoms(order, positions)
