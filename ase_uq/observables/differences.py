"""`energy_difference`: a bar on a sum of energies, in which shared errors cancel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.estimate import Estimate
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.posterior import has_last_layer
from ase_uq.uncertainty.results import Results

Side = Atoms | Iterable[tuple[float, Atoms] | Atoms]
WAVES = 96
"""Random waves that stand for a Gaussian kernel between the atoms' surroundings."""


class Spread(NamedTuple):
    """The two parts of the bar on a sum of energies, in eV. They add in squares."""

    posterior: float
    unfamiliar: float


def energy_difference(calc: UncertainCalculator, final: Side, initial: Side) -> Estimate:
    """The energy of ``final`` less that of ``initial`` in eV, with a bar on that difference.

    Each side is `Atoms`, or a list of (coefficient, `Atoms`). So a vacancy's formation energy is
    ``energy_difference(calc, vacancy, [(len(vacancy) / len(crystal), crystal)])``. Atoms whose
    surroundings are the same on both sides add nothing to the bar.
    """
    model = model_of(calc)
    terms = [*_terms(final, "final"), *((-c, atoms) for c, atoms in _terms(initial, "initial"))]
    if not (terms := [term for term in terms if term[0]]):
        raise InputError("there is no structure on either side")
    weights = np.array([c for c, _ in terms])
    results = model.predict([a for _, a in terms])
    value = weights @ [own["energy"] for own in results.values]
    bars = results.bars
    posterior = model.calibration.posterior
    alpha = model.settings.alpha
    if bars.unknown.any():
        return Estimate(value, np.inf, bars.cause(int(bars.unknown.argmax())), alpha, "eV")
    left_open = bars.undetermined.of_sum(weights)
    if left_open.cause:
        return Estimate(value, np.inf, f"in this difference, {left_open.cause}", alpha, "eV")
    if posterior is None:
        bar = max(abs(weights) @ bars.bounded_energy_bars(), left_open.size)
        reason = f"the sum of the structures' own bars, since {why_no_posterior(model)}"
        return Estimate(value, bar, reason, alpha, "eV")
    parts = spread(model, results, weights)
    bar = np.hypot(*parts)
    reason = "from the posterior, calibrated on pairs of structures"
    if left_open.size > bar:
        bar = left_open.size
        reason = "the data bound the composition or the fragments only loosely"
    elif parts.unfamiliar > parts.posterior:
        reason = "some atoms are unlike the calibration data, and set the bar"
    return Estimate(value, bar, reason, alpha, "eV")


def spread(model: CalibratedModel, results: Results, weights: np.ndarray) -> Spread:
    """Return the bars of the sum of some structures' energies with these ``weights`` (S,)."""
    posterior = model.calibration.posterior
    bars = results.bars
    assert posterior is not None
    with one_blas_thread:
        rows = posterior.loadings(model.potential, results.frames, bars.signals.means)
        own = posterior.factor(model.settings.alpha) * np.linalg.norm(weights @ rows)
        unshared = _unfamiliar(bars, weights)
    # Two errors cancel no further than to the difference of their sizes.
    unequal = bars.pooled.alpha_factor * abs(weights @ bars.estimates.energies)
    return Spread(float(own), max(unshared, float(unequal)))


def model_of(calc: UncertainCalculator) -> CalibratedModel:
    """Return the calculator's model, if it has bars."""
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"pass the UncertainCalculator first, not {type(calc).__name__}")
    calc.model.require_calibration()
    return calc.model


def why_no_posterior(model: CalibratedModel) -> str:
    potential = model.potential
    if hasattr(potential, "members") or has_last_layer(potential):
        return "the model has no posterior yet; calibrate it again, with its training set"
    return f"{type(potential).__name__} has no last layer that was fitted here, and so no posterior"


def _unfamiliar(bars: Bars, weights: np.ndarray) -> float:
    """Take each atom's share of the estimate as the size of an error that like atoms share."""
    signals = bars.signals
    shares = bars.unfamiliar_shares * np.repeat(weights, signals.sizes)
    if not len(rows := np.flatnonzero(shares)):
        return 0.0
    numbers = signals.numbers[rows]
    if around := signals.training.references.get("surroundings"):
        points = around.whitened(signals.numbers, signals.part.pairs, rows)
        name = "surroundings"
    else:
        points = signals.atom_points[rows]
        name = "atom_nearest"
    # Far from the data, it takes a larger step to make an atom's error another one.
    lengths = np.linalg.norm(points, axis=1) + 1e-12
    points *= (np.arcsinh(lengths / bars.calibration.rule.edge(name)[numbers]) / lengths)[:, None]
    phases = (points @ _waves(points.shape[1])).astype(np.float32)
    by_element = shares[rows] * (numbers == np.unique(numbers)[:, None])
    total = sum(np.sum((by_element @ wave(phases)) ** 2) for wave in (np.cos, np.sin))
    return float(np.sqrt(total / WAVES))


@cache
def _waves(width: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(width, WAVES))


def _terms(side: Any, name: str) -> Sequence[tuple[float, Atoms]]:
    listed = (
        list(side) if isinstance(side, Iterable) and not isinstance(side, Atoms | str) else [side]
    )
    if len(listed) == 2 and isinstance(listed[0], Real):  # one bare pair
        listed = [listed]
    terms = [(1.0, own) if isinstance(own, Atoms) else own for own in listed]
    for own in terms:
        pair = isinstance(own, tuple | list) and len(own) == 2 and isinstance(own[1], Atoms)
        if not (pair and isinstance(own[0], Real) and np.isfinite(float(own[0]))):
            raise InputError(f"{name} must be Atoms, or a list of (coefficient, Atoms)")
    return [(float(c), atoms) for c, atoms in terms]
