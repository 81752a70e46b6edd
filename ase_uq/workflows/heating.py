"""The demo's runs on copper, with ASE's EMT in the place of DFT, and their picture."""

from __future__ import annotations

from dataclasses import dataclass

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

TRAINING_TEMPERATURE = 600.0
TIMESTEP = 5.0
FIRST_TEMPERATURE, HEATING_RATE = 300.0, 2.0
"""K, and K a step."""
TOLERANCE = 0.1
"""eV/Å."""
CHECK_INTERVAL = 2


def label_copper(runs: int, frames_per_run: int, rng: np.random.Generator) -> list[Atoms]:
    """Return EMT-labelled frames of independent runs, which ``info["run"]`` tells apart."""
    frames = []
    for run in range(runs):
        atoms = bulk("Cu", cubic=True).repeat(2)
        atoms.calc = EMT()
        atoms.info["run"] = run
        dynamics = langevin(atoms, TRAINING_TEMPERATURE, TIMESTEP, 0.02, rng)
        dynamics.run(40)
        for _ in range(frames_per_run):
            dynamics.run(10)
            frames.append(with_results(atoms, attached_results(atoms)))
    return frames


@dataclass(frozen=True)
class Heating:
    """A guarded run. Each row of ``rows`` is the time (ps), the temperature and the thermostat's
    setting (K), and the largest guard's estimate, force bar and true error of any atom (eV/Å)."""

    outcome: Outcome
    rows: np.ndarray


def heat(
    calculator: UncertainCalculator, trajectory: PathLike, rng: np.random.Generator
) -> Heating:
    """Heat the crystal until the guard stops it, checking against EMT on the way."""
    atoms = bulk("Cu", cubic=True).repeat(2)
    atoms.rattle(0.05, rng=rng)
    atoms.calc = calculator
    guard = Guard(tolerance=TOLERANCE)
    rows = []
    dynamics = langevin(atoms, FIRST_TEMPERATURE, TIMESTEP, 0.02, rng)

    def setting() -> float:
        return FIRST_TEMPERATURE + HEATING_RATE * dynamics.nsteps

    def check() -> None:
        bars = calculator.results_of(atoms).bars
        errors = atoms.get_forces() - EMT().get_forces(atoms)
        rows.append(
            (
                dynamics.get_time() / (1000 * units.fs),
                atoms.get_temperature(),
                setting(),
                force_errors(bars).max(),
                bars.force_uncertainty.max(),
                np.linalg.norm(errors, axis=1).max(),
            )
        )

    dynamics.attach(lambda: dynamics.set_temperature(temperature_K=setting()))
    dynamics.attach(check, interval=CHECK_INTERVAL)
    outcome = guard.run(dynamics, 10_000, trajectory, interval=CHECK_INTERVAL)
    if outcome.step % CHECK_INTERVAL:
        check()
    return Heating(outcome, np.array(rows))


def draw(heating: Heating, path: PathLike) -> None:
    """Draw the true error, what the guard makes of it, and the temperature against time."""
    time, temperature, _, expected, _, error = heating.rows.T
    figure = Figure(figsize=(7.5, 5), layout="constrained")
    top, bottom = panels = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    top.fill_between(time, expected, alpha=0.35, lw=0, label="what the guard expects at worst")
    top.plot(time, error, color="black", lw=0.9, label="true error, against EMT")
    top.axhline(TOLERANCE, color="tab:red", ls="--", lw=1, label="tolerance")
    top.set(ylabel="force, worst atom (eV/Å)", title="Copper, heated until the guard stops it")
    top.set_ylim(0, 1.35 * TOLERANCE)
    bottom.plot(time, temperature, color="tab:orange", lw=0.9, label="temperature")
    bottom.axhline(TRAINING_TEMPERATURE, color="grey", ls="--", lw=1, label="training data")
    bottom.set(xlabel="time (ps)", ylabel="temperature (K)", xlim=(0, 1.03 * time[-1]))
    for panel in panels:
        if heating.outcome.stopped:
            label = f"stop at step {heating.outcome.step}" if panel is top else None
            panel.axvline(time[-1], color="tab:red", lw=1.5, label=label)
        panel.set_ylim(bottom=0)
        panel.legend(loc="upper left", frameon=False, ncols=2)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
