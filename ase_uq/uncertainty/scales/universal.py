"""A scale for data of many elements, with too few labels of each to learn much about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from ase_uq.storage.arrays import checked
from ase_uq.uncertainty.conformal.quantiles import PooledQuantiles
from ase_uq.uncertainty.scales.base import Scale
from ase_uq.uncertainty.signals import Signals
from ase_uq.uncertainty.signals.base import stacked

SOFT_FORCE = 1.0
"""eV/Å. Well under this, a force errs by a fixed share, and says nothing of the energy's error."""
LEAST_ASYMMETRY = 0.002
"""About what the noise of a relaxation leaves on a symmetric site."""
LEAST_NEIGHBORS = 0.1
"""Keeps the bar of a lone atom above zero."""
RELAXED = 0.3
"""In a relaxed structure, the errors are the predicted forces to within this share."""
SHARE = 0.9
"""Of the errors, which the fitted law should just cover."""
POWER, ANY = (0.0, 5.0), (-10.0, 10.0)
"""The bounds of a fitted number. No signal may narrow a bar."""


@dataclass(frozen=True)
class PowerLawScale(Scale):
    """Powers of four signals: the size of the forces, strangeness, asymmetry and crowding.

    A force is off by a share of its size, and by what is left where it vanishes, which grows with
    asymmetry and crowding. The two add in quadrature. Eight numbers are all that it fits, so they
    carry over to chemical systems that it never saw.
    """

    name = "power-law"
    needs = "labels"
    quantiles = PooledQuantiles

    energy_powers: np.ndarray
    """(2,): asymmetry makes no energy error vanish."""
    force_law: np.ndarray
    """(6,): the five powers of the two terms, and the logarithm of the second's weight."""

    def energy(self, signals: Signals) -> np.ndarray:
        return np.exp(_of_structures(signals) @ self.energy_powers)

    def forces(self, signals: Signals) -> np.ndarray:
        return _force_scale(self.force_law, signals.nearby_force, signals)

    def stress(self, signals: Signals, forces: np.ndarray) -> np.ndarray:
        """Like the energy's, for a volume: a symmetric cell has a stress, though no forces."""
        return self.energy(signals) * signals.sizes / signals.volumes

    @classmethod
    def fitted(cls, signals: Signals, energy_errors: np.ndarray, force_errors: np.ndarray) -> Self:
        # Where the labels are relaxed, the predicted force is its own error. That would teach a
        # bar that vanishes wherever the model has relaxed, so the fit does not see those forces.
        force = np.where(_is_relaxed(signals, force_errors), 0.0, signals.nearby_force)
        structures = _of_structures(signals)
        per_atom = energy_errors / signals.sizes
        return cls(
            _fit(lambda powers: np.exp(structures @ powers), [POWER] * 2, per_atom),
            _fit(lambda law: _force_scale(law, force, signals), [POWER] * 5 + [ANY], force_errors),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(vars(self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(checked(arrays, "energy_powers", (2,)), checked(arrays, "force_law", (6,)))


def _force_scale(law: np.ndarray, force: np.ndarray, signals: Signals) -> np.ndarray:
    """Return it (A,), given the size (A,) of the forces around each atom in eV/Å."""
    strangeness = signals.strangeness
    asymmetry = signals.asymmetry + LEAST_ASYMMETRY
    crowding = signals.neighbor_weight + LEAST_NEIGHBORS
    share = np.hypot(force, SOFT_FORCE) ** (law[0] - 1) * strangeness ** law[1]
    at_rest = asymmetry ** law[2] * strangeness ** law[3] * crowding ** law[4] * np.exp(law[5])
    return np.hypot(share * force, at_rest)


def _of_structures(signals: Signals) -> np.ndarray:
    """Return the logarithms (S, 2) of their means."""
    force = np.hypot(signals.nearby_force, SOFT_FORCE)
    return np.log(signals.averages(np.c_[force, signals.strangeness]))


def _is_relaxed(signals: Signals, force_errors: np.ndarray) -> np.ndarray:
    """Return the mask (A,) of the atoms of structures whose labelled forces all but vanish."""
    if np.isnan(force_errors).all():
        return np.zeros(len(force_errors), dtype=bool)
    forces = stacked([np.asarray(own.forces) for own in signals.predictions])
    sizes = np.where(np.isnan(force_errors), 0.0, np.linalg.norm(forces, axis=1))
    left = signals.totals((sizes - np.nan_to_num(force_errors)) ** 2)
    return np.repeat(left < RELAXED**2 * signals.totals(sizes**2), signals.sizes)


def _fit(
    scale: Callable[[np.ndarray], np.ndarray], bounds: list[tuple[float, float]], errors: np.ndarray
) -> np.ndarray:
    """Return the numbers (K,) with which a scale (n,) best follows the larger errors."""
    from scipy.optimize import differential_evolution

    known = errors > 0
    if not known.any():
        return np.zeros(len(bounds))

    def pinball(numbers: np.ndarray) -> float:
        over = np.log(errors[known] / scale(numbers)[known])
        over -= np.quantile(over, SHARE)
        return float(np.mean((SHARE - (over < 0)) * over))

    # The loss has kinks, at which a search by gradients stops short.
    return differential_evolution(pinball, bounds, popsize=8, tol=1e-4, seed=0, polish=False).x
