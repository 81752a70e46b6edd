"""Predict energies and forces, with their error bars. Files of any length are streamed.

In the output, a frame without labels carries the prediction as its results. A labelled frame
keeps its labels. Either way the prediction is also under predicted_energy, predicted_forces and
predicted_stress.

examples:
  ase-uq predict model.uq structures.extxyz -o predicted.extxyz
  ase-uq predict model.uq candidates/ -o table.csv
  ase-uq predict model.uq conformers.extxyz --relative-to 0
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ase_uq.cli import models, options
from ase_uq.storage.files import json_text

if TYPE_CHECKING:
    from ase_uq import UncertainCalculator

SHOWN_ROWS = 20
"""How many structures the printed table shows when all results also go to an ``--output``."""
HEADING = "frame  formula                 energy (eV)   ± (eV)  largest force bar (eV/Å)"
"""The first line of the printed table."""
MOST_BYTES_IN_MEMORY = 2**22
"""Text that waits to be printed moves to a temporary file once it is longer than this."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq predict``."""
    parser.add_argument("model", type=Path, help=models.MODEL_HELP)
    parser.add_argument("data", nargs="+", type=Path, help="files or folders; labels are optional")
    options.add_output(parser, "an .extxyz, .traj, .db or .csv file for the results")
    parser.add_argument(
        "--relative-to",
        metavar="FRAME",
        help="also give each energy less that of this frame number, or of a file's last frame",
    )
    options.add_elements(parser)
    options.add_bar_arguments(parser)
    models.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Predict every structure, and print a table or JSON once all are done."""
    from ase_uq.data.writing import check_writable
    from ase_uq.workflows.predict import predict_files

    options.refuse_force_without_output(arguments)
    if arguments.output:
        inputs = [arguments.model, *arguments.data, Path(arguments.relative_to or arguments.model)]
        options.check_output(arguments.output, arguments.force, inputs)
        check_writable(arguments.output)
    calculator = models.load_strictly(arguments.model, arguments, predicts_on_device=True)
    calculator.set(**options.bar_settings(arguments))
    rows = predict_files(
        calculator,
        arguments.data,
        output=arguments.output,
        relative_to=arguments.relative_to,
        elements=arguments.elements,
        device=arguments.device or "cpu",
    )
    # The text is buffered, so that an error in a late frame does not leave half a result printed.
    with tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY, "w+", encoding="utf-8") as text:
        if arguments.json:
            _write_json(rows, calculator, text)
        else:
            _write_table(rows, calculator, arguments, text)
        text.seek(0)
        shutil.copyfileobj(text, sys.stdout)


def _write_json(
    rows: Iterable[dict[str, Any]], calculator: UncertainCalculator, text: IO[str]
) -> None:
    """Write one JSON object, a row at a time, so that the rows are never all in memory."""
    print(f'{{"alpha": {calculator.settings.alpha}, "frames": [', file=text)
    for index, row in enumerate(rows):
        if index:
            text.write(",\n")
        text.write(json_text(row))
    print(f'\n], "notes": {json_text(models.notes(calculator))}}}', file=text)


def _write_table(
    rows: Iterable[dict[str, Any]],
    calculator: UncertainCalculator,
    arguments: argparse.Namespace,
    text: IO[str],
) -> None:
    """Write a line for each structure, and then how many are out of distribution."""
    print(f"{HEADING}  difference" if arguments.relative_to else HEADING, file=text)
    count = 0
    flagged = 0
    for row in rows:
        if count < SHOWN_ROWS or not arguments.output:
            print(_table_line(row), file=text)
        count += 1
        flagged += row["out_of_distribution"]
    settings = calculator.settings
    print(
        f"Bars are for {100 * (1 - settings.alpha):g}% coverage. {flagged} of {count} structures "
        f"are out of distribution (expect {1 - settings.ood_quantile:.0%} of good ones).",
        file=text,
    )
    for note in models.notes(calculator):
        print(note, file=text)
    if arguments.output:
        print(f"Saved {arguments.output}", file=text)


def _table_line(row: dict[str, Any]) -> str:
    """Return the line of the table for one structure."""
    force = "-" if row["max_force_uncertainty"] is None else f"{row['max_force_uncertainty']:.4f}"
    line = (
        f"{row['frame']:5}  {row['formula']:18} {row['energy']:16.4f} {row['uncertainty']:8.4f}"
        f"  {force:>8}"
    )
    if "difference" in row:
        from ase_uq.uncertainty.estimate import rounded

        difference = rounded(row["difference"], row["difference_uncertainty"])
        # The basis is "promise" if the bar's coverage is proved, and otherwise "estimate".
        line += f"{'':18}{difference} eV ({row['difference_basis']})"
    if row["out_of_distribution"]:
        line += "  out of distribution"
    if "uncertainty_cause" in row:
        line += f": {row['uncertainty_cause']}"
    return line
