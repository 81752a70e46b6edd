"""The whole job on copper: label, train, calibrate, and heat until the guard stops."""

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


def run_demo(folder: Path, *, seed: int, force: bool, say: Callable[[str], None]) -> Demo:
    """Run the demo into ``folder``, and tell ``say`` of each stage as it begins."""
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

    say(f"1/4 Labelling copper at {heating.TRAINING_TEMPERATURE:g} K with EMT, in the place of DFT")
    frames = heating.label_copper(runs=10, frames_per_run=20, rng=rng)
    ase.io.write(files.data, frames)
    training, calibration, test = split(frames, (0.6, 0.2, 0.2), seed=seed, group_by="run")

    say(f"2/4 Training on {len(training)} structures (the first run also compiles the kernels)")
    potential = GMPPotential(seed=seed).fit(training, max_steps=1500)

    say(f"3/4 Calibrating on {len(calibration)} structures of other runs")
    calculator = UncertainCalculator(potential).calibrate(calibration, training=training)
    calculator.save(files.model)
    evaluation = evaluate(calculator, test)
    say(f"\n{evaluation.summary()}\n")

    say(
        f"4/4 Heating from {heating.FIRST_TEMPERATURE:g} K, "
        f"at a tolerance of {heating.TOLERANCE:g} eV/Å"
    )
    run = heating.heat(calculator, files.trajectory, rng)
    heating.draw(run, files.picture)
    return Demo(evaluation, run.outcome, float(run.rows[-1, 2]), files)
