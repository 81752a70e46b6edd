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
HEADING = "frame  formula                 energy (eV)   ± (eV)  largest force bar (eV/Å)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help=models.MODEL)
    parser.add_argument("data", nargs="+", type=Path, help="files or folders; labels are optional")
    options.add_output(parser, "an .extxyz, .traj, .db or .csv file for the results")
    parser.add_argument(
        "--relative-to",
        metavar="FRAME",
        help="also give each energy less that of this frame number, or of a file's last frame",
    )
    options.add_elements(parser)
    options.add_bars(parser)
    models.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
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
    # Held back on disk, so that an error in a late frame prints no half of a result.
    with tempfile.SpooledTemporaryFile(2**22, "w+", encoding="utf-8") as text:
        if arguments.json:
            _write_json(rows, calculator, text)
        else:
            _write_table(rows, calculator, arguments, text)
        text.seek(0)
        shutil.copyfileobj(text, sys.stdout)


def _write_json(
    rows: Iterable[dict[str, Any]], calculator: UncertainCalculator, text: IO[str]
) -> None:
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
    print(f"{HEADING}  difference" if arguments.relative_to else HEADING, file=text)
    count = flagged = 0
    for row in rows:
        if count < SHOWN_ROWS or not arguments.output:
            print(_line(row), file=text)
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


def _line(row: dict[str, Any]) -> str:
    force = "-" if row["max_force_uncertainty"] is None else f"{row['max_force_uncertainty']:.4f}"
    relative = ""
    if "difference" in row:
        from ase_uq.uncertainty.estimate import rounded

        difference = rounded(row["difference"], row["difference_uncertainty"])
        relative = f"{'':18}{difference} eV ({row['difference_basis']})"
    return (
        f"{row['frame']:5}  {row['formula']:18} {row['energy']:16.4f} {row['uncertainty']:8.4f}"
        f"  {force:>8}{relative}{'  out of distribution' * row['out_of_distribution']}"
        + (f": {row['uncertainty_cause']}" if "uncertainty_cause" in row else "")
    )
