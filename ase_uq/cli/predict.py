"""Predict energies and forces, with their error bars. Files of any length are streamed.

In the output, a frame without labels carries the prediction as its results. A labelled frame
keeps its labels. Either way the prediction is also under predicted_energy, predicted_forces and
predicted_stress.

examples:
  ase-uq predict model.uq structures.extxyz -o predicted.extxyz
  ase-uq predict model.uq candidates/ -o table.csv
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import models, options
from ase_uq.storage.files import json_text, replacing

if TYPE_CHECKING:
    from ase_uq import UncertainCalculator

SHOWN_ROWS = 20
HEADING = "frame  formula                 energy (eV)   ± (eV)  largest force bar (eV/Å)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model file")
    parser.add_argument("data", nargs="+", type=Path, help="files or folders; labels are optional")
    options.add_output(parser, "an .extxyz, .traj, .db or .csv file for the results")
    options.add_bars(parser)
    models.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ase_uq.data.writing import check_writable

    if arguments.output:
        options.check_output(arguments.output, arguments.force, [arguments.model, *arguments.data])
        check_writable(arguments.output)
    calculator = models.load(arguments.model, arguments)
    calculator.set(**options.bar_settings(arguments))
    settings, count, flagged = calculator.settings, 0, 0
    # Held back on disk, so that an error in a late frame prints no half of a result.
    with tempfile.SpooledTemporaryFile(2**22, "w+", encoding="utf-8") as text:
        print(f'{{"alpha": {settings.alpha}, "frames": [' if arguments.json else HEADING, file=text)
        for row in _rows(calculator, arguments):
            if arguments.json:
                text.write(",\n" * bool(count) + json_text(row))
            elif count < SHOWN_ROWS or not arguments.output:
                print(_line(row), file=text)
            count, flagged = count + 1, flagged + row["out_of_distribution"]
        ending = (
            f"Bars are for {100 * (1 - settings.alpha):g}% coverage. {flagged} of {count} "
            f"structures are out of distribution (expect {1 - settings.ood_quantile:.0%} of good "
            "ones)." + f"\nSaved {arguments.output}" * bool(arguments.output)
        )
        print("\n]}" if arguments.json else ending, file=text)
        text.seek(0)
        shutil.copyfileobj(text, sys.stdout)


def _rows(calculator: UncertainCalculator, arguments: argparse.Namespace) -> Iterator[Any]:
    """Predict and write each frame, and yield its summary."""
    from tqdm import tqdm

    from ase_uq.data.output_keys import beside_labels
    from ase_uq.data.reading import stream_structures
    from ase_uq.data.writing import frame_writer

    device = arguments.device or "cpu"
    results = calculator.predict(stream_structures(arguments.data), device=device)
    with ExitStack() as stack:
        if arguments.output:
            scratch = stack.enter_context(replacing(arguments.output))
            write = stack.enter_context(frame_writer(scratch, append=True, live=False))
        for index, own in enumerate(tqdm(results, "predicting", disable=None, leave=False)):
            if arguments.output:
                write(beside_labels(own.snapshot(), own.atoms))
            forces = own.force_uncertainty
            yield {
                "frame": index,
                "formula": own.atoms.get_chemical_formula(),
                "energy": own.energy,
                "uncertainty": own.uncertainty,
                "latent_distance": own.latent_distance,
                "out_of_distribution": own.out_of_distribution,
                "max_force_uncertainty": None if forces is None else float(forces.max()),
                "max_novelty": float(own.novelty.max()),
            }


def _line(row: dict[str, Any]) -> str:
    force = "-" if row["max_force_uncertainty"] is None else f"{row['max_force_uncertainty']:.4f}"
    return (
        f"{row['frame']:5}  {row['formula']:18} {row['energy']:16.4f} {row['uncertainty']:8.4f}"
        f"  {force:>8}{'  out of distribution' * row['out_of_distribution']}"
    )
