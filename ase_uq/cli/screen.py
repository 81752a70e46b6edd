"""Select the candidates under a threshold, or the lowest, with few reference calculations.

Candidates are compared by their energy, or by a --quantity that you define. The model predicts it
for all of them, and the reference is run on only some. Run the command again to resume.

examples:
  ase-uq screen model.uq conformers.xyz --lowest 5 --oracle xtb
  ase-uq screen sevennet crystals.extxyz --quantity my_hull:distance --below 0.05 --oracle dft:make

To run the reference calculations yourself, repeat the second line until none are left:
  ase-uq screen sevennet crystals.extxyz --per-atom --below -5 --format vasp
  ase-uq screen sevennet crystals.extxyz --per-atom --below -5 --add-labels results/
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ase_uq.cli import labelling, models, options
from ase_uq.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq screen``."""
    parser.add_argument("model", type=Path, help=f"{models.MODEL_HELP}, or a calculator's name")
    parser.add_argument("candidates", nargs="+", type=Path, help="files or folders")
    question = parser.add_mutually_exclusive_group(required=True)
    question.add_argument("--below", type=options.finite, help="select those under this value")
    question.add_argument("--lowest", type=options.count, metavar="K", help="select the K lowest")
    quantity = parser.add_mutually_exclusive_group()
    quantity.add_argument(
        "--quantity", metavar="MODULE:FUNCTION", help="takes Atoms, and gives a number (the energy)"
    )
    quantity.add_argument("--per-atom", action="store_true", help="compare energies per atom")
    parser.add_argument("--alpha", type=float, help="the share of false picks to allow (0.1)")
    options.add_output(parser, "a file for the selected structures")
    group = labelling.add_arguments(
        parser, "the candidates' labels are used, or structures are written out", max_atoms=None
    )
    group.add_argument("--max-labels", type=options.count, help="the budget of jobs (100)")
    group.add_argument("--seed", type=options.seed, help="for the random draws (0)")
    group.add_argument("--directory", type=Path, help="keeps the labels (ase-uq-screen)")
    group.add_argument(
        "--add-labels",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="the results of reference calculations that you ran",
    )
    models.add_arguments(parser)
    options.add_label_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, screen the candidates, and save and print the selection."""
    labelling.refuse_unused(arguments)
    if arguments.oracle and not arguments.add_labels:
        options.refuse(
            arguments, options.LABEL_FLAGS, "is for labels in files, not for an --oracle"
        )
    if arguments.output:
        inputs = [arguments.model, *arguments.candidates, *(arguments.add_labels or ())]
        options.check_output(arguments.output, arguments.force, inputs)

    from ase_uq import screen
    from ase_uq.data.writing import check_writable

    if arguments.output:
        check_writable(arguments.output)
    quantity = _quantity(arguments)
    calculator = models.load_or_wrap(arguments.model, arguments)
    with (
        labelling.as_keywords(arguments) as keywords,
        labelling.resumable("the same command resumes the screening"),
    ):
        result = screen(
            calculator,
            arguments.candidates,
            quantity,
            below=arguments.below,
            lowest=arguments.lowest,
            max_labels=arguments.max_labels,
            seed=arguments.seed,
            alpha=arguments.alpha,
            directory=arguments.directory,
            results=arguments.add_labels,
            **keywords,
            **options.label_options(arguments),
        )
    _save_and_report(result, arguments)


def _save_and_report(screening: Any, arguments: argparse.Namespace) -> None:
    """Write the selected structures unless labels are still awaited, and print the result."""
    from ase_uq.data.writing import write_structures

    text = str(screening)
    if screening.waiting:
        text += ". Then run this again with --add-labels RESULTS"
    elif arguments.output:
        write_structures(arguments.output, screening.structures)
        what = (
            "Saved the selected structures" if screening.structures else "There are no structures"
        )
        text += f"\n{what} in {arguments.output}"
    results = {name: getattr(screening, name) for name in ("selected", "labels", "basis", "table")}
    results["directory"] = str(screening.directory)
    results["files"] = [atoms.info["file"] for atoms in screening.waiting]
    options.report(arguments, results, text)


def _quantity(arguments: argparse.Namespace) -> Any:
    """Return the function of `Atoms` by which candidates are compared, or None for the energy."""
    from ase_uq.learning.screening.candidates import energy_per_atom

    if arguments.per_atom:
        return energy_per_atom
    if not arguments.quantity:
        return None
    sys.path.append(os.getcwd())
    try:
        return resolve_name(arguments.quantity)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {arguments.quantity}: {error}") from error
