"""`energy_difference`: an error bar on a weighted sum of energies, in which shared errors cancel.

The bar has two parts, which add in squares. One is the spread of the sum under the posterior of the
model's last layer. The other is for atoms unlike the calibration data, whose errors the posterior
does not show; it cancels only between atoms with like surroundings.
"""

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
"""One side of a difference: a structure, or several, each with or without a coefficient."""
FOURIER_FEATURES = 96
"""How many random Fourier features approximate the Gaussian kernel between atoms' surroundings.
More would be more exact and slower; the number was set by hand."""


class BarParts(NamedTuple):
    """The two parts of the bar on a sum of energies, in eV. They add in squares."""

    posterior: float
    """From the posterior of the last layer."""
    unfamiliar: float
    """From atoms that are unlike the calibration data."""


def energy_difference(calc: UncertainCalculator, final: Side, initial: Side) -> Estimate:
    """Return the energy of ``final`` less that of ``initial`` in eV, with a bar on the difference.

    Each side is `Atoms`, or a list of (coefficient, `Atoms`). So a vacancy's formation energy is
    ``energy_difference(calc, vacancy, [(len(vacancy) / len(crystal), crystal)])``. Atoms whose
    surroundings are the same on both sides add nothing to the bar.
    """
    model = model_of(calc)
    terms = [*_terms(final, "final")]
    terms += [(-weight, atoms) for weight, atoms in _terms(initial, "initial")]
    terms = [(weight, atoms) for weight, atoms in terms if weight != 0]
    if not terms:
        raise InputError("there is no structure on either side")
    weights = np.array([weight for weight, _ in terms])
    results = model.predict([atoms for _, atoms in terms])
    value = weights @ [values["energy"] for values in results.values]
    bar, reason = bar_of_sum(model, results, weights)
    return Estimate(value, bar, reason, model.settings.alpha, "eV")


def bar_parts(model: CalibratedModel, results: Results, weights: np.ndarray) -> BarParts:
    """Return the parts of the bar on the sum of S structures' energies with ``weights`` (S,)."""
    posterior = model.calibration.posterior
    bars = results.bars
    assert posterior is not None
    with one_blas_thread:
        loadings = posterior.loadings(model.potential, results.frames, bars.signals.means)
        # The length of the summed loadings is the sum's spread, and the factor makes that a bar.
        from_posterior = posterior.factor(model.settings.alpha) * np.linalg.norm(weights @ loadings)
        uncancelled = _uncancelled_atom_errors(bars, weights)
    # Two errors cancel no further than to the difference of their sizes.
    # ``estimates.energies`` are the errors to expect outside the calibration data, and
    # ``alpha_factor`` turns those into bars at the user's α.
    difference_of_sizes = bars.pooled.alpha_factor * abs(weights @ bars.estimates.energies)
    return BarParts(float(from_posterior), max(uncancelled, float(difference_of_sizes)))


def model_of(calc: UncertainCalculator) -> CalibratedModel:
    """Return a calculator's model, or raise an error if it is not calibrated."""
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"pass the UncertainCalculator first, not {type(calc).__name__}")
    calc.model.require_calibration()
    return calc.model


def why_no_posterior(model: CalibratedModel) -> str:
    """Return the reason, for the user, why a model has no posterior."""
    potential = model.potential
    if hasattr(potential, "members") or has_last_layer(potential):
        return "the model has no posterior yet; calibrate it again, with its training set"
    return f"{type(potential).__name__} has no last layer that was fitted here, and so no posterior"


def bar_of_sum(model: CalibratedModel, results: Results, weights: np.ndarray) -> tuple[float, str]:
    """Return the bar in eV on a weighted sum of energies, and what it rests on."""
    bars = results.bars
    # An unknown structure has a new element, charge or spin.
    if bars.unknown.any():
        return np.inf, bars.cause(int(bars.unknown.argmax()))
    # The training data do not fix the energy of a new composition, of a free atom, or between
    # fragments beyond the model's cutoff. ``size`` is how large the part that does not cancel may
    # be in eV, and ``cause`` is set if it is infinite. The "bounded" bars leave that part out.
    undetermined = bars.undetermined.of_sum(weights)
    if undetermined.cause:
        return np.inf, f"in this difference, {undetermined.cause}"
    if model.calibration.posterior is None:
        bar = max(abs(weights) @ bars.bounded_energy_bars(), undetermined.size)
        return bar, f"the sum of the structures' own bars, since {why_no_posterior(model)}"
    parts = bar_parts(model, results, weights)
    bar = np.hypot(parts.posterior, parts.unfamiliar)
    if undetermined.size > bar:
        return undetermined.size, "the data bound the composition or the fragments only loosely"
    if parts.unfamiliar > parts.posterior:
        return bar, "some atoms are unlike the calibration data, and set the bar"
    return bar, "from the posterior, calibrated on pairs of structures"


def _uncancelled_atom_errors(bars: Bars, weights: np.ndarray) -> float:
    """Return what is left, in eV, of the unfamiliar atoms' energy errors in a weighted sum.

    Atom i has an estimated error sᵢ, which includes its structure's weight. The errors of two atoms
    of one element are taken to correlate by a Gaussian kernel k of their surroundings, so the
    result is √(Σ sᵢ sⱼ kᵢⱼ). Random Fourier features give that in time linear in the atoms.
    """
    signals = bars.signals
    errors = bars.extrapolation_shares * np.repeat(weights, signals.sizes)
    unfamiliar = np.flatnonzero(errors)
    if not len(unfamiliar):
        return 0.0
    numbers = signals.numbers[unfamiliar]
    points = _kernel_coordinates(bars, unfamiliar)
    phases = (points @ _wave_vectors(points.shape[1])).astype(np.float32)
    errors_by_element = errors[unfamiliar] * (numbers == np.unique(numbers)[:, None])
    total = sum(np.sum((errors_by_element @ wave(phases)) ** 2) for wave in (np.cos, np.sin))
    return float(np.sqrt(total / FOURIER_FEATURES))


def _kernel_coordinates(bars: Bars, atom_indices: np.ndarray) -> np.ndarray:
    """Describe some atoms' surroundings, in units of the length over which their errors correlate.

    The coordinates are descriptors of an atom's neighbours, or else its latent vector. The length
    is the distance from the training data at which the calibration data end, which is called their
    edge. Further out, it takes a larger change to give an atom another error, so distances are
    compressed by arcsinh.
    """
    signals = bars.signals
    surroundings = signals.training.references.get("surroundings")
    if surroundings:
        points = surroundings.whitened(signals.numbers, signals.part.pairs, atom_indices)
        signal = "surroundings"
    else:
        points = signals.atom_points[atom_indices]
        signal = "atom_nearest"
    edges = bars.calibration.rule.edge(signal)[signals.numbers[atom_indices]]
    lengths = np.linalg.norm(points, axis=1) + 1e-12
    points *= (np.arcsinh(lengths / edges) / lengths)[:, None]
    return points


@cache
def _wave_vectors(width: int) -> np.ndarray:
    """Return the fixed random wave vectors (width, features) of the Fourier features."""
    return np.random.default_rng(0).normal(size=(width, FOURIER_FEATURES))


def _terms(side: Any, name: str) -> Sequence[tuple[float, Atoms]]:
    """Return one `Side` as a list of (coefficient, structure). ``name`` is for the error."""
    is_list = isinstance(side, Iterable) and not isinstance(side, Atoms | str)
    entries = list(side) if is_list else [side]
    if len(entries) == 2 and isinstance(entries[0], Real):  # one pair, with no list around it
        entries = [entries]
    terms = [(1.0, entry) if isinstance(entry, Atoms) else entry for entry in entries]
    if not all(map(_is_a_term, terms)):
        raise InputError(f"{name} must be Atoms, or a list of (coefficient, Atoms)")
    return [(float(weight), atoms) for weight, atoms in terms]


def _is_a_term(entry: Any) -> bool:
    """Tell whether this is a pair of a finite number and a structure."""
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        return False
    weight, atoms = entry
    return isinstance(atoms, Atoms) and isinstance(weight, Real) and np.isfinite(float(weight))
