"""Neighbour lists: the pairs of atoms within a cutoff, and forces from gradients along them.

`find_pairs` serves one structure, and `NeighborList` reuses its search between steps of MD. The
search is a linked-cell method, whose time is linear in the number of atoms. It lists the periodic
images near the cell, sorts them into cubic boxes, and looks for neighbours in adjacent boxes.

In shapes, N is the number of atoms and P the number of pairs. The functions that are marked
``@compiled`` or ``@inlined`` are numba kernels, which is why they are written as plain loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from ase_uq.errors import GeometryError
from ase_uq.runtime.compiling import compiled, inlined
from ase_uq.runtime.threads import in_parts
from ase_uq.structures.geometry import MAX_COORDINATE, check_geometry, inverse_lattice

MAX_CELL_IMAGES = 100_000
"""The most periodic images of the cell that may lie within the search radius."""
ALWAYS_ALLOWED_CELL_IMAGES = 50
"""So many images of the cell are allowed however many atoms it has."""
MAX_IMAGE_ATOMS = 3_000_000
"""The most atoms in the images beyond those, which bounds the memory."""
MAX_NEIGHBORS = 10_000
"""The most neighbours of one atom. More mean that the lengths are not in Å."""
THREAD_PAIRS = 6000
"""The fewest pairs that are worth a thread, in a kernel that does much work for each pair."""
_THREAD_PAIRS_LIGHT_WORK = 10 * THREAD_PAIRS
"""The same for the kernels in this module, which do little for each pair."""
_THREAD_ATOMS = 300
"""The fewest atoms whose search for neighbours is worth a thread."""
_FRACTION_TOLERANCE = 1e-6
"""In cell vectors. Images this far beyond the search radius are listed too, against rounding."""
_EXPECTED_PAIRS_PER_ATOM = 64
"""The first size of the search's output, which grows if that is too little."""
SMALL_MOLECULE = 100
"""Up to this many atoms, trying every pair is quicker than sorting them into boxes."""


class Pairs(NamedTuple):
    """Pairs of atoms, each listed once.

    ``ends`` (P, 2) holds the indices i and j. ``vectors`` (P, 3) holds r_j + T - r_i in Å, where T
    is the lattice translation of j's periodic image.
    """

    ends: np.ndarray
    vectors: np.ndarray

    def distances(self) -> np.ndarray:
        """Return the lengths (P,) of the pairs in Å."""
        return np.sqrt(np.einsum("px,px->p", self.vectors, self.vectors))

    def relative_distances(self, numbers: np.ndarray) -> np.ndarray:
        """Return the distances (P,) in sums of covalent radii, given the atomic numbers (N,)."""
        return self.distances() / covalent_radii[numbers[self.ends]].sum(axis=1)

    def part(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the ends and the vectors of a slice of the pairs, as a kernel takes them."""
        return self.ends[rows], self.vectors[rows]


class _Candidates(NamedTuple):
    """The pairs within the cutoff plus the skin, and the structure that they were found for."""

    rows: np.ndarray
    """(P, 5): the atoms i and j, and the translation of j along each of the three cell vectors."""
    positions: np.ndarray
    cell: np.ndarray
    pbc: np.ndarray
    inverse: np.ndarray
    """The `inverse_lattice` of that cell."""


class NeighborList:
    """A Verlet list that also survives small changes of the cell.

    It stores the pairs within ``cutoff`` + ``skin`` (Å), and searches again only when an atom may
    have crossed the skin. ``builds`` counts the searches.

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
        last = self._candidates
        if last is None or not self._is_still_valid(last, atoms):
            last = self._build(atoms)
            self._candidates = last
        candidates = last.rows
        cell = np.ascontiguousarray(cell)
        ends = np.empty((len(candidates), 2), np.int32)
        vectors = np.empty((len(candidates), 3))

        def keep(part: slice) -> tuple[int, int]:
            found = _keep_within_cutoff(
                candidates[part], positions, cell, self.cutoff, ends[part], vectors[part]
            )
            return part.start, found

        (_, count), *others = in_parts(keep, len(candidates), least=_THREAD_PAIRS_LIGHT_WORK)
        # Each thread has filled the start of its slice. Move those parts together.
        for start, found in others:
            for values in (ends.ravel(), vectors.ravel()):
                width = len(values) // len(candidates)
                values[width * count :][: width * found] = values[width * start :][: width * found]
            count += found
        return Pairs(ends[:count], vectors[:count])

    def _is_still_valid(self, last: _Candidates, atoms: Atoms) -> bool:
        """Tell whether the stored candidates still include every pair within the cutoff."""
        if len(atoms) != len(last.positions) or (atoms.pbc != last.pbc).any():
            return False
        expected = last.positions
        radius = self.cutoff + self.skin
        if last.pbc.any() and (atoms.cell.array != last.cell).any():
            if not np.isfinite(atoms.cell.array).all():
                return False
            strain = np.eye(3) + last.inverse @ ((atoms.cell.array - last.cell) * last.pbc[:, None])
            # The strain carries the atoms along, and shrinks no distance by more than its
            # smallest singular value.
            expected = expected @ strain
            radius *= np.linalg.svd(strain, compute_uv=False)[-1]
        moved = atoms.positions - expected
        return bool(2 * np.sqrt(np.einsum("ix,ix->i", moved, moved).max()) <= radius - self.cutoff)

    def _build(self, atoms: Atoms) -> _Candidates:
        """Search for all pairs within the cutoff plus the skin."""
        check_geometry(atoms)
        radius = self.cutoff + self.skin
        lattice = atoms.cell.array * atoms.pbc[:, None]
        inverse = inverse_lattice(atoms)
        margins = radius * np.linalg.norm(inverse, axis=0)  # the radius in cell vectors
        most = min(MAX_CELL_IMAGES, ALWAYS_ALLOWED_CELL_IMAGES + MAX_IMAGE_ATOMS // len(atoms))
        if np.prod(1 + 2 * margins) > most:
            raise GeometryError(
                f"the cell is too small or too skewed: over {most:,} of its images lie "
                f"within {radius:g} Å (are its lengths in Å?)"
            )
        positions = np.array(atoms.positions, order="C")
        images = _list_images(positions @ inverse, margins)
        grid = _sort_into_boxes(positions, lattice, images, radius)
        # The last column marks the image of each atom that lies inside the cell.
        home_images = np.flatnonzero(images[:, 4])
        found = in_parts(
            lambda part: _search_boxes(home_images[part], images, *grid, radius),
            len(home_images),
            least=_THREAD_ATOMS,
        )
        crowded = [atom for _, atom in found if atom >= 0]
        if crowded:
            raise GeometryError(
                f"atom {crowded[0]} has over {MAX_NEIGHBORS:,} neighbours within {radius:g} Å "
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
    # Small molecules take a shortcut. Bad input goes the general way, which says what is wrong.
    if 0 < min(sizes) <= max(sizes) <= SMALL_MOLECULE:
        positions = np.concatenate([atoms.positions for atoms in frames])
        cells = np.array([atoms.cell.array for atoms in frames])
        usable = abs(positions).max() < MAX_COORDINATE and abs(cells).max() < MAX_COORDINATE
        if usable and not np.any([atoms.pbc for atoms in frames]):
            return Pairs(
                *_pairs_in_molecules(np.ascontiguousarray(positions), np.array(sizes), cutoff)
            )
    return joined_pairs([NeighborList(cutoff, skin=0.0).pairs(atoms) for atoms in frames], sizes)


def joined_pairs(pairs: Sequence[Pairs], sizes: Sequence[int]) -> Pairs:
    """Join the pairs of structures with these atom counts, numbering the atoms through them all."""
    starts = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
    ends = [part.ends + start for part, start in zip(pairs, starts, strict=True)]
    return Pairs(np.concatenate(ends), np.concatenate([part.vectors for part in pairs]))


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
    """Return the indices of the pairs within ``radii`` (119, 119), a cutoff by pair of elements."""
    rows = np.empty(len(ends), np.int32)
    count = 0
    for pair in range(len(ends)):
        squared = vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2
        if squared < radii[numbers[ends[pair, 0]], numbers[ends[pair, 1]]] ** 2:
            rows[count] = pair
            count += 1
    return rows[:count].copy()


@compiled
def _pairs_in_molecules(
    positions: np.ndarray, sizes: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends and vectors of the pairs, by trying all within each molecule.

    ``positions`` holds the atoms of one molecule after another, and ``sizes`` their counts.
    """
    most = np.sum(sizes * (sizes - 1) // 2)
    ends = np.empty((most, 2), np.int32)
    vectors = np.empty((most, 3))
    kept = 0
    stop = 0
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
                # Without a branch: a pair beyond the cutoff is overwritten by the next.
                kept += squared < cutoff * cutoff
    return ends[:kept], vectors[:kept]


@compiled
def _list_images(fractions: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """List the periodic images of the atoms that lie within ``margins`` (3,) of the cell.

    Both arguments are in cell vectors. Each row of the result holds the atom, its three
    translations, and 1 for the atom's home image, which is the one inside the cell.
    """
    # For each atom and axis: the first translation, one past the last, and the home image's.
    bounds = np.empty((len(fractions), 3, 3), np.int64)
    count = 0
    for atom in range(len(fractions)):
        copies = 1
        for axis in range(3):
            fraction = fractions[atom, axis]
            margin = margins[axis]
            low = 0
            high = 0
            if margin > 0:
                low = int(np.ceil(-margin - _FRACTION_TOLERANCE - fraction))
                high = int(np.floor(1 + margin + _FRACTION_TOLERANCE - fraction))
            bounds[atom, axis, 0] = low
            bounds[atom, axis, 1] = high + 1
            bounds[atom, axis, 2] = -int(np.floor(fraction))
            copies *= high + 1 - low
        count += copies
    images = np.empty((count, 5), np.int64)
    count = 0
    for atom in range(len(fractions)):
        limits = bounds[atom]
        for a in range(limits[0, 0], limits[0, 1]):
            for b in range(limits[1, 0], limits[1, 1]):
                for c in range(limits[2, 0], limits[2, 1]):
                    row = images[count]
                    row[0] = atom
                    row[1] = a
                    row[2] = b
                    row[3] = c
                    row[4] = a == limits[0, 2] and b == limits[1, 2] and c == limits[2, 2]
                    count += 1
    return images


@compiled
def _bucket(a: int, b: int, c: int, buckets: int) -> int:
    """Hash the three indices of a box to a bucket. The factors are arbitrary and large."""
    return (a * 73856093 + b * 19349663 + c * 83492791) % buckets


@compiled
def _sort_into_boxes(
    positions: np.ndarray, lattice: np.ndarray, images: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Sort the images into cubic boxes whose edge is the search radius.

    Boxes are hashed into buckets, not laid out on a grid, so empty space costs nothing. The result
    is each image's position and box, and a linked list of the images in each bucket: ``first``
    gives a bucket's first image, ``next_in_bucket`` the one after an image, and -1 ends the list.
    """
    count = len(images)
    points = np.empty((count, 3))
    boxes = np.empty((count, 3), np.int64)
    first = np.full(2 * count + 1, -1)
    next_in_bucket = np.empty(count, np.int64)
    for image in range(count):
        for axis in range(3):
            value = positions[images[image, 0], axis]
            for vector in range(3):
                value += images[image, 1 + vector] * lattice[vector, axis]
            points[image, axis] = value
            boxes[image, axis] = int(np.floor(value / radius))
        bucket = _bucket(boxes[image, 0], boxes[image, 1], boxes[image, 2], len(first))
        next_in_bucket[image] = first[bucket]
        first[bucket] = image
    return points, boxes, first, next_in_bucket


@compiled
def _search_boxes(
    home_images: np.ndarray,
    images: np.ndarray,
    points: np.ndarray,
    boxes: np.ndarray,
    first: np.ndarray,
    next_in_bucket: np.ndarray,
    radius: float,
) -> tuple[np.ndarray, int]:
    """Find the pairs of these home images, in the 27 boxes around each.

    Return rows as in `_Candidates`, and the first atom with too many neighbours or else -1.
    """
    rows = np.empty(5 * _EXPECTED_PAIRS_PER_ATOM * len(home_images), np.int64)
    used = 0
    found = np.empty(MAX_NEIGHBORS, np.int64)
    for home in home_images:
        neighbor_count = 0
        for adjacent in range(27):
            a = boxes[home, 0] + adjacent // 9 - 1
            b = boxes[home, 1] + adjacent // 3 % 3 - 1
            c = boxes[home, 2] + adjacent % 3 - 1
            other = first[_bucket(a, b, c, len(first))]
            # The linked lists run from high to low, and a pair belongs to its lower image.
            while other > home:
                if boxes[other, 0] == a and boxes[other, 1] == b and boxes[other, 2] == c:
                    squared = 0.0
                    for axis in range(3):
                        squared += (points[other, axis] - points[home, axis]) ** 2
                    if squared < radius * radius:
                        if neighbor_count == MAX_NEIGHBORS:
                            return rows[:0].reshape(0, 5), images[home, 0]
                        _insert_sorted(found, neighbor_count, other)
                        neighbor_count += 1
                other = next_in_bucket[other]
        if used + 5 * neighbor_count > len(rows):
            grown = np.empty(2 * (used + 5 * neighbor_count), np.int64)
            for slot in range(used):
                grown[slot] = rows[slot]
            rows = grown
        _write_rows(rows, used, images, home, found, neighbor_count)
        used += 5 * neighbor_count
    return rows[:used].reshape(used // 5, 5), -1


@inlined
def _insert_sorted(found: np.ndarray, count: int, image: int) -> None:
    """Insert an image among the first ``count``, so that their order is independent of boxes."""
    slot = count
    while slot and found[slot - 1] > image:
        found[slot] = found[slot - 1]
        slot -= 1
    found[slot] = image


@inlined
def _write_rows(
    rows: np.ndarray, start: int, images: np.ndarray, home: int, found: np.ndarray, count: int
) -> None:
    """Write five numbers from ``start`` on, for each of the ``count`` neighbours of an image."""
    for neighbor in range(count):
        other = found[neighbor]
        row = start + 5 * neighbor
        rows[row] = images[home, 0]
        rows[row + 1] = images[other, 0]
        for vector in range(1, 4):
            rows[row + 1 + vector] = images[other, vector] - images[home, vector]


@compiled
def _keep_within_cutoff(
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
    """Return the forces (N, 3) and each atom's share of ∂E/∂strain (N, 3, 3).

    ``gradients`` (P, 3) is ∂E/∂d in eV/Å, where d is the vector of each pair.
    """
    (forces, virials), *others = in_parts(
        lambda part: _accumulate_forces(ends[part], vectors[part], gradients[part], atom_count),
        len(ends),
        least=_THREAD_PAIRS_LIGHT_WORK,
    )
    for more_forces, more_virials in others:
        forces += more_forces
        virials += more_virials
    return forces, virials


@compiled
def _accumulate_forces(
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
    """Apply the transpose of the linear map `forces_and_virials`, as training's gradients need.

    Weights on the forces (N, 3) and on the virials (N, 3, 3) become weights (P, 3) on ∂E/∂d.
    """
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
