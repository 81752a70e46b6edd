"""Guesses at the molecules in a model's training data, when only their formulas are known.

They are taken from the structures of the present run, from ASE's G2 collection, and from random
open chains. ``guesses.py`` passes them to the search for structures that stand in for those data.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from ase import Atoms
from ase.collections import g2
from ase.data import covalent_radii

from ase_uq.errors import InputError
from ase_uq.learning.recall.settings import RecallSettings
from ase_uq.structures.cutting.units import units_of

VALENCES = {1: 1, 5: 3, 6: 4, 7: 3, 8: 2, 9: 1, 14: 4, 15: 3, 16: 2, 17: 1, 35: 1, 53: 1}
"""The usual number of bonds, by atomic number."""
TETRAHEDRAL_COSINE = -1 / 3
"""The cosine of the tetrahedral angle, which is taken for the angle between any two bonds."""


def molecules_in(structures: Sequence[Atoms], settings: RecallSettings) -> Iterator[Atoms]:
    """Yield one isolated molecule of each formula that the structures hold."""
    by_formula = {}
    for atoms in structures:
        with suppress(InputError):
            # A unit is a molecule, an ion or a single atom, with positions that keep it in one
            # piece. A molecule of over ``max_atoms`` atoms raises the error.
            unit_of_atom, positions, _ = units_of(atoms, settings.max_atoms)
            for unit in np.flatnonzero(np.bincount(unit_of_atom) > 1):
                is_member = unit_of_atom == unit
                molecule = Atoms(atoms.numbers[is_member], positions[is_member])
                by_formula[molecule.get_chemical_formula()] = molecule
    yield from by_formula.values()


def isomers(
    numbers: np.ndarray, count: int, rng: np.random.Generator, settings: RecallSettings
) -> Iterator[Atoms]:
    """Yield the G2 molecules with these atomic numbers, and up to ``count`` random open chains."""
    for molecule in g2:
        if sorted(molecule.numbers) == sorted(numbers):
            yield Atoms(molecule.numbers, molecule.positions)
    if len(numbers) <= settings.max_atoms and VALENCES.keys() >= set(numbers.tolist()):
        for _ in range(count):
            chain = _random_chain(numbers, rng, settings)
            if chain:
                yield chain


def _random_chain(
    numbers: np.ndarray, rng: np.random.Generator, settings: RecallSettings
) -> Atoms | None:
    """Build a molecule without rings, or return None if its atoms run out of free bonds.

    Each atom is bonded to a random earlier one that has a free bond. Atoms with only one bond, such
    as hydrogen, come last. A new bond takes the direction that best keeps tetrahedral angles and
    avoids the other atoms.
    """
    order = sorted(rng.permutation(numbers).tolist(), key=lambda number: VALENCES[number] == 1)
    free_bonds = np.array([VALENCES[number] for number in order])
    positions = np.zeros((len(order), 3))
    bond_directions: list[list[np.ndarray]] = [[] for _ in order]
    for atom in range(1, len(order)):
        if not free_bonds[:atom].any():
            return None
        partner = rng.choice(atom, p=free_bonds[:atom] / free_bonds[:atom].sum())
        directions = rng.normal(size=(settings.bond_directions, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        length = covalent_radii[[order[atom], order[partner]]].sum()
        trial_positions = positions[partner] + length * directions
        bending = sum(
            (directions @ bond - TETRAHEDRAL_COSINE) ** 2 for bond in bond_directions[partner]
        )
        distances = np.linalg.norm(trial_positions[:, None] - positions[:atom], axis=2)
        # This steep penalty keeps the new atom away from all earlier ones.
        repulsion = (distances**-6).sum(axis=1)
        best = np.argmin(bending + repulsion)
        positions[atom] = trial_positions[best]
        bond_directions[partner].append(directions[best])
        bond_directions[atom].append(-directions[best])
        free_bonds[[atom, partner]] -= 1
    return Atoms(order, positions)
