"""Print a crystal's lattice, elastic constants, vacancy and surface energies, with bars.

With --oracle, each is brought to the reference's value within a tolerance. Run it again to resume.

examples:
  ase-uq properties model.uq crystal.cif
  ase-uq properties sevennet crystal.cif --oracle my_dft:make --workers 4

To run the reference calculations yourself, until none wait:
  ase-uq properties sevennet crystal.cif --propose --format vasp
  ase-uq properties sevennet crystal.cif --add-labels results/
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ase_uq.cli import labelling, models, options
from ase_uq.errors import InputError

if TYPE_CHECKING:
    from ase_uq.observables.properties import Row
    from ase_uq.uncertainty.estimate import Estimate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help=models.MODEL)
    parser.add_argument("crystal", type=Path, help="a file whose last frame is any cell of it")
    group = labelling.add_arguments(parser, "the values are the model's")
    group.add_argument(
        "--tolerances",
        nargs=4,
        type=options.positive,
        metavar=("Å", "GPa", "eV", "J/m²"),
        default=(),
        help="of the lattice, elastic constants, vacancy and surfaces (0.002 3 0.02 0.02)",
    )
    group.add_argument("--max-labels", type=options.count, default=100, help="for all (100)")
    group.add_argument("--directory", type=Path, help="keeps the labels (CRYSTAL-properties)")
    group.add_argument("--propose", action="store_true", help="write out the structures to label")
    group.add_argument(
        "--add-labels", nargs="+", type=Path, metavar="PATH", help="your own single points"
    )
    options.add_bars(parser)
    models.add_arguments(parser)
    options.add_labels(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from ase_uq import ActiveLearner
    from ase_uq.data.reading import read_structures
    from ase_uq.observables.crystal import Crystal
    from ase_uq.observables.properties import Tolerances, learned, with_bars

    learns = arguments.oracle or arguments.propose or arguments.add_labels
    if not learns and (arguments.tolerances or arguments.directory):
        raise InputError("--tolerances and --directory need an --oracle, or --propose")
    crystal = Crystal.of(read_structures(arguments.crystal, arguments.elements)[-1])
    calculator = models.load(arguments.model, arguments)
    calculator.set(**options.bar_settings(arguments))
    if not learns:
        rows, notes = dict(with_bars(calculator, crystal)), models.notes(calculator)
        notes.insert(0, f"Each bar is an estimate, for {1 - calculator.settings.alpha:.0%}.")
    else:
        with labelling.executor(arguments) as executor:
            learner = ActiveLearner(
                calculator,
                oracle=arguments.oracle and models.named_calculator(arguments.oracle),
                directory=arguments.directory or f"{arguments.crystal.stem}-properties",
                executor=executor,
                time_limit=arguments.time_limit,
                max_atoms=arguments.max_atoms,
                format=arguments.format,
                write_options=arguments.write_options,
                callback=labelling.show_round,
            )
            if arguments.add_labels:
                learner.add_labels(arguments.add_labels, **options.label_options(arguments))
            limits = Tolerances(*arguments.tolerances), arguments.max_labels, arguments.max_atoms
            try:
                rows = dict(map(_shown, learned(learner, crystal, *limits)))
            except KeyboardInterrupt:
                raise KeyboardInterrupt("the same command resumes") from None
        labels = sum(own.labels or 0 for own in rows.values())
        notes = [f"The values are the reference's, from {labels} labels in {learner.directory}."]
        if not all(own.converged for own in rows.values()):
            notes = [f"Not finished, after {labels} labels in {learner.directory}."]
    lines = [f"{crystal.atoms.get_chemical_formula(empirical=True)}, {crystal.symbol}"]
    lines += [f"  {name:<29}{_in_words(own)}" for name, own in rows.items()]
    fields = ("value", "uncertainty", "unit", "basis", "labels", "converged")
    table = {name: {key: getattr(own, key) for key in fields} for name, own in rows.items()}
    results = {"space_group": crystal.symbol, "properties": table, "notes": notes}
    options.report(arguments, results, "\n".join(lines + notes))


def _shown(row: Row) -> Row:
    """Print a row as soon as it is known, since the whole table may take hours."""
    name, estimate = row
    print(f"{name}: {_in_words(estimate)}", file=sys.stderr, flush=True)
    return row


def _in_words(estimate: Estimate) -> str:
    from ase_uq.uncertainty.estimate import rounded

    text = f"{rounded(estimate.value, estimate.uncertainty)} {estimate.unit}"
    if estimate.converged is False:
        return f"{text}  (not converged: {estimate.reason})"
    return f"{text}  ({estimate.reason})" if estimate.uncertainty == float("inf") else text
