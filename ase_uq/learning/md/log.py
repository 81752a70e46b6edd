"""The log of an MD run: its temperature, pressure, volume and energy, and their means."""

from __future__ import annotations

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import PropertyNotImplementedError

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError
from ase_uq.guard.stiffness import strain_error
from ase_uq.guard.tolerance import TAIL, pressure_error
from ase_uq.learning.md.settings import MDSettings
from ase_uq.storage.files import replacing
from ase_uq.structures.geometry import has_stress
from ase_uq.uncertainty.conformal.series import equilibration_length, sampling_error
from ase_uq.uncertainty.estimate import Estimate

QUANTITIES = {
    "temperature": ("temperature_K", "K"),
    "pressure": ("pressure_GPa", "GPa"),
    "volume": ("volume_A3", "Å³"),
    "potential energy": ("potential_energy_eV", "eV"),
    "total energy": ("total_energy_eV", "eV"),
}
"""The logged quantities, each with its column and its unit."""
HEADER = ("step", "time_fs", *(column for column, _ in QUANTITIES.values()))
"""The first line of the log."""
FEWEST_ROWS = 20
"""A run with fewer rows in its log gets no means."""


@dataclass(frozen=True)
class Means:
    """The means of a run after its equilibration."""

    values: dict[str, Estimate]
    """By the names of the `QUANTITIES`. A bar has a part from sampling, and one from the model."""
    first_step: int | None
    """The step from which they are taken, or None if there are none."""
    problem: str = ""
    """Why there are none."""

    def __str__(self) -> str:
        if not self.values:
            return f"There are no means, since {self.problem}."
        lines = [f"Means from step {self.first_step} on:"]
        lines += [f"  {name:<17} {estimate}" for name, estimate in self.values.items()]
        return "\n".join(lines)


class Log:
    """The CSV file beside a trajectory, with one row for each ``interval`` of steps.

    Rows are added while the run goes on. A run that goes back to an earlier step, as after a kill,
    replaces the rows from that step on.
    """

    def __init__(self, trajectory: Path, settings: MDSettings) -> None:
        self.path = trajectory.with_name(f"{trajectory.stem}-log.csv")
        self._settings = settings
        self._last_step: float = np.inf
        if self.path.exists() and self.path.stat().st_size and self._lines()[0] != list(HEADER):
            raise InputError(f"{self.path} exists, and is no log of MD; choose another output")

    def add(self, atoms: Atoms, step: int) -> None:
        """Add the row of this step, if one is due."""
        if step % self._settings.interval:
            return
        if step <= self._last_step:
            self.keep_until(step - 1)
        self._last_step = step
        row = [step * (self._settings.timestep or 0), *_measured(atoms, self._settings)]
        cells = ["" if np.isnan(value) else f"{value:.10g}" for value in row]
        with self.path.open("a", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerow([step, *cells])

    def keep_until(self, step: int) -> None:
        """Remove the rows after this step, and any that a kill has left half written."""
        rows = [row for row in self._rows() if int(row[0]) <= step]
        with (
            replacing(self.path) as scratch,
            scratch.open("w", newline="", encoding="utf-8") as out,
        ):
            csv.writer(out).writerows([HEADER, *rows])

    def means(self, calculator: UncertainCalculator, last: Atoms) -> Means:
        """Return the means after any ramp of the temperature, and after the equilibration.

        The model's part of each bar is that of the run's ``last`` frame.
        """
        alpha = calculator.settings.alpha
        settings = self._settings
        table = np.array([[float(cell or "nan") for cell in row] for row in self._rows()])
        table = table.reshape(-1, len(HEADER))
        table = table[table[:, 0] >= (settings.ramp_steps or 0)]
        if len(table) < FEWEST_ROWS:
            part = "after its ramp of temperature, the run" if settings.ramp_steps else "the run"
            return Means({}, None, f"{part} has under {FEWEST_ROWS} rows in its log")
        series = dict(zip(QUANTITIES, table[:, 2:].T, strict=True))
        series = {name: values for name, values in series.items() if np.isfinite(values).all()}
        if settings.pressure is None:
            series.pop("volume", None)
        slow = [series[name] for name in ("potential energy", "volume") if name in series]
        start = equilibration_length(np.column_stack(slow))
        if start is None:
            return Means({}, None, "the energy or the volume still drifts. Run more steps")
        model_errors = _model_errors(calculator, last, settings)
        values = {}
        for name, column in series.items():
            sampling = sampling_error(column[start:, None], alpha)[0]
            model = model_errors.get(name)
            values[name] = Estimate(
                value=column[start:].mean(),
                uncertainty=np.hypot(sampling, model or 0),
                reason="the scatter of the run, and the model's bar on its last frame",
                alpha=alpha,
                unit=QUANTITIES[name][1],
                model_error=model,
                sampling_error=None if model is None else sampling,
            )
        return Means(values, int(table[start, 0]))

    def _lines(self) -> list[list[str]]:
        """Return the cells of each line that was written to its end."""
        text = self.path.read_text(encoding="utf-8", errors="replace")
        return list(csv.reader(text.split("\n")[:-1])) or [[]]

    def _rows(self) -> list[list[str]]:
        return self._lines()[1:] if self.path.exists() else []


def _model_errors(
    calculator: UncertainCalculator, atoms: Atoms, settings: MDSettings
) -> dict[str, float]:
    """Return the model's bars on a frame, for those `QUANTITIES` that no bath holds fixed."""
    bars = calculator.results_of(atoms).bars
    errors = dict.fromkeys(("potential energy", "total energy"), float(bars.uncertainty[0]))
    # These two are the largest errors to expect, which are wider than a bar by `TAIL`.
    if settings.pressure is None:
        errors["pressure"] = float(pressure_error(bars)[0]) / TAIL
    else:
        errors["volume"] = 3 * atoms.get_volume() * float(strain_error(bars)[0]) / TAIL
    return errors


def _measured(atoms: Atoms, settings: MDSettings) -> list[float]:
    """Return the `QUANTITIES`. Those that the structure or the model lacks are NaN."""
    potential = atoms.get_potential_energy()
    kinetic = atoms.get_kinetic_energy()
    freedoms = atoms.get_number_of_degrees_of_freedom()
    if settings.thermostat != "langevin" and not atoms.constraints:
        freedoms -= 3  # the centre of mass rests
    pressure = np.nan
    volume = np.nan
    if has_stress(atoms) and atoms.pbc.all():
        volume = atoms.get_volume()
        try:
            stress = atoms.get_stress(include_ideal_gas=True, apply_constraint=False)
        except PropertyNotImplementedError:
            stress = np.full(6, np.nan)
        pressure = -stress[:3].mean() / units.GPa
    temperature = 2 * kinetic / (max(freedoms, 1) * units.kB)
    return [temperature, pressure, volume, potential, potential + kinetic]
