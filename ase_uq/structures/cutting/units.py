"""Dividing a structure into the units that a cut keeps whole, and guessing their charges.

A unit is a molecule, a molecular ion or a single atom. `Cutter` takes or leaves whole units, and
uses their charges to keep the small cell neutral.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.symbols import symbols2numbers
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ase_uq.errors import InputError
from ase_uq.structures.ions import ELECTRONEGATIVE, ION_CHARGES, VALENCES, may_be_cation
from ase_uq.structures.neighbors import Pairs, find_pairs

HYDROGEN = 1
BORON = 5
CARBON = 6
OXYGEN = 8
HYDRONIUM = (HYDROGEN, HYDROGEN, HYDROGEN, OXYGEN)


@dataclass(frozen=True)
class UnitRules:
    """What counts as a bond, a polymer and a salt. The values were set by hand."""

    bond_length: float = 1.25
    """Two non-metals are bonded within this many times the sum of their covalent radii."""
    hydrogen_factor: float = 1.15
    """A bond to hydrogen may be this many times longer still, since it vibrates further."""
    smallest_radius: float = 0.5
    """Å. The search for bonds assumes at least this covalent radius, as when all are metals."""
    polymer_hydrogen_share: float = 0.2
    """A network with C-H bonds and more than this share of hydrogen is organic, and is not cut."""
    closure_tolerance: float = 0.1
    """Å. If a bond is off by more once its unit is unwrapped, the unit is bonded to its image."""
    least_metal_charge: float = 0.5
    """If its metals would carry less on average, a structure is a metal with some impurities."""
    largest_imbalance: float = 0.5
    """If the guessed charges leave this share of their total size unbalanced, none is used."""


RULES = UnitRules()


class Units(NamedTuple):
    """U molecules, ions and single atoms, which hold the N atoms of a structure."""

    owners: np.ndarray
    """(N,): the index of the unit that each atom belongs to."""
    positions: np.ndarray
    """(N, 3) in Å, with no unit split by the faces of the cell."""
    charges: np.ndarray
    """(U,), which add up to zero. All are zero in a metal, and among neutral molecules."""


def units_of(atoms: Atoms, most: int) -> Units:
    """Divide a structure into units.

    A covalent network, such as silicon, falls into its atoms, each of which keeps its hydrogens.
    An organic molecule of over ``most`` atoms is refused, since its cut ends would be radicals.
    """
    numbers = atoms.numbers
    bonds = _covalent_bonds(atoms)
    owners, positions, is_infinite = _connected_units(atoms, bonds)
    in_network = (is_infinite | (np.bincount(owners) > most))[owners]
    is_network_bond = in_network[bonds.ends[:, 0]]
    to_hydrogen = numbers[bonds.ends].min(axis=1) == HYDROGEN
    is_network_ch = is_network_bond & to_hydrogen & (numbers[bonds.ends].max(axis=1) == CARBON)
    if is_network_ch.any():
        hydrogen_share = np.mean(numbers[in_network] == HYDROGEN)
        if hydrogen_share > RULES.polymer_hydrogen_share:
            raise InputError(
                f"atom {bonds.ends[is_network_ch][0, 0]} is in a molecule or a chain of over "
                f"{most} atoms, and a cut would break its bonds"
            )
    if in_network.any():
        kept = to_hydrogen | ~is_network_bond
        owners, positions, _ = _connected_units(atoms, Pairs(bonds.ends[kept], bonds.vectors[kept]))
    stated = np.bincount(owners, atoms.get_initial_charges())
    charges = stated if stated.any() else _guess_charges(numbers, owners)
    return Units(owners, positions, charges)


def _covalent_bonds(atoms: Atoms) -> Pairs:
    """Return the bonds between non-metals. A hydrogen has only its shortest."""
    # `VALENCES` gives the highest oxidation number of each non-metal, and lists no metal.
    radii = np.where(np.isin(atoms.numbers, list(VALENCES)), covalent_radii[atoms.numbers], np.nan)
    largest_radius = np.nanmax(radii, initial=RULES.smallest_radius)
    pairs = find_pairs(atoms, 2 * RULES.bond_length * largest_radius)
    # This is NaN for a pair with a metal, which then fails every comparison.
    relative_lengths = pairs.distances() / radii[pairs.ends].sum(axis=1)
    shortest = np.full(len(atoms), np.inf)
    np.fmin.at(shortest, pairs.ends, relative_lengths[:, None])
    is_hydrogen = atoms.numbers[pairs.ends] == HYDROGEN
    is_shortest = shortest[pairs.ends] == relative_lengths[:, None]
    limits = RULES.bond_length * np.where(is_hydrogen.any(axis=1), RULES.hydrogen_factor, 1)
    kept = (~is_hydrogen | is_shortest).all(axis=1) & (relative_lengths < limits)
    return Pairs(pairs.ends[kept], pairs.vectors[kept])


def _connected_units(atoms: Atoms, bonds: Pairs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join bonded atoms into units.

    Return each atom's unit (N,), the unwrapped positions (N, 3), and the mask (U,) of the units
    that are bonded to their periodic images, and so are infinite.
    """
    first, second = bonds.ends.T
    count = len(atoms)
    graph = sparse.coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    unit_count, owners = connected_components(graph, directed=False)
    # Each unit is unwrapped from its first atom outwards, one shell of bonds at a time.
    positions = atoms.positions.copy()
    placed = np.zeros(count, dtype=bool)
    placed[np.unique(owners, return_index=True)[1]] = True
    frontier = placed[first] != placed[second]
    while frontier.any():
        forward = frontier & placed[first]
        backward = frontier & placed[second]
        positions[second[forward]] = positions[first[forward]] + bonds.vectors[forward]
        positions[first[backward]] = positions[second[backward]] - bonds.vectors[backward]
        placed[bonds.ends[frontier]] = True
        frontier = placed[first] != placed[second]
    mismatches = abs(positions[second] - positions[first] - bonds.vectors).max(axis=1, initial=0)
    joins_image = mismatches > RULES.closure_tolerance
    return owners, positions, np.bincount(owners[first], joins_image, unit_count) > 0


def _guess_charges(numbers: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Guess the units' charges (U,) from their formulas, so that they add up to zero.

    Elements that can have several charges share equally what the others leave.
    """
    order = np.lexsort([numbers, owners])
    boundaries = np.bincount(owners).cumsum()[:-1]
    formulas = [tuple(unit.tolist()) for unit in np.split(numbers[order], boundaries)]
    by_formula = {formula: _formula_charge(formula) for formula in set(formulas)}
    charges = np.array([by_formula[formula] for formula in formulas])
    if not (charges < 0).any():
        return np.zeros(len(charges))
    is_variable = np.isnan(charges)
    missing = -np.nansum(charges)
    if is_variable.any():
        charges[is_variable] = missing / is_variable.sum()
        is_ionic = abs(missing) >= RULES.least_metal_charge * is_variable.sum()
    else:
        is_ionic = abs(missing) < RULES.largest_imbalance * abs(charges).sum()
        charges = charges + missing / len(charges)
    return charges if is_ionic else np.zeros(len(charges))


def _formula_charge(formula: tuple[int, ...]) -> float:
    """Return the charge of a unit with these atomic numbers, or NaN if it may have several."""
    if len(formula) == 1:
        return ION_CHARGES.get(formula[0], np.nan)
    counts = Counter(formula)
    ligands = [number for number in symbols2numbers("FOClS") if number in counts]
    if ligands and len(counts) > 1:
        # The first ligand counts as an anion, and all else has its highest oxidation number.
        oxidation_numbers = VALENCES | {ligands[0]: ION_CHARGES[ligands[0]]}
        total = sum(count * oxidation_numbers[number] for number, count in counts.items())
        if total < 0 and counts[HYDROGEN] < 2:  # as in sulfate, hydroxide and PS₄
            return total
    if sum(formula) % 2 == 0:
        return 0
    # With an odd number of electrons, a charge closes the shell, as in NH₄⁺ and BH₄⁻.
    if (may_be_cation(formula) and OXYGEN not in counts) or formula == HYDRONIUM:
        return 1
    return -1 if counts.keys() & {*ELECTRONEGATIVE, BORON} else 0
