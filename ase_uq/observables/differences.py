"""`energy_difference`: an error bar on a weighted sum of energies, in which shared errors cancel.

With a posterior, the bar has two parts, which add in squares. One is the spread of the sum under
the posterior of the model's last layer. The other is for atoms unlike the calibration data, whose
errors the posterior does not show; it cancels only between atoms with like surroundings. Any other
model's error is taken to be the random pair potential of ``uncertainty/pair_errors.py``.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.potentials.base import Potential
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.electronic_state import charge_and_unpaired, distinct_states
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.error_mix import DIFFERENCE, ErrorMix
from ase_uq.uncertainty.estimate import Estimate
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.pair_errors import PairErrors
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
    bar, reason = SumBars(model, results).of(weights)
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
        uncancelled = _uncancelled_atom_errors(bars, weights, _state_labels(model, results))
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


def why_no_variants(model: CalibratedModel) -> str:
    """Return why nothing says which of a model's errors are shared, or "" if something does."""
    if model.calibration.posterior is not None or model.quantiles().has_forces:
        return ""
    return "it has no posterior, and no bars on forces to stand in for one. Calibrate it on forces"


class SumBars:
    """The bars on weighted sums of the energies of S structures."""

    def __init__(self, model: CalibratedModel, results: Results) -> None:
        self._model = model
        self._results = results
        self._partner_gaps: np.ndarray | None = None

    def of(self, weights: np.ndarray) -> tuple[float, str]:
        """Return the bar in eV on the sum with these weights (S,), and what it rests on."""
        bars = self._results.bars
        # An unknown structure has a new element, charge or spin.
        if bars.unknown.any():
            return np.inf, bars.cause(int(bars.unknown.argmax()))
        # The training data do not fix the energy of a new composition, of a free atom, or between
        # fragments beyond the model's cutoff. ``size`` is how large the part that does not cancel
        # may be in eV, and ``cause`` is set if it is infinite.
        undetermined = bars.undetermined.of_sum(weights)
        if undetermined.cause:
            return np.inf, f"in this difference, {undetermined.cause}"
        has_posterior = self._model.calibration.posterior is not None
        bar, reason = self._by_posterior(weights) if has_posterior else self._by_pairs(weights)
        bar = math.hypot(bar, weights @ self._far_field_errors)
        if undetermined.size > bar:
            return undetermined.size, "the data bound the composition or the fragments only loosely"
        return bar, reason

    def signals(self, weights: np.ndarray, partner: Potential | None) -> tuple[float, float, float]:
        """Return the sum's error from the pairs and from the angles, and its gap, all in eV."""
        of_pairs, of_angles = (
            float(np.linalg.norm(weights @ part)) for part in self._pair_loadings
        )
        return of_pairs, of_angles, float(abs(weights @ self._gaps(partner))) if partner else 0.0

    def _by_posterior(self, weights: np.ndarray) -> tuple[float, str]:
        parts = bar_parts(self._model, self._results, weights)
        if parts.unfamiliar > parts.posterior:
            return math.hypot(*parts), "some atoms are unlike the calibration data, and set the bar"
        return math.hypot(*parts), "from the posterior, calibrated on pairs of structures"

    def _by_pairs(self, weights: np.ndarray) -> tuple[float, str]:
        """Return the bar of a model without a posterior. It is at most the sum of the own bars."""
        # The "bounded" bars leave out the energies that the data do not determine.
        own_bars = float(abs(weights) @ self._results.bars.bounded_energy_bars())
        obstacle = why_no_variants(self._model) or self._why_no_error_cancels(weights)
        if obstacle:
            return own_bars, f"the sum of the structures' own bars, since {obstacle}"
        mix = ErrorMix.of(self._model, DIFFERENCE)
        bar = mix.bar(*self.signals(weights, mix.partner))
        if bar > own_bars:
            return own_bars, "the sum of the structures' own bars, since little of them cancels"
        return bar, mix.reason

    def _why_no_error_cancels(self, weights: np.ndarray) -> str:
        """Say so if the states differ, since the pair potential sees only the positions."""
        frames = [self._results.frames[row] for row in np.flatnonzero(weights).tolist()]
        if not self._model.potential.geometry_only and len(distinct_states(frames)) > 1:
            return "they differ in their charge or spin"
        return ""

    @cached_property
    def _far_field_errors(self) -> np.ndarray:
        return self._model.potential.far_field_errors(self._results.frames)

    @cached_property
    def _pair_loadings(self) -> tuple[np.ndarray, np.ndarray]:
        return PairErrors(self._model).loadings(self._results.frames)

    def _gaps(self, partner: Potential) -> np.ndarray:
        if self._partner_gaps is None:
            others = partner.predict_all(self._results.frames)
            pairs = zip(others, self._results.predictions, strict=True)
            self._partner_gaps = np.array([other.energy - own.energy for other, own in pairs])
        return self._partner_gaps


def _state_labels(model: CalibratedModel, results: Results) -> np.ndarray:
    """Return a number for each structure (S,) that is equal where the model sees equal states."""
    if model.potential.geometry_only:
        return np.zeros(len(results.frames), int)
    states = [charge_and_unpaired(atoms) for atoms in results.frames]
    return np.unique(states, axis=0, return_inverse=True)[1].ravel()


def _uncancelled_atom_errors(bars: Bars, weights: np.ndarray, states: np.ndarray) -> float:
    """Return what is left, in eV, of the unfamiliar atoms' energy errors in a weighted sum.

    Atom i has an estimated error sᵢ, which includes its structure's weight. The errors of two atoms
    of one element, in structures of equal ``states``, are taken to correlate by a Gaussian kernel k
    of their surroundings. So the result is √(Σ sᵢ sⱼ kᵢⱼ), which random Fourier features give in
    time linear in the atoms.
    """
    signals = bars.signals
    errors = bars.extrapolation_shares * np.repeat(weights, signals.sizes)
    unfamiliar = np.flatnonzero(errors)
    if not len(unfamiliar):
        return 0.0
    kinds = (signals.numbers + ELEMENTS * np.repeat(states, signals.sizes))[unfamiliar]
    points = _kernel_coordinates(bars, unfamiliar)
    phases = (points @ _wave_vectors(points.shape[1])).astype(np.float32)
    errors_by_kind = errors[unfamiliar] * (kinds == np.unique(kinds)[:, None])
    total = sum(np.sum((errors_by_kind @ wave(phases)) ** 2) for wave in (np.cos, np.sin))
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
