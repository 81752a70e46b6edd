"""Calibrate a saved model anew, on labelled structures that it was not trained on.

Use data like those that you will predict, such as a new run at the temperature of interest.

example:
  ase-uq calibrate model.uq run_600K.extxyz -o model_600K.uq
"""

from __future__ import annotations

import argparse
from pathlib import Path

from ase_uq.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model file")
    parser.add_argument("data", nargs="+", type=Path, help="labelled files or folders")
    options.add_output(parser, "the new model file", required=True)
    parser.add_argument(
        "--training",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="structures to measure distances from (the model's own by default)",
    )
    options.add_bars(parser)
    options.add_labels(parser)


def run(arguments: argparse.Namespace) -> None:
    inputs = [arguments.model, *arguments.data, *(arguments.training or ())]
    options.check_output(arguments.output, arguments.force, inputs)

    from ase_uq import UncertainCalculator
    from ase_uq.cli.info import describe_model
    from ase_uq.data.reading import read_structures

    calculator = UncertainCalculator.load(arguments.model)
    frames = options.read_labelled(arguments.data, arguments)
    training = arguments.training and read_structures(arguments.training)
    calculator.calibrate(frames, training, **options.bar_settings(arguments)).save(arguments.output)
    results, text = describe_model(calculator)
    options.report(arguments, results, f"{text}\nSaved {arguments.output}")
