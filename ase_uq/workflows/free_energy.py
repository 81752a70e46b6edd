"""`free_energy_profile`: the free energy along a coordinate, by umbrella sampling.

``numbers/window_runs.py`` makes the runs, and ``observables/umbrella_profile.py`` turns them into a
profile. With an oracle, ``numbers/state_learning.py`` makes the model and labels its frames.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms, units
from ase.constraints import FixAtoms, Hookean
from matplotlib.figure import Figure
from scipy.signal import find_peaks

from ase_uq.calculator import UncertainCalculator
from ase_uq.dynamics.coordinates import FULL_TURN, Coordinate, as_coordinate
from ase_uq.errors import InputError, check_counts
from ase_uq.learning.storage.folder import TRAJECTORIES
from ase_uq.learning.work import Callback
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike, replacing
from ase_uq.structures.perturb import shaken
from ase_uq.uncertainty.estimate import Estimate, rounded
from ase_uq.workflows.numbers import common
from ase_uq.workflows.numbers.profile_bars import BarredProfile, corrected, of_model, weighted
from ase_uq.workflows.numbers.stages import Stages, Stopped, name_of
from ase_uq.workflows.numbers.state_learning import StateLearner
from ase_uq.workflows.numbers.window_runs import Windows, WindowSamples

TASK = "free-energy"
USUAL_LABELS = 200
"""The default budget of jobs."""
FEWEST_STEPS = 2000
"""A shorter run has too few samples for an equilibration and for an error."""
MOST_POINTS = 2000
"""A longer grid is refused."""
RADIANS_UP_TO = 6.3
"""A grid of angles within this many degrees of zero is narrower than one window, and a mistake."""
KCAL_PER_MOL = units.kcal / units.mol


@dataclass(frozen=True)
class FreeEnergyProfile:
    """The free energy along a coordinate. It prints as a summary."""

    grid: np.ndarray
    temperature: float
    """K."""
    labels: int
    """The reference calculations."""
    calculator: UncertainCalculator = field(repr=False)
    """The model that was run. With an oracle, it is the one that was trained."""
    directory: Path
    """The folder whose ``trajectories`` holds the runs."""
    _coordinate: Coordinate = field(repr=False)
    _found: BarredProfile | Estimate = field(repr=False)
    """The profile, or else the unknown value that says why there is none."""

    @cached_property
    def profile(self) -> Estimate:
        """The free energy in eV at each point of the grid, over the lowest of them.

        Each bar is that of the difference from that point.
        """
        if isinstance(self._found, Estimate):
            shape = self.grid.shape
            return replace(
                self._found, value=np.full(shape, np.nan), uncertainty=np.full(shape, np.inf)
            )
        return self._found.over_lowest(self.grid)

    def difference(self, final: float, initial: float) -> Estimate:
        """Return the free energy in eV at one value of the coordinate, less that at another."""
        final, initial = map(self._on_grid, (final, initial))
        if isinstance(self._found, Estimate):
            return self._found
        found = self._found.differences(np.array([final]), initial)
        names = ("value", "uncertainty", "model_error", "sampling_error")
        return replace(found, **{name: getattr(found, name)[0] for name in names})

    @property
    def notes(self) -> list[str]:
        """What the bars rest on, what they leave out, and what would narrow them."""
        profile = self.profile
        if isinstance(self._found, Estimate):
            return []
        notes = [
            profile.reason,
            "the bars leave out conformers that the runs did not visit, nuclear quantum effects, "
            "and the DFT itself",
        ]
        if np.isfinite(profile.uncertainty).all():
            errors = profile.model_error.max(), profile.sampling_error.max()
            notes.append(common.what_would_narrow(*errors, bool(self.labels)))
        return notes

    def __str__(self) -> str:
        coordinate = self._coordinate
        rows = {"profile": f"{coordinate.name} at {self.temperature:g} K"}
        if isinstance(self._found, Estimate):
            rows["free energy"] = f"unknown: {self._found.reason}"
        else:
            lowest = self.grid[self.profile.value.argmin()]
            rows["lowest"] = f"at {coordinate.text(lowest)}"
            for kind, point in self._turning_points(lowest):
                rows[f"{kind} at {coordinate.text(point)}"] = _described(
                    self.difference(point, lowest)
                )
            overlaps = self._found.umbrella.overlaps
            rows["windows"] = (
                f"{len(overlaps) + 1}, with a least overlap of {overlaps.min(initial=1):.2f}"
            )
        if self.labels:
            rows |= common.learned_rows(self.labels, self.directory)
        return common.table(rows, self.notes)

    def save(self, folder: PathLike) -> None:
        """Write the profile as a table and as a picture, and one frame of each window."""
        folder = Path(folder).expanduser()
        folder.mkdir(exist_ok=True)
        profile = self.profile
        columns = {
            "coordinate": self.grid,
            "free_energy_eV": profile.value,
            "bar_eV": profile.uncertainty,
            "free_energy_kcal_per_mol": profile.value / KCAL_PER_MOL,
            "bar_kcal_per_mol": profile.uncertainty / KCAL_PER_MOL,
        }
        common.write_csv(folder / "profile.csv", columns)
        with replacing(folder / "profile.png") as scratch:
            self._figure().savefig(scratch, dpi=130)
        if isinstance(self._found, Estimate):
            (folder / "windows.extxyz").unlink(missing_ok=True)
            return
        samples = self._found.samples
        frames = samples.frames(len(samples.centres), np.random.default_rng(0))
        for atoms, value in zip(frames, self._coordinate.values(frames), strict=True):
            atoms.info["coordinate"] = value
            del atoms.constraints
        with replacing(folder / "windows.extxyz") as scratch:
            ase.io.write(scratch, frames)

    def _on_grid(self, value: float) -> float:
        """Return a value within the grid's range. A dihedral may be turned by 360° for that."""
        lowest = self.grid.min()
        highest = self.grid.max()
        middle = (lowest + highest) / 2
        turned = middle + self._coordinate.gap(float(value), middle)
        if not abs(turned - middle) <= (highest - middle) * (1 + 1e-9):
            raise InputError(f"{value:g} lies outside the grid, from {lowest:g} to {highest:g}")
        return turned

    def _turning_points(self, lowest: float) -> list[tuple[str, float]]:
        """Return the maxima, the other minima and the ends, as far as they stand out from noise."""
        order = np.argsort(self.grid)
        points = self.grid[order]
        values = self.profile.value[order]
        prominence = max(units.kB * self.temperature / 4, np.median(self.profile.sampling_error))
        kinds = dict.fromkeys((0, len(points) - 1), "end")
        laps = 1
        if self._coordinate.is_periodic and np.isclose(np.ptp(points), FULL_TURN):
            # A full turn has no ends. Three laps of it show the peaks at its seam too.
            kinds = {}
            values = values[:-1]
            laps = 3
        for kind, sign in (("maximum", 1), ("minimum", -1)):
            peaks = find_peaks(sign * np.tile(values, laps), prominence=prominence)[0]
            kinds |= dict.fromkeys(peaks % len(values), kind)
        is_other = self._coordinate.gap(points, lowest) != 0
        return [(kinds[row], points[row]) for row in sorted(kinds) if is_other[row]]

    def _figure(self) -> Figure:
        figure = Figure(figsize=(6, 5), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        order = np.argsort(self.grid)
        profile = self.profile
        common.line_with_band(
            top, self.grid[order], profile.value[order], profile.uncertainty[order]
        )
        top.set_title(common.title_of_bars(profile), fontsize="medium")
        top.set_ylabel("free energy (eV)")
        scales = (lambda energy: energy / KCAL_PER_MOL), (lambda energy: energy * KCAL_PER_MOL)
        top.secondary_yaxis("right", functions=scales).set_ylabel("kcal/mol")
        if not isinstance(self._found, Estimate):
            for samples in self._found.umbrella.samples.T:
                bottom.hist(samples, bins=20, density=True, histtype="step")
        unit = f" ({self._coordinate.unit})" if self._coordinate.unit else ""
        bottom.set(xlabel=self._coordinate.name + unit, ylabel="windows", yticks=[])
        return figure


def free_energy_profile(
    calc: UncertainCalculator,
    atoms: Atoms,
    coordinate: Sequence[int] | Callable[[Atoms], float] | Coordinate,
    grid: Sequence[float] | np.ndarray,
    *,
    temperature: float = 300.0,
    steps: int = 10_000,
    oracle: Oracle | PathLike | None = None,
    max_labels: int | None = None,
    max_atoms: int | None = None,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> FreeEnergyProfile:
    """Compute the free energy along a coordinate, by guarded umbrella sampling in a fixed cell.

    The same call resumes, and one with more ``steps`` or ``max_labels`` goes on.

    Parameters
    ----------
    coordinate
        The indices of 2, 3 or 4 atoms, for a distance in Å, or an angle or a dihedral in degrees.
        It may also be a continuous function from `Atoms` to a number.
    grid
        The values at which the profile is given. The windows are placed to cover them.
    temperature, steps
        In K, and the length of the run in each window.
    oracle, max_labels, max_atoms, executor, time_limit, callback
        As for `build_potential`. A new model is then trained and run, and its profile is corrected
        with further labels. The budget is 200 jobs, each of the whole structure.
    directory
        Keeps the runs and any labels (``ase-uq-free-energy``).
    """
    start = _checked_start(calc, atoms, temperature, steps)
    labelling = Labelling(oracle, executor, time_limit, max_atoms)
    if oracle is not None:
        start = labelling.in_state_of_input(start)
    measured = as_coordinate(start, coordinate)
    points = _checked_grid(grid, measured)
    windows = Windows(start, measured, points.min(), points.max(), temperature)
    question = _name_of(windows)
    alpha = calc.settings.alpha

    def sample(folder: Path, model: UncertainCalculator) -> WindowSamples:
        name = name_of(start, question, model.potential.fingerprint, seed)
        return windows.sample(model, Stages(folder / TRAJECTORIES / name, seed), steps)

    learner = None
    if oracle is None:
        common.refuse_without_oracle(
            max_labels=max_labels, max_atoms=max_atoms, executor=executor, time_limit=time_limit
        )
        calc.model.require_calibration()
        folder = Path(directory or f"ase-uq-{TASK}").expanduser()
    else:
        if max_atoms is not None and max_atoms < len(start):
            raise InputError(
                f"this needs labels of {len(start)} atoms, and max_atoms is {max_atoms}"
            )
        budget = max_labels, USUAL_LABELS
        learner = StateLearner(
            TASK, question, windows, calc, labelling, directory, *budget, seed, callback
        )
        folder = learner.folder.path
    found: BarredProfile | Estimate
    try:
        if learner:
            samples = learner.run(start, partial(sample, folder))
            found = corrected(weighted(windows, samples, alpha), learner, points)
        else:
            samples = sample(folder, UncertainCalculator.of(calc.model))
            found = of_model(weighted(windows, samples, alpha), calc)
    except Stopped as stop:
        found = common.unknown(stop, alpha, "eV", has_oracle=bool(learner))
    labels = learner.labels if learner else 0
    model = learner.model if learner else calc
    return FreeEnergyProfile(points, temperature, labels, model, folder, measured, found)


def even_grid(first: float, last: float, points: int) -> np.ndarray:
    """Return a grid of so many evenly spaced points."""
    check_counts(points=points, most=MOST_POINTS)
    return np.linspace(first, last, points).round(12)


def _described(found: Estimate) -> str:
    """Return a difference in kcal/mol and in eV. An infinite bar shows its part from sampling."""
    if np.isinf(found.uncertainty):
        in_kcal = rounded(found.value / KCAL_PER_MOL, found.sampling_error / KCAL_PER_MOL)
        return f"{in_kcal} kcal/mol from sampling alone; the model's error is unknown"
    in_kcal = rounded(found.value / KCAL_PER_MOL, found.uncertainty / KCAL_PER_MOL)
    return f"{in_kcal} kcal/mol, or {found}"


def _checked_start(
    calc: UncertainCalculator, atoms: Atoms, temperature: float, steps: int
) -> Atoms:
    start = common.checked_structure(calc, atoms)
    if not 0 < temperature < math.inf:
        raise InputError(f"the temperature must be above zero, not {temperature}")
    check_sizes(steps=steps)
    if steps < FEWEST_STEPS:
        raise InputError(f"each window needs at least {FEWEST_STEPS} steps, and not {steps}")
    for constraint in start.constraints:
        if not isinstance(constraint, FixAtoms | Hookean):
            raise InputError(
                f"the windows cannot keep the constraint {type(constraint).__name__}. They keep "
                "FixAtoms and Hookean"
            )
    return start


def _checked_grid(grid: Any, coordinate: Coordinate) -> np.ndarray:
    points = np.array(grid, dtype=float)
    if points.ndim != 1 or not np.isfinite(points).all() or len(np.unique(points)) < 2:
        raise InputError("the grid must be a list of at least two different numbers")
    if len(points) > MOST_POINTS:
        raise InputError(f"the grid may have {MOST_POINTS} points, and not {len(points)}")
    least, most = coordinate.limits
    if not least < points.min() <= points.max() < most:
        below = f" and under {coordinate.text(most)}" if most < math.inf else ""
        raise InputError(
            f"the grid of this {coordinate.name} must lie over {coordinate.text(least)}{below}"
        )
    if coordinate.unit == "°" and abs(points).max() <= RADIANS_UP_TO:
        raise InputError("the grid is in degrees, and this one seems to be in radians")
    if coordinate.is_periodic and np.ptp(points) > FULL_TURN:
        raise InputError("the grid of a dihedral may span 360° at most")
    return points


def _name_of(windows: Windows) -> str:
    """Return a name for the calculation. The coordinate is known by its values on some frames."""
    rng = np.random.default_rng(0)
    values = windows.coordinate.values([shaken(windows.start, rng) for _ in range(3)])
    settings = float(windows.lowest), float(windows.highest), float(windows.temperature)
    return name_of(windows.start, [f"{value:.6g}" for value in values], settings)
