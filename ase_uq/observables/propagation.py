"""`propagate`: a bar on any function of a calculator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.observables.differences import spread
from ase_uq.observables.sampling import Members, rests_on_open_energy
from ase_uq.uncertainty.estimate import Estimate, as_numbers
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.results import Results

KEPT = 8
"""Of the structures that a function visits, at least this many are judged."""
UNMOVED = 0.1
"""If more of the members give just the model's result, a threshold hides how far it could move."""


class _SamplingCalculator(UncertainCalculator):
    """Keeps evenly spaced structures of those that it sees, and the last of each formula."""

    def start(self) -> None:
        self.spaced: list[Atoms] = []
        self.last: dict[str, Atoms] = {}
        self._count = 0
        self._stride = 1

    def __deepcopy__(self, memo: Any) -> _SamplingCalculator:
        return self  # so that copies report here too

    def _predict(self, atoms: Atoms) -> Results:
        results = super()._predict(atoms)
        self.last[atoms.get_chemical_formula()] = results.frames[0]
        self._count += 1
        if self._count % self._stride == 0:
            self.spaced.append(results.frames[0])
        if len(self.spaced) == 2 * KEPT:
            self.spaced, self._stride = self.spaced[1::2], 2 * self._stride
        return results


def propagate(
    calc: UncertainCalculator,
    function: Callable[[Any], Any],
    *,
    members: int = 32,
    seed: int = 0,
    unit: str = "",
) -> Estimate:
    """The value of ``function(calculator)``, with a bar from running it on plausible potentials.

    ``function`` takes an ASE calculator and returns a number or an array, such as a lattice
    constant, frequencies or a relaxed barrier. It runs once on the model and once on each of the
    ``members``; an ensemble has its own. Converge it tightly: noise widens the bar, and a
    result that the members cannot move has an infinite one. ``unit`` is only printed.
    """

    def measure(calculator: UncertainCalculator) -> np.ndarray:
        return as_numbers(function(calculator), "the function")

    drawn = Members(calc, members, seed)
    (witness := _SamplingCalculator.of(drawn.model)).start()
    value = measure(witness)
    if not (frames := [*witness.spaced, *witness.last.values()]):
        raise InputError("the function never used the calculator that it was given")
    answers = list(map(measure, drawn.calculators))
    if any(answer.shape != value.shape for answer in answers):
        raise InputError("the function must return the same shape for every calculator")
    results = drawn.model.predict(frames)
    alpha = drawn.model.settings.alpha
    causes = [results.bars.cause(index) for index in range(len(frames))]
    if results.bars.unknown.any():
        cause = causes[results.bars.unknown.argmax()]
        return Estimate(value, np.full(value.shape, np.inf), cause, alpha, unit)
    changes = np.array(answers) - value
    growth = growth_on(drawn.model, results)
    bar = growth * drawn.factor * np.sqrt(np.mean(changes**2, axis=0))
    reason = f"the spread of {len(answers)} members, calibrated on pairs of structures"
    reason += f", and widened {growth:.2g} times for unfamiliar structures" * (growth > 1.05)
    if (unmoved := np.mean(changes == 0, axis=0) > UNMOVED).any():
        bar = np.where(unmoved, np.inf, bar)
        reason = "the result is the very same for other potentials; converge it more tightly"
    if any(causes) and (moved := rests_on_open_energy(drawn.model, measure, value, bar)).any():
        bar = np.where(moved, np.inf, bar)
        reason = next(filter(None, causes))
    return Estimate(value, bar, reason, alpha, unit)


def growth_on(model: CalibratedModel, results: Results) -> float:
    """Return how much wider than the posterior's the bars on differences among some frames are.

    Frames that are all unfamiliar in one way cancel in those, so the most familiar also counts
    by itself.
    """
    frames = results.frames
    estimates = results.bars.estimates
    sizes = results.bars.signals.sizes
    base = np.argmin(estimates.energies / sizes)
    found = []
    for index in range(len(frames)):
        weights = np.zeros(len(frames))
        weights[index] += 1
        weights[base] -= sizes[index] / sizes[base]
        found.append(spread(model, results, weights))
    alone = spread(model, results, np.eye(len(frames))[base])
    ratios = (unfamiliar / (own + 1e-12) for own, unfamiliar in (np.max(found, axis=0), alone))
    return float(np.hypot(max(ratios), 1.0))
