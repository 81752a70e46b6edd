"""Small cells and slabs, made from a labelled structure."""

from __future__ import annotations

import numpy as np
from ase import Atoms
from ase.build import surface

from ase_uq.structures.electronic_state import electronic_state

SAME_SITE = 0.3
"""Of a bond length: two atoms this close after a translation hold the same site of a crystal."""
LOOSE = 5.0
"""Cubed bond lengths for each atom. With more room, a cell holds molecules, which a cut breaks."""
MOST_REPEATS, MOST_FOLDED = 6, 1000
"""Repeats that are looked for along one axis, in cells of up to so many atoms."""
THICKNESS, VACUUM = 3.5, 4.0
"""Of a slab in bond lengths, and Å on each of its sides."""
FACETS = ((0, 0, 1), (0, 1, 1), (1, 1, 1), (0, 1, 2), (1, 1, 2))


def can_be_cut(atoms: Atoms, bond: float) -> bool:
    """Tell whether it is a dense solid with no net charge or spin, which a part would not share."""
    state = electronic_state(atoms)
    plain = state.get("multiplicity") == 1 and not state["total charge"] and not state.get("spin")
    return bool(plain and atoms.pbc.all() and atoms.cell.volume < LOOSE * bond**3 * len(atoms))


def folded(atoms: Atoms, bond: float) -> Atoms:
    """Return the smallest part that, repeated along the axes, roughly gives the structure."""
    for axis in range(3) if len(atoms) <= MOST_FOLDED else ():
        for count in range(MOST_REPEATS, 1, -1):
            if (rows := _one_repeat(atoms, axis, count, SAME_SITE * bond)) is not None:
                atoms = atoms[rows]
                atoms.cell[axis] /= count
                atoms.wrap()
                break
    return atoms


def _one_repeat(atoms: Atoms, axis: int, count: int, room: float) -> np.ndarray | None:
    """Return the atoms of one of ``count`` repeats along the axis, if there are that many."""
    if (np.bincount(atoms.numbers) % count).any():
        return None
    fractions = atoms.get_scaled_positions()
    gaps = fractions[:, None] + np.eye(3)[axis] / count - fractions
    lengths = np.linalg.norm((gaps - gaps.round()) @ atoms.cell.array, axis=2)
    lengths[atoms.numbers[:, None] != atoms.numbers] = np.inf
    if lengths.min(axis=1).max() > room:
        return None
    following = lengths.argmin(axis=1)
    at = first = np.arange(len(atoms))
    for _ in range(count):
        at = following[at]
        first = np.minimum(first, at)
    rows = np.unique(first)
    return rows if len(rows) * count == len(atoms) else None


def repeated(atoms: Atoms, size: float, axes: int = 3) -> Atoms:
    """Repeat along the shortest of the first ``axes`` until there are ``size`` atoms."""
    counts = np.ones(3, dtype=int)
    while counts.prod() * len(atoms) < size:
        counts[(counts * atoms.cell.lengths())[:axes].argmin()] += 1
    return atoms.repeat(counts)


def slab(unit: Atoms, bond: float, size: float, rng: np.random.Generator) -> Atoms:
    """Cut a slab of ``size`` atoms or more along a random plane of low index."""
    moved = unit.copy()
    moved.translate(rng.random(3) @ unit.cell.array)
    moved.wrap()
    indices = rng.permutation(FACETS[rng.integers(len(FACETS))])
    spacing = 1 / np.linalg.norm(indices @ unit.cell.reciprocal().array)
    layers = max(round(THICKNESS * bond / spacing), 1)
    cut = surface(moved, tuple(indices.tolist()), layers, VACUUM, periodic=True)
    cut.info = dict(unit.info)
    return repeated(cut, size, axes=2)
