"""The small moves that a structure's constraints allow, as coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from ase.filters import FrechetCellFilter
from scipy.linalg import block_diag, null_space, orth

from ase_uq.learning.searching.bonds import VOIGT
from ase_uq.structures.geometry import fixed_atoms

TINY = 1e-3
"""Å, for finite differences."""


class Motions:
    """D orthonormal directions in Å, without those that move the structure as a whole.

    ``cell`` holds the options of a cell filter, if the cell may change too.
    """

    def __init__(self, atoms: Atoms, cell: Mapping[str, Any] | None = None) -> None:
        self._origin = atoms.copy()
        self._cell = cell
        self._start = self._movable(self._origin).get_positions()
        self.basis, rigid = _of_atoms(self._origin)
        """(3 N, D), or (3 N + 9, D) with the cell."""
        masses = np.repeat(atoms.get_masses(), 3)
        # A vibration keeps the centre of mass at rest, and does not turn the structure.
        recoil = np.linalg.solve(rigid.T * masses @ rigid, rigid.T * masses @ self.basis)
        moves = self.basis - rigid @ recoil
        self.masses = moves.T * masses @ moves
        """(D, D) in u."""
        if cell is not None:
            strains = _of_cell(cell)
            self.basis = block_diag(self.basis, strains)
            self.masses = block_diag(self.masses, masses.mean() * np.eye(strains.shape[1]))

    def moved(self, step: np.ndarray) -> Atoms:
        """Return a copy after a step (D,)."""
        atoms = self._origin.copy()
        self._movable(atoms).set_positions(self._start + self.in_space(step))
        return atoms

    def in_space(self, step: np.ndarray) -> np.ndarray:
        """Return the moves (N, 3) of a step (D,), with three more rows for a cell."""
        return (self.basis @ step).reshape(-1, 3)

    def way_to(self, atoms: Atoms) -> np.ndarray:
        """Return the step (D,) to a structure nearby."""
        return self.basis.T @ (self._movable(atoms).get_positions() - self._start).ravel()

    def gradient(self, atoms: Atoms, calculator: Any = None) -> np.ndarray:
        """Return (D,) in eV/Å, by this calculator or the structure's own, with its constraints."""
        if calculator:
            atoms = atoms.copy()
            atoms.calc = calculator
        return -self.basis.T @ self._movable(atoms).get_forces().ravel()

    def hessian(self, calculator: Any) -> np.ndarray:
        """Return (D, D) in eV/Å²."""
        steps = TINY * np.eye(self.basis.shape[1])
        here = self.gradient(self._origin, calculator)
        rows = np.array([self.gradient(self.moved(step), calculator) - here for step in steps])
        return (rows + rows.T).reshape(steps.shape) / (2 * TINY)

    def _movable(self, atoms: Atoms) -> Any:
        if self._cell is None:
            return atoms
        # With this factor, a strain is about as stiff as an atom's move.
        own = FrechetCellFilter(atoms, **self._cell, exp_cell_factor=2 * len(atoms) ** 0.5)
        own.orig_cell = self._origin.cell.array
        return own


def _of_atoms(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """Return the allowed moves (3 N, D) within a structure, and those (3 N, up to 6) of it all."""
    basis = np.eye(3 * len(atoms))[:, np.repeat(~fixed_atoms(atoms), 3)]
    if basis.size and not all(isinstance(own, FixAtoms) for own in atoms.constraints):
        moves = []
        for direction in basis.T:
            own = atoms.copy()
            own.set_positions(atoms.positions + TINY * direction.reshape(-1, 3))
            moves.append((own.positions - atoms.positions).ravel() / TINY)
        axes, sizes, _ = np.linalg.svd(np.transpose(moves), full_matrices=False)
        basis = axes[:, sizes > 0.05]
    arms = atoms.positions - atoms.positions.mean(axis=0)
    whole = [np.tile(axis, len(atoms)) for axis in np.eye(3)]
    whole += [np.cross(axis, arms).ravel() for axis in np.eye(3)] * (not atoms.pbc.any())
    if not basis.size:
        return basis, basis
    axes, shares, _ = np.linalg.svd(basis.T @ orth(np.transpose(whole), 1e-3), full_matrices=False)
    free = axes[:, shares > 0.999]
    return basis @ null_space(free.T) if free.size else basis, basis @ free


def _of_cell(options: Mapping[str, Any]) -> np.ndarray:
    """Return the strains (9, up to 6) that a filter with these options allows."""
    strains = np.zeros((6, 3, 3))
    for strain, (a, b) in zip(strains, VOIGT, strict=True):
        strain[a, b] = strain[b, a] = 1
    volume = np.trace(strains, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3
    strains = volume if options.get("hydrostatic_strain") else strains
    strains = strains - volume * bool(options.get("constant_volume"))
    return orth((strains * options.get("mask", 1.0)).reshape(6, 9).T)
