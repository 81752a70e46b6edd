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
from ase_uq.workflows.numbers.springs import Springs
from ase_uq.workflows.numbers.stationary import Evaluate, largest_move, moved, point_by_differences


@dataclass(frozen=True)
class DisplacementSettings:
    """How far a molecule is displaced along a mode. The values were set by hand."""

    energy: float = 0.004
    """eV that a displacement is to cost. That is well over the noise of a converged SCF."""
    longest: float = 0.03
    """Å that an atom may move. A soft mode is curved, so a long straight move stretches bonds."""
    quartic_share: float = 0.02
    """After a central difference, the two estimates of a curvature differ by no more than this
    share, which is several times a bond's quartic term. Anything more is noise of the energies."""


DISPLACEMENTS = DisplacementSettings()


class LabelledHessian:
    """Labels the modes of the model's ``guess`` at one geometry, and gives their Hessian."""

    def __init__(self, reference: Evaluate, model: Evaluate, guess: Point) -> None:
        self._reference = reference
        self._model = model
        self._guess = guess
        curvatures, self._modes = guess.modes
        # A mode that the model takes for soft may stretch bonds all the same.
        springs = point_by_differences(Springs(guess.atoms), guess.atoms).hessian
        stiffnesses = np.maximum(
            abs(curvatures), np.diag(self._modes.T @ springs @ self._modes) / 2
        )
        self._stiffnesses = stiffnesses
        by_energy = np.sqrt(2 * DISPLACEMENTS.energy / np.maximum(stiffnesses, 1e-12))
        by_length = [DISPLACEMENTS.longest / largest_move(mode) for mode in self._modes.T]
        self._steps = np.minimum(by_energy, by_length)
        """(M,) in Å √u: the displacement along each mode."""
        energies, gradients = reference([guess.atoms])
        self.energy = float(energies[0])
        self.gradient = gradients[0]
        """(3N,) in eV/Å: the reference's, at this geometry."""
        self._gap_at_centre = self._gaps(np.zeros((1, len(self.gradient))))

        everything = np.arange(len(curvatures))
        self._slopes, self._disagreements = self._measure(everything, 1)
        self.one_sided = set(everything.tolist())
        """The modes that have a label on one side only."""

    def label_other_side(self, modes: Sequence[int]) -> None:
        """Give these modes central differences, in which the cubic terms cancel."""
        rows = np.array(modes)
        slopes, disagreements = self._measure(rows, -1)
        self._slopes[rows] = (self._slopes[rows] + slopes) / 2
        limits = DISPLACEMENTS.quartic_share * self._stiffnesses[rows]
        remaining = (self._disagreements[rows] + disagreements) / 2
        self._disagreements[rows] = np.clip(remaining, -limits, limits)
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
        # The same one of the two estimates may be the better for all modes.
        common = rng.normal() * np.diag(self._disagreements / 2)
        return self._cartesian(sizes * (draws + np.triu(draws, 1).T) + common)

    def _measure(self, modes: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Label K modes on the ``side`` 1 or −1, and return what that shows of the gap.

        That is its change of gradient (K, M) divided by the step, and by how much (K,) a curvature
        that also uses the energy differs from the one in there.
        """
        steps = side * self._steps[modes]
        moves = (self._modes[:, modes] * steps).T
        energies, gradients = self._gaps(moves)
        centre_energy, centre_gradient = self._gap_at_centre
        rises = energies - centre_energy - moves @ centre_gradient[0]
        slopes = (gradients - centre_gradient) @ self._modes / steps[:, None]
        by_gradient = slopes[np.arange(len(modes)), modes]
        # For a cubic, 6 (E − g₀ s) / s² − 2 Δg / s is the curvature at the centre.
        with_energy = 6 * rises / steps**2 - 2 * by_gradient
        return slopes, with_energy - by_gradient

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
