"""A Gaussian posterior over the last layer of a potential, calibrated on pairs of structures.

It gives the bars of energy differences and derived quantities, in which errors partly cancel.

An atom's latents are its values in the last hidden layer. Let Φ be a structure's latents summed
over its atoms, followed by its element counts. The potentials E + δ·Φ fit the training set about as
well as E does, if δ has the covariance

    Σ = (XᵀX / s_E² + GᵀG / s_F² + λ)⁻¹

X holds Φ of the training structures, G its derivatives by the positions, and s the sizes of the
energy and force errors. Without G this is the method of Bigi et al. (arXiv:2403.02251). For an
ensemble, the members take the place of the posterior.

In shapes, S counts structures, D the latents of an atom, Z the elements, and K = D + Z.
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


@dataclass(frozen=True)
class PosteriorChoices:
    """How the posterior is built and calibrated. All were set by hand.

    GᵀG is estimated from random displacements of training structures, and not from every force.
    """

    most_displacements: int = 400
    """Largest number of displaced structures."""
    displaced_atoms: int = 12_000
    """Atoms in all displaced structures together, so that large cells get fewer displacements."""
    displacements_per_latent: int = 2
    """Large cells still get this many displacements for each latent dimension."""
    displacement: float = 1e-5
    """Å. Standard deviation of a displacement, small enough for a finite difference."""
    structures_for_all_pairs: int = 40
    """All pairs are scored among at most this many structures, which bounds their number."""


CHOICES = PosteriorChoices()
TINY = 1e-12
"""Added to a variance or a spread, so that dividing by it is safe."""
SMALLEST_EIGENVALUE = 1e-14
"""Keeps rounding from making an eigenvalue of the precision matrix zero or negative."""


@dataclass(frozen=True)
class TrainingRows(NamedArrays):
    """The matrices XᵀX and GᵀG of the training structures, which need none of their labels."""

    elements: np.ndarray
    """The atomic numbers (Z,) that are counted in Φ."""
    of_energies: np.ndarray
    """XᵀX (K, K), with each row of X divided by the root of its structure's atom count."""
    of_forces: np.ndarray
    """GᵀG (K, K), estimated from random displacements."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms], means: np.ndarray) -> TrainingRows:
        """Compute the matrices for training frames whose mean latents are ``means`` (S, D)."""
        elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
        sizes = np.array([len(atoms) for atoms in frames])
        rng = np.random.default_rng(0)
        rows = summed_latents(elements, frames, means) / np.sqrt(sizes)[:, None]
        affordable = CHOICES.displaced_atoms / sizes.mean()
        fewest = CHOICES.displacements_per_latent * means.shape[1]
        count = int(np.clip(affordable, fewest, CHOICES.most_displacements))
        chosen = np.resize(rng.permutation(len(frames)), count)
        moved = [frames[int(index)].copy() for index in chosen]
        for atoms in moved:
            atoms.positions += rng.normal(0, CHOICES.displacement, atoms.positions.shape)
        changes = (mean_latents(potential, moved) - means[chosen]) * sizes[chosen, None]
        slopes = changes / CHOICES.displacement
        slopes = np.pad(slopes, ((0, 0), (0, len(elements))))
        with one_blas_thread:
            return cls(elements, rows.T @ rows, slopes.T @ slopes * len(frames) / count)

    def root(self, errors: CalibrationErrors) -> np.ndarray:
        """Return R (K, K) with Σ = R Rᵀ, taking s_E and s_F from the calibration errors."""
        energy_variance = np.mean(errors.energy_errors**2 / errors.sizes) + TINY
        precision = self.of_energies / energy_variance
        force_errors = errors.force_errors[~np.isnan(errors.force_errors)]
        if len(force_errors):
            # A third of the squared length of a force error belongs to each component.
            precision = precision + self.of_forces / (np.mean(force_errors**2) / 3 + TINY)
        # The prior λ = 1 lets no component of δ spread by more than about 1 eV.
        scale = np.sqrt(np.diag(precision) + 1)
        with one_blas_thread:
            eigenvalues, axes = np.linalg.eigh(
                (precision + np.eye(len(scale))) / np.outer(scale, scale)
            )
        return axes / np.sqrt(np.maximum(eigenvalues, SMALLEST_EIGENVALUE)) / scale[:, None]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> TrainingRows:
        """Check the arrays of a model file, and build the matrices from them."""
        size = len(checked(arrays, "of_energies", (None, None)))
        return cls(
            checked(arrays, "elements", (None,), "i"),
            checked(arrays, "of_energies", (size, size)),
            checked(arrays, "of_forces", (size, size)),
        )


@dataclass(frozen=True)
class Posterior(NamedArrays):
    """The spread of plausible potentials, and how the errors of pairs compare with it."""

    elements: np.ndarray
    """The atomic numbers (Z,) that are counted in Φ."""
    root: np.ndarray
    """R (K, K) with Σ = R Rᵀ. It is empty for an ensemble."""
    scores: np.ndarray
    """For disjoint pairs of structures, the error of the energy difference over its spread."""
    all_scores: np.ndarray
    """The same for all pairs of a few structures, for when there are too few disjoint pairs."""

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
        """Calibrate a posterior, or return None if the potential can have none.

        ``means`` (S, D) are the mean latents of the calibration ``frames``, and ``residuals`` (S,)
        are their signed energy errors in eV.
        """
        empty = np.empty(0)
        if hasattr(potential, "members"):
            unscored = cls(empty.astype(int), np.empty((0, 0)), empty, empty)
        elif training is not None:
            unscored = cls(training.elements, training.root(errors), empty, empty)
        else:
            return None
        loadings = unscored.loadings(potential, frames, means)

        def scores(pairs: np.ndarray) -> np.ndarray:
            first, second = pairs.reshape(-1, 2).T
            spreads = np.linalg.norm(loadings[first] - loadings[second], axis=1)
            return abs(residuals[first] - residuals[second]) / (spreads + TINY)

        known = potential.elements or range(ELEMENTS)
        usable = np.flatnonzero([set(atoms.numbers).issubset(known) for atoms in frames])
        order = np.random.default_rng(0).permutation(usable)
        all_pairs = np.array(
            list(combinations(order[: CHOICES.structures_for_all_pairs], 2)), dtype=int
        )
        disjoint_pairs = order[: len(order) // 2 * 2]
        return cls(unscored.elements, unscored.root, scores(disjoint_pairs), scores(all_pairs))

    def loadings(
        self, potential: Potential, frames: Sequence[Atoms], means: np.ndarray
    ) -> np.ndarray:
        """Return how each energy depends on independent standard normal variables, (S, K) in eV.

        The spread of a weighted sum of energies is the length of the same sum of rows. For an
        ensemble, K is the number of members.
        """
        if self.root.size:
            return summed_latents(self.elements, frames, means) @ self.root
        members = potential.members  # type: ignore[attr-defined]
        blocks = []
        for _, chunk in in_chunks(frames):
            by_member = [member.predict_all(chunk) for member in members]
            blocks.append([[prediction.energy for prediction in row] for row in by_member])
        energies = np.hstack(blocks).T
        return (energies - energies.mean(axis=1, keepdims=True)) / np.sqrt(len(members) - 1)

    def is_exact(self, alpha: float) -> bool:
        """Tell whether there are enough disjoint pairs for a conformal quantile."""
        return len(self.scores) >= scores_needed(alpha)

    def factor(self, alpha: float) -> float:
        """Return the factor that turns a spread into a bar at the miscoverage rate α."""
        if self.is_exact(alpha):
            return conformal_quantile(self.scores, alpha)
        # These pairs share structures, so they give no conformal quantile. Half of α is used.
        return float(np.quantile(self.all_scores, 1 - alpha / 2, method="higher"))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Posterior:
        """Check the arrays of a model file, and build the posterior from them."""
        size = len(checked(arrays, "root", (None, None)))
        return cls(
            checked(arrays, "elements", (None,), "i"),
            checked(arrays, "root", (size, size)),
            checked(arrays, "scores", (None,)),
            checked(arrays, "all_scores", (None,)),
        )


def has_last_layer(potential: Potential) -> bool:
    """Tell whether a potential has differentiable latents and was fitted on the user's data."""
    return isinstance(potential, LastLayer) and not potential.needs_offsets


def mean_latents(potential: Potential, frames: Sequence[Atoms]) -> np.ndarray:
    """Return each frame's mean latent (S, D), in double precision."""
    by_frame = (
        latents for _, chunk in in_chunks(frames) for latents in potential.all_latents(chunk)
    )
    return np.array([latents.mean(axis=0) for latents in by_frame])


def summed_latents(elements: np.ndarray, frames: Sequence[Atoms], means: np.ndarray) -> np.ndarray:
    """Return Φ (S, K), given the counted ``elements`` and the mean latents (S, D)."""
    counts = element_counts([atoms.numbers for atoms in frames])
    return np.c_[means * counts.sum(axis=1, keepdims=True), counts[:, elements]]
