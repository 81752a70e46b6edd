"""Test a model's errors and bars on labelled structures, and say whether to believe them.

Use structures like those you will predict. Any that were used to train or calibrate are left out.

examples:
  ase-uq evaluate model.uq test.extxyz
  ase-uq evaluate model.uq run_600K/ -o report.html
  ase-uq evaluate model.uq test.extxyz --training train.extxyz --group-by phase
"""

from __future__ import annotations

import argparse
from pathlib import Path

from ase_uq.cli import models, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help=models.MODEL)
    parser.add_argument("data", nargs="+", type=Path, help="labelled files or folders")
    options.add_output(parser, "a report: .html with plots, .json or .txt")
    parser.add_argument(
        "--group-by",
        metavar="KEY",
        help="split the figures by this key (config_type, or else file)",
    )
    parser.add_argument(
        "--training",
        nargs="+",
        type=Path,
        default=[],
        metavar="DATA",
        help="training data, to show its error too",
    )
    options.add_bars(parser)
    models.add_arguments(parser)
    options.add_labels(parser)


def run(arguments: argparse.Namespace) -> None:
    from ase_uq.data.writing import check_writable
    from ase_uq.evaluation.evaluation import REPORTS, evaluate, write_report

    options.refuse_force_without_output(arguments)
    if arguments.output:
        inputs = [arguments.model, *arguments.data, *arguments.training]
        options.check_output(arguments.output, arguments.force, inputs)
        check_writable(arguments.output, REPORTS)
    calculator = models.load_strictly(arguments.model, arguments)
    calculator.set(**options.bar_settings(arguments))
    frames = options.read_labelled(arguments.data, arguments)
    training = options.read_labelled(arguments.training, arguments) if arguments.training else None
    evaluation = evaluate(calculator, frames, group_by=arguments.group_by, training=training)
    text = str(evaluation)
    if arguments.output:
        names = [path.name or str(path) for path in arguments.data]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        title = f"{arguments.model.name} on {', '.join(names[:3])}{more}"
        write_report(evaluation, arguments.output, title)
        text = f"Saved {arguments.output}\n\n{text}"
    options.report(arguments, evaluation.todict(), text)
