"""From the samples of umbrella windows to differences of the free energy, with their bars.

A bar has a part from sampling and a part from the model. With an oracle, the second is the error of
the correction. Without one, it is the model's bar on the difference between the mean energies of
frames at the two values, since to first order that is how an error moves a free energy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from ase import Atoms, units
from scipy.special import softmax

from ase_uq.calculator import UncertainCalculator
from ase_uq.observables.differences import SumBars
from ase_uq.observables.energy_gaps import Shift, ShiftAlongCoordinate
from ase_uq.observables.umbrella_profile import (
    PROFILE,
    UmbrellaProfile,
    hysteresis,
    jackknife_error,
)
from ase_uq.uncertainty.estimate import Estimate
from ase_uq.workflows.numbers import common
from ase_uq.workflows.numbers.stages import Stopped
from ase_uq.workflows.numbers.state_learning import Gaps, StateLearner
from ase_uq.workflows.numbers.window_runs import Windows, WindowSamples

FRAMES_PER_WINDOW = 20
"""The model's error is judged on this many frames of each window."""
MOST_ATOMS = 100_000
"""Fewer are taken if all frames together would have more atoms, which bounds the memory."""
ModelPart = Callable[[np.ndarray, float], tuple[Shift, str]]
"""Gives the correction from one value of the coordinate to others, and what its bar rests on."""


def _unknown_model_part(final: np.ndarray, initial: float) -> tuple[Shift, str]:
    return Shift(np.zeros(len(final)), np.full(len(final), np.inf)), ""


@dataclass(frozen=True)
class BarredProfile:
    """A sampled profile, and what is known of the model's error along it."""

    windows: Windows
    samples: WindowSamples
    umbrella: UmbrellaProfile
    alpha: float
    model_part: ModelPart = _unknown_model_part
    is_measured: bool = True
    """Whether the coverage of such bars has been measured for this kind of model."""

    @property
    def thermal_energy(self) -> float:
        """kT in eV."""
        return units.kB * self.windows.temperature

    def differences(self, final: np.ndarray, initial: float) -> Estimate:
        """Return the free energy in eV at the ``final`` values, less that at the ``initial``."""
        estimates = self.thermal_energy * self.umbrella.free_energies(np.append(final, initial))
        estimates = estimates[:, :-1] - estimates[:, -1:]
        sampling = jackknife_error(estimates, self.alpha)
        shift, reason = self.model_part(final, initial)
        bar = np.hypot(sampling, shift.error)
        value = estimates[0] + shift.value
        alpha = self.alpha if self.is_measured else None
        return Estimate(value, bar, reason, alpha, "eV", shift.error, sampling)

    def over_lowest(self, grid: np.ndarray) -> Estimate:
        """Return the free energy on a grid, over that of its lowest point."""
        lowest = grid[self.differences(grid, grid[0]).value.argmin()]
        return self.differences(grid, lowest)


def weighted(windows: Windows, samples: WindowSamples, alpha: float) -> BarredProfile:
    """Return the samples' profile, unless the windows are not connected or depend on their past."""
    coordinate = windows.coordinate
    settings = samples.centres, samples.widths
    umbrella = UmbrellaProfile(coordinate, samples.values, *settings)

    def between(first: int, last: int) -> str:
        return " and ".join(map(coordinate.text, umbrella.means[[first, last]]))

    advice = "Run more steps, or choose a coordinate that follows the reaction more closely"
    if not umbrella.overlaps.min(initial=1) >= PROFILE.least_overlap:
        worst = int(umbrella.overlaps.argmin())
        raise Stopped(f"the windows at {between(worst, worst + 1)} do not overlap. {advice}")
    halves = np.split(samples.values, 2)
    found = hysteresis(*(UmbrellaProfile(coordinate, half, *settings) for half in halves))
    if found:
        size, ends = found
        raise Stopped(
            f"windows that were begun from opposite ends disagree by "
            f"{size * units.kB * windows.temperature:.2g} eV between "
            f"{' and '.join(map(coordinate.text, ends))}, so a slow motion is missed. {advice}"
        )
    reach = umbrella.samples.std(axis=0)
    if (
        not (umbrella.means - reach).min()
        < windows.lowest
        < windows.highest
        < (umbrella.means + reach).max()
    ):
        raise Stopped(f"the windows have drifted, and cover only {between(0, -1)}. {advice}")
    return BarredProfile(windows, samples, umbrella, alpha)


def of_model(profile: BarredProfile, calc: UncertainCalculator) -> BarredProfile:
    """Return the profile with the model's own bars."""
    samples = profile.samples
    coordinate = profile.windows.coordinate
    count = len(samples.centres)
    each = int(np.clip(MOST_ATOMS // (count * len(samples.start)), 2, FRAMES_PER_WINDOW))
    frames = samples.frames(each * count, np.random.default_rng(0))
    sums = SumBars(calc.model, calc.model.predict(frames))
    values = coordinate.values(frames)
    width = np.median(profile.umbrella.samples.std(axis=0))

    def weights_at(point: float) -> np.ndarray:
        return softmax(-((coordinate.gap(values, point) / width) ** 2) / 2)

    def model_part(final: np.ndarray, initial: float) -> tuple[Shift, str]:
        weights = [weights_at(point) - weights_at(initial) for point in final]
        found = [sums.of(one) for one in weights]
        bars = np.array([bar for bar, _ in found])
        reason = common.model_reason(*found[bars.argmax()])
        return Shift(np.zeros(len(final)), bars), reason

    return replace(profile, model_part=model_part, is_measured=bool(common.stated_alpha(calc)))


def corrected(profile: BarredProfile, learner: StateLearner, grid: np.ndarray) -> BarredProfile:
    """Return the profile corrected towards the reference. Labels are bought while they limit it."""
    coordinate = profile.windows.coordinate
    samples = profile.samples

    def draw(count: int, earlier: int, rng: np.random.Generator) -> list[Atoms]:
        return samples.frames(count, rng)

    gaps = learner.gaps(draw)
    while True:
        values = coordinate.values(gaps.frames)
        shift = ShiftAlongCoordinate(coordinate, values, gaps.values, profile.thermal_energy)
        profile = replace(profile, model_part=_correction(shift, gaps, profile))
        found = profile.differences(grid, grid[0])
        if not learner.can_buy_more or found.model_error.max() < found.sampling_error.max():
            return profile
        gaps = learner.gaps(draw, more=True)


def _correction(shift: ShiftAlongCoordinate, gaps: Gaps, profile: BarredProfile) -> ModelPart:
    reason = gaps.described(shift.scatter / profile.thermal_energy)
    return lambda final, initial: (shift.difference(final, initial, profile.alpha), reason)
