"""A scale for data of many elements, with too few labels of each to learn much about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from ase_uq.storage.arrays import checked
from ase_uq.uncertainty.conformal.quantiles import PooledQuantiles
from ase_uq.uncertainty.scales.base import Scale
from ase_uq.uncertainty.signals import Signals

SOFT_FORCE = 1.0
"""eV/Å. Forces well under this say nothing of their error."""
LEAST_ASYMMETRY = 0.002
"""About what the noise of a relaxation leaves on a symmetric site."""
SHARE = 0.9
"""Of the errors, which the fitted law should just cover."""


@dataclass(frozen=True)
class PowerLawScale(Scale):
    """A product of powers of three signals: the size of the forces, strangeness and asymmetry.

    Its five powers are all that it fits, so they carry over to chemical systems that it never saw.
    """

    name, needs, quantiles = "power-law", "labels", PooledQuantiles

    energy_powers: np.ndarray
    """(2,): asymmetry makes no energy error vanish."""
    force_powers: np.ndarray
    """(3,)."""

    def energy(self, signals: Signals) -> np.ndarray:
        return np.exp(_of_structures(signals) @ self.energy_powers)

    def forces(self, signals: Signals) -> np.ndarray:
        return np.exp(_of_atoms(signals) @ self.force_powers)

    def stress(self, signals: Signals, forces: np.ndarray) -> np.ndarray:
        """Like the energy's, for a volume: a symmetric cell has a stress, though no forces."""
        return self.energy(signals) * signals.sizes / signals.volumes

    @classmethod
    def fitted(cls, signals: Signals, energy_errors: np.ndarray, force_errors: np.ndarray) -> Self:
        return cls(
            _powers(_of_structures(signals), energy_errors / signals.sizes),
            _powers(_of_atoms(signals), force_errors),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(vars(self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(checked(arrays, "energy_powers", (2,)), checked(arrays, "force_powers", (3,)))


def _of_atoms(signals: Signals) -> np.ndarray:
    """Return the logarithms (A, 3) of the signals."""
    force = np.hypot(signals.nearby_force, SOFT_FORCE)
    return np.log(np.c_[force, signals.strangeness, signals.asymmetry + LEAST_ASYMMETRY])


def _of_structures(signals: Signals) -> np.ndarray:
    """Return the logarithms (S, 2) of their means."""
    force = np.hypot(signals.nearby_force, SOFT_FORCE)
    return np.log(signals.averages(np.c_[force, signals.strangeness]))


def _powers(logarithms: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the powers (K,) of signals (n, K) that best follow a high quantile of the errors."""
    from scipy.optimize import minimize

    known = errors > 0
    if not known.any():
        return np.zeros(logarithms.shape[1])
    centred = logarithms[known] - logarithms[known].mean(axis=0)
    design, targets = np.c_[centred, np.ones(len(centred))], np.log(errors[known])

    def pinball(powers: np.ndarray) -> tuple[float, np.ndarray]:
        over = targets - design @ powers
        slopes = SHARE - (over < 0)
        return float(slopes @ over) / len(over), -slopes @ design / len(over)

    start = np.r_[np.zeros(centred.shape[1]), np.quantile(targets, SHARE)]
    bounds = [(0, None)] * centred.shape[1] + [(None, None)]  # no signal may narrow a bar
    return minimize(pinball, start, jac=True, bounds=bounds).x[:-1]
