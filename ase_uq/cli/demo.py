"""Watch the whole job on copper: label, train, calibrate, and heat until the guard stops.

It needs no download, and takes about a minute.

example:
  ase-uq demo -o copper-demo
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ase_uq.cli import options
from ase_uq.storage.files import free_name

FILES = ("copper.extxyz", "copper.uq", "heating.extxyz", "demo.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_output(
        parser,
        "the folder for its files (ase-uq-demo, or the next free ase-uq-demo-N)",
    )
    parser.add_argument(
        "--seed", type=options.seed, default=0, help="for data, training and MD (0)"
    )


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.output or (Path if arguments.force else free_name)("ase-uq-demo")
    folder.mkdir(parents=True, exist_ok=True)
    data, model, trajectory, picture = paths = [folder / name for name in FILES]
    for path in paths:
        options.check_output(path, arguments.force)

    def say(text: object) -> None:
        print(text, file=sys.stderr if arguments.json else sys.stdout, flush=True)

    import ase.io
    import numpy as np

    from ase_uq import GMPPotential, UncertainCalculator, evaluate, split
    from ase_uq.cli import heating as demo

    rng = np.random.default_rng(arguments.seed)
    say(f"1/4 Labelling copper at {demo.TRAINING_TEMPERATURE:g} K with EMT, in the place of DFT")
    frames = demo.label_copper(10, 20, rng)
    ase.io.write(data, frames)
    training, calibration, test = split(
        frames, (0.6, 0.2, 0.2), seed=arguments.seed, group_by="run"
    )
    say(f"2/4 Training on {len(training)} structures (the first run also compiles the kernels)")
    potential = GMPPotential(seed=arguments.seed).fit(training, max_steps=1500)
    say(f"3/4 Calibrating on {len(calibration)} structures of other runs")
    calculator = UncertainCalculator(potential).calibrate(calibration, training=training)
    calculator.save(model)
    evaluation = evaluate(calculator, test)
    say(f"\n{evaluation.summary()}\n")
    say(f"4/4 Heating from {demo.FIRST_TEMPERATURE:g} K, at a tolerance of {demo.TOLERANCE:g} eV/Å")
    heating = demo.heat(calculator, trajectory, rng)
    demo.draw(heating, picture)
    outcome, temperature = heating.outcome, heating.rows[-1, 2]
    results = {name: getattr(outcome, name) for name in ("stopped", "step", "reason")}
    options.report(
        arguments,
        results | {"test": evaluation.todict(), "files": list(map(str, paths))},
        f"At {temperature:.0f} K, MD {outcome}.\n\nLook at {picture}\n"
        f"Then try your own data, in the place of this file:\n  ase-uq train {data} -o model.uq",
    )
