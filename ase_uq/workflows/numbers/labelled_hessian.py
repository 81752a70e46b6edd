"""The reference's Hessian of a molecule, from one label for each of its vibrations.

The molecule is displaced to one side along each normal mode of the model. Only the gap between the
reference and the model is differenced, so the model takes out most of the anharmonicity that spoils
a one-sided difference. A label gives the curvature of that gap twice: from its gradient, and from
its energy together with the gradient. The two disagree where anharmonicity or noise is left, and
such a mode can get a label on its other side too. M counts the modes, and N the atoms.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ase_uq.observables.molecular_vibrations import Point
from ase_uq.workflows.numbers.stationary import Evaluate, largest_move, moved


@dataclass(frozen=True)
class DisplacementSettings:
    """How far a molecule is displaced along a mode. The values were set by hand."""

    energy: float = 0.004
    """eV that a displacement is to cost. That is well over the noise of a converged SCF."""
    longest: float = 0.03
    """Å that an atom may move. A soft mode is curved, so a long straight move stretches bonds."""


DISPLACEMENTS = DisplacementSettings()


class LabelledHessian:
    """Labels the modes of the model's ``guess`` at one geometry, and gives their Hessian."""

    def __init__(self, reference: Evaluate, model: Evaluate, guess: Point) -> None:
        self._reference = reference
        self._model = model
        self._guess = guess
        curvatures, self._modes = guess.modes
        by_energy = np.sqrt(2 * DISPLACEMENTS.energy / np.maximum(abs(curvatures), 1e-12))
        by_length = [DISPLACEMENTS.longest / largest_move(mode) for mode in self._modes.T]
        self._steps = np.minimum(by_energy, by_length)
        """(M,) in Å √u: the displacement along each mode."""
        energies, gradients = reference([guess.atoms])
        self.energy = float(energies[0])
        self.gradient = gradients[0]
        """(3N,) in eV/Å: the reference's, at this geometry."""
        self._gap_at_centre = self._gaps(np.zeros((1, len(self.gradient))))

        everything = np.arange(len(curvatures))
        rises, self._slopes = self._changes(everything, 1)
        """(M, M): row k is the gap's change of gradient along mode k, over its step."""
        # For a cubic, 6 (E − g₀ s) / s² − 2 Δg / s is the curvature at the centre.
        with_energy = 6 * rises / self._steps**2 - 2 * np.diag(self._slopes)
        self._disagreements = with_energy - np.diag(self._slopes)
        self.one_sided = set(everything.tolist())
        """The modes that have a label on one side only."""

    def label_other_side(self, modes: Sequence[int]) -> None:
        """Give these modes central differences, which need no energies."""
        rows = np.array(modes)
        self._slopes[rows] = (self._slopes[rows] + self._changes(rows, -1)[1]) / 2
        self._disagreements[rows] = 0
        self.one_sided -= set(modes)

    @property
    def point(self) -> Point:
        """The reference's energy and Hessian. Each curvature is the mean of its two estimates."""
        gap = (self._slopes + self._slopes.T) / 2 + np.diag(self._disagreements / 2)
        return Point(self._guess.atoms, self.energy, self._guess.hessian + self._cartesian(gap))

    def doubt(self, mode: int) -> np.ndarray:
        """Return (3N, 3N): how the Hessian changes if one estimate of this mode is right."""
        chosen = np.arange(len(self._steps)) == mode
        return self._cartesian(np.diag(chosen * self._disagreements / 2))

    def random_error(self, rng: np.random.Generator) -> np.ndarray:
        """Return (3N, 3N): an error such as the Hessian may have.

        Each entry between two modes was measured twice, and so shows its own error. A curvature has
        that of its two estimates, and the noise of the other entries of its row.
        """
        sizes = abs(self._slopes - self._slopes.T) / 2
        noise = np.median(sizes, axis=1)
        np.fill_diagonal(sizes, np.hypot(self._disagreements / 2, noise))
        draws = np.triu(rng.normal(size=sizes.shape))
        return self._cartesian(sizes * (draws + np.triu(draws, 1).T))

    def _changes(self, modes: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Return how the gap changes along K modes, to the ``side`` 1 or −1.

        That is its rise (K,) in eV beyond the slope at the centre, and its change of gradient
        (K, M) divided by the step.
        """
        steps = side * self._steps[modes]
        moves = (self._modes[:, modes] * steps).T
        energies, gradients = self._gaps(moves)
        centre_energy, centre_gradient = self._gap_at_centre
        rises = energies - centre_energy - moves @ centre_gradient[0]
        return rises, (gradients - centre_gradient) @ self._modes / steps[:, None]

    def _gaps(self, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the reference's energies and gradients less the model's, after these moves."""
        frames = [moved(self._guess.atoms, move) for move in moves]
        energies, gradients = self._reference(frames)
        model_energies, model_gradients = self._model(frames)
        return energies - model_energies, gradients - model_gradients

    def _cartesian(self, in_modes: np.ndarray) -> np.ndarray:
        """Return (3N, 3N) in eV/Å² for a matrix (M, M) between the modes."""
        momenta = np.repeat(self._guess.atoms.get_masses(), 3)[:, None] * self._modes
        return momenta @ in_modes @ momenta.T


def with_change(point: Point, change: np.ndarray) -> Point:
    """Return the point with (3N, 3N) added to its Hessian."""
    return replace(point, hessian=point.hessian + change)
