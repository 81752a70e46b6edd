"""`propagate`: an error bar on any function of a calculator, such as a lattice constant.

The function runs once on the model, and once on each of its members, which are plausible variants
of it (see `sampling`). The bar is the spread of their results. It is widened if the function visits
structures that are unlike the calibration data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.observables.differences import bar_parts
from ase_uq.observables.pair_members import FIRST_ORDER_SHARE, SEARCH_SHARE
from ase_uq.observables.sampling import (
    depends_on_undetermined_energy,
    members_of,
    model_with_members,
)
from ase_uq.observables.spread import Spread, Value
from ase_uq.uncertainty.estimate import Estimate, as_numbers
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.results import Results


@dataclass(frozen=True)
class PropagationSettings:
    """How the members' spread is checked and widened. The values were set by hand."""

    sampled_structures: int = 8
    """Of the structures that a function visits, from this many to twice as many are checked for
    how unfamiliar they are."""
    max_unmoved_share: float = 0.1
    """The bar is infinite if a larger share of the members gives exactly the model's result. Then
    a convergence threshold hides how far the result could move."""
    reported_widening: float = 1.05
    """The reason mentions a widening by more than this factor."""


PROPAGATION = PropagationSettings()


class _SamplingCalculator(UncertainCalculator):
    """A calculator that keeps a sample of the structures that it is asked about."""

    def start_sampling(self) -> None:
        """Begin an empty sample. This must be called before the first calculation."""
        self._evenly_spaced: list[Atoms] = []
        self._last_by_formula: dict[str, Atoms] = {}
        self._calls = 0
        self._stride = 1

    @property
    def sample(self) -> list[Atoms]:
        """Evenly spaced structures, and the last of each formula, such as a relaxation's end."""
        return [*self._evenly_spaced, *self._last_by_formula.values()]

    def __deepcopy__(self, memo: Any) -> _SamplingCalculator:
        return self  # so that what a copy computes is sampled here too

    def _predict(self, atoms: Atoms) -> Results:
        results = super()._predict(atoms)
        self._last_by_formula[atoms.get_chemical_formula()] = results.frames[0]
        self._calls += 1
        if self._calls % self._stride == 0:
            self._evenly_spaced.append(results.frames[0])
        if len(self._evenly_spaced) == 2 * PROPAGATION.sampled_structures:
            self._evenly_spaced = self._evenly_spaced[1::2]
            self._stride *= 2
        return results


def propagate(
    calc: UncertainCalculator,
    function: Callable[[Any], Any],
    *,
    members: int = 32,
    seed: int = 0,
    unit: str = "",
) -> Estimate:
    """Return ``function(calculator)``, with a bar from running it on plausible potentials.

    ``function`` takes an ASE calculator and returns a number or an array, such as a lattice
    constant, frequencies or a relaxed barrier. It runs once on the model and once on each of the
    ``members``; for an ensemble, those are its potentials. Converge it tightly: noise widens the
    bar, and a result that the members cannot move has an infinite one. ``unit`` is only printed.
    """

    def evaluate(calculator: UncertainCalculator) -> np.ndarray:
        return as_numbers(function(calculator), "the function")

    spread, causes = _spread_and_causes(calc, evaluate, members, seed)
    value = spread.value
    if any(other.shape != value.shape for other in spread.variants):
        raise InputError("the function must return the same shape for every calculator")
    estimate = spread.estimate(np.asarray, unit)
    if not spread.variants:
        return estimate
    bar = estimate.uncertainty
    reason = estimate.reason
    is_unmoved = np.mean(np.equal(spread.variants, value), axis=0) > PROPAGATION.max_unmoved_share
    if is_unmoved.any():
        bar = np.where(is_unmoved, np.inf, bar)
        reason = "the result is the very same for other potentials; converge it more tightly"
    # A cause says why the training data do not fix a structure's energy, as for a new composition.
    # That unknown energy may still cancel in the result.
    if causes:
        is_undetermined = depends_on_undetermined_energy(calc.model, evaluate, value, bar)
        if is_undetermined.any():
            bar = np.where(is_undetermined, np.inf, bar)
            reason = causes[0]
    return replace(estimate, uncertainty=bar, reason=reason)


def spread_of(
    calc: UncertainCalculator,
    function: Callable[[Any], Value],
    members: int,
    seed: int,
    kind: str | None = None,
) -> Spread[Value]:
    """Run a function of a calculator on the model and on its members.

    The result may be any object. It must not depend on an energy that the data do not determine.
    A function that relaxes nothing may name the ``kind`` of its quantity, and gets the first order.
    """
    return _spread_and_causes(calc, function, members, seed, kind)[0]


def _spread_and_causes(
    calc: UncertainCalculator,
    function: Callable[[Any], Value],
    members: int,
    seed: int,
    kind: str | None = None,
) -> tuple[Spread[Value], list[str]]:
    """Return a function's spread, and why the data do not fix some energies that it has met."""
    model = model_with_members(calc, members)
    alpha = model.settings.alpha
    sampler = _SamplingCalculator.of(model)
    sampler.start_sampling()
    value = function(sampler)
    frames = sampler.sample
    if not frames:
        raise InputError("the function never used the calculator that it was given")
    results = model.predict(frames)
    causes = [results.bars.cause(index) for index in range(len(frames))]
    # An unknown structure has a new element, charge or spin, and nothing bounds its error.
    if results.bars.unknown.any():
        return Spread(value, (), np.inf, causes[results.bars.unknown.argmax()], alpha), []
    share = FIRST_ORDER_SHARE if kind else SEARCH_SHARE
    drawn = members_of(calc, members, seed, frames, kind, share=share)
    try:
        variants = list(map(function, drawn.calculators))
    except Exception as error:
        error.add_note(
            "The function worked on the model, and failed on one of its plausible variants. If it "
            "searches within limits, widen those."
        )
        raise
    widening = _widening(model, results)
    reason = drawn.reason
    if widening > PROPAGATION.reported_widening:
        reason += f", and widened {widening:.2g} times for unfamiliar structures"
    # ``drawn.factor`` turns the members' root mean square change into a calibrated bar.
    spread = Spread(value, variants, widening * drawn.factor, reason, drawn.alpha)
    return spread, list(filter(None, causes))


def widening_for(model: CalibratedModel, frames: Sequence[Atoms]) -> float:
    """Return the factor by which the members understate the errors of these frames."""
    return _widening(model, model.predict(frames))


def _widening(model: CalibratedModel, results: Results) -> float:
    """Return the factor by which unfamiliar atoms widen the bars on some frames' energies.

    Each frame's energy is taken relative to that of the most familiar frame, scaled to its size.
    What makes all frames unfamiliar in one way cancels in those differences, so the most familiar
    frame also counts by itself.
    """
    if model.calibration.posterior is None:  # the members then follow the bars themselves
        return 1.0
    count = len(results.frames)
    sizes = results.bars.signals.sizes
    # ``estimates.energies`` are the errors to expect from lying outside the calibration data.
    most_familiar = np.argmin(results.bars.estimates.energies / sizes)
    of_differences = []
    for index in range(count):
        weights = np.zeros(count)
        weights[index] += 1
        weights[most_familiar] -= sizes[index] / sizes[most_familiar]
        of_differences.append(bar_parts(model, results, weights))
    largest = np.max(of_differences, axis=0)
    by_itself = bar_parts(model, results, np.eye(count)[most_familiar])
    ratios = (unfamiliar / (posterior + 1e-12) for posterior, unfamiliar in (largest, by_itself))
    return float(np.hypot(max(ratios), 1.0))
