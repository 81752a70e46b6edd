"""The ways in which a cell at constant pressure may deform."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.structures.vacuum import filled_axes

CELL_SHAPES = ("auto", "free", "fixed")
"""The first is the default."""
NEXT_TO_NONE = 0.01
"""GPa. Such a pressure leaves a slab as it is, whatever volume it is counted over."""


@dataclass(frozen=True)
class Strains:
    """All symmetric strains within some directions, or only an even stretch of them."""

    directions: np.ndarray
    """(3, 3): the projection onto those directions."""
    change_shape: bool

    @classmethod
    def of(cls, atoms: Atoms, pressure: float, cell_shape: str) -> Self:
        """Return the strains of this cell while it is solid. ``pressure`` is in GPa.

        What cannot be kept at constant pressure is refused.
        """
        if not atoms.pbc.all():
            raise InputError(
                "constant pressure needs a cell that is periodic in all three directions"
            )
        if atoms.constraints:
            raise InputError(
                f"the constraint {type(atoms.constraints[0]).__name__} cannot hold at constant "
                "pressure, since the cell moves every atom and the stress lacks the constraint's "
                "forces. Remove it, or leave out the pressure"
            )
        filled = filled_axes(atoms)
        if cell_shape == "fixed" or filled.all():
            return cls(np.eye(3), change_shape=cell_shape != "fixed")
        if not filled.any() or abs(pressure) > NEXT_TO_NONE:
            cause = "a pressure would depend on its width" if filled.any() else "no axis can relax"
            raise InputError(
                f"the cell has a vacuum, and so {cause}. Keep the cell fixed, give a slab or a "
                "wire zero pressure, or squeeze the vacuum too (--cell-shape fixed)"
            )
        vectors = atoms.cell.array[filled]
        return cls(np.linalg.pinv(vectors) @ vectors, change_shape=True)

    @property
    def dimensions(self) -> int:
        return round(np.trace(self.directions))

    def of_a_fluid(self) -> Strains:
        """Return those that are left once the matter flows.

        None are left with a vacuum, since surface tension would draw a film into a thread.
        """
        directions = self.directions if self.dimensions == 3 else np.zeros((3, 3))
        return Strains(directions, change_shape=False)

    def part_of(self, tensor: np.ndarray) -> np.ndarray:
        """Return the orthogonal projection of a tensor (3, 3) onto these strains."""
        within = self.directions @ (tensor + tensor.T) @ self.directions / 2
        if self.change_shape:
            return within
        return self.directions * np.trace(within) / max(self.dimensions, 1)

    def shape_part_of(self, tensor: np.ndarray) -> np.ndarray:
        """Return the part of that projection which keeps the volume."""
        return self.part_of(tensor) - Strains(self.directions, False).part_of(tensor)
