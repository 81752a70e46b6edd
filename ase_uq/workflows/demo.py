"""The demonstration that ``ase-uq demo`` runs, on copper with ASE's EMT in the place of DFT.

It labels MD frames, trains a potential, calibrates and tests its error bars, and then heats the
crystal until the guard, which watches those bars, stops the run. The MD itself is in
`ase_uq.workflows.heating`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.splitting import split
from ase_uq.evaluation.evaluation import Evaluation, evaluate
from ase_uq.guard.limits import Outcome
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.workflows import heating
from ase_uq.workflows.outputs import check_output


@dataclass(frozen=True)
class DemoSettings:
    """The size of the demo. The values were set by hand; with them it takes about a minute."""

    runs: int = 10
    """How many independent MD runs give the data. Each goes whole into one part of the split."""
    frames_per_run: int = 20
    """How many labelled frames each run gives."""
    fractions: tuple[float, float, float] = (0.6, 0.2, 0.2)
    """The shares of the data for training, calibration and test."""
    training_steps: int = 1500
    """How many optimiser steps the potential is trained for."""


SETTINGS = DemoSettings()


class DemoFiles(NamedTuple):
    """The files that the demo writes."""

    data: Path
    model: Path
    trajectory: Path
    picture: Path


@dataclass(frozen=True)
class Demo:
    """The test of the demo's model, and how its heating run ended."""

    evaluation: Evaluation
    outcome: Outcome
    temperature: float
    """The thermostat's last setting, in K."""
    files: DemoFiles


def run_demo(folder: Path, *, seed: int, force: bool, on_stage: Callable[[str], None]) -> Demo:
    """Run the demo, and write its files to ``folder``. ``force`` lets it replace earlier ones.

    ``on_stage`` is called with a line of text as each stage begins, and with the test's results.
    """
    folder.mkdir(parents=True, exist_ok=True)
    files = DemoFiles(
        data=folder / "copper.extxyz",
        model=folder / "copper.uq",
        trajectory=folder / "heating.extxyz",
        picture=folder / "demo.png",
    )
    for path in files:
        check_output(path, force)
    rng = np.random.default_rng(seed)

    on_stage(
        f"1/4 Labelling copper at {heating.SETTINGS.training_temperature:g} K with EMT, "
        "in the place of DFT"
    )
    frames = heating.label_copper(SETTINGS.runs, SETTINGS.frames_per_run, rng)
    ase.io.write(files.data, frames)
    training, calibration, test = split(frames, SETTINGS.fractions, seed=seed, group_by="run")

    on_stage(
        f"2/4 Training on {len(training)} structures (the first run also compiles the kernels)"
    )
    potential = GMPPotential(seed=seed).fit(training, max_steps=SETTINGS.training_steps)

    on_stage(f"3/4 Calibrating on {len(calibration)} structures of other runs")
    calculator = UncertainCalculator(potential).calibrate(calibration, training=training)
    calculator.save(files.model)
    evaluation = evaluate(calculator, test)
    on_stage(f"\n{evaluation.summary()}\n")

    on_stage(
        f"4/4 Heating from {heating.SETTINGS.start_temperature:g} K, "
        f"at a tolerance of {heating.SETTINGS.tolerance:g} eV/Å"
    )
    run = heating.heat(calculator, files.trajectory, rng)
    heating.draw(run, files.picture)
    return Demo(evaluation, run.outcome, float(run.checks[-1].target_temperature), files)
