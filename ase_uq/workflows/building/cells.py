"""The cells of a build: small ones for the reference, and a large one for the final run.

A crystal is labelled in supercells of several shapes. Each shape allows other waves, so together
they show the model more of a large crystal than one cell of the same cost could.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np
from ase import Atoms
from ase.build import make_supercell
from ase.constraints import FixAtoms
from ase.geometry import minkowski_reduce

from ase_uq.structures.electronic_state import charge_and_multiplicity, is_molecule
from ase_uq.structures.geometry import fixed_atoms
from ase_uq.structures.supercells import supercell
from ase_uq.structures.vacuum import filled_axes
from ase_uq.workflows.building.choices import BuildChoices

MOST_COPIES = 40
"""The shapes are searched for up to this many copies of a cell, as their number grows quickly."""


def small_cells(atoms: Atoms, max_atoms: int, choices: BuildChoices) -> list[Atoms]:
    """Return supercells of up to ``max_atoms``: the most compact first, and a long one last.

    A structure that cannot be repeated, or has no room to be, is returned alone.
    """
    axes = _repeatable_axes(atoms)
    copies = max_atoms // len(atoms)
    if copies < 2 or not axes.any():
        return [atoms]
    if copies > MOST_COPIES:
        doubled = supercell(atoms, tuple(np.where(axes, 2, 1).tolist()))
        return small_cells(doubled, max_atoms, choices)
    shapes: dict[tuple[float, ...], np.ndarray] = {}
    for matrix in _sublattices(copies, axes):
        vectors, reduction = minkowski_reduce(matrix @ atoms.cell.complete(), axes)
        lengths = np.sort(np.linalg.norm(vectors[axes], axis=1))
        handedness = np.diag(np.where(np.arange(3) == axes.argmax(), np.linalg.det(reduction), 1))
        shapes.setdefault(tuple(lengths.round(2)), np.rint(handedness @ reduction @ matrix))
    ranked = sorted(shapes, key=lambda lengths: (-lengths[0], lengths[-1]))
    wide_enough = [
        lengths for lengths in ranked if lengths[0] >= choices.least_width * ranked[0][0]
    ]
    longest = max(wide_enough, key=lambda lengths: lengths[-1])
    chosen = dict.fromkeys([*wide_enough[: choices.shapes], longest])
    return [_transformed(atoms, shapes[lengths]) for lengths in chosen]


def large_cell(atoms: Atoms, choices: BuildChoices) -> Atoms:
    """Return the structure, repeated along its narrowest axes until it has enough atoms."""
    axes = _repeatable_axes(atoms)
    counts = np.ones(3, dtype=int)
    widths = 1 / atoms.cell.complete().reciprocal().lengths()
    while axes.any() and counts.prod() * len(atoms) < choices.large_atoms:
        counts[np.where(axes, counts * widths, np.inf).argmin()] += 1
    return supercell(atoms, tuple(counts.tolist()))


def _repeatable_axes(atoms: Atoms) -> np.ndarray:
    """Return the mask (3,) of the axes along which a supercell is the same system."""
    state = charge_and_multiplicity(atoms)
    has_state = state.get("charge", 0) != 0 or state.get("multiplicity", 1) != 1
    has_other_constraints = any(not isinstance(kind, FixAtoms) for kind in atoms.constraints)
    if has_state or has_other_constraints or is_molecule(atoms):
        return np.zeros(3, dtype=bool)
    return filled_axes(atoms)


def _sublattices(copies: int, axes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each supercell of this many copies once, as a matrix (3, 3) in Hermite normal form."""
    divisors = [count for count in range(1, copies + 1) if copies % count == 0]
    for a, b, c in product(*(divisors if repeats else [1] for repeats in axes)):
        if a * b * c != copies:
            continue
        first_shifts = product(range(b if axes[0] else 1), range(c if axes[0] else 1))
        for (ab, ac), bc in product(first_shifts, range(c if axes[1] else 1)):
            yield np.array([(a, ab, ac), (0, b, bc), (0, 0, c)])


def _transformed(atoms: Atoms, matrix: np.ndarray) -> Atoms:
    """Return the supercell with these vectors, in which the same atoms are fixed."""
    marked = atoms.copy()
    marked.set_array("is_fixed", fixed_atoms(atoms))
    del marked.constraints
    cell = make_supercell(marked, matrix.astype(int))
    is_fixed = cell.arrays.pop("is_fixed")
    if is_fixed.any():
        cell.set_constraint(FixAtoms(mask=is_fixed))
    cell.info = dict(atoms.info)
    return cell
