"""Atom pairs within a cutoff, found in time linear in the atom count and reused between steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from ase_uq.errors import GeometryError
from ase_uq.runtime.compiling import compiled
from ase_uq.runtime.threads import in_parts
from ase_uq.structures.geometry import MAX_COORDINATE, check_geometry, inverse_lattice

MAX_IMAGES, MAX_COPIES = 100_000, 3_000_000
"""Of the cell, and of atoms beyond 50 cells' worth."""
MAX_NEIGHBORS = 10_000
THREAD_PAIRS = 6000
"""The fewest pairs that are worth a thread."""
SMALL_MOLECULE = 100
"""Up to this many atoms, trying every pair is quicker than sorting them into boxes."""


class Pairs(NamedTuple):
    """Each pair once: the atoms i and j in ``ends`` (P, 2), r_j + T - r_i in ``vectors`` (P, 3)."""

    ends: np.ndarray
    vectors: np.ndarray

    def distances(self) -> np.ndarray:
        return np.sqrt(np.einsum("px,px->p", self.vectors, self.vectors))

    def in_bonds(self, numbers: np.ndarray) -> np.ndarray:
        """Return the distances (P,) in sums of covalent radii, given the atomic numbers (N,)."""
        return self.distances() / covalent_radii[numbers[self.ends]].sum(axis=1)

    def part(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        return self.ends[rows], self.vectors[rows]


class _Candidates(NamedTuple):
    """Rows (i, j, three translations), and the structure that they were found for."""

    rows: np.ndarray
    positions: np.ndarray
    cell: np.ndarray
    pbc: np.ndarray
    inverse: np.ndarray


class NeighborList:
    """A Verlet list that also survives small changes of the cell.

    Pairs come in a fixed order, so results do not depend on when the list was last built.
    The list is replaced as a whole, so threads may share it.
    """

    def __init__(self, cutoff: float, skin: float = 0.6) -> None:
        self.cutoff = cutoff
        self.skin = skin
        self.builds = 0
        self._candidates: _Candidates | None = None

    def pairs(self, atoms: Atoms) -> Pairs:
        """Return the pairs closer than the cutoff."""
        positions = np.ascontiguousarray(atoms.positions)
        cell = atoms.cell.array
        if (last := self._candidates) is None or not self._covers(last, atoms):
            last = self._candidates = self._build(atoms)
        candidates = last.rows
        cell = np.ascontiguousarray(cell)
        ends = np.empty((len(candidates), 2), np.int32)
        vectors = np.empty((len(candidates), 3))

        def keep(at: slice) -> tuple[int, int]:
            found = _within(candidates[at], positions, cell, self.cutoff, ends[at], vectors[at])
            return at.start, found

        (_, count), *others = in_parts(keep, len(candidates), least=10 * THREAD_PAIRS)
        for start, found in others:
            for values in (ends.ravel(), vectors.ravel()):
                width = len(values) // len(candidates)
                values[width * count :][: width * found] = values[width * start :][: width * found]
            count += found
        return Pairs(ends[:count], vectors[:count])

    def _covers(self, last: _Candidates, atoms: Atoms) -> bool:
        if len(atoms) != len(last.positions) or (atoms.pbc != last.pbc).any():
            return False
        carried = last.positions
        reach = self.cutoff + self.skin
        if last.pbc.any() and (atoms.cell.array != last.cell).any():
            if not np.isfinite(atoms.cell.array).all():
                return False
            strain = np.eye(3) + last.inverse @ ((atoms.cell.array - last.cell) * last.pbc[:, None])
            carried = carried @ strain
            reach *= np.linalg.svd(strain, compute_uv=False)[-1]
        moved = atoms.positions - carried
        return bool(2 * np.sqrt(np.einsum("ix,ix->i", moved, moved).max()) <= reach - self.cutoff)

    def _build(self, atoms: Atoms) -> _Candidates:
        check_geometry(atoms)
        reach = self.cutoff + self.skin
        lattice = atoms.cell.array * atoms.pbc[:, None]
        inverse = inverse_lattice(atoms)
        margins = reach * np.linalg.norm(inverse, axis=0)
        most = min(MAX_IMAGES, 50 + MAX_COPIES // len(atoms))
        if np.prod(1 + 2 * margins) > most:
            raise GeometryError(
                f"the cell is too small or too skewed: over {most:,} of its images lie "
                f"within {reach:g} Å (are its lengths in Å?)"
            )
        positions = np.array(atoms.positions, order="C")
        images = _images(positions @ inverse, margins)
        grid = _boxed(positions, lattice, images, reach)
        homes = np.flatnonzero(images[:, 4])
        found = in_parts(lambda at: _search(homes[at], images, *grid, reach), len(homes), least=300)
        if crowded := [atom for _, atom in found if atom >= 0]:
            raise GeometryError(
                f"atom {crowded[0]} has over {MAX_NEIGHBORS:,} neighbours within {reach:g} Å "
                "(are the positions and the cell in Å?)"
            )
        self.builds += 1
        rows = np.concatenate([rows for rows, _ in found])
        return _Candidates(rows, positions, atoms.cell.array.copy(), atoms.pbc.copy(), inverse)


def find_pairs(atoms: Atoms, cutoff: float) -> Pairs:
    """Return the pairs of one structure that are closer than ``cutoff`` (Å)."""
    return all_pairs([atoms], cutoff)


def all_pairs(frames: Sequence[Atoms], cutoff: float) -> Pairs:
    """Return the pairs of several structures, with the atoms numbered through all of them."""
    sizes = [len(atoms) for atoms in frames]
    if 0 < min(sizes) <= max(sizes) <= SMALL_MOLECULE:
        positions = np.concatenate([atoms.positions for atoms in frames])
        cells = np.array([atoms.cell.array for atoms in frames])
        usable = abs(positions).max() < MAX_COORDINATE and abs(cells).max() < MAX_COORDINATE
        if usable and not np.any([atoms.pbc for atoms in frames]):
            return Pairs(*_in_molecules(np.ascontiguousarray(positions), np.array(sizes), cutoff))
    return joined_pairs([NeighborList(cutoff, skin=0.0).pairs(atoms) for atoms in frames], sizes)


def joined_pairs(pairs: Sequence[Pairs], sizes: Sequence[int]) -> Pairs:
    """Return the pairs of structures with these atom counts as those of one."""
    starts = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
    ends = [own.ends + start for own, start in zip(pairs, starts, strict=True)]
    return Pairs(np.concatenate(ends), np.concatenate([own.vectors for own in pairs]))


def check_separation(pairs: Pairs, limit: float) -> None:
    """Raise `GeometryError` if two atoms are closer than ``limit`` (Å)."""
    distances = pairs.distances()
    if len(distances) and distances.min() < limit:
        i, j = pairs.ends[distances.argmin()]
        who = f"atom {i} and its own periodic image" if i == j else f"atoms {i} and {j}"
        raise GeometryError(f"{who} overlap: they are {distances.min():.3f} Å apart")


@compiled
def closer_than(
    ends: np.ndarray, vectors: np.ndarray, numbers: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """Return the rows of the pairs that are closer than ``radii`` (119, 119) says for them."""
    rows = np.empty(len(ends), np.int32)
    count = 0
    for pair in range(len(ends)):
        squared = vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2
        if squared < radii[numbers[ends[pair, 0]], numbers[ends[pair, 1]]] ** 2:
            rows[count] = pair
            count += 1
    return rows[:count].copy()


@compiled
def _in_molecules(
    positions: np.ndarray, sizes: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    most = np.sum(sizes * (sizes - 1) // 2)
    ends = np.empty((most, 2), np.int32)
    vectors = np.empty((most, 3))
    kept = stop = 0
    for size in sizes:
        stop += size
        for i in range(stop - size, stop):
            for j in range(i + 1, stop):
                squared = 0.0
                for axis in range(3):
                    vectors[kept, axis] = positions[j, axis] - positions[i, axis]
                    squared += vectors[kept, axis] ** 2
                ends[kept, 0] = i
                ends[kept, 1] = j
                kept += squared < cutoff * cutoff
    return ends[:kept], vectors[:kept]


@compiled
def _images(fractions: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """List (atom, three translations, 1 if inside the cell) of images near the cell, in order."""
    bounds = np.empty((len(fractions), 3, 3), np.int64)
    count = 0
    for atom in range(len(fractions)):
        copies = 1
        for axis in range(3):
            fraction = fractions[atom, axis]
            margin = margins[axis]
            low = high = 0
            if margin > 0:
                low = int(np.ceil(-margin - 1e-6 - fraction))
                high = int(np.floor(1 + margin + 1e-6 - fraction))
            bounds[atom, axis, 0] = low
            bounds[atom, axis, 1] = high + 1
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
                    row[0] = atom
                    row[1] = a
                    row[2] = b
                    row[3] = c
                    row[4] = a == own[0, 2] and b == own[1, 2] and c == own[2, 2]
                    count += 1
    return images


@compiled
def _bucket(a: int, b: int, c: int, buckets: int) -> int:
    return (a * 73856093 + b * 19349663 + c * 83492791) % buckets


@compiled
def _boxed(
    positions: np.ndarray, lattice: np.ndarray, images: np.ndarray, reach: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the images' positions and boxes, and the chains of those that share a bucket.

    Boxes are hashed, not laid out on a grid, so empty space costs nothing.
    """
    count = len(images)
    points = np.empty((count, 3))
    boxes = np.empty((count, 3), np.int64)
    first = np.full(2 * count + 1, -1)
    following = np.empty(count, np.int64)
    for image in range(count):
        for axis in range(3):
            value = positions[images[image, 0], axis]
            for vector in range(3):
                value += images[image, 1 + vector] * lattice[vector, axis]
            points[image, axis] = value
            boxes[image, axis] = int(np.floor(value / reach))
        bucket = _bucket(boxes[image, 0], boxes[image, 1], boxes[image, 2], len(first))
        following[image] = first[bucket]
        first[bucket] = image
    return points, boxes, first, following


@compiled
def _search(
    homes: np.ndarray,
    images: np.ndarray,
    points: np.ndarray,
    boxes: np.ndarray,
    first: np.ndarray,
    following: np.ndarray,
    reach: float,
) -> tuple[np.ndarray, int]:
    """Return rows (i, j, three translations), and the first overcrowded atom or -1."""
    rows = np.empty(5 * 64 * len(homes), np.int64)
    used = 0
    found = np.empty(MAX_NEIGHBORS, np.int64)
    for home in homes:
        near = 0
        for side in range(27):
            a = boxes[home, 0] + side // 9 - 1
            b = boxes[home, 1] + side // 3 % 3 - 1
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
            rows[used] = images[home, 0]
            rows[used + 1] = images[other, 0]
            for vector in range(1, 4):
                rows[used + 1 + vector] = images[other, vector] - images[home, vector]
            used += 5
    return rows[:used].reshape(used // 5, 5), -1


@compiled
def _within(
    candidates: np.ndarray,
    positions: np.ndarray,
    cell: np.ndarray,
    cutoff: float,
    ends: np.ndarray,
    vectors: np.ndarray,
) -> int:
    """Fill the start of ``ends`` and ``vectors`` with the pairs inside, and return their count."""
    kept = 0
    for row in range(len(candidates)):
        i = candidates[row, 0]
        j = candidates[row, 1]
        squared = 0.0
        for axis in range(3):
            value = positions[j, axis] - positions[i, axis]
            for vector in range(3):
                value += candidates[row, 2 + vector] * cell[vector, axis]
            vectors[kept, axis] = value
            squared += value * value
        ends[kept, 0] = i
        ends[kept, 1] = j
        kept += squared < cutoff * cutoff
    return kept


def forces_and_virials(
    ends: np.ndarray, vectors: np.ndarray, gradients: np.ndarray, atom_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Turn ∂E/∂d (P, 3) into forces (N, 3) and each atom's share of ∂E/∂strain (N, 3, 3)."""
    (forces, virials), *others = in_parts(
        lambda at: _scatter(ends[at], vectors[at], gradients[at], atom_count),
        len(ends),
        least=10 * THREAD_PAIRS,
    )
    for more_forces, more_virials in others:
        forces += more_forces
        virials += more_virials
    return forces, virials


@compiled
def _scatter(
    ends: np.ndarray, vectors: np.ndarray, gradients: np.ndarray, atom_count: int
) -> tuple[np.ndarray, np.ndarray]:
    forces = np.zeros((atom_count, 3))
    virials = np.zeros((atom_count, 3, 3))
    for pair in range(len(ends)):
        i = ends[pair, 0]
        j = ends[pair, 1]
        for axis in range(3):
            gradient = gradients[pair, axis]
            forces[i, axis] += gradient
            forces[j, axis] -= gradient
            for other in range(3):
                virials[i, other, axis] += vectors[pair, other] * gradient
    return forces, virials


@compiled
def pair_shifts(
    ends: np.ndarray, vectors: np.ndarray, by_force: np.ndarray, by_virial: np.ndarray
) -> np.ndarray:
    """The transpose of `forces_and_virials`: weights on its outputs become weights on ∂E/∂d."""
    shifts = np.empty((len(ends), 3))
    for pair in range(len(ends)):
        i = ends[pair, 0]
        j = ends[pair, 1]
        for axis in range(3):
            value = by_force[i, axis] - by_force[j, axis]
            for other in range(3):
                value += vectors[pair, other] * by_virial[i, other, axis]
            shifts[pair, axis] = value
    return shifts
