"""Atom pairs within a cutoff, found in time linear in the atom count and reused between steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from ase import Atoms
from numba import njit

from ase_uq.errors import GeometryError
from ase_uq.geometry import check_geometry

MAX_IMAGES = 100_000
MAX_NEIGHBORS = 10_000
_compiled = njit(cache=True, nogil=True, error_model="numpy")


class Pairs(NamedTuple):
    """Each pair once: the atoms i and j in ``ends`` (P, 2), r_j + T - r_i in ``vectors`` (P, 3)."""

    ends: np.ndarray
    vectors: np.ndarray

    def distances(self) -> np.ndarray:
        return np.sqrt(np.einsum("px,px->p", self.vectors, self.vectors))


class NeighborList:
    """A Verlet list that also survives small changes of the cell.

    Pairs come in a fixed order, so results do not depend on when the list was last built.
    """

    def __init__(self, cutoff: float, skin: float = 0.6) -> None:
        self.cutoff, self.skin = cutoff, skin
        self.builds = 0
        self._positions = np.empty((0, 3))

    def pairs(self, atoms: Atoms) -> Pairs:
        """Return the pairs closer than the cutoff."""
        positions, cell = np.ascontiguousarray(atoms.positions), atoms.cell.array
        if not self._covers(atoms):
            self._build(atoms)
        return Pairs(*_within(self._candidates, positions, np.ascontiguousarray(cell), self.cutoff))

    def _covers(self, atoms: Atoms) -> bool:
        if not self.builds or len(atoms) != len(self._positions) or (atoms.pbc != self._pbc).any():
            return False
        carried, reach = self._positions, self.cutoff + self.skin
        if self._pbc.any() and (atoms.cell.array != self._cell).any():
            if not np.isfinite(atoms.cell.array).all():
                return False
            strain = np.eye(3) + self._inverse @ (
                (atoms.cell.array - self._cell) * self._pbc[:, None]
            )
            carried = carried @ strain
            reach *= np.linalg.svd(strain, compute_uv=False)[-1]
        moved = atoms.positions - carried
        return bool(2 * np.sqrt(np.einsum("ix,ix->i", moved, moved).max()) <= reach - self.cutoff)

    def _build(self, atoms: Atoms) -> None:
        check_geometry(atoms)
        reach = self.cutoff + self.skin
        # The pseudo-inverse ignores the cell vectors of open directions, which may be anything.
        lattice = atoms.cell.array * atoms.pbc[:, None]
        inverse = np.linalg.pinv(lattice) * atoms.pbc if atoms.pbc.any() else lattice
        margins = reach * np.linalg.norm(inverse, axis=0)
        if np.prod(1 + 2 * margins) > MAX_IMAGES:
            raise GeometryError(
                f"the cell is too small or too skewed: over {MAX_IMAGES:,} of its images lie "
                f"within {reach:g} Å (are its lengths in Å?)"
            )
        positions = np.array(atoms.positions, order="C")
        images = _images(positions @ inverse, margins)
        candidates, crowded = _search(positions, lattice, images, reach)
        if crowded >= 0:
            raise GeometryError(
                f"atom {crowded} has over {MAX_NEIGHBORS:,} neighbours within {reach:g} Å "
                "(are the positions and the cell in Å?)"
            )
        self._candidates, self._positions, self._inverse = candidates, positions, inverse
        self._cell, self._pbc = atoms.cell.array.copy(), atoms.pbc.copy()
        self.builds += 1


def find_pairs(atoms: Atoms, cutoff: float) -> Pairs:
    """Return the pairs of one structure that are closer than ``cutoff`` (Å)."""
    return NeighborList(cutoff, skin=0.0).pairs(atoms)


def check_separation(pairs: Pairs, limit: float) -> None:
    """Raise `GeometryError` if two atoms are closer than ``limit`` (Å)."""
    distances = pairs.distances()
    if len(distances) and distances.min() < limit:
        i, j = pairs.ends[distances.argmin()]
        who = f"atom {i} and its own periodic image" if i == j else f"atoms {i} and {j}"
        raise GeometryError(f"{who} overlap: they are {distances.min():.3f} Å apart")


@_compiled
def _images(fractions: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """List (atom, three translations, 1 if inside the cell) of images near the cell, in order."""
    bounds = np.empty((len(fractions), 3, 3), np.int64)
    count = 0
    for atom in range(len(fractions)):
        copies = 1
        for axis in range(3):
            fraction, margin = fractions[atom, axis], margins[axis]
            low = high = 0
            if margin > 0:
                low = int(np.ceil(-margin - 1e-6 - fraction))
                high = int(np.floor(1 + margin + 1e-6 - fraction))
            bounds[atom, axis, 0], bounds[atom, axis, 1] = low, high + 1
            bounds[atom, axis, 2] = -int(np.floor(fraction))
            copies *= high + 1 - low
        count += copies
    images = np.empty((count, 5), np.int64)
    count = 0
    for atom in range(len(fractions)):
        own = bounds[atom]
        for a in range(own[0, 0], own[0, 1]):
            for b in range(own[1, 0], own[1, 1]):
                for c in range(own[2, 0], own[2, 1]):
                    row = images[count]
                    row[0], row[1], row[2], row[3] = atom, a, b, c
                    row[4] = a == own[0, 2] and b == own[1, 2] and c == own[2, 2]
                    count += 1
    return images


@_compiled
def _bucket(a: int, b: int, c: int, buckets: int) -> int:
    return (a * 73856093 + b * 19349663 + c * 83492791) % buckets


@_compiled
def _search(
    positions: np.ndarray, lattice: np.ndarray, images: np.ndarray, reach: float
) -> tuple[np.ndarray, int]:
    """Return rows (i, j, three translations), and the first overcrowded atom or -1.

    Boxes are hashed, not laid out on a grid, so empty space costs nothing.
    """
    count = len(images)
    points, boxes = np.empty((count, 3)), np.empty((count, 3), np.int64)
    first, following = np.full(2 * count + 1, -1), np.empty(count, np.int64)
    for image in range(count):
        for axis in range(3):
            value = positions[images[image, 0], axis]
            for vector in range(3):
                value += images[image, 1 + vector] * lattice[vector, axis]
            points[image, axis], boxes[image, axis] = value, int(np.floor(value / reach))
        bucket = _bucket(boxes[image, 0], boxes[image, 1], boxes[image, 2], len(first))
        following[image], first[bucket] = first[bucket], image

    rows, used = np.empty(5 * 32 * len(positions), np.int64), 0
    found = np.empty(MAX_NEIGHBORS, np.int64)
    for home in range(count):
        if not images[home, 4]:
            continue
        near = 0
        for side in range(27):
            a, b = boxes[home, 0] + side // 9 - 1, boxes[home, 1] + side // 3 % 3 - 1
            c = boxes[home, 2] + side % 3 - 1
            other = first[_bucket(a, b, c, len(first))]
            # Chains run from high to low, and a pair belongs to its lower image.
            while other > home:
                if boxes[other, 0] == a and boxes[other, 1] == b and boxes[other, 2] == c:
                    squared = 0.0
                    for axis in range(3):
                        squared += (points[other, axis] - points[home, axis]) ** 2
                    if squared < reach * reach:
                        if near == MAX_NEIGHBORS:
                            return rows[:0].reshape(0, 5), images[home, 0]
                        slot = near
                        while slot and found[slot - 1] > other:
                            found[slot] = found[slot - 1]
                            slot -= 1
                        found[slot] = other
                        near += 1
                other = following[other]
        if used + 5 * near > len(rows):
            grown = np.empty(2 * (used + 5 * near), np.int64)
            for slot in range(used):
                grown[slot] = rows[slot]
            rows = grown
        for other in found[:near]:
            rows[used], rows[used + 1] = images[home, 0], images[other, 0]
            for vector in range(1, 4):
                rows[used + 1 + vector] = images[other, vector] - images[home, vector]
            used += 5
    return rows[:used].reshape(used // 5, 5), -1


@_compiled
def _within(
    candidates: np.ndarray, positions: np.ndarray, cell: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    ends, vectors = np.empty((len(candidates), 2), np.int32), np.empty((len(candidates), 3))
    kept = 0
    for row in range(len(candidates)):
        i, j = candidates[row, 0], candidates[row, 1]
        squared = 0.0
        for axis in range(3):
            value = positions[j, axis] - positions[i, axis]
            for vector in range(3):
                value += candidates[row, 2 + vector] * cell[vector, axis]
            vectors[kept, axis] = value
            squared += value * value
        ends[kept, 0], ends[kept, 1] = i, j
        kept += squared < cutoff * cutoff
    return ends[:kept], vectors[:kept]


@_compiled
def forces_and_virials(
    ends: np.ndarray, vectors: np.ndarray, gradients: np.ndarray, atom_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Turn ∂E/∂d (P, 3) into forces (N, 3) and each atom's share of ∂E/∂strain (N, 3, 3)."""
    forces, virials = np.zeros((atom_count, 3)), np.zeros((atom_count, 3, 3))
    for pair in range(len(ends)):
        i, j = ends[pair, 0], ends[pair, 1]
        for axis in range(3):
            gradient = gradients[pair, axis]
            forces[i, axis] += gradient
            forces[j, axis] -= gradient
            for other in range(3):
                virials[i, other, axis] += vectors[pair, other] * gradient
    return forces, virials


@_compiled
def pair_shifts(
    ends: np.ndarray, vectors: np.ndarray, by_force: np.ndarray, by_virial: np.ndarray
) -> np.ndarray:
    """The transpose of `forces_and_virials`: weights on its outputs become weights on ∂E/∂d."""
    shifts = np.empty((len(ends), 3))
    for pair in range(len(ends)):
        i, j = ends[pair, 0], ends[pair, 1]
        for axis in range(3):
            value = by_force[i, axis] - by_force[j, axis]
            for other in range(3):
                value += vectors[pair, other] * by_virial[i, other, axis]
            shifts[pair, axis] = value
    return shifts
