"""`diffusion`: each element's self-diffusion in a liquid or a solid, and its activation energy.

With an oracle, `build_potential` first makes a model of the reference for these conditions, with
the given model as its first guide. ``numbers/diffusion_runs.py`` makes the runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from matplotlib.figure import Figure

from ase_uq.calculator import UncertainCalculator
from ase_uq.dynamics.thermostat import usual_timestep
from ase_uq.errors import AseUqError, InputError
from ase_uq.learning.run import digest
from ase_uq.learning.storage.folder import TRAJECTORIES
from ase_uq.learning.work import Callback
from ase_uq.observables.transport import activation_energy, is_crystal
from ase_uq.reference.oracles import Oracle
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike, replacing
from ase_uq.structures.identity import kind_of
from ase_uq.structures.supercells import repeat_counts, supercell
from ase_uq.structures.vacuum import filled_axes
from ase_uq.uncertainty.estimate import Estimate
from ase_uq.workflows.build import build_potential
from ase_uq.workflows.numbers import common
from ase_uq.workflows.numbers.diffusion_runs import DiffusionRuns, Measurement

DEFAULT_FOLDER = "ase-uq-diffusion"
DEFAULT_MAX_LABELS = 80
"""The default budget of jobs."""
FEWEST_STEPS = 2000
"""A shorter run has too few frames for an equilibration and for an error."""
MOST_TEMPERATURES = 100
"""A longer list of temperatures is refused."""


@dataclass(frozen=True)
class Diffusion:
    """The self-diffusion of each element in one cell. It prints as a summary."""

    temperatures: np.ndarray
    """K. It has no axis if a single temperature was given."""
    labels: int
    """The reference calculations."""
    calculator: UncertainCalculator = field(repr=False)
    """The model that was run. With an oracle, it is the one that was built."""
    directory: Path
    """The folder whose ``trajectories`` holds the runs."""
    _measurements: list[Measurement] = field(repr=False)
    _remarks: list[str] = field(repr=False)

    @property
    def coefficients(self) -> dict[str, Estimate]:
        """By the element's symbol, in cm²/s. One that the run cannot support is NaN."""
        symbols = self._measurements[0].coefficients
        return {symbol: self._over_temperatures(symbol) for symbol in symbols}

    @property
    def upper_bounds(self) -> dict[str, np.ndarray]:
        """By the element's symbol, a bound in cm²/s. With too few hops, it is of sampling alone."""
        shape = self.temperatures.shape
        return {
            symbol: np.fmax(
                np.reshape([one.upper_bounds[symbol] for one in self._measurements], shape),
                estimate.value + estimate.uncertainty,
            )
            for symbol, estimate in self.coefficients.items()
        }

    @property
    def activation_energies(self) -> dict[str, Estimate]:
        """By the element's symbol, in eV, from the temperatures that have a coefficient."""
        return {symbol: self._activation_energy(symbol) for symbol in self.coefficients}

    @property
    def notes(self) -> list[str]:
        """What happened in the runs, what the bars leave out, and what would narrow them."""
        found = [one for runs in self._measurements for one in runs.coefficients.values()]
        notes = [*self._remarks, "the bars leave out the size of the cell, and the DFT itself"]
        known = [estimate for estimate in found if np.isfinite(estimate.uncertainty)]
        if known:
            widest = max(known, key=lambda estimate: estimate.uncertainty / estimate.value)
            errors = widest.model_error, widest.sampling_error
            notes.append(common.what_would_narrow(*errors, bool(self.labels)))
        return notes

    def __str__(self) -> str:
        rows = {}
        for temperature, runs in zip(self.temperatures.ravel(), self._measurements, strict=True):
            for symbol, estimate in runs.coefficients.items():
                rows[f"{symbol} at {temperature:g} K"] = _described(estimate)
        if self.temperatures.size > 1:
            for symbol, energy in self.activation_energies.items():
                text = str(energy) if np.isfinite(energy.value) else f"unknown: {energy.reason}"
                rows[f"{symbol}, activation energy"] = text
        if self.labels:
            rows |= common.learned_rows(self.labels, self.directory)
        return common.table(rows, self.notes)

    def save(self, folder: PathLike) -> None:
        """Write the coefficients and the mean square displacements, as tables and as a picture."""
        folder = Path(folder).expanduser()
        folder.mkdir(exist_ok=True)
        columns = {"temperature_K": self.temperatures.ravel()}
        for symbol, estimate in self.coefficients.items():
            columns[f"{symbol}_cm2_per_s"] = np.ravel(estimate.value)
            columns[f"{symbol}_bar"] = np.ravel(estimate.uncertainty)
            columns[f"{symbol}_upper_bound"] = self.upper_bounds[symbol].ravel()
        common.write_csv(folder / "diffusion.csv", columns)
        for temperature, runs in zip(self.temperatures.ravel(), self._measurements, strict=True):
            for symbol, curve in runs.curves.items():
                columns = {"time_ps": curve.times, "msd_A2": curve.values, "bar": curve.bars}
                common.write_csv(folder / f"msd-{symbol}-{temperature:g}K.csv", columns)
        with replacing(folder / "diffusion.png") as scratch:
            self._figure().savefig(scratch, dpi=130)

    def _over_temperatures(self, symbol: str) -> Estimate:
        estimates = [runs.coefficients[symbol] for runs in self._measurements]
        if not self.temperatures.ndim:
            return estimates[0]
        parts: dict[str, Any] = {}
        for name in ("value", "uncertainty", "model_error", "sampling_error"):
            parts[name] = np.array([getattr(estimate, name) for estimate in estimates], dtype=float)
        return replace(max(estimates, key=lambda estimate: estimate.uncertainty), **parts)

    def _activation_energy(self, symbol: str) -> Estimate:
        coefficients = self.coefficients[symbol]
        alpha = self.calculator.settings.alpha
        values = np.ravel(coefficients.value)
        is_known = values > 0
        phases = {
            runs.is_crystal
            for runs, known in zip(self._measurements, is_known, strict=True)
            if known
        }
        if is_known.sum() < 2:
            return Estimate(
                math.nan, math.inf, "it needs coefficients at two temperatures", alpha, "eV"
            )
        if len(phases) > 1:
            return Estimate(
                math.nan, math.inf, "some runs are crystals, and some are not", alpha, "eV"
            )
        bars = np.ravel(coefficients.uncertainty)[is_known]
        temperatures = self.temperatures.ravel()[is_known].tolist()
        value, bar = activation_energy(temperatures, values[is_known], bars, alpha)
        reason = (
            "Arrhenius's law through the coefficients" if bar < math.inf else coefficients.reason
        )
        return Estimate(value, bar, reason, coefficients.alpha, "eV")

    def _figure(self) -> Figure:
        has_series = self.temperatures.size > 1
        figure = Figure(figsize=(9 if has_series else 5.5, 4), layout="constrained")
        curves, *others = figure.subplots(1, 2 if has_series else 1, squeeze=False)[0]
        for temperature, runs in zip(self.temperatures.ravel(), self._measurements, strict=True):
            for symbol, (times, values, bars) in runs.curves.items():
                (line,) = curves.plot(times, values, lw=1, label=f"{symbol}, {temperature:g} K")
                curves.fill_between(
                    times, values - bars, values + bars, color=line.get_color(), alpha=0.3, lw=0
                )
        curves.set(xlabel="time (ps)", ylabel="mean square displacement (Å²)")
        curves.set_ylim(bottom=0)
        curves.set_title("The bands are the errors of sampling", fontsize="medium")
        if curves.lines:
            curves.legend(frameon=False)
        for arrhenius in others:
            for symbol, estimate in self.coefficients.items():
                bars = np.where(np.isfinite(estimate.uncertainty), estimate.uncertainty, np.nan)
                arrhenius.errorbar(
                    1000 / self.temperatures, estimate.value, bars, fmt="o", capsize=2, label=symbol
                )
            is_positive = any((found.value > 0).any() for found in self.coefficients.values())
            arrhenius.set(xlabel="1000 K / T", ylabel="self-diffusion (cm²/s)")
            arrhenius.set_yscale("log" if is_positive else "linear")
            arrhenius.legend(frameon=False)
        return figure


def diffusion(
    calc: UncertainCalculator,
    atoms: Atoms,
    *,
    temperature: float | Sequence[float],
    steps: int = 20_000,
    timestep: float | None = None,
    repeat: int | Sequence[int] | None = None,
    oracle: Oracle | PathLike | None = None,
    max_labels: int | None = None,
    max_atoms: int | None = None,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> Diffusion:
    """Compute each element's self-diffusion in this cell, from guarded MD at constant volume.

    The same call resumes, and one with more ``steps`` goes on from the earlier runs.

    Parameters
    ----------
    atoms, repeat
        A liquid or a solid at the density that you want, and how often to repeat its cell.
    temperature
        In K. A list gives arrays, and activation energies.
    steps, timestep
        The length of each run with its equilibration, and its step in fs (2, or 0.5 with hydrogen).
    oracle, max_labels, max_atoms, executor, time_limit, callback
        As for `build_potential`, which then makes the model to run. The budget is 80 jobs.
    directory
        Keeps the trajectories and any labels (``ase-uq-diffusion``).
    """
    start = common.checked_structure(calc, atoms)
    temperatures = _checked_temperatures(temperature)
    check_sizes(steps=steps)
    if steps < FEWEST_STEPS:
        raise InputError(f"diffusion needs at least {FEWEST_STEPS} steps, and not {steps}")
    if start.cell.rank < 3 or not filled_axes(start).all():
        raise InputError("diffusion needs a liquid or a solid that fills a periodic cell")
    cell = start if repeat is None else supercell(start, repeat_counts(start, repeat))
    labelling: dict[str, Any] = {
        "max_atoms": max_atoms,
        "executor": executor,
        "time_limit": time_limit,
    }
    remarks = []
    if oracle is None:
        common.refuse_without_oracle(max_labels=max_labels, **labelling)
        calc.model.require_calibration()
        folder = Path(directory or DEFAULT_FOLDER).expanduser()
        labels = 0
    else:
        build = build_potential(
            start,
            oracle,
            temperature=float(temperatures.max()),
            max_labels=DEFAULT_MAX_LABELS if max_labels is None else max_labels,
            directory=directory,
            seed=seed,
            guide=calc,
            callback=callback,
            **labelling,
        )
        if build.calculator is None:
            raise AseUqError(f"there is no model to run: {build.reason}")
        if not build.converged:
            remarks.append(f"the model has not passed its check: {build.reason}")
        build.calculator.set(alpha=calc.settings.alpha)
        calc = build.calculator
        folder = build.directory
        labels = build.labels

    (folder / TRAJECTORIES).mkdir(parents=True, exist_ok=True)
    timestep = usual_timestep(cell) if timestep is None else timestep
    measurements = []
    for value in temperatures.ravel().tolist():
        identity = (
            calc.potential.fingerprint,
            kind_of(cell),
            cell.get_masses().tolist(),
            value,
            timestep,
            seed,
        )
        name = f"{value:.0f}K-{digest([cell], text=repr(identity))[1:9]}"
        runs = DiffusionRuns(calc, cell, value, timestep, seed, folder / TRAJECTORIES / name)
        measurements.append(runs.measure(steps))
        change = _change_of_phase(cell, measurements[-1])
        if change:
            remarks.append(f"at {value:g} K {change}, and the result is of what it became")
    return Diffusion(temperatures, labels, calc, folder, measurements, remarks)


def _change_of_phase(start: Atoms, measurement: Measurement) -> str:
    """Say whether the start has melted or frozen, if that is clear from its one frame."""
    if not measurement.curves:
        return ""
    if measurement.is_crystal:
        return "" if is_crystal(start) else "the liquid froze"
    return "the crystal melted" if is_crystal(start, margin=2) else ""


def _checked_temperatures(temperature: float | Sequence[float]) -> np.ndarray:
    temperatures = np.asarray(temperature, dtype=float)
    if temperatures.ndim > 1 or not 0 < temperatures.size <= MOST_TEMPERATURES:
        raise InputError(f"give one temperature, or a list of up to {MOST_TEMPERATURES}")
    if not ((temperatures > 0) & (temperatures < np.inf)).all():
        raise InputError(f"a temperature must be above zero, not {temperature}")
    if len(np.unique(temperatures)) < temperatures.size:
        raise InputError("a temperature is given twice")
    return temperatures


def _described(estimate: Estimate) -> str:
    """Return a coefficient with its bar and their parts, in units of its own power of ten."""
    if not estimate.value > 0:
        return f"unknown: {estimate.reason}"
    power = math.floor(math.log10(estimate.value))
    names = ("value", "uncertainty", "model_error", "sampling_error")
    scaled = {name: getattr(estimate, name) / 10**power for name in names}
    text = str(replace(estimate, unit=f"× 1e{power} cm²/s", **scaled))
    return text if estimate.uncertainty < math.inf else f"{text}: {estimate.reason}"
