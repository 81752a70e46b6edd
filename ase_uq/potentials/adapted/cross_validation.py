"""Folds and residuals, for the cross-validation of corrections, tuned networks and students.

A correction is a small network on top of another potential, and a student is a network that
imitates one. Each of the three chooses for itself which structures it can afford to leave out, and
how it trains without them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ase_uq.data.example import Example
from ase_uq.potentials.base import CrossValidationResiduals, Prediction


class Residual(NamedTuple):
    """A prediction minus its reference, for one structure of N atoms. NaN stands for unknown."""

    energy: float
    """In eV."""
    forces: np.ndarray
    """(N, 3) in eV/Å."""
    stress: np.ndarray
    """Voigt (6,) in eV/Å³."""

    @classmethod
    def unknown(cls, atom_count: int) -> Residual:
        """Return the residual of a structure that was not predicted."""
        return cls(np.nan, np.full((atom_count, 3), np.nan), np.full(6, np.nan))

    @classmethod
    def between(
        cls, prediction: Prediction, reference: Example | Prediction, atom_count: int
    ) -> Residual:
        """Return the difference of the two. A property that either lacks is unknown."""
        _, forces, stress = cls.unknown(atom_count)
        if prediction.forces is not None and reference.forces is not None:
            forces[:] = prediction.forces - reference.forces
        if prediction.stress is not None and reference.stress is not None:
            stress[:] = prediction.stress - reference.stress
        return cls(prediction.energy - reference.energy, forces, stress)


def assign_folds(keys: np.ndarray, left_out: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return the fold (S,) of each structure, or -1 for one that is always trained on.

    ``keys`` (S,) are the hashes that identify the structures. ``left_out`` (K,) are the distinct
    keys to be scored, and ``folds`` (K,) are their folds. Copies of a structure share a key, and so
    stay together.
    """
    fold_of_key = dict(zip(left_out.tolist(), folds.tolist(), strict=True))
    return np.array([fold_of_key.get(key, -1) for key in keys.tolist()])


def mean_error(residuals: Iterable[Residual]) -> float:
    """Return the mean over structures of √((ΔE / N)² + mean ΔF²), with eV and eV/Å as units.

    That is a force RMSE in which the energy per atom counts too. Unknown forces are left out.
    """
    squares = []
    for residual in residuals:
        energy_per_atom = residual.energy / len(residual.forces)
        known_components = max(np.isfinite(residual.forces).sum(), 1)
        squares.append(energy_per_atom**2 + np.nansum(residual.forces**2) / known_components)
    return float(np.mean(np.sqrt(squares)))


def as_held_out(
    keys: np.ndarray, folds: np.ndarray, residuals: Sequence[Residual]
) -> CrossValidationResiduals:
    """Join the residuals of S structures, with their keys (S,) and folds (S,), into one record."""
    return CrossValidationResiduals(
        keys=keys,
        folds=folds,
        energies=np.array([residual.energy for residual in residuals]),
        forces=np.concatenate([residual.forces for residual in residuals]),
        stresses=np.array([residual.stress for residual in residuals]),
        sizes=np.array([len(residual.forces) for residual in residuals]),
    )


def residuals_of(held_out: CrossValidationResiduals) -> list[Residual]:
    """Split a record into the residual of each structure."""
    forces = np.split(held_out.forces, np.cumsum(held_out.sizes)[:-1])
    return list(map(Residual, held_out.energies, forces, held_out.stresses))
