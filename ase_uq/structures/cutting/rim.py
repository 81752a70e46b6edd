"""Easing the atoms that meet across the new faces of a small cell."""

from __future__ import annotations

import numpy as np
from ase import Atoms

from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.neighbors import Pairs, find_pairs

REACH, CLOSE_SHARE = 3.6, 0.1
"""Å within which contacts are measured, and the share of atoms with a closer one than usual."""
STEPS = 80
RATE = 0.4


def usual_contacts(atoms: Atoms, owners: np.ndarray) -> np.ndarray:
    """Return (119, 119) in Å: how close two elements of different units come in this structure."""
    pairs = _between_units(find_pairs(atoms, REACH), owners)
    lengths = pairs.distances()
    numbers = atoms.numbers
    elements = np.unique(numbers)
    table = np.full((ELEMENTS, ELEMENTS), REACH)
    for other in elements:
        nearest = np.full(len(atoms), REACH)
        for side in (0, 1):
            facing = numbers[pairs.ends[:, 1 - side]] == other
            np.minimum.at(nearest, pairs.ends[facing, side], lengths[facing])
        for number in elements:
            table[number, other] = np.quantile(nearest[numbers == number], CLOSE_SHARE)
    return np.minimum(table, table.T)


def eased(
    cell: Atoms, owners: np.ndarray, held: np.ndarray, seams: np.ndarray, contacts: np.ndarray
) -> np.ndarray:
    """Push units apart in place until no new contact is closer than usual.

    Each atom has one of the ``owners`` (N,), and the ``held`` (U,) units stay. A contact is new if
    it crosses a face of the axes (3,) with ``seams``, so the positions must not be wrapped.
    Return each atom's closest contact (N,), as a share of what is allowed.
    """
    before = cell.positions.copy()
    sizes = np.bincount(owners)
    for step in range(STEPS + 1):
        ends, vectors = pairs = find_pairs(cell, contacts.max())
        inside = cell.positions[ends[:, 1]] - cell.positions[ends[:, 0]]
        shifts = vectors - inside
        across = (abs(shifts @ np.linalg.inv(cell.cell.array)) > 0.5) @ seams
        old = np.linalg.norm(before[ends[:, 1]] - before[ends[:, 0]] + shifts, axis=1)
        allowed = np.minimum(contacts[*cell.numbers[ends].T], np.where(across, np.inf, old))
        lengths = pairs.distances() + 1e-9
        overlaps = np.maximum(allowed - lengths, 0)
        if step == STEPS or overlaps.max(initial=0) < 0.02:
            break
        pushes = vectors * (overlaps / lengths)[:, None]
        moves = np.zeros((len(sizes), 3))
        np.add.at(moves, owners[ends[:, 1]], pushes)
        np.subtract.at(moves, owners[ends[:, 0]], pushes)
        cell.positions += (RATE * moves * (~held / np.sqrt(sizes))[:, None])[owners]
    closest = np.ones(len(cell))
    np.minimum.at(closest, ends, (lengths / allowed)[:, None])
    return closest


def _between_units(pairs: Pairs, owners: np.ndarray) -> Pairs:
    apart = owners[pairs.ends[:, 0]] != owners[pairs.ends[:, 1]]
    return Pairs(pairs.ends[apart], pairs.vectors[apart])
