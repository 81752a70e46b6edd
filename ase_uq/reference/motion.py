"""The rigid motion, wrapping and order of atoms that turn a job's structure into its result's.

A job is a structure that was sent to the reference calculation. DFT codes and users' scripts sort
atoms, wrap them, turn the cell, choose other cell vectors and put molecules in boxes. None of that
changes the physics, so the forces and the stress can be mapped back to the job.

`find_motion` picks one atom of the job as the anchor, and tries each atom of the result as its
image. For each, it guesses rotations from two vectors, pairs up all atoms, and refines the rotation
with Kabsch's algorithm.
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
"""How far in Å an atom or a cell vector may be off. Three printed decimals give half of that."""
EXACT = 2e-5
"""A fit that is this close, in Å, cannot be bettered, since most codes print five decimals."""


@dataclass(frozen=True)
class MotionSearchSettings:
    """How a motion is searched for. Where no reason is given, a value was set by hand."""

    rough_tolerance: float = 0.1
    """How far in Å an atom may be off under a motion that was guessed from two vectors alone."""
    probe_atoms: int = 6
    """The number of atoms on which a guessed motion is tried, before it is tried on all."""
    further_images: int = 3
    """How many more images of the anchor are tried once a motion fits, but not exactly."""
    improvement_factor: int = 2
    """A later motion replaces an earlier, likelier one only if it fits this many times better."""
    length_tolerance: float = 4 * TOLERANCE
    """How far in Å the length of one of the two vectors may differ between job and result."""
    separation_tolerance: float = 8 * TOLERANCE
    """The same for the distance between the tips of the two vectors."""
    collinear_tolerance: float = 5 * TOLERANCE
    """Atoms within this many Å of a line, or of a point, give no further vector."""
    max_lattice_steps: int = 2
    """The result's lattice vectors are tried up to this many steps along each reduced axis."""
    min_rotation: float = 0.01
    """A rotation matrix whose entries are this close to the identity's may come from rounding."""
    moment_tolerance: float = 0.01
    """How far the initial magnetic moments of paired atoms may differ, in Bohr magnetons."""
    neighbor_cutoff: float = 3.5
    """The range in Å of an atom's environment. It is short, so that in a box that was added around
    a molecule no periodic image counts."""
    cutoff_in_covalent_radii: float = 2.5
    """The range is at least this many times the largest covalent radius."""


MOTION_SEARCH = MotionSearchSettings()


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
        return bool(abs(self.rotation - np.eye(3)).max() > MOTION_SEARCH.min_rotation)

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

        Each column sums the one before over an atom's neighbours, with weights that fall with the
        distance. So each sees one shell further. The first starts from the roots of the atomic
        numbers.
        """
        numbers = self.atoms.numbers
        covalent_cutoff = MOTION_SEARCH.cutoff_in_covalent_radii * covalent_radii[numbers].max()
        cutoff = max(MOTION_SEARCH.neighbor_cutoff, covalent_cutoff)
        pairs = find_pairs(self.atoms, cutoff - stretch)
        weights = 1 - (pairs.distances() + stretch) / cutoff
        first, second = pairs.ends.T
        columns = [np.sqrt(numbers)]
        for _ in range(3):
            sums = np.bincount(first, weights * columns[-1][second], len(numbers))
            sums = sums + np.bincount(second, weights * columns[-1][first], len(numbers))
            columns.append(sums)
        return np.transpose(columns[1:])

    def nearest(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the atom (...) nearest to each point (..., 3), and the vector to it in Å.

        The vector (..., 3) leads to the atom's nearest periodic image.
        """
        indices = self._tree.query(self._tree_coordinates(points))[1]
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
        most = MOTION_SEARCH.max_lattice_steps
        steps = np.array(list(product(range(-most, most + 1), repeat=len(self.lattice))))
        return steps @ self.lattice

    @cached_property
    def _tree(self) -> KDTree:
        box = np.linalg.norm(self.basis, axis=1) * self.atoms.pbc
        return KDTree(self._tree_coordinates(self.atoms.positions), boxsize=box)

    def _tree_coordinates(self, points: np.ndarray) -> np.ndarray:
        """Wrap points (..., 3) into the cell, and map that onto the k-d tree's rectangular box."""
        fractions = points @ self.inverse
        inside = np.minimum(fractions % 1, 1 - 1e-12)  # the tree refuses a point on the far face
        return np.where(self.atoms.pbc, inside, fractions) * np.linalg.norm(self.basis, axis=1)


def find_motion(job: Shape, result: Shape) -> Motion | None:
    """Return the motion that lays the job onto the result within `TOLERANCE`, if there is one.

    Where symmetry allows several, atoms that stayed in their place or their order are preferred.
    A mirror image counts only where the handedness of the cell has changed too.
    """
    if not np.array_equal(np.sort(job.atoms.numbers), np.sort(result.atoms.numbers)):
        return None
    if len(result.lattice) < len(job.lattice):
        backwards = find_motion(result, job)
        return backwards.inverse() if backwards else None
    anchor = _most_distinctive_atom(job)
    best: Motion | None = None
    tries_left = MOTION_SEARCH.further_images
    for image in _possible_images(job, result, anchor):
        for rotation in _possible_rotations(job, result, anchor, image):
            motion = _fitted_motion(job, result, anchor, image, rotation)
            if motion and _is_clearly_better(motion, best):
                best = motion
            if best and best.deviation < EXACT:
                return best
        if best:
            tries_left -= 1
        if tries_left < 0:
            break
    return best


def _is_clearly_better(motion: Motion, best: Motion | None) -> bool:
    return best is None or motion.deviation < best.deviation / MOTION_SEARCH.improvement_factor


def _most_distinctive_atom(shape: Shape) -> int:
    """Return the atom of the rarest element whose environment is the least typical."""
    numbers = shape.atoms.numbers
    elements, counts = np.unique(numbers, return_counts=True)
    rarest = np.flatnonzero(numbers == elements[counts.argmin()])
    environments = shape.environments[rarest]
    distinctiveness = np.linalg.norm(environments - np.median(environments, axis=0), axis=1)
    return int(rarest[distinctiveness.argmax()])


def _possible_images(job: Shape, result: Shape, anchor: int) -> list[int]:
    """Return the result's atoms that the anchor may have become, the likeliest first."""
    dissimilarity = np.linalg.norm(result.environments - job.environments[anchor], axis=1)
    images = [anchor, *np.argsort(dissimilarity, kind="stable").tolist()]
    in_place, offset = result.nearest(job.atoms.positions[anchor])
    if np.linalg.norm(offset) < TOLERANCE:
        images.insert(0, int(in_place))
    element = job.atoms.numbers[anchor]
    return [image for image in dict.fromkeys(images) if result.atoms.numbers[image] == element]


def _possible_rotations(job: Shape, result: Shape, anchor: int, image: int) -> Iterator[np.ndarray]:
    """Yield the rotations (3, 3) about the anchor that put a few atoms on atoms of the result."""
    displacements = job.atoms.positions - job.atoms.positions[anchor]
    probed = np.unique(
        np.linspace(0, len(displacements) - 1, MOTION_SEARCH.probe_atoms).astype(int)
    )
    probes = np.vstack([displacements[probed], job.lattice])
    elements = np.append(job.atoms.numbers[probed], job.atoms.numbers[[anchor] * len(job.lattice)])

    def plausible(rotations: np.ndarray) -> np.ndarray:
        """Return those that fit the probes, first the ones that keep the order of atoms."""
        hit, misses = result.nearest(probes @ rotations + result.atoms.positions[image])
        is_near = np.linalg.norm(misses, axis=-1) < MOTION_SEARCH.rough_tolerance
        passes = (is_near & (result.atoms.numbers[hit] == elements)).all(axis=1)
        kept_order = (hit[:, : len(probed)] == probed).sum(axis=1)
        ranking = np.argsort(-kept_order, kind="stable")
        return rotations[ranking[passes[ranking]]]

    yield from plausible(np.eye(3)[None])
    yield from plausible(_guessed_rotations(job, result, displacements, image))


def _guessed_rotations(
    job: Shape, result: Shape, displacements: np.ndarray, image: int
) -> np.ndarray:
    """Return all rotations (R, 3, 3) that take two vectors of the job to like ones of the result.

    The two are cell vectors, or else the ``displacements`` (N, 3) from the anchor to far atoms.
    """
    vectors = list(job.lattice[:2])
    counterparts = [result.translations] * len(vectors)
    while len(vectors) < 2:
        offsets = displacements
        if vectors:  # the second vector should be far from the line of the first
            offsets = np.cross(displacements, vectors[0] / np.linalg.norm(vectors[0]))
        lengths = np.linalg.norm(offsets, axis=1)
        if lengths.max() < MOTION_SEARCH.collinear_tolerance:  # a lone atom, or a straight line
            break
        far_atom = int(lengths.argmax())
        alike = result.atoms.positions[result.atoms.numbers == job.atoms.numbers[far_atom]]
        fractions = (alike - result.atoms.positions[image]) @ result.inverse
        nearest = (fractions - fractions.round() * result.atoms.pbc) @ result.basis
        vectors.append(displacements[far_atom])
        counterparts.append((nearest[:, None] + result.translations).reshape(-1, 3))
    counterparts = [
        _of_same_length(candidates, vector)
        for vector, candidates in zip(vectors, counterparts, strict=True)
    ]
    if len(vectors) < 2:
        ends = counterparts[0] if vectors else np.empty((0, 3))
        rotations = [_best_rotation(vectors[0][None], end[None], np.eye(3)) for end in ends]
        return np.reshape(rotations, (-1, 3, 3))
    gaps = np.linalg.norm(counterparts[0][:, None] - counterparts[1], axis=-1)
    mismatches = abs(gaps - np.linalg.norm(vectors[0] - vectors[1]))
    first, second = np.nonzero(mismatches < MOTION_SEARCH.separation_tolerance)
    start = _orthonormal_axes(vectors[0][None], vectors[1][None])[0]
    frames = _orthonormal_axes(counterparts[0][first], counterparts[1][second])
    if _handedness_differs(job.atoms, result.atoms):
        mirrored = frames * [[1], [1], [-1]]
        frames = np.concatenate([frames, mirrored])
    return start.T @ frames


def _of_same_length(candidates: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return those of the candidates (V, 3) that are as long as the vector."""
    mismatches = abs(np.linalg.norm(candidates, axis=1) - np.linalg.norm(vector))
    return candidates[mismatches < MOTION_SEARCH.length_tolerance]


def _handedness_differs(job: Atoms, result: Atoms) -> bool:
    return bool(job.pbc.all() and job.cell.handedness != result.cell.handedness)


def _orthonormal_axes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the right-handed unit axes (R, 3, 3) that R pairs of vectors span."""
    normal = np.cross(first, second)
    axes = np.stack([first, np.cross(normal, first), normal], axis=1)
    return axes / np.maximum(np.linalg.norm(axes, axis=-1, keepdims=True), 1e-300)


def _best_rotation(starts: np.ndarray, ends: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Return the rotation that best takes the vectors ``starts`` (V, 3) to ``ends`` (Kabsch).

    A tiny weight on the ``guess`` decides what the vectors leave open, as for a linear molecule.
    """
    left, _, right = np.linalg.svd(starts.T @ ends + 1e-9 * guess)
    if np.linalg.det(left @ right) * np.linalg.det(guess) < 0:
        left[:, -1] *= -1
    return left @ right


def _fitted_motion(
    job: Shape, result: Shape, anchor: int, image: int, guess: np.ndarray
) -> Motion | None:
    """Pair the atoms under a guessed motion, fit the motion to all of them, and test it."""
    displacements = job.atoms.positions - job.atoms.positions[anchor]
    order, misses = result.nearest(displacements @ guess + result.atoms.positions[image])
    if (
        len(np.unique(order)) < len(order)
        or (result.atoms.numbers[order] != job.atoms.numbers).any()
    ):
        return None
    steps = (job.lattice @ guess @ result.inverse).round() * result.atoms.pbc
    if not _is_primitive(steps) or not _moments_agree(job.atoms, result.atoms, order):
        return None
    images = displacements @ guess + misses
    starts = np.vstack([displacements - displacements.mean(axis=0), job.lattice])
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
    return asked.shape == given.shape and np.allclose(
        asked, given, atol=MOTION_SEARCH.moment_tolerance
    )
