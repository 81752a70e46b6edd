"""Print a crystal's lattice, elastic constants, vacancy and surface energies, with bars.

With --oracle, reference calculations refine each property until it is within a tolerance of the
reference's value. Run the command again to resume.

examples:
  ase-uq properties model.uq crystal.cif
  ase-uq properties sevennet crystal.cif --oracle al.pwi --workers 4

To run the reference calculations yourself, repeat the second line until none are left:
  ase-uq properties sevennet crystal.cif --oracle al.pwi --propose
  ase-uq properties sevennet crystal.cif --add-labels results/
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ase_uq.cli import labelling, models, options

if TYPE_CHECKING:
    from ase_uq import UncertainCalculator
    from ase_uq.uncertainty.estimate import Estimate
    from ase_uq.workflows.properties import CrystalTable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq properties``."""
    parser.add_argument("model", type=Path, help=models.MODEL_HELP)
    parser.add_argument("crystal", type=Path, help="a file whose last frame is any cell of it")
    group = labelling.add_arguments(parser, "the values are the model's")
    group.add_argument(
        "--tolerances",
        nargs=4,
        type=options.positive,
        metavar=("Å", "GPa", "eV", "J/m²"),
        help="of the lattice, elastic constants, vacancy and surfaces (0.002 3 0.02 0.02)",
    )
    group.add_argument(
        "--max-labels", type=options.count, help="the budget of jobs for all properties (100)"
    )
    group.add_argument("--directory", type=Path, help="keeps the labels (CRYSTAL-properties)")
    group.add_argument("--propose", action="store_true", help="write out the structures to label")
    group.add_argument(
        "--add-labels",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="the results of reference calculations that you ran",
    )
    options.add_bar_arguments(parser)
    models.add_arguments(parser)
    options.add_label_arguments(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, compute the crystal's properties, and print their table."""
    _refuse_unused(arguments)

    from ase_uq import crystal_properties
    from ase_uq.data.reading import read_structures

    atoms = read_structures(arguments.crystal, arguments.elements)[-1]
    calculator = models.load_strictly(arguments.model, arguments)
    calculator.set(**options.bar_settings(arguments))
    directory = None
    if _uses_reference(arguments):
        directory = arguments.directory or Path(f"{arguments.crystal.stem}-properties")
    reading = options.label_options(arguments) if arguments.add_labels else {}
    with (
        labelling.as_keywords(arguments) as keywords,
        labelling.resumable("the same command resumes"),
    ):
        table = crystal_properties(
            calculator,
            atoms,
            tolerances=arguments.tolerances,
            max_labels=arguments.max_labels,
            directory=directory,
            propose=arguments.propose,
            results=arguments.add_labels,
            callback=labelling.show_round,
            on_row=_show_row,
            **keywords,
            **reading,
        )
    _report(table, calculator, arguments)


def _report(
    table: CrystalTable, calculator: UncertainCalculator, arguments: argparse.Namespace
) -> None:
    """Print the table, with a note on where its values come from."""
    labels = f"{table.labels} labels in {table.directory}"
    if table.directory is None:
        notes = models.notes(calculator)
    elif table.converged:
        notes = [f"The values are the reference's, from {labels}."]
    else:
        notes = [f"Not finished, after {labels}."]
    fields = ("value", "uncertainty", "unit", "basis", "labels", "converged")
    rows = {name: {key: getattr(row, key) for key in fields} for name, row in table.items()}
    results = {"space_group": table.space_group, "properties": rows, "notes": table.notes + notes}
    lines = str(table).splitlines()
    # The advice stays the last line.
    place = len(lines) - bool(table.advice)
    options.report(arguments, results, "\n".join([*lines[:place], *notes, *lines[place:]]))


def _uses_reference(arguments: argparse.Namespace) -> bool:
    """Tell whether the values are to be refined by reference calculations."""
    return bool(arguments.oracle or arguments.propose or arguments.add_labels)


def _refuse_unused(arguments: argparse.Namespace) -> None:
    """Refuse the flags that this way of running the command would ignore."""
    labelling.refuse_unused(arguments)
    if arguments.propose:
        labelling.refuse_unused_in_proposing(arguments)
    if not arguments.add_labels:
        options.refuse(arguments, options.LABEL_FLAGS, "is for the files of --add-labels")
    if _uses_reference(arguments):
        reason = "is for the model's bars, and the reference's values have tolerances"
        options.refuse(arguments, ["--alpha", "--force-coverage"], reason)
    else:
        flags = ("--tolerances", "--directory", "--max-labels", *labelling.WRITING_FLAGS)
        options.refuse(arguments, flags, "needs an --oracle, or --propose")


def _show_row(name: str, estimate: Estimate) -> None:
    """Print a row as soon as it is known, since the whole table may take hours."""
    from ase_uq.workflows.properties import format_estimate

    print(f"{name}: {format_estimate(estimate)}", file=sys.stderr, flush=True)
