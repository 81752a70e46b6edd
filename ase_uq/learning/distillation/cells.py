"""Making small cells and slabs from a labelled crystal, for a teacher model to label.

A warm supercell is first folded back to its repeating unit, which is then repeated to a small size
or cut into a slab. Throughout, ``bond`` is the structure's typical bond length in Å.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.build import surface

from ase_uq.structures.electronic_state import electronic_state


@dataclass(frozen=True)
class SmallCellSettings:
    """How crystals are folded and cut. The values were set by hand."""

    same_site_distance: float = 0.3
    """In bond lengths. Two atoms this close after a translation hold the same site of a crystal."""
    max_volume_per_atom: float = 5.0
    """In cubed bond lengths. With more room, a cell holds molecules, which a cut would break."""
    max_repeats: int = 6
    """The largest number of repeats that is looked for along one axis."""
    max_atoms_to_fold: int = 1000
    """A larger cell is not folded. The search compares all pairs of atoms."""
    slab_thickness: float = 3.5
    """The thickness of a slab, in bond lengths."""
    slab_vacuum: float = 4.0
    """The vacuum on each side of a slab, in Å."""
    facets: tuple[tuple[int, int, int], ...] = (
        (0, 0, 1),
        (0, 1, 1),
        (1, 1, 1),
        (0, 1, 2),
        (1, 1, 2),
    )
    """The low Miller indices that slabs are cut along, in any order of the three axes."""


SMALL_CELLS = SmallCellSettings()


def can_be_cut(atoms: Atoms, bond: float) -> bool:
    """Tell whether it is a dense solid with no net charge or spin, which a part would not share."""
    state = electronic_state(atoms)
    if state.get("multiplicity") != 1 or state["total charge"] or state.get("spin"):
        return False
    max_volume = SMALL_CELLS.max_volume_per_atom * bond**3 * len(atoms)
    return bool(atoms.pbc.all() and atoms.cell.volume < max_volume)


def folded(atoms: Atoms, bond: float) -> Atoms:
    """Return the smallest part that, repeated along the axes, roughly gives the structure."""
    if len(atoms) > SMALL_CELLS.max_atoms_to_fold:
        return atoms
    for axis in range(3):
        for count in range(SMALL_CELLS.max_repeats, 1, -1):
            rows = _one_repeat(atoms, axis, count, SMALL_CELLS.same_site_distance * bond)
            if rows is not None:
                atoms = atoms[rows]
                atoms.cell[axis] /= count
                atoms.wrap()
                break
    return atoms


def _one_repeat(atoms: Atoms, axis: int, count: int, tolerance: float) -> np.ndarray | None:
    """Return the indices of one repeat's atoms, or None unless the axis has ``count`` repeats.

    A translation by one repeat must bring each atom within ``tolerance`` (Å) of one of its element.
    """
    if (np.bincount(atoms.numbers) % count).any():
        return None
    fractions = atoms.get_scaled_positions()
    gaps = fractions[:, None] + np.eye(3)[axis] / count - fractions
    lengths = np.linalg.norm((gaps - gaps.round()) @ atoms.cell.array, axis=2)
    lengths[atoms.numbers[:, None] != atoms.numbers] = np.inf
    if lengths.min(axis=1).max() > tolerance:
        return None
    # Each atom is followed through all repeats, and the lowest index on its way stands for them.
    next_atom = lengths.argmin(axis=1)
    current = np.arange(len(atoms))
    lowest = current
    for _ in range(count):
        current = next_atom[current]
        lowest = np.minimum(lowest, current)
    rows = np.unique(lowest)
    return rows if len(rows) * count == len(atoms) else None


def repeated(atoms: Atoms, size: float, axes: int = 3) -> Atoms:
    """Repeat a cell until it has at least ``size`` atoms, always along its shortest axis.

    Only the first ``axes`` axes are repeated, so 2 keeps the thickness of a slab.
    """
    counts = np.ones(3, dtype=int)
    while counts.prod() * len(atoms) < size:
        counts[(counts * atoms.cell.lengths())[:axes].argmin()] += 1
    return atoms.repeat(counts)


def slab(unit: Atoms, bond: float, size: float, rng: np.random.Generator) -> Atoms:
    """Cut a slab of ``size`` atoms or more along a random plane of low index."""
    moved = unit.copy()
    moved.translate(rng.random(3) @ unit.cell.array)
    moved.wrap()
    indices = rng.permutation(SMALL_CELLS.facets[rng.integers(len(SMALL_CELLS.facets))])
    spacing = 1 / np.linalg.norm(indices @ unit.cell.reciprocal().array)
    layers = max(round(SMALL_CELLS.slab_thickness * bond / spacing), 1)
    cut = surface(moved, tuple(indices.tolist()), layers, SMALL_CELLS.slab_vacuum, periodic=True)
    cut.info = dict(unit.info)
    return repeated(cut, size, axes=2)
