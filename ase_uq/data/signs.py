"""Telling forces from gradients, with no model: by the bonds, and by the energies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase.data import covalent_radii

from ase_uq.data.composition import unexplained
from ase_uq.data.example import Example
from ase_uq.structures.neighbors import find_pairs

BOND, REACH, RADIAL_FUNCTIONS = 3.2, 5.0, 12
"""Å, for a nearest neighbour and for the pair potential; and the terms of that potential."""
STRETCH = 0.4
"""Å beyond the covalent radii, at about which a bond pulls hardest."""
FEWEST_BONDS = 10
MANY_BONDS = 30
FEWEST_ENERGIES = 6
WRONG_WAY, CLEARLY, BEYOND_CHANCE = -0.25, 0.6, 4.5
"""Two correlations, and a number of standard errors."""
MOST_KINDS, MOST_ATOMS = 40, 5000
"""Pairs of elements, and atoms, beyond which the pair potential is not fitted."""


def look_reversed(examples: Sequence[Example]) -> bool:
    """Tell whether the forces of these structures are gradients.

    The bonds alone can mislead: past its strongest pull, a bond pulls less as it stretches. So the
    energies must bear them out, or at least not contradict many bonds.
    """
    stiffness, count = bond_correlation(examples)
    if count < FEWEST_BONDS or stiffness > WRONG_WAY:
        return False
    agreement = _energy_correlation(examples)
    if count >= MANY_BONDS and stiffness < -np.tanh(BEYOND_CHANCE / np.sqrt(count)):
        return agreement < CLEARLY
    return agreement < -CLEARLY


def bond_correlation(examples: Sequence[Example]) -> tuple[float, int]:
    """Return how surely the shorter bonds of two elements repel more (-1 to 1), and their count."""
    bonds = np.concatenate([_bonds(example) for example in examples], axis=1)
    kinds, lengths, pushes = bonds[:, np.isfinite(bonds[2])]
    if not len(kinds):
        return 0.0, 0
    groups = np.unique(kinds, return_inverse=True)[1]
    stretch, push = (
        own - (np.bincount(groups, own) / np.bincount(groups))[groups] for own in (lengths, pushes)
    )
    if push.std() < 0.05 or stretch.std() < 1e-4:
        return 0.0, 0
    # Bonds that symmetry makes equal are one piece of evidence.
    return -float(np.corrcoef(stretch, push)[0, 1]), len(np.unique(lengths.round(5)))


def _bonds(example: Example) -> np.ndarray:
    """Return (3, B): each atom's nearest pair's elements, length, and force apart."""
    atoms = example.atoms
    forces = np.asarray(example.forces)
    ends, vectors = pairs = find_pairs(atoms, BOND)
    lengths = pairs.distances()
    shortest = np.full(len(atoms), np.inf)
    np.minimum.at(shortest, ends, lengths[:, None])
    rows = (lengths[:, None] == shortest[ends]).any(axis=1)
    rows &= lengths < covalent_radii[atoms.numbers[ends]].sum(axis=1) + STRETCH
    pushes = np.einsum("px,px->p", forces[ends[rows, 1]] - forces[ends[rows, 0]], vectors[rows])
    return np.array([_kinds(atoms.numbers, ends[rows]), lengths[rows], pushes / lengths[rows]])


def _kinds(numbers: np.ndarray, ends: np.ndarray) -> np.ndarray:
    return np.sort(numbers[ends], axis=1) @ [200, 1]


def _energy_correlation(examples: Sequence[Example]) -> float:
    """Fit a pair potential to the forces, and return how its energies go with the labels'.

    Zero means that the energies say nothing.
    """
    examples = [example for example in examples if np.isfinite(example.energy)]
    totals = np.cumsum([len(example.atoms) for example in examples])
    examples = examples[: np.searchsorted(totals, MOST_ATOMS)]
    numbers = [example.atoms.numbers for example in examples]
    if len(examples) < FEWEST_ENERGIES:
        return 0.0
    pairs = [find_pairs(example.atoms, REACH) for example in examples]
    kinds = [_kinds(own, found.ends) for own, found in zip(numbers, pairs, strict=True)]
    known = np.unique(np.concatenate(kinds))
    if len(known) > MOST_KINDS:
        return 0.0
    shortest = np.concatenate([found.distances() for found in pairs]).min()
    centres, width = np.linspace(shortest, REACH, RADIAL_FUNCTIONS, retstep=True)
    energy_terms = []
    force_terms = []
    for own, found, kind in zip(numbers, pairs, kinds, strict=True):
        lengths = found.distances()[:, None]
        columns = np.searchsorted(known, kind)
        bells = np.exp(-0.5 * ((lengths - centres) / width) ** 2)
        fade = 1 - lengths / REACH
        slopes = bells * fade * ((centres - lengths) / width**2 * fade - 2 / REACH)
        pulls = (found.vectors / lengths)[:, :, None] * slopes[:, None, :]
        energy = np.zeros((len(known), RADIAL_FUNCTIONS))
        forces = np.zeros((len(own), len(known), 3, RADIAL_FUNCTIONS))
        np.add.at(energy, columns, bells * fade**2)
        np.add.at(forces, (found.ends[:, 0], columns), pulls)
        np.add.at(forces, (found.ends[:, 1], columns), -pulls)
        energy_terms.append(energy.ravel())
        force_terms.append(forces.swapaxes(1, 2).reshape(3 * len(own), -1))
    labels = np.concatenate([np.ravel(np.asarray(example.forces)) for example in examples])
    design = np.concatenate(force_terms)[np.isfinite(labels)]
    weights = np.linalg.lstsq(design, labels[np.isfinite(labels)], rcond=1e-4)[0]
    fitted = unexplained(numbers, np.array(energy_terms) @ weights)
    stated = unexplained(numbers, np.array([example.energy for example in examples]))
    if min(fitted.std(), stated.std()) < 1e-4:
        return 0.0
    return float(np.corrcoef(fitted, stated)[0, 1])
