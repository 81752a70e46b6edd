"""Pushing apart the atoms that meet across the new faces of a small cell.

Cutting a periodic cell out of a large structure brings atoms together that were not neighbours,
and some of them too close. `Cutter` moves them apart until their contacts are like those of the
large structure. It moves whole units: the molecules, ions and single atoms of ``units.py``.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ase import Atoms

from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.neighbors import Pairs, find_pairs


@dataclass(frozen=True)
class ContactRelaxation:
    """How close contacts may be, and how they are relaxed. The values were set by hand."""

    contact_cutoff: float = 3.6
    """Å within which contacts are measured. Atoms that are further apart are never too close."""
    contact_quantile: float = 0.1
    """The quantile of the atoms' closest contacts with an element that counts as usual."""
    most_steps: int = 80
    """The most steps of the relaxation."""
    step_size: float = 0.4
    """The share of an overlap by which a single atom moves in one step."""
    overlap_tolerance: float = 0.02
    """Å. The relaxation ends when every overlap is smaller."""


RELAXATION = ContactRelaxation()


def usual_contacts(atoms: Atoms, unit_of_atom: np.ndarray) -> np.ndarray:
    """Return how close atoms of different units usually come, as (119, 119) in Å by element."""
    cutoff = RELAXATION.contact_cutoff
    pairs = _between_units(find_pairs(atoms, cutoff), unit_of_atom)
    lengths = pairs.distances()
    numbers = atoms.numbers
    elements = np.unique(numbers)
    table = np.full((ELEMENTS, ELEMENTS), cutoff)
    for partner in elements:
        nearest = np.full(len(atoms), cutoff)
        for side in (0, 1):
            faces_partner = numbers[pairs.ends[:, 1 - side]] == partner
            np.minimum.at(nearest, pairs.ends[faces_partner, side], lengths[faces_partner])
        for element in elements:
            closest = nearest[numbers == element]
            table[element, partner] = np.quantile(closest, RELAXATION.contact_quantile)
    return np.minimum(table, table.T)


def relax_contacts(
    cell: Atoms,
    unit_of_atom: np.ndarray,
    is_fixed: np.ndarray,
    seams: np.ndarray,
    contacts: np.ndarray,
) -> np.ndarray:
    """Push units apart in place, until no new contact is closer than the usual ``contacts``.

    ``unit_of_atom`` is (N,), and the units that ``is_fixed`` (U,) marks do not move. A contact is
    new if it crosses a face of an axis that ``seams`` (3,) marks, so the positions must not be
    wrapped. Return each atom's closest contact (N,), as a share of what is allowed.
    """
    original = cell.positions.copy()
    unit_sizes = np.bincount(unit_of_atom)
    mobility = ~is_fixed / np.sqrt(unit_sizes)
    for step in range(RELAXATION.most_steps + 1):
        pairs = find_pairs(cell, contacts.max())
        first, second = pairs.ends.T
        translations = pairs.vectors - (cell.positions[second] - cell.positions[first])
        crosses_seam = (abs(translations @ np.linalg.inv(cell.cell.array)) > 0.5) @ seams
        # A contact that the large structure had may stay as close as it was there.
        old_lengths = np.linalg.norm(original[second] - original[first] + translations, axis=1)
        usual = contacts[cell.numbers[first], cell.numbers[second]]
        allowed = np.minimum(usual, np.where(crosses_seam, np.inf, old_lengths))
        lengths = pairs.distances() + 1e-9  # never zero, since it is divided by
        overlaps = np.maximum(allowed - lengths, 0)
        if step == RELAXATION.most_steps or overlaps.max(initial=0) < RELAXATION.overlap_tolerance:
            break
        pushes = pairs.vectors * (overlaps / lengths)[:, None]
        moves = np.zeros((len(unit_sizes), 3))
        np.add.at(moves, unit_of_atom[second], pushes)
        np.subtract.at(moves, unit_of_atom[first], pushes)
        cell.positions += (RELAXATION.step_size * moves * mobility[:, None])[unit_of_atom]
    closest = np.ones(len(cell))
    np.minimum.at(closest, pairs.ends, (lengths / allowed)[:, None])
    return closest


def _between_units(pairs: Pairs, unit_of_atom: np.ndarray) -> Pairs:
    apart = unit_of_atom[pairs.ends[:, 0]] != unit_of_atom[pairs.ends[:, 1]]
    return Pairs(pairs.ends[apart], pairs.vectors[apart])
