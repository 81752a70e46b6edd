"""Reaction coordinates, with their gradients for many frames of one structure at once.

In shapes, K counts the frames and N the atoms of each. Between periodic images, the nearest counts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from ase import Atoms, geometry

from ase_uq.errors import InputError
from ase_uq.uncertainty.estimate import as_numbers

FULL_TURN = 360.0
"""The period of a dihedral, in degrees."""
DISPLACEMENT = 1e-6
"""Å. The step of the finite differences that give the gradient of a user's function."""
FULL_GRADIENT_INTERVAL = 20
"""Every so many calls, a user's function is tried on the atoms that have not mattered so far."""


class Coordinate(ABC):
    """A number that describes a structure, such as a distance."""

    name = "coordinate"
    unit = ""
    is_periodic = False
    limits = (-np.inf, np.inf)
    """It can take only values between these."""

    @abstractmethod
    def measure(self, frames: Sequence[Atoms]) -> tuple[np.ndarray, np.ndarray]:
        """Return the values (K,), and their derivatives (K, N, 3) by the positions."""

    def values(self, frames: Sequence[Atoms]) -> np.ndarray:
        """Return the values (K,) alone."""
        return self.measure(frames)[0]

    def gap(self, final: Any, initial: Any) -> Any:
        """Return the change between two values. A dihedral takes the short way round."""
        change = final - initial
        return (change + FULL_TURN / 2) % FULL_TURN - FULL_TURN / 2 if self.is_periodic else change

    def text(self, value: float) -> str:
        """Return a value with its unit."""
        return f"{value + 0:.3g}{' ' if self.unit == 'Å' else ''}{self.unit}"


class _AlongChain(Coordinate):
    """A coordinate of the vectors from each atom of a chain to the next."""

    def __init__(self, atoms: Atoms, indices: Sequence[int]) -> None:
        self._indices = _checked_indices(atoms, indices)
        chain = "–".join(f"{atoms.symbols[index]}{index}" for index in self._indices)
        self.name = f"{type(self).__name__.lower()} {chain}"
        self._lattice = geometry.minkowski_reduce(atoms.cell.complete(), atoms.pbc)[0][atoms.pbc]
        self._inverse = np.linalg.pinv(self._lattice)

    @abstractmethod
    def _of_bonds(self, *bonds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values (K,) and the derivatives (K, chain, 3), from vectors (K, 3)."""

    def measure(self, frames: Sequence[Atoms]) -> tuple[np.ndarray, np.ndarray]:
        """Return the values (K,), and their derivatives (K, N, 3) by the positions."""
        bonds = np.diff([atoms.positions[self._indices] for atoms in frames], axis=1)
        bonds -= np.rint(bonds @ self._inverse) @ self._lattice
        values, derivatives = self._of_bonds(*bonds.swapaxes(0, 1))
        gradients = np.zeros((len(frames), len(frames[0]), 3))
        gradients[:, self._indices] = derivatives
        return values, gradients


class Distance(_AlongChain):
    """The distance between two atoms."""

    unit = "Å"

    def __init__(self, atoms: Atoms, indices: Sequence[int]) -> None:
        super().__init__(atoms, indices)
        widths = 1 / np.linalg.norm(self._inverse, axis=0)
        # Beyond half of the cell's width, another periodic image may be nearer.
        self.limits = (0.0, widths.min(initial=np.inf) / 2)

    def _of_bonds(self, *bonds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.norm(bonds[0], axis=1), geometry.get_distances_derivatives(bonds[0])


class Angle(_AlongChain):
    """The angle at the second of three atoms."""

    unit = "°"
    limits = (0.0, 180.0)

    def _of_bonds(self, *bonds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        arms = -bonds[0], bonds[1]
        return geometry.get_angles(*arms), geometry.get_angles_derivatives(*arms)


class Dihedral(_AlongChain):
    """The dihedral of four atoms, with the sign of ASE's ``get_dihedral``."""

    unit = "°"
    is_periodic = True

    def _of_bonds(self, *bonds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return geometry.get_dihedrals(*bonds), geometry.get_dihedrals_derivatives(*bonds)


class Transfer(_AlongChain):
    """The distance of the second of three atoms from the first, less that from the third."""

    unit = "Å"

    def _of_bonds(self, *bonds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.linalg.norm(bonds, axis=2)
        first, second = np.array(bonds) / lengths[:, :, None]
        return lengths[0] - lengths[1], np.stack([-first, first + second, -second], axis=1)


class UserFunction(Coordinate):
    """A function from `Atoms` to a number. Its gradient comes from finite differences."""

    def __init__(self, atoms: Atoms, function: Callable[[Atoms], float]) -> None:
        self._function = function
        self._matters = np.zeros(len(atoms), dtype=bool)
        self._calls = 0
        value = as_numbers(function(atoms.copy()), "the coordinate")
        if value.shape or not np.isfinite(value):
            raise InputError(f"the coordinate must return one finite number, not {value}")

    def values(self, frames: Sequence[Atoms]) -> np.ndarray:
        """Return the values (K,) alone."""
        return np.array([self._function(atoms) for atoms in frames], dtype=float)

    def measure(self, frames: Sequence[Atoms]) -> tuple[np.ndarray, np.ndarray]:
        """Return the values (K,), and their derivatives (K, N, 3) by the positions."""
        is_tried = self._matters | (self._calls % FULL_GRADIENT_INTERVAL == 0)
        self._calls += 1
        values = self.values(frames)
        gradients = np.zeros((len(frames), len(is_tried), 3))
        for atoms, value, gradient in zip(frames, values, gradients, strict=True):
            for index in np.flatnonzero(is_tried):
                position = atoms.positions[index]
                for axis, original in enumerate(position.tolist()):
                    position[axis] = original + DISPLACEMENT
                    gradient[index, axis] = (self._function(atoms) - value) / DISPLACEMENT
                    position[axis] = original
        self._matters |= gradients.any(axis=(0, 2))
        return values, gradients


def as_coordinate(atoms: Atoms, given: Any) -> Coordinate:
    """Return the coordinate that a user has given as atom indices, or as a function."""
    if isinstance(given, Coordinate):
        return given
    if callable(given):
        return UserFunction(atoms, given)
    indices = _checked_indices(atoms, given)
    kinds: dict[int, Callable[[Atoms, list[int]], Coordinate]] = {
        2: Distance,
        3: Angle,
        4: Dihedral,
    }
    if len(indices) not in kinds:
        raise InputError(f"a coordinate has 2, 3 or 4 atoms, and not {len(indices)}")
    return kinds[len(indices)](atoms, indices)


def _checked_indices(atoms: Atoms, given: Any) -> list[int]:
    """Return the indices of different atoms of the structure, or raise an error."""
    indices = np.ravel(given).tolist()
    if not all(isinstance(index, Integral) for index in indices):
        raise InputError(f"a coordinate is a list of atom indices or a function, not {given!r:.60}")
    for index in indices:
        if not 0 <= index < len(atoms):
            raise InputError(f"there is no atom {index}: they count from 0 to {len(atoms) - 1}")
    if len(set(indices)) < len(indices):
        raise InputError("the coordinate names an atom twice")
    return indices
