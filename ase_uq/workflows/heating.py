"""The MD runs of the demo, on a 32-atom copper crystal with ASE's EMT in the place of DFT.

`label_copper` makes the training data. `heat` raises the temperature under a trained model until
the guard, which watches the model's error bars, stops the run. `draw` plots that run.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from matplotlib.figure import Figure

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import attached_results, with_results
from ase_uq.dynamics import langevin
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import Outcome
from ase_uq.guard.tolerance import force_errors
from ase_uq.storage.files import PathLike


@dataclass(frozen=True)
class CopperRunSettings:
    """The demo's Langevin dynamics. All values were set by hand."""

    timestep: float = 5.0
    """The time step of all runs, in fs."""
    friction: float = 0.02
    """The thermostat's friction in all runs, in 1/fs."""
    training_temperature: float = 600.0
    """The temperature of the runs that give the training data, in K."""
    equilibration_steps: int = 40
    """The steps that such a run takes before sampling begins."""
    steps_between_frames: int = 10
    """The steps between two of its labelled frames."""
    start_rattle: float = 0.05
    """The standard deviation of the random displacements before heating, in Å."""
    start_temperature: float = 300.0
    """The temperature at which heating begins, in K."""
    heating_rate: float = 2.0
    """How fast the thermostat's target rises, in K per step."""
    max_heating_steps: int = 10_000
    """Heating ends after this many steps if the guard has not stopped it."""
    tolerance: float = 0.1
    """The guard stops the run before any atom's force error passes this, in eV/Å."""
    check_interval: int = 2
    """The steps between two comparisons with EMT, and between two saved frames."""


SETTINGS = CopperRunSettings()


def label_copper(runs: int, frames_per_run: int, rng: np.random.Generator) -> list[Atoms]:
    """Return EMT-labelled frames of independent runs, which ``info["run"]`` tells apart."""
    frames = []
    for run in range(runs):
        atoms = bulk("Cu", cubic=True).repeat(2)
        atoms.calc = EMT()
        atoms.info["run"] = run
        dynamics = langevin(
            atoms, SETTINGS.training_temperature, SETTINGS.timestep, SETTINGS.friction, rng
        )
        dynamics.run(SETTINGS.equilibration_steps)
        for _ in range(frames_per_run):
            dynamics.run(SETTINGS.steps_between_frames)
            frames.append(with_results(atoms, attached_results(atoms)))
    return frames


class ForceCheck(NamedTuple):
    """One comparison with EMT. The last three fields are maxima over the atoms, in eV/Å."""

    time: float
    """The time since heating began, in ps."""
    temperature: float
    """The kinetic temperature, in K."""
    target_temperature: float
    """The thermostat's setting, in K."""
    expected_error: float
    """The largest force error that the guard expects."""
    force_bar: float
    true_error: float


@dataclass(frozen=True)
class HeatingRun:
    """How the guarded run ended, and its comparisons with EMT in the order of time."""

    outcome: Outcome
    checks: list[ForceCheck]


def heat(
    calculator: UncertainCalculator, trajectory: PathLike, rng: np.random.Generator
) -> HeatingRun:
    """Heat the crystal until the guard stops it, checking against EMT on the way."""
    atoms = bulk("Cu", cubic=True).repeat(2)
    atoms.rattle(SETTINGS.start_rattle, rng=rng)
    atoms.calc = calculator
    guard = Guard(tolerance=SETTINGS.tolerance)
    checks = []
    dynamics = langevin(
        atoms, SETTINGS.start_temperature, SETTINGS.timestep, SETTINGS.friction, rng
    )

    def target_temperature() -> float:
        return SETTINGS.start_temperature + SETTINGS.heating_rate * dynamics.nsteps

    def check_against_emt() -> None:
        bars = calculator.results_of(atoms).bars
        errors = atoms.get_forces() - EMT().get_forces(atoms)
        checks.append(
            ForceCheck(
                time=dynamics.get_time() / (1000 * units.fs),
                temperature=atoms.get_temperature(),
                target_temperature=target_temperature(),
                expected_error=force_errors(bars).max(),
                force_bar=bars.force_uncertainty.max(),
                true_error=np.linalg.norm(errors, axis=1).max(),
            )
        )

    interval = SETTINGS.check_interval
    dynamics.attach(lambda: dynamics.set_temperature(temperature_K=target_temperature()))
    dynamics.attach(check_against_emt, interval=interval)
    outcome = guard.run(dynamics, SETTINGS.max_heating_steps, trajectory, interval=interval)
    # The guard may stop the run before the first check, or between two.
    if not checks or outcome.step % interval != 0:
        check_against_emt()
    return HeatingRun(outcome, checks)


def draw(heating: HeatingRun, path: PathLike) -> None:
    """Plot the true force error, the guard's estimate of it, and the temperature against time."""
    time, temperature, _, expected, _, error = np.array(heating.checks).T
    figure = Figure(figsize=(7.5, 5), layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    top, bottom = panels
    top.fill_between(time, expected, alpha=0.35, lw=0, label="what the guard expects at worst")
    top.plot(time, error, color="black", lw=0.9, label="true error, against EMT")
    top.axhline(SETTINGS.tolerance, color="tab:red", ls="--", lw=1, label="tolerance")
    top.set(ylabel="force, worst atom (eV/Å)", title="Copper, heated until the guard stops it")
    top.set_ylim(0, 1.35 * SETTINGS.tolerance)
    bottom.plot(time, temperature, color="tab:orange", lw=0.9, label="temperature")
    bottom.axhline(
        SETTINGS.training_temperature, color="grey", ls="--", lw=1, label="training data"
    )
    end = max(time[-1], SETTINGS.timestep / 1000)  # in ps; a run may stop before its first step
    bottom.set(xlabel="time (ps)", ylabel="temperature (K)", xlim=(0, 1.03 * end))
    for panel in panels:
        if heating.outcome.stopped:
            label = f"stop at step {heating.outcome.step}" if panel is top else None
            panel.axvline(time[-1], color="tab:red", lw=1.5, label=label)
        panel.set_ylim(bottom=0)
        panel.legend(loc="upper left", frameon=False, ncols=2)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
