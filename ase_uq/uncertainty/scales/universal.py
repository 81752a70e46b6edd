"""The error scale for universal potentials, whose data have many elements and few labels of each.

An error scale guesses an error's size, and calibration turns it into a bar. This one fits nothing
that belongs to one element. The calibrations that ship with the package use it. In shapes, S counts
the structures and A all their atoms.
"""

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


@dataclass(frozen=True)
class UniversalScaleChoices:
    """The fixed numbers of `PowerLawScale` and of its fit. All were set by hand."""

    soft_force: float = 1.0
    """eV/Å. Well under this, a force errs by a fixed share, and says nothing of the energy."""
    least_asymmetry: float = 0.002
    """About the asymmetry that the noise of a relaxation leaves on a symmetric site."""
    least_crowding: float = 0.1
    """Added to the weighted neighbour count, to keep the bar of a lone atom above zero."""
    relaxed_tolerance: float = 0.3
    """A structure is relaxed if its force errors equal the predicted forces within this share."""
    covered_share: float = 0.9
    """The share of the errors that the fitted law should just cover."""
    power_bounds: tuple[float, float] = (0.0, 5.0)
    """The bounds on a power. It is never negative, since no signal may narrow a bar."""
    log_weight_bounds: tuple[float, float] = (-10.0, 10.0)
    """The bounds on the logarithm of the weight of the second force term."""
    population_per_parameter: int = 8
    """The population size of the differential evolution, for each fitted number."""
    tolerance: float = 1e-4
    """The relative spread of the losses at which that search stops."""


CHOICES = UniversalScaleChoices()


@dataclass(frozen=True)
class PowerLawScale(Scale):
    """An error scale that is a power law in four signals.

    They are the size F of the forces around an atom, its strangeness m (the Mahalanobis distance
    from all training atoms), the asymmetry a of its site, and its crowding c (a weighted count of
    its neighbours). With F̃ = √(F² + soft_force²) and means ⟨⟩ over a structure,

        energy scale = ⟨F̃⟩^e₀ · ⟨m⟩^e₁
        force scale² = (F · F̃^(p₀ - 1) · m^p₁)² + (a^p₂ · m^p₃ · c^p₄ · exp(p₅))²

    A force is thus off by a share of its size, and by an error that remains where it vanishes. Only
    these eight numbers are fitted, so they carry over to chemical systems that the fit never saw.
    """

    name = "power-law"
    needs = "labels"
    quantiles = PooledQuantiles

    energy_powers: np.ndarray
    """The powers e (2,). Asymmetry has none, since symmetry makes no energy error vanish."""
    force_law: np.ndarray
    """The numbers p (6,): five powers, and the logarithm of the second term's weight."""

    def energy(self, signals: Signals) -> np.ndarray:
        """Return the scale (S,) of each structure's energy error per atom."""
        return np.exp(_log_means(signals) @ self.energy_powers)

    def forces(self, signals: Signals) -> np.ndarray:
        """Return the scale (A,) of each atom's force error."""
        return _force_scale(self.force_law, signals.nearby_force, signals)

    def stress(self, signals: Signals, forces: np.ndarray) -> np.ndarray:
        """Return the energy scale per volume (S,), as a symmetric cell has stress but no forces."""
        return self.energy(signals) * signals.sizes / signals.volumes

    @classmethod
    def fitted(cls, signals: Signals, energy_errors: np.ndarray, force_errors: np.ndarray) -> Self:
        """Fit the eight numbers to the absolute errors (S,) and (A,) of some structures."""
        # Where the labels are relaxed, the predicted force equals its error. That would teach a
        # bar that vanishes wherever the model has relaxed, so the fit does not see those forces.
        force = np.where(_is_relaxed(signals, force_errors), 0.0, signals.nearby_force)
        log_means = _log_means(signals)
        per_atom = energy_errors / signals.sizes
        energy_bounds = [CHOICES.power_bounds] * 2
        force_bounds = [CHOICES.power_bounds] * 5 + [CHOICES.log_weight_bounds]
        return cls(
            _fit(lambda powers: np.exp(log_means @ powers), energy_bounds, per_atom),
            _fit(lambda law: _force_scale(law, force, signals), force_bounds, force_errors),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the fitted numbers, for a model file."""
        return dict(vars(self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild the scale from what `arrays` returned."""
        return cls(checked(arrays, "energy_powers", (2,)), checked(arrays, "force_law", (6,)))


def _force_scale(law: np.ndarray, force: np.ndarray, signals: Signals) -> np.ndarray:
    """Return the force scale (A,), given the size (A,) of the forces around each atom in eV/Å."""
    strangeness = signals.strangeness
    asymmetry = signals.asymmetry + CHOICES.least_asymmetry
    crowding = signals.neighbor_weight + CHOICES.least_crowding
    share = np.hypot(force, CHOICES.soft_force) ** (law[0] - 1) * strangeness ** law[1]
    at_rest = asymmetry ** law[2] * strangeness ** law[3] * crowding ** law[4] * np.exp(law[5])
    return np.hypot(share * force, at_rest)


def _log_means(signals: Signals) -> np.ndarray:
    """Return the logarithms (S, 2) of each structure's mean softened force and strangeness."""
    force = np.hypot(signals.nearby_force, CHOICES.soft_force)
    return np.log(signals.averages(np.c_[force, signals.strangeness]))


def _is_relaxed(signals: Signals, force_errors: np.ndarray) -> np.ndarray:
    """Return the mask (A,) of the atoms of structures whose labelled forces all but vanish."""
    if np.isnan(force_errors).all():
        return np.zeros(len(force_errors), dtype=bool)
    forces = stacked([np.asarray(prediction.forces) for prediction in signals.predictions])
    sizes = np.where(np.isnan(force_errors), 0.0, np.linalg.norm(forces, axis=1))
    mismatch = signals.totals((sizes - np.nan_to_num(force_errors)) ** 2)
    return np.repeat(
        mismatch < CHOICES.relaxed_tolerance**2 * signals.totals(sizes**2), signals.sizes
    )


def _fit(
    scale: Callable[[np.ndarray], np.ndarray], bounds: list[tuple[float, float]], errors: np.ndarray
) -> np.ndarray:
    """Return the parameters with which a scale (n,) best follows the larger errors (n,).

    This is quantile regression on the logarithms, with a free constant factor.
    """
    from scipy.optimize import differential_evolution

    known = errors > 0
    if not known.any():
        return np.zeros(len(bounds))

    def pinball_loss(parameters: np.ndarray) -> float:
        log_ratios = np.log(errors[known] / scale(parameters)[known])
        log_ratios -= np.quantile(log_ratios, CHOICES.covered_share)
        return float(np.mean((CHOICES.covered_share - (log_ratios < 0)) * log_ratios))

    # The loss has kinks, at which a search by gradients stops short.
    return differential_evolution(
        pinball_loss,
        bounds,
        popsize=CHOICES.population_per_parameter,
        tol=CHOICES.tolerance,
        seed=0,
        polish=False,
    ).x
