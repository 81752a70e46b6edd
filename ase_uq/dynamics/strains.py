"""The strains by which a cell may deform at constant pressure.

The barostat projects the force on the cell onto these. They depend on the user's choice of cell
shape, and on whether the cell has a vacuum, as that of a slab or a wire does.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.structures.vacuum import filled_axes

CELL_SHAPES = ("auto", "free", "fixed")
"""The choices for the cell's shape, which `Thermostat` describes. The first is the default."""
NEGLIGIBLE_PRESSURE = 0.01
"""GPa. The highest pressure allowed with a vacuum. It is too low to deform any slab."""


@dataclass(frozen=True)
class Strains:
    """A space of allowed strains: all symmetric ones in some directions, or an even stretch."""

    directions: np.ndarray
    """The projection matrix (3, 3) onto the directions in which the cell may deform."""
    change_shape: bool
    """If false, all of those directions are stretched by the same factor."""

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
        # A filled axis is one that runs through no vacuum.
        filled = filled_axes(atoms)
        if cell_shape == "fixed" or filled.all():
            return cls(np.eye(3), change_shape=cell_shape != "fixed")
        if not filled.any() or abs(pressure) > NEGLIGIBLE_PRESSURE:
            cause = "a pressure would depend on its width" if filled.any() else "no axis can relax"
            raise InputError(
                f"the cell has a vacuum, and so {cause}. Keep the cell fixed, give a slab or a "
                "wire zero pressure, or squeeze the vacuum too (--cell-shape fixed)"
            )
        vectors = atoms.cell.array[filled]
        return cls(np.linalg.pinv(vectors) @ vectors, change_shape=True)

    @property
    def dimensions(self) -> int:
        """The number of directions in which the cell may deform, from 0 to 3."""
        return round(np.trace(self.directions))

    def for_fluid(self) -> Strains:
        """Return the strains that remain once the matter flows, which is a change of volume.

        None are left with a vacuum, since surface tension would draw a film into a thread.
        """
        directions = self.directions if self.dimensions == 3 else np.zeros((3, 3))
        return Strains(directions, change_shape=False)

    def project(self, tensor: np.ndarray) -> np.ndarray:
        """Return the orthogonal projection of a tensor (3, 3) onto these strains."""
        within = self.directions @ (tensor + tensor.T) @ self.directions / 2
        if self.change_shape:
            return within
        return self.directions * np.trace(within) / max(self.dimensions, 1)

    def project_at_fixed_volume(self, tensor: np.ndarray) -> np.ndarray:
        """Return the part (3, 3) of that projection which changes only the shape."""
        return self.project(tensor) - Strains(self.directions, False).project(tensor)
