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
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import models, options
from ase_uq.errors import InputError
from ase_uq.storage.files import json_text, replacing

if TYPE_CHECKING:
    from ase import Atoms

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

    if arguments.output:
        inputs = [arguments.model, *arguments.data, Path(arguments.relative_to or arguments.model)]
        options.check_output(arguments.output, arguments.force, inputs)
        check_writable(arguments.output)
    calculator = models.load(arguments.model, arguments)
    calculator.set(**options.bar_settings(arguments))
    settings, count, flagged = calculator.settings, 0, 0
    # Held back on disk, so that an error in a late frame prints no half of a result.
    with tempfile.SpooledTemporaryFile(2**22, "w+", encoding="utf-8") as text:
        heading = HEADING + "  difference" * bool(arguments.relative_to)
        print(f'{{"alpha": {settings.alpha}, "frames": [' if arguments.json else heading, file=text)
        for row in _rows(calculator, arguments):
            if arguments.json:
                text.write(",\n" * bool(count) + json_text(row))
            elif count < SHOWN_ROWS or not arguments.output:
                print(_line(row), file=text)
            count, flagged = count + 1, flagged + row["out_of_distribution"]
        ending = (
            f"Bars are for {100 * (1 - settings.alpha):g}% coverage. {flagged} of {count} "
            f"structures are out of distribution (expect {1 - settings.ood_quantile:.0%} of good "
            "ones)."
        )
        notes, saved = models.notes(calculator), [f"Saved {arguments.output}"]
        ending = "\n".join([ending, *notes, *saved * bool(arguments.output)])
        print(f'\n], "notes": {json_text(notes)}}}' if arguments.json else ending, file=text)
        text.seek(0)
        shutil.copyfileobj(text, sys.stdout)


def _rows(calculator: UncertainCalculator, arguments: argparse.Namespace) -> Iterator[Any]:
    """Predict and write each frame, and yield its summary."""
    from tqdm import tqdm

    from ase_uq import energy_difference
    from ase_uq.data.output_keys import beside_labels
    from ase_uq.data.reading import stream_structures
    from ase_uq.data.writing import frame_writer

    device, zero = arguments.device or "cpu", arguments.relative_to and _zero(arguments)
    results = calculator.predict(
        stream_structures(arguments.data, arguments.elements), device=device
    )
    with ExitStack() as stack:
        if arguments.output:
            scratch = stack.enter_context(replacing(arguments.output))
            write = stack.enter_context(frame_writer(scratch, append=True, live=False))
        for index, own in enumerate(tqdm(results, "predicting", disable=None, leave=False)):
            relative: dict[str, Any] = {}
            if zero:
                found = energy_difference(calculator, own.atoms, zero)
                relative = {"difference": found.value, "difference_uncertainty": found.uncertainty}
                relative["difference_basis"] = found.kind
            if arguments.output:
                frame = beside_labels(own.snapshot(), own.atoms)
                frame.info |= {f"predicted_{name}": value for name, value in relative.items()}
                write(frame)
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
                **({"uncertainty_cause": own.uncertainty_cause} if own.uncertainty_cause else {}),
                **relative,
            }


def _zero(arguments: argparse.Namespace) -> Atoms:
    """Return the structure that differences are taken from."""
    from ase_uq.data.reading import read_structures, stream_structures

    if not (name := arguments.relative_to).isdigit():
        return read_structures(Path(name), arguments.elements)[-1]
    for atoms in islice(stream_structures(arguments.data, arguments.elements), int(name), None):
        return atoms
    raise InputError(f"--relative-to {name}: there is no such frame; they count from 0")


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
