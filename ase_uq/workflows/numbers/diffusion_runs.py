"""The MD runs behind a diffusion coefficient: the model's under the guard, and its members'.

Diffusion depends on the order of the frames, so they cannot be reweighted to another model. The
model's error is found by running variants of it, the members. They come in opposite pairs, so half
the gap within a pair shows a member's effect, and the sampling noise of that gap is taken out.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.io.trajectory import Trajectory
from scipy import stats
from tqdm import tqdm

from ase_uq.calculator import UncertainCalculator
from ase_uq.dynamics import Thermostat
from ase_uq.errors import InputError
from ase_uq.learning.md.integrators import has_blown_up
from ase_uq.observables.differences import why_no_variants
from ase_uq.observables.propagation import widening_for
from ase_uq.observables.sampling import members_of
from ase_uq.observables.transport import (
    Slope,
    is_crystal,
    self_diffusion,
    slopes_by_origin,
    spacing_of,
    squared_displacements,
    without_drift,
)
from ase_uq.storage.files import read_json, write_json
from ase_uq.uncertainty.conformal.series import equilibration_length, sampling_error
from ase_uq.uncertainty.estimate import Estimate
from ase_uq.workflows.md import run_md
from ase_uq.workflows.numbers.common import ASK_FOR_AN_ORACLE, stated_alpha, unknown_model_error


@dataclass(frozen=True)
class DiffusionRunSettings:
    """The lengths of the runs, and how they are sampled. The values were set by hand."""

    interval: int = 20
    """The steps between two saved frames."""
    most_frames: int = 2000
    """A longer run is thinned to this many frames, which bounds the memory."""
    phase_checks: int = 5
    """This many parts of the run after its equilibration must all be crystals, or all not."""
    frames_per_check: int = 8
    """Each part's structure factor is the mean over this many frames."""
    member_pairs: int = 4
    """How many opposite pairs of members are run."""
    member_share: float = 0.25
    """Each member runs for this share of the model's steps after their equilibration."""
    curve_points: int = 30
    """The lags at which the MSD is shown, up to four times the longest first lag."""


RUNS = DiffusionRunSettings()


class Curve(NamedTuple):
    """One element's MSD, for the picture."""

    times: np.ndarray
    """ps."""
    values: np.ndarray
    """Å²."""
    bars: np.ndarray
    """Å², from sampling alone."""


class Measurement(NamedTuple):
    """What the runs at one temperature have shown. The mappings are by the elements' symbols."""

    coefficients: dict[str, Estimate]
    upper_bounds: dict[str, float]
    curves: dict[str, Curve]
    is_crystal: bool
    """Whether the run ended as a crystal."""


@dataclass
class DiffusionRuns:
    """The runs of one model at one temperature. Their files begin with ``stem``, and resume."""

    calc: UncertainCalculator
    start: Atoms
    temperature: float
    timestep: float
    seed: int
    stem: Path

    def measure(self, steps: int) -> Measurement:
        """Run the model up to this step, then its members, and return the coefficients."""
        path = self.stem.with_suffix(".traj")
        outcome = run_md(
            self.calc,
            self.start,
            temperature=self.temperature,
            timestep=self.timestep,
            steps=steps,
            interval=RUNS.interval,
            seed=self.seed,
            output=path,
            resume=path.exists(),
        )
        if outcome.stopped:
            return self._nothing(
                f"the guard stopped the run at step {outcome.step}: {outcome.cause}"
            )
        self._stride = math.ceil(steps / RUNS.interval / RUNS.most_frames)
        with Trajectory(path) as trajectory:
            frames = list(trajectory[: steps // RUNS.interval + 1 : self._stride])
        energies = np.array([[atoms.get_potential_energy()] for atoms in frames])
        first = equilibration_length(energies)
        if first is None:
            return self._nothing("the energy still drifts, as when a crystal melts. Run more steps")
        frames = frames[first:]
        rows = np.linspace(0, len(frames) - 1, RUNS.phase_checks * RUNS.frames_per_check)
        parts = rows.astype(int).reshape(RUNS.phase_checks, -1)
        phases = {is_crystal(*(frames[row] for row in part)) for part in parts}
        if len(phases) > 1:
            return self._nothing("it melted or froze on the way. Run more steps, or more atoms")
        paths = self._by_element(np.array([atoms.positions for atoms in frames]))
        alpha = self.calc.settings.alpha
        spacing = spacing_of(frames[-1])
        slopes = {
            name: self_diffusion(one, self._time, spacing, alpha) for name, one in paths.items()
        }
        errors, reason = self._model_errors(frames, slopes)
        return Measurement(
            {name: self._estimate(slope, errors[name], reason) for name, slope in slopes.items()},
            {name: slope.upper_bound for name, slope in slopes.items()},
            {name: self._curve(paths[name], slope.lag) for name, slope in slopes.items()},
            phases.pop(),
        )

    @property
    def _time(self) -> float:
        """The fs between two frames that are used."""
        return self._stride * RUNS.interval * self.timestep

    def _by_element(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        """Return each element's part of the positions (T, atoms, 3), without any common drift."""
        if not self.start.constraints:
            positions = without_drift(positions, self.start.get_masses())
        symbols = self.start.symbols
        return {symbol: positions[:, symbols == symbol] for symbol in dict.fromkeys(symbols)}

    def _nothing(self, reason: str) -> Measurement:
        unknown = Estimate(math.nan, math.inf, reason, self.calc.settings.alpha, "cm²/s")
        symbols = self.start.symbols
        return Measurement(
            dict.fromkeys(symbols, unknown), dict.fromkeys(symbols, math.inf), {}, False
        )

    def _estimate(self, slope: Slope, model_error: float, reason: str) -> Estimate:
        estimate = Estimate(math.nan, math.inf, reason, stated_alpha(self.calc), "cm²/s")
        if slope.problem:
            return replace(estimate, reason=f"{slope.problem}. Run more steps, or more atoms")
        return replace(
            estimate,
            value=slope.value,
            uncertainty=math.hypot(slope.error, model_error),
            model_error=model_error,
            sampling_error=slope.error,
        )

    def _curve(self, positions: np.ndarray, lag: int) -> Curve:
        lags = np.unique(np.linspace(1, 4 * lag, RUNS.curve_points).round().astype(int))
        series = [squared_displacements(positions, one)[:, None] for one in lags]
        bars = [sampling_error(values, self.calc.settings.alpha)[0] for values in series]
        means = [values.mean() for values in series]
        return Curve(lags * self._time / 1000, np.array(means), np.array(bars))

    def _model_errors(
        self, frames: list[Atoms], slopes: Mapping[str, Slope]
    ) -> tuple[dict[str, float], str]:
        """Return the model's part of each element's bar in cm²/s, and what it rests on."""
        unknown = dict.fromkeys(slopes, math.inf)
        lags = {name: slope.lag for name, slope in slopes.items() if not slope.problem}
        if not lags:
            return unknown, ""
        obstacle = why_no_variants(self.calc.model)
        if obstacle:
            return unknown, unknown_model_error(obstacle)
        rows = np.linspace(0, len(frames) - 1, RUNS.member_pairs).astype(int)
        starts = [frames[row].copy() for row in rows]
        widening = widening_for(self.calc.model, starts)
        members = members_of(self.calc, 2 * RUNS.member_pairs, self.seed, starts, widening=widening)
        length = round(RUNS.member_share * len(frames))
        results = self._member_results(members.calculators, starts, length, lags)
        if results is None:
            return unknown, f"variants of the model blew up. {ASK_FOR_AN_ORACLE}"
        errors = unknown.copy()
        for name in lags:
            values = np.array([result[name] for result in results])
            gaps = (values[:-1:2] - values[1::2]) / 2
            standard_error = slopes[name].error / stats.norm.ppf(1 - self.calc.settings.alpha / 2)
            noise = standard_error**2 * len(frames) / length / 2
            # An effect that the noise could hide is counted as if it were there.
            variance = max(np.mean(gaps**2) - noise, noise * math.sqrt(2 / len(gaps)))
            errors[name] = members.factor * math.sqrt(variance)
        return errors, f"the scatter of the run, and runs of {len(results)} variants of the model"

    def _member_results(
        self,
        members: list[UncertainCalculator],
        starts: list[Atoms],
        length: int,
        lags: Mapping[str, int],
    ) -> list[dict[str, float]] | None:
        """Return each member's coefficients from ``length`` frames, or None if a run blows up."""
        path = self.stem.with_name(f"{self.stem.name}-members.json")
        question = [length, self._stride, self.calc.settings.alpha, dict(lags)]
        stored = read_json(path)
        results = stored["results"] if stored.get("question") == question else []
        remaining = list(enumerate(members))[len(results) :]
        for index, member in tqdm(remaining, unit="variant", disable=None, leave=False):
            positions = self._run_member(member, starts[index // 2 % len(starts)], length, index)
            if positions is None:
                return None
            paths = self._by_element(positions)
            results.append(
                {
                    name: float(
                        slopes_by_origin(paths[name], lag, self._time, length - 2 * lag).mean()
                    )
                    for name, lag in lags.items()
                }
            )
            write_json(path, {"question": question, "results": results})
        return results

    def _run_member(self, member: Any, start: Atoms, length: int, index: int) -> np.ndarray | None:
        atoms = start.copy()
        atoms.calc = member
        rng = np.random.default_rng([self.seed, index])
        dynamics = Thermostat(self.temperature, self.timestep)(atoms, rng)
        positions = []
        for _ in range(length):
            try:
                dynamics.run(self._stride * RUNS.interval)
            except InputError:  # atoms have collided
                return None
            if has_blown_up(atoms, dynamics):
                return None
            positions.append(atoms.get_positions())
        return np.array(positions)
