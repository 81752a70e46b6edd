"""Coordinates for the small displacements of a structure that its constraints allow.

Rigid translations and rotations are left out, so a Hessian in these coordinates has no zero modes
from them. The searches use it to tell a minimum from a saddle, and to climb to a saddle.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from ase.filters import FrechetCellFilter
from scipy.linalg import block_diag, null_space, orth

from ase_uq.learning.searching.pair_coordinates import VOIGT
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.structures.geometry import fixed_atoms


@dataclass(frozen=True)
class MotionSettings(StoredChoices):
    """The numerical choices in finding the allowed directions. They were set by hand."""

    difference_step: float = 1e-3
    """Å. The step of the finite differences, for a Hessian and for trying a constraint."""
    allowed_share: float = 0.05
    """A direction is allowed if the constraints let more than this share of a step through."""
    rigid_rank_tolerance: float = 1e-3
    """A rigid motion under this share of the largest is none, as a linear molecule's about its
    axis."""
    rigid_overlap: float = 0.999
    """A rigid motion is free if its overlap with the allowed directions is larger than this."""
    cell_factor: float = 2.0
    """A strain times this and √N is the cell's coordinate in Å. That makes a strain about as stiff
    as the displacement of an atom."""


class Motions:
    """D orthonormal directions in which a structure of N atoms may deform.

    A step is a vector (D,) in Å along them, from the structure given. ``cell`` holds the options of
    an ASE cell filter, if the cell may change too.
    """

    def __init__(
        self, atoms: Atoms, settings: MotionSettings, cell: Mapping[str, Any] | None = None
    ) -> None:
        self._origin = atoms.copy()
        self._settings = settings
        self._cell = cell
        self._origin_positions = self._movable(self._origin).get_positions()
        self.basis, rigid = _internal_and_rigid_motions(self._origin, settings)
        """The directions as columns: (3 N, D), or (3 N + 9, D) with the cell."""
        masses = np.repeat(atoms.get_masses(), 3)
        # A vibration keeps the centre of mass at rest, and does not turn the structure.
        recoil = np.linalg.solve(rigid.T * masses @ rigid, rigid.T * masses @ self.basis)
        vibrations = self.basis - rigid @ recoil
        self.masses = vibrations.T * masses @ vibrations
        """The mass matrix (D, D) in u."""
        if cell is not None:
            strains = _allowed_strains(cell)
            self.basis = block_diag(self.basis, strains)
            self.masses = block_diag(self.masses, masses.mean() * np.eye(strains.shape[1]))

    def moved(self, step: np.ndarray) -> Atoms:
        """Return a copy of the structure after a step (D,)."""
        atoms = self._origin.copy()
        self._movable(atoms).set_positions(self._origin_positions + self.cartesian(step))
        return atoms

    def cartesian(self, step: np.ndarray) -> np.ndarray:
        """Return the displacements (N, 3) of a step (D,), with three more rows for a cell."""
        return (self.basis @ step).reshape(-1, 3)

    def step_to(self, atoms: Atoms) -> np.ndarray:
        """Return the step (D,) that leads to a structure nearby."""
        displacements = self._movable(atoms).get_positions() - self._origin_positions
        return self.basis.T @ displacements.ravel()

    def gradient(self, atoms: Atoms, calculator: Any = None) -> np.ndarray:
        """Return the energy's gradient (D,) in eV/Å at a structure, with its constraints applied.

        Without a ``calculator``, the one that is attached to the structure gives the forces.
        """
        if calculator:
            atoms = atoms.copy()
            atoms.calc = calculator
        return -self.basis.T @ self._movable(atoms).get_forces().ravel()

    def hessian(self, calculator: Any) -> np.ndarray:
        """Return a calculator's Hessian (D, D) in eV/Å², from forward differences."""
        length = self._settings.difference_step
        steps = length * np.eye(self.basis.shape[1])
        at_origin = self.gradient(self._origin, calculator)
        rows = np.array([self.gradient(self.moved(step), calculator) - at_origin for step in steps])
        return (rows + rows.T).reshape(steps.shape) / (2 * length)

    def _movable(self, atoms: Atoms) -> Any:
        """Return the atoms, inside a cell filter if the cell may change."""
        if self._cell is None:
            return atoms
        factor = self._settings.cell_factor * len(atoms) ** 0.5
        cell_filter = FrechetCellFilter(atoms, **self._cell, exp_cell_factor=factor)
        cell_filter.orig_cell = self._origin.cell.array
        return cell_filter


def _internal_and_rigid_motions(
    atoms: Atoms, settings: MotionSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Split the allowed displacements into internal ones (3 N, D) and rigid ones (3 N, up to 6)."""
    allowed = _allowed_displacements(atoms, settings)
    if not allowed.size:
        return allowed, allowed
    rigid = [np.tile(axis, len(atoms)) for axis in np.eye(3)]
    if not atoms.pbc.any():
        from_centre = atoms.positions - atoms.positions.mean(axis=0)
        rigid += [np.cross(axis, from_centre).ravel() for axis in np.eye(3)]
    rigid_basis = orth(np.transpose(rigid), settings.rigid_rank_tolerance)
    axes, overlaps, _ = np.linalg.svd(allowed.T @ rigid_basis, full_matrices=False)
    free_rigid = axes[:, overlaps > settings.rigid_overlap]
    internal = allowed @ null_space(free_rigid.T) if free_rigid.size else allowed
    return internal, allowed @ free_rigid


def _allowed_displacements(atoms: Atoms, settings: MotionSettings) -> np.ndarray:
    """Return orthonormal columns of length 3 N that span what the constraints allow."""
    basis = np.eye(3 * len(atoms))[:, np.repeat(~fixed_atoms(atoms), 3)]
    only_fixes_atoms = all(isinstance(constraint, FixAtoms) for constraint in atoms.constraints)
    if only_fixes_atoms or not basis.size:
        return basis
    # For any other constraint, try each direction and see what is left of the step.
    length = settings.difference_step
    responses = []
    for direction in basis.T:
        displaced = atoms.copy()
        displaced.set_positions(atoms.positions + length * direction.reshape(-1, 3))
        responses.append((displaced.positions - atoms.positions).ravel() / length)
    axes, shares, _ = np.linalg.svd(np.transpose(responses), full_matrices=False)
    return axes[:, shares > settings.allowed_share]


def _allowed_strains(options: Mapping[str, Any]) -> np.ndarray:
    """Return orthonormal strains (9, up to 6) that a cell filter with these options allows."""
    strains = np.zeros((6, 3, 3))
    for strain, (a, b) in zip(strains, VOIGT, strict=True):
        strain[a, b] = strain[b, a] = 1
    isotropic_parts = np.trace(strains, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3
    if options.get("hydrostatic_strain"):
        strains = isotropic_parts
    if options.get("constant_volume"):
        strains = strains - isotropic_parts
    return orth((strains * options.get("mask", 1.0)).reshape(6, 9).T)
