"""The parts of a structure that a cut keeps whole, and their charges."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.symbols import symbols2numbers
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ase_uq.errors import InputError
from ase_uq.structures.ions import ELECTRONEGATIVE, VALENCES, may_be_cation
from ase_uq.structures.neighbors import Pairs, find_pairs

BOND = 1.25
"""Two non-metals are bonded within this many times the sum of their covalent radii."""
_IONS = {1: "LiNaKRbCsAg", 2: "BeMgCaSrBaZnCd", 3: "AlGaScYLa", 4: "ZrHf"}
_IONS |= {-1: "HFClBrI", -2: "OSSeTe", -3: "N"}
IONS = {number: charge for charge, own in _IONS.items() for number in symbols2numbers(own)}
"""The charge of a lone atom in a salt, for the elements that have only one."""
HYDRONIUM = (1, 1, 1, 8)
LEAST_CHARGE = 0.5
"""If its metals would carry less on average, a structure is a metal with some impurities."""


class Units(NamedTuple):
    """U molecules, ions and single atoms, which hold the N atoms of a structure."""

    owners: np.ndarray
    """(N,): each atom's unit."""
    positions: np.ndarray
    """(N, 3) in Å, with no unit split by the faces of the cell."""
    charges: np.ndarray
    """(U,), which add up to zero. All are zero in a metal, and among neutral molecules."""


def units_of(atoms: Atoms, most: int) -> Units:
    """Find the units. A network, such as silicon, falls into its atoms, which keep their hydrogens.

    A molecule of over ``most`` atoms is refused, since its cut ends would be radicals.
    """
    numbers = atoms.numbers
    bonds = _bonds(atoms)
    owners, positions, endless = _joined(atoms, bonds)
    network = (endless | (np.bincount(owners) > most))[owners]
    with_hydrogen = numbers[bonds.ends].min(axis=1) == 1
    organic = network[bonds.ends[:, 0]] & with_hydrogen & (numbers[bonds.ends].max(axis=1) == 6)
    if organic.any() and np.mean(numbers[network] == 1) > 0.2:
        raise InputError(
            f"atom {bonds.ends[organic][0, 0]} is in a molecule or a chain of over {most} atoms, "
            "and a cut would break its bonds"
        )
    if network.any():
        kept = with_hydrogen | ~network[bonds.ends[:, 0]]
        owners, positions, _ = _joined(atoms, Pairs(bonds.ends[kept], bonds.vectors[kept]))
    stated = np.bincount(owners, atoms.get_initial_charges())
    return Units(owners, positions, stated if stated.any() else _charges(numbers, owners))


def _bonds(atoms: Atoms) -> Pairs:
    """Return the covalent bonds. A hydrogen has only its shortest."""
    radii = np.where(np.isin(atoms.numbers, list(VALENCES)), covalent_radii[atoms.numbers], np.nan)
    pairs = find_pairs(atoms, 2 * BOND * np.nanmax(radii, initial=0.5))
    stretch = pairs.distances() / radii[pairs.ends].sum(axis=1)
    of_hydrogen = atoms.numbers[pairs.ends] == 1
    least = np.full(len(atoms), np.inf)
    np.fmin.at(least, pairs.ends, stretch[:, None])
    shortest = (~of_hydrogen | (least[pairs.ends] == stretch[:, None])).all(axis=1)
    # A bond to hydrogen vibrates further than the others.
    kept = shortest & (stretch < BOND * np.where(of_hydrogen.any(axis=1), 1.15, 1))
    return Pairs(pairs.ends[kept], pairs.vectors[kept])


def _joined(atoms: Atoms, bonds: Pairs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the owners (N,), whole positions (N, 3), and which units (U,) meet their images."""
    (first, second) = bonds.ends.T
    count = len(atoms)
    graph = sparse.coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    units, owners = connected_components(graph, directed=False)
    positions = atoms.positions.copy()
    placed = np.zeros(count, dtype=bool)
    placed[np.unique(owners, return_index=True)[1]] = True
    while (growing := placed[first] != placed[second]).any():
        forward = growing & placed[first]
        backward = growing & placed[second]
        positions[second[forward]] = positions[first[forward]] + bonds.vectors[forward]
        positions[first[backward]] = positions[second[backward]] - bonds.vectors[backward]
        placed[bonds.ends[growing]] = True
    torn = abs(positions[second] - positions[first] - bonds.vectors).max(axis=1, initial=0) > 0.1
    return owners, positions, np.bincount(owners[first], torn, units) > 0


def _charges(numbers: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Guess from the formulas. Elements with several charges share what the others leave."""
    order = np.lexsort([numbers, owners])
    formulas = [
        tuple(own.tolist()) for own in np.split(numbers[order], np.bincount(owners).cumsum()[:-1])
    ]
    known = {formula: _charge(formula) for formula in set(formulas)}
    charges = np.array([known[formula] for formula in formulas])
    variable = np.isnan(charges)
    left = -np.nansum(charges)
    if not (charges < 0).any():
        return np.zeros(len(charges))
    if variable.any():
        charges[variable] = left / variable.sum()
        return charges * (abs(left) >= LEAST_CHARGE * variable.sum())
    return (charges + left / len(charges)) * (abs(left) < 0.5 * abs(charges).sum())


def _charge(formula: tuple[int, ...]) -> float:
    """Return the charge of a unit with these atomic numbers, or NaN if it may have several."""
    if len(formula) == 1:
        return IONS.get(formula[0], np.nan)
    counts = Counter(formula)
    if ligands := [z for z in symbols2numbers("FOClS") if z in counts and len(counts) > 1]:
        total = sum(n * (IONS if z == ligands[0] else VALENCES)[z] for z, n in counts.items())
        if total < 0 and counts[1] < 2:  # as in sulfate, hydroxide and PS₄
            return total
    if sum(formula) % 2 == 0:
        return 0
    if (may_be_cation(formula) and 8 not in counts) or formula == HYDRONIUM:
        return 1
    return -1 if counts.keys() & {*ELECTRONEGATIVE, 5} else 0  # a closed shell, as in BH₄
