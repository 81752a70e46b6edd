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

MOST_FILES_IN_TITLE = 3
"""A report's title names this many data files, and only counts the rest."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq evaluate``."""
    parser.add_argument("model", type=Path, help=models.MODEL_HELP)
    parser.add_argument("data", nargs="+", type=Path, help="labelled files or folders")
    options.add_output(parser, "a report: .html with plots, .json or .txt")
    parser.add_argument(
        "--group-by",
        metavar="KEY",
        help="split the results by this key of atoms.info (config_type, or else file)",
    )
    parser.add_argument(
        "--training",
        nargs="+",
        type=Path,
        default=[],
        metavar="DATA",
        help="training data, to show its error too",
    )
    options.add_bar_arguments(parser)
    models.add_arguments(parser)
    options.add_label_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Evaluate the model on the data, print the tables, and write a report if one is asked for."""
    from ase_uq.data.writing import check_writable
    from ase_uq.evaluation.evaluation import REPORT_MARKERS, evaluate, write_report

    options.refuse_force_without_output(arguments)
    if arguments.output:
        inputs = [arguments.model, *arguments.data, *arguments.training]
        options.check_output(arguments.output, arguments.force, inputs)
        check_writable(arguments.output, REPORT_MARKERS)
    calculator = models.load_strictly(arguments.model, arguments)
    calculator.set(**options.bar_settings(arguments))
    frames = options.read_labelled(arguments.data, arguments)
    training = options.read_labelled(arguments.training, arguments) if arguments.training else None
    evaluation = evaluate(calculator, frames, group_by=arguments.group_by, training=training)
    text = str(evaluation)
    if arguments.output:
        write_report(evaluation, arguments.output, _report_title(arguments.model, arguments.data))
        text = f"Saved {arguments.output}\n\n{text}"
    options.report(arguments, evaluation.todict(), text)


def _report_title(model: Path, data: list[Path]) -> str:
    names = [path.name or str(path) for path in data]
    title = f"{model.name} on {', '.join(names[:MOST_FILES_IN_TITLE])}"
    if len(names) > MOST_FILES_IN_TITLE:
        title += f" and {len(names) - MOST_FILES_IN_TITLE} more"
    return title
