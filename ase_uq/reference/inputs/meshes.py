"""k-point meshes that follow the cell, and that stay the same where energies are compared.

A mesh is three counts of k-points, one along each reciprocal axis. Its density along an axis is the
count times the spacing of the lattice planes, which is the width in Å of the supercell that the
mesh stands for. Two structures on different meshes have errors that do not cancel, so cells that
are nearly the same share one mesh.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import spglib
from ase import Atoms
from scipy.linalg import eigvalsh

from ase_uq.structures.electronic_state import is_molecule
from ase_uq.structures.vacuum import filled_axes

Mesh = tuple[int, ...]
"""The number of k-points along each of the three reciprocal axes."""
GAMMA: Mesh = (1, 1, 1)
"""The mesh of the Γ point alone."""


@dataclass(frozen=True)
class MeshSettings:
    """When two cells share a mesh. The values were set by hand."""

    rounding: float = 0.02
    """A mesh may be under the density by this share. Otherwise a cell that is a hair smaller than
    the input's would get one more point along each axis."""
    strain_within_run: float = 0.05
    """A cell that is strained by less than this from an earlier one of the same atoms keeps its
    mesh. That covers the breathing of a cell at constant pressure."""
    strain_within_search: float = 0.35
    """The same within one search, for any atoms. A cell that differs by more is taken for another
    cell, such as a supercell, and not for a strained copy."""


MESHES = MeshSettings()


class MeshedCell(NamedTuple):
    """A cell and the mesh that it was computed on."""

    vectors: np.ndarray
    """(3, 3) in Å: the cell vectors, as rows."""
    sampled: np.ndarray
    """(3,): which axes are periodic and run through no vacuum, and so need k-points."""
    mesh: Mesh

    @classmethod
    def of(cls, atoms: Atoms, mesh: Iterable[int]) -> MeshedCell:
        """Return a structure's cell with this mesh."""
        sampled = np.zeros(3, dtype=bool) if is_molecule(atoms) else filled_axes(atoms)
        return cls(atoms.cell.complete().array, sampled, tuple(int(count) for count in mesh))

    @property
    def plane_spacings(self) -> np.ndarray:
        """(3,) in Å: the distance between the lattice planes across each axis."""
        return 1 / np.linalg.norm(np.linalg.inv(self.vectors), axis=0)

    @property
    def density(self) -> float:
        """The density in Å that the user has chosen with this mesh.

        It is the largest along any axis with several points. An axis with one point may simply be
        longer than it has to be, so for Γ alone it is the smallest.
        """
        counts = np.array(self.mesh)
        densities = counts * self.plane_spacings
        if (self.sampled & (counts > 1)).any():
            return float(densities[self.sampled & (counts > 1)].max())
        return float(densities[self.sampled if self.sampled.any() else slice(None)].min())

    def strain_to(self, other: MeshedCell, axes: np.ndarray) -> float:
        """Return the largest logarithmic strain between two cells, within the ``axes`` (3,)."""
        if not axes.any():
            return 0.0
        first = self.vectors[axes]
        second = other.vectors[axes]
        squared_stretches = eigvalsh(second @ second.T, first @ first.T)
        return float(abs(np.log(squared_stretches)).max() / 2)

    def is_strained_copy(self, other: MeshedCell, limit: float) -> bool:
        """Tell whether both have vacuum in the same directions, and differ by a small strain."""
        same_axes = np.array_equal(self.sampled, other.sampled)
        return same_axes and self.strain_to(other, self.sampled) < limit


def breaks_symmetry(cell: MeshedCell, shift: np.ndarray) -> bool:
    """Tell whether a ``shift`` (3,) in steps breaks the symmetry that a lattice nearly has.

    The usual shift by half a step does so in the primitive cell of fcc, and in a hexagonal plane.
    """
    tolerance = MESHES.strain_within_run * np.linalg.norm(cell.vectors, axis=1).min()
    # spglib gives a deprecation warning at every call.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        symmetry = spglib.get_symmetry((cell.vectors.tolist(), [(0, 0, 0)], [1]), symprec=tolerance)
    if symmetry is None:
        return False
    first_point = shift * cell.sampled / cell.mesh
    steps = (first_point @ symmetry["rotations"] - first_point) * cell.mesh
    return not np.allclose(steps, steps.round())


def at_density(atoms: Atoms, density: float) -> MeshedCell:
    """Return the cell with the coarsest mesh of this density in Å. Vacuum gets one point."""
    cell = MeshedCell.of(atoms, GAMMA)
    counts = np.ceil((1 - MESHES.rounding) * density / cell.plane_spacings)
    mesh = np.where(cell.sampled, np.maximum(counts, 1), 1)
    return cell._replace(mesh=tuple(int(count) for count in mesh))


def shared_within_run(cell: MeshedCell, earlier: Iterable[MeshedCell]) -> Mesh | None:
    """Return the mesh of the first ``earlier`` cell that this one is a strained copy of."""
    for other in earlier:
        if other.is_strained_copy(cell, MESHES.strain_within_run):
            return other.mesh
    return None


def shared_within_search(cell: MeshedCell, earlier: Iterable[MeshedCell]) -> Mesh | None:
    """Return the mesh that keeps a cell comparable with the ``earlier`` ones of its search.

    A strained copy keeps the whole mesh. A cell that only shares a plane with an earlier one, as a
    slab does with its bulk, keeps the mesh in that plane.
    """
    earlier = list(earlier)
    for other in earlier:
        if other.is_strained_copy(cell, MESHES.strain_within_search):
            return other.mesh
    for other in earlier:
        for plane in ~np.eye(3, dtype=bool):
            is_sampled = (cell.sampled & other.sampled)[plane].all()
            if is_sampled and other.strain_to(cell, plane) < MESHES.strain_within_run:
                return tuple(np.where(plane, other.mesh, cell.mesh).tolist())
    return None
