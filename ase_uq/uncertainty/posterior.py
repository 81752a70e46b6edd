"""A posterior over the last layer, and its calibration on pairs of structures.

Let Φ be a structure's latents summed over its atoms, and then its element counts. The potentials
E + δ·Φ, with δ of covariance Σ = (XᵀX / s_E² + GᵀG / s_F² + λ)⁻¹, fit the training set about as
well as E does. X holds Φ of the training structures, G its slopes, and s the sizes of the errors.
Without G this is the method of Bigi et al. (arXiv:2403.02251). An ensemble's members take its
place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from ase import Atoms

from ase_uq.data.composition import element_counts
from ase_uq.potentials.base import LastLayer, Potential
from ase_uq.potentials.chunks import in_chunks
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.storage.arrays import ELEMENTS, NamedArrays, checked
from ase_uq.uncertainty.conformal.quantile import conformal_quantile, scores_needed
from ase_uq.uncertainty.conformal.scores import CalibrationErrors

PROBES, PROBE_ATOMS, STEP = 400, 12_000, 1e-5
"""Random moves of this many Å stand for all forces. There are fewer of them in large cells."""
FEW_PAIRS = 40


@dataclass(frozen=True)
class TrainingRows(NamedArrays):
    """What the training structures say of δ. It needs none of their labels."""

    elements: np.ndarray
    """(Z,): the atomic numbers that are counted."""
    of_energies: np.ndarray
    """XᵀX (K, K), each row over the root of its atom count."""
    of_forces: np.ndarray
    """GᵀG (K, K)."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms], means: np.ndarray) -> TrainingRows:
        """``means`` (S, D) are the frames' mean latents."""
        elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
        sizes = np.array([len(atoms) for atoms in frames])
        rng = np.random.default_rng(0)
        rows = summed(elements, frames, means) / np.sqrt(sizes)[:, None]
        count = int(np.clip(PROBE_ATOMS / sizes.mean(), 2 * means.shape[1], PROBES))
        chosen = np.resize(rng.permutation(len(frames)), count)
        moved = [frames[int(index)].copy() for index in chosen]
        for atoms in moved:
            atoms.positions += rng.normal(0, STEP, atoms.positions.shape)
        slopes = (mean_latents(potential, moved) - means[chosen]) * sizes[chosen, None] / STEP
        slopes = np.pad(slopes, ((0, 0), (0, len(elements))))
        with one_blas_thread:
            return cls(elements, rows.T @ rows, slopes.T @ slopes * len(frames) / count)

    def root(self, errors: CalibrationErrors) -> np.ndarray:
        """Return R (K, K), with Σ = R Rᵀ, for errors of these sizes."""
        energy = np.mean(errors.energy_errors**2 / errors.sizes) + 1e-12
        precision = self.of_energies / energy
        forces = errors.force_errors[~np.isnan(errors.force_errors)]
        if len(forces):
            precision = precision + self.of_forces / (np.mean(forces**2) / 3 + 1e-12)
        # A weight of about 1 eV is the most that any direction can have.
        scale = np.sqrt(np.diag(precision) + 1)
        with one_blas_thread:
            values, axes = np.linalg.eigh((precision + np.eye(len(scale))) / np.outer(scale, scale))
        return axes / np.sqrt(np.maximum(values, 1e-14)) / scale[:, None]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> TrainingRows:
        shape = (len(checked(arrays, "of_energies", (None, None))),) * 2
        own = (checked(arrays, name, shape) for name in ("of_energies", "of_forces"))
        return cls(checked(arrays, "elements", (None,), "i"), *own)


@dataclass(frozen=True)
class Posterior(NamedArrays):
    """The spread of plausible potentials, and how the errors of pairs compare with it."""

    elements: np.ndarray
    root: np.ndarray
    """`TrainingRows.root`. It is empty for an ensemble."""
    scores: np.ndarray
    """The errors of disjoint pairs of calibration structures, over their spreads."""
    all_scores: np.ndarray
    """The same for all pairs, if there are few structures."""

    @classmethod
    def of(
        cls,
        potential: Potential,
        training: TrainingRows | None,
        frames: Sequence[Atoms],
        means: np.ndarray,
        residuals: np.ndarray,
        errors: CalibrationErrors,
    ) -> Posterior | None:
        """Calibrate on these mean latents and signed energy errors, if it can have one."""
        empty = np.empty(0)
        if hasattr(potential, "members"):
            own = cls(empty.astype(int), np.empty((0, 0)), empty, empty)
        elif training is not None:
            own = cls(training.elements, training.root(errors), empty, empty)
        else:
            return None
        loadings = own.loadings(potential, frames, means)

        def scores(pairs: np.ndarray) -> np.ndarray:
            a, b = pairs.reshape(-1, 2).T
            spreads = np.linalg.norm(loadings[a] - loadings[b], axis=1)
            return abs(residuals[a] - residuals[b]) / (spreads + 1e-12)

        known = potential.elements or range(ELEMENTS)
        usable = np.flatnonzero([set(atoms.numbers).issubset(known) for atoms in frames])
        order = np.random.default_rng(0).permutation(usable)
        every = np.array(list(combinations(order[:FEW_PAIRS], 2)), dtype=int)
        return cls(own.elements, own.root, scores(order[: len(order) // 2 * 2]), scores(every))

    def loadings(
        self, potential: Potential, frames: Sequence[Atoms], means: np.ndarray
    ) -> np.ndarray:
        """Return (S, K) in eV. A sum of energies spreads by the length of that sum of rows."""
        if self.root.size:
            return summed(self.elements, frames, means) @ self.root
        members = potential.members  # type: ignore[attr-defined]
        parts = [[m.predict_all(chunk) for m in members] for _, chunk in in_chunks(frames)]
        energies = np.hstack([[[own.energy for own in row] for row in part] for part in parts]).T
        return (energies - energies.mean(axis=1, keepdims=True)) / np.sqrt(len(members) - 1)

    def is_exact(self, alpha: float) -> bool:
        """Tell whether there are enough disjoint pairs for a conformal quantile."""
        return len(self.scores) >= scores_needed(alpha)

    def factor(self, alpha: float) -> float:
        """Return what turns a spread into a bar."""
        if self.is_exact(alpha):
            return conformal_quantile(self.scores, alpha)
        return float(np.quantile(self.all_scores, 1 - alpha / 2, method="higher"))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Posterior:
        size = len(checked(arrays, "root", (None, None)))
        own = (checked(arrays, name, (None,)) for name in ("scores", "all_scores"))
        return cls(
            checked(arrays, "elements", (None,), "i"), checked(arrays, "root", (size, size)), *own
        )


def has_last_layer(potential: Potential) -> bool:
    """Tell whether it has latents to differentiate, and was fitted on the training set at hand."""
    return isinstance(potential, LastLayer) and not potential.needs_offsets


def mean_latents(potential: Potential, frames: Sequence[Atoms]) -> np.ndarray:
    """Return (S, D), in double precision."""
    rows = (own for _, chunk in in_chunks(frames) for own in potential.all_latents(chunk))
    return np.array([own.mean(axis=0) for own in rows])


def summed(elements: np.ndarray, frames: Sequence[Atoms], means: np.ndarray) -> np.ndarray:
    """Return Φ (S, K)."""
    counts = element_counts([atoms.numbers for atoms in frames])
    return np.c_[means * counts.sum(axis=1, keepdims=True), counts[:, elements]]
