"""The rigid motion, wrapping and order of atoms that turn a job's structure into its result's.

DFT codes and users' scripts sort atoms, wrap them, turn the cell, choose other cell vectors and
put molecules in boxes. None of that changes the physics, so the labels can be taken back.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.data import covalent_radii
from ase.geometry import minkowski_reduce
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress
from scipy.spatial import KDTree

from ase_uq.structures.geometry import has_stress
from ase_uq.structures.neighbors import find_pairs

TOLERANCE = 2e-3
"""Å that an atom or a cell vector may be off by. Three printed decimals give half of that."""
EXACT = 2e-5
"""Å. A fit this close cannot be bettered, since most codes print five decimals."""
ROUGH = 0.1
"""Å that an atom may be off by under a motion that was guessed from two vectors alone."""
FURTHER_ANCHORS = 3
"""The atoms that are still tried as the anchor once a motion fits, but not exactly."""
PROBES = 6
"""The atoms on which a guessed motion is tried before it is tried on all."""


@dataclass(frozen=True)
class Motion:
    """A way to lay a job's structure of N atoms onto a result's."""

    rotation: np.ndarray
    """(3, 3). A vector of the job, as a row, times this is the result's vector."""
    order: np.ndarray
    """(N,): the place in the result of each of the job's atoms."""
    deviation: float
    """Å by which the worst atom or cell vector misses."""

    @property
    def turns(self) -> bool:
        """Whether it rotates the structure by more than rounding does."""
        return bool(abs(self.rotation - np.eye(3)).max() > 0.01)

    def inverse(self) -> Motion:
        """Return the motion that lays the result onto the job."""
        return Motion(self.rotation.T, np.argsort(self.order), self.deviation)

    def labels_for(self, job: Atoms, result: Atoms, labels: Mapping[str, Any]) -> dict[str, Any]:
        """Return the result's labels in the job's order and orientation."""
        # Rounded positions must not put rounding into labels that were never turned.
        is_upright = abs(self.rotation - np.eye(3)).max() < EXACT
        rotation = np.eye(3) if is_upright else self.rotation
        mapped = dict(labels)
        if "forces" in labels:
            mapped["forces"] = labels["forces"][self.order] @ rotation.T
        stress = mapped.pop("stress", None)
        if stress is not None and has_stress(job) and has_stress(result):
            tensor = rotation @ voigt_6_to_full_3x3_stress(stress) @ rotation.T
            if not (job.pbc.all() and result.pbc.all()):  # the vacuum may have another width
                tensor *= result.cell.volume / job.cell.volume
            mapped["stress"] = full_3x3_to_voigt_6_stress(tensor)
        return mapped


class Shape:
    """A structure of N atoms, with what is worth computing only once for comparing it."""

    def __init__(self, atoms: Atoms) -> None:
        self.atoms = atoms

    @cached_property
    def basis(self) -> np.ndarray:
        """(3, 3) in Å: the shortest cell vectors, with unit vectors along open directions."""
        pbc = self.atoms.pbc
        complete = Cell(self.atoms.cell.array * pbc[:, None]).complete()
        return np.array(minkowski_reduce(complete, pbc)[0])

    @property
    def lattice(self) -> np.ndarray:
        """(K, 3) in Å: those of the `basis` along which the structure repeats."""
        return self.basis[self.atoms.pbc]

    @cached_property
    def environments(self) -> np.ndarray:
        """(N, 3): numbers for each atom's surroundings, which no rigid motion changes."""
        return self.environments_at(0.0)

    def environments_at(self, stretch: float) -> np.ndarray:
        """Return the `environments` as if every distance were longer by ``stretch`` (Å).

        Each column sums the one before over an atom's neighbours, and so sees further. The
        neighbours themselves end at 3.5 Å, so that no image in an added box counts.
        """
        numbers = self.atoms.numbers
        reach = max(3.5, 2.5 * covalent_radii[numbers].max())
        pairs = find_pairs(self.atoms, reach - stretch)
        weights = 1 - (pairs.distances() + stretch) / reach
        first, second = pairs.ends.T
        columns = [np.sqrt(numbers)]
        for _ in range(3):
            sums = np.bincount(first, weights * columns[-1][second], len(numbers))
            sums = sums + np.bincount(second, weights * columns[-1][first], len(numbers))
            columns.append(sums)
        return np.transpose(columns[1:])

    def nearest(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the atom (...) beside each point (..., 3), and the way to its nearest image."""
        indices = self._tree.query(self._folded(points))[1]
        fractions = (self.atoms.positions[indices] - points) @ self.inverse
        fractions -= fractions.round() * self.atoms.pbc
        return indices, fractions @ self.basis

    @cached_property
    def inverse(self) -> np.ndarray:
        """(3, 3) in 1/Å: turns a vector into fractions of the `basis`."""
        return np.linalg.inv(self.basis)

    @cached_property
    def translations(self) -> np.ndarray:
        """(T, 3) in Å: the short lattice vectors, with the zero vector among them."""
        steps = np.array(list(product(range(-2, 3), repeat=len(self.lattice))))
        return steps @ self.lattice

    @cached_property
    def _tree(self) -> KDTree:
        box = np.linalg.norm(self.basis, axis=1) * self.atoms.pbc
        return KDTree(self._folded(self.atoms.positions), boxsize=box)

    def _folded(self, points: np.ndarray) -> np.ndarray:
        fractions = points @ self.inverse
        inside = np.minimum(fractions % 1, 1 - 1e-12)
        return np.where(self.atoms.pbc, inside, fractions) * np.linalg.norm(self.basis, axis=1)


def find_motion(job: Shape, result: Shape) -> Motion | None:
    """Return the motion that lays the job onto the result within `TOLERANCE`, if there is one.

    Where symmetry allows several, atoms that stayed in their place or their order are preferred.
    A mirror image counts only where the cell vectors have changed hands too.
    """
    if not np.array_equal(np.sort(job.atoms.numbers), np.sort(result.atoms.numbers)):
        return None
    if len(result.lattice) < len(job.lattice):
        backwards = find_motion(result, job)
        return backwards.inverse() if backwards else None
    anchor = _oddest_atom(job)
    best: Motion | None = None
    tries_left = FURTHER_ANCHORS
    for image in _possible_images(job, result, anchor):
        for rotation in _possible_rotations(job, result, anchor, image):
            motion = _fitted(job, result, anchor, image, rotation)
            if motion and (best is None or motion.deviation < best.deviation / 2):
                best = motion
            if best and best.deviation < EXACT:
                return best
        if best:
            tries_left -= 1
        if tries_left < 0:
            break
    return best


def _oddest_atom(shape: Shape) -> int:
    """Return the atom that the fewest others can be taken for."""
    numbers = shape.atoms.numbers
    elements, counts = np.unique(numbers, return_counts=True)
    rarest = np.flatnonzero(numbers == elements[counts.argmin()])
    environments = shape.environments[rarest]
    oddness = np.linalg.norm(environments - np.median(environments, axis=0), axis=1)
    return int(rarest[oddness.argmax()])


def _possible_images(job: Shape, result: Shape, anchor: int) -> list[int]:
    """Return the result's atoms that the anchor may have become, the likeliest first."""
    unlikeness = np.linalg.norm(result.environments - job.environments[anchor], axis=1)
    images = [anchor, *np.argsort(unlikeness, kind="stable").tolist()]
    in_place, way = result.nearest(job.atoms.positions[anchor])
    if np.linalg.norm(way) < TOLERANCE:
        images.insert(0, int(in_place))
    element = job.atoms.numbers[anchor]
    return [image for image in dict.fromkeys(images) if result.atoms.numbers[image] == element]


def _possible_rotations(job: Shape, result: Shape, anchor: int, image: int) -> Iterator[np.ndarray]:
    """Yield the rotations (3, 3) about the anchor that put a few atoms on atoms of the result."""
    ways = job.atoms.positions - job.atoms.positions[anchor]
    probed = np.unique(np.linspace(0, len(ways) - 1, PROBES).astype(int))
    probes = np.vstack([ways[probed], job.lattice])
    elements = np.append(job.atoms.numbers[probed], job.atoms.numbers[[anchor] * len(job.lattice)])

    def passing(rotations: np.ndarray) -> np.ndarray:
        hit, misses = result.nearest(probes @ rotations + result.atoms.positions[image])
        is_near = np.linalg.norm(misses, axis=-1) < ROUGH
        passes = (is_near & (result.atoms.numbers[hit] == elements)).all(axis=1)
        kept_order = (hit[:, : len(probed)] == probed).sum(axis=1)
        ranking = np.argsort(-kept_order, kind="stable")
        return rotations[ranking[passes[ranking]]]

    yield from passing(np.eye(3)[None])
    yield from passing(_guessed_rotations(job, result, ways, image))


def _guessed_rotations(job: Shape, result: Shape, ways: np.ndarray, image: int) -> np.ndarray:
    """Return (R, 3, 3): all that take two of the job's vectors to like ones of the result.

    The two are cell vectors, or else the ``ways`` (N, 3) from the anchor to far atoms.
    """
    vectors = list(job.lattice[:2])
    options = [result.translations] * len(vectors)
    while len(vectors) < 2:
        offsets = np.cross(ways, vectors[0] / np.linalg.norm(vectors[0])) if vectors else ways
        lengths = np.linalg.norm(offsets, axis=1)
        if lengths.max() < 5 * TOLERANCE:  # a lone atom, or a straight line
            break
        far_atom = int(lengths.argmax())
        alike = result.atoms.positions[result.atoms.numbers == job.atoms.numbers[far_atom]]
        fractions = (alike - result.atoms.positions[image]) @ result.inverse
        nearest = (fractions - fractions.round() * result.atoms.pbc) @ result.basis
        vectors.append(ways[far_atom])
        options.append((nearest[:, None] + result.translations).reshape(-1, 3))
    options = [
        found[abs(np.linalg.norm(found, axis=1) - np.linalg.norm(vector)) < 4 * TOLERANCE]
        for vector, found in zip(vectors, options, strict=True)
    ]
    if len(vectors) < 2:
        ends = options[0] if vectors else np.empty((0, 3))
        rotations = [_best_rotation(vectors[0][None], end[None], np.eye(3)) for end in ends]
        return np.reshape(rotations, (-1, 3, 3))
    gaps = np.linalg.norm(options[0][:, None] - options[1], axis=-1)
    first, second = np.nonzero(abs(gaps - np.linalg.norm(vectors[0] - vectors[1])) < 8 * TOLERANCE)
    start = _frames(vectors[0][None], vectors[1][None])[0]
    frames = _frames(options[0][first], options[1][second])
    if _has_changed_hands(job.atoms, result.atoms):
        frames = np.concatenate([frames, frames * [[1], [1], [-1]]])
    return start.T @ frames


def _has_changed_hands(job: Atoms, result: Atoms) -> bool:
    return bool(job.pbc.all() and job.cell.handedness != result.cell.handedness)


def _frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the right-handed unit axes (R, 3, 3) that R pairs of vectors span."""
    normal = np.cross(first, second)
    axes = np.stack([first, np.cross(normal, first), normal], axis=1)
    return axes / np.maximum(np.linalg.norm(axes, axis=-1, keepdims=True), 1e-300)


def _best_rotation(starts: np.ndarray, ends: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Return Kabsch's rotation of vectors (V, 3). The guess decides what they leave open."""
    left, _, right = np.linalg.svd(starts.T @ ends + 1e-9 * guess)
    if np.linalg.det(left @ right) * np.linalg.det(guess) < 0:
        left[:, -1] *= -1
    return left @ right


def _fitted(job: Shape, result: Shape, anchor: int, image: int, guess: np.ndarray) -> Motion | None:
    """Pair the atoms under a guessed motion, fit the motion to all of them, and test it."""
    ways = job.atoms.positions - job.atoms.positions[anchor]
    order, misses = result.nearest(ways @ guess + result.atoms.positions[image])
    if (
        len(np.unique(order)) < len(order)
        or (result.atoms.numbers[order] != job.atoms.numbers).any()
    ):
        return None
    steps = (job.lattice @ guess @ result.inverse).round() * result.atoms.pbc
    if not _is_primitive(steps) or not _moments_agree(job.atoms, result.atoms, order):
        return None
    images = ways @ guess + misses
    starts = np.vstack([ways - ways.mean(axis=0), job.lattice])
    ends = np.vstack([images - images.mean(axis=0), steps @ result.basis])
    rotation = _best_rotation(starts, ends, guess)
    deviation = float(np.linalg.norm(starts @ rotation - ends, axis=1).max())
    return Motion(rotation, order, deviation) if deviation < TOLERANCE else None


def _is_primitive(steps: np.ndarray) -> bool:
    """Tell whether K lattice vectors, as whole steps (K, 3), skip no point in their span."""
    if not len(steps):
        return True
    minors = [np.linalg.det(steps[:, columns]) for columns in combinations(range(3), len(steps))]
    return bool(np.gcd.reduce(np.round(minors).astype(int)) == 1)


def _moments_agree(job: Atoms, result: Atoms, order: np.ndarray) -> bool:
    """Tell whether paired atoms have the same initial moments, where both structures state any."""
    asked = job.get_initial_magnetic_moments()
    given = result.get_initial_magnetic_moments()[order]
    if not asked.any() or not given.any():
        return True
    return asked.shape == given.shape and np.allclose(asked, given, atol=0.01)
