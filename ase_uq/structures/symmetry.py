"""The symmetry of a crystal, slab or molecule, and the averaging of forces and stress over it.

An operation is a rotation or reflection, with the permutation of the atoms that it causes. Atoms
are only swapped if they have the same element, initial moment and initial charge.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import spglib
from ase import Atoms
from ase.cell import Cell
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress
from scipy.spatial import KDTree

TOLERANCE = 1e-4
"""Å by which an atom may be off its symmetric place. It allows for the rounding of files, and lies
well under the 0.001 Å by which ASE rattles atoms in order to break a symmetry."""


class Operation(NamedTuple):
    """A symmetry operation on N atoms."""

    rotation: np.ndarray
    """(3, 3). A vector, as a row, times this is the vector's image."""
    images: np.ndarray
    """(N,): the atom onto which each atom is mapped."""


class Symmetry:
    """The symmetry group of one structure of N atoms.

    A supercell has thousands of operations. So the group is kept as its pure translations and one
    operation for each rotation, and an average runs over the one list and then over the other.
    """

    def __init__(self, atoms: Atoms) -> None:
        self._positions = atoms.positions.copy()
        self._cell = atoms.cell.array * atoms.pbc[:, None]
        self._translations: list[Operation] = []
        self._rotations: list[Operation] = []
        if atoms.pbc.any():
            self._translations, self._rotations = _space_group(atoms)
        else:
            self._rotations = list(_point_group(atoms))

    @property
    def is_trivial(self) -> bool:
        """Whether the identity is its only operation."""
        return len(self._translations) <= 1 and len(self._rotations) <= 1

    def holds_for(self, atoms: Atoms) -> bool:
        """Tell whether the same atoms, in other places and another cell, still have it."""
        if self.is_trivial:
            return True
        strain = np.linalg.pinv(self._cell) @ (atoms.cell.array * atoms.pbc[:, None] - self._cell)
        moves = atoms.positions - self._positions - self._positions @ strain
        moves -= moves.mean(axis=0)
        atoms_off = abs(self.averaged_vectors(moves) - moves).max()
        cell_off = abs(self._cell @ (self._averaged_tensor(strain) - strain)).max()
        return bool(max(atoms_off, cell_off) < TOLERANCE)

    def averaged_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return the symmetric part of one vector on each atom (N, 3), such as the forces."""
        for operations in (self._translations, self._rotations):
            if len(operations) > 1:
                copies = [vectors[images] @ rotation.T for rotation, images in operations]
                vectors = np.mean(copies, axis=0)
        return vectors

    def averaged_stress(self, stress: np.ndarray) -> np.ndarray:
        """Return the symmetric part of a stress (6,) in Voigt's order."""
        tensor = voigt_6_to_full_3x3_stress(stress)
        return full_3x3_to_voigt_6_stress(self._averaged_tensor(tensor))

    def _averaged_tensor(self, tensor: np.ndarray) -> np.ndarray:
        if len(self._rotations) <= 1:
            return tensor
        return np.mean([rotation @ tensor @ rotation.T for rotation, _ in self._rotations], axis=0)


def _species(atoms: Atoms) -> np.ndarray:
    """Return numbers (N,) that are equal for atoms which an operation may swap."""
    columns = atoms.numbers, atoms.get_initial_magnetic_moments(), atoms.get_initial_charges()
    return np.unique(np.column_stack(columns).round(3), axis=0, return_inverse=True)[1].ravel()


def _space_group(atoms: Atoms) -> tuple[list[Operation], list[Operation]]:
    """Return the pure translations of a periodic structure, and one operation for each rotation."""
    cell = np.array(Cell(atoms.cell.array * atoms.pbc[:, None]).complete())
    # An open direction gets so long a vector that no operation mixes it with a periodic one.
    cell[~atoms.pbc] *= 3 * np.ptp(atoms.positions) + 2 * atoms.cell.lengths().max()
    inverse = np.linalg.inv(cell)
    fractions = atoms.positions @ inverse
    structure: Any = cell, fractions, _species(atoms)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        found = spglib.get_symmetry(structure, symprec=TOLERANCE)
    if found is None:
        return [], []
    tree = KDTree(fractions % 1 % 1, boxsize=1)  # a tiny negative number modulo 1 rounds to 1
    translations = []
    by_rotation: dict[bytes, Operation] = {}
    for matrix, shift in zip(found["rotations"], found["translations"], strict=True):
        is_translation = np.array_equal(matrix, np.eye(3))
        if not is_translation and matrix.tobytes() in by_rotation:
            continue
        images = tree.query((fractions @ matrix.T + shift) % 1)[1]
        operation = Operation(inverse @ matrix.T @ cell, images)
        by_rotation.setdefault(matrix.tobytes(), operation)
        if is_translation:
            translations.append(operation)
    return translations, list(by_rotation.values())


def _point_group(atoms: Atoms) -> Iterator[Operation]:
    """Yield the operations of a molecule. A linear one gets enough of them to keep it linear."""
    arms = atoms.positions - atoms.positions.mean(axis=0)
    return _operations(arms, _species(atoms), TOLERANCE)


def proper_rotation_count(arms: np.ndarray, species: np.ndarray, tolerance: float) -> int:
    """Count the rotations of a nonlinear molecule that map it onto itself within ``tolerance`` Å.

    ``arms`` (N, 3) are the positions about the centre, and like atoms have equal ``species`` (N,).
    """
    operations = _operations(arms, species, tolerance)
    return len({images.tobytes() for rotation, images in operations if np.linalg.det(rotation) > 0})


def _operations(arms: np.ndarray, species: np.ndarray, tolerance: float) -> Iterator[Operation]:
    tree = KDTree(arms)
    for rotation in _candidate_rotations(arms, tolerance):
        misses, images = tree.query(arms @ rotation)
        if misses.max() < tolerance and np.array_equal(species[images], species):
            yield Operation(rotation, images)


def _candidate_rotations(arms: np.ndarray, tolerance: float) -> Iterator[np.ndarray]:
    """Yield each orthogonal matrix that maps two of the vectors (N, 3) onto two like ones."""
    lengths = np.linalg.norm(arms, axis=1)
    if lengths.max() < tolerance:
        return
    first = arms[lengths.argmax()]
    from_axis = np.linalg.norm(np.cross(arms, first), axis=1) / lengths.max()
    if from_axis.max() < tolerance:
        axes = np.linalg.svd(first[None])[2]
        for signs in product((1, -1), repeat=3):
            yield axes.T @ np.diag(signs) @ axes
        return
    second = arms[from_axis.argmax()]
    like_first = arms[abs(lengths - np.linalg.norm(first)) < tolerance]
    like_second = arms[abs(lengths - np.linalg.norm(second)) < tolerance]
    for one, other in product(like_first, like_second):
        if abs(np.linalg.norm(one - other) - np.linalg.norm(first - second)) < 2 * tolerance:
            for hand in (1, -1):
                yield _axes(first, second).T @ np.diag([1, 1, hand]) @ _axes(one, other)


def _axes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the right-handed unit axes (3, 3), as rows, that two vectors span."""
    normal = np.cross(first, second)
    axes = np.array([first, np.cross(normal, first), normal])
    return axes / np.linalg.norm(axes, axis=1, keepdims=True)
