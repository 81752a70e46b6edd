"""Predict energies and forces, with their error bars.

In the output, a frame without labels carries the prediction as its results. A labelled frame
keeps its labels. Either way the prediction is also under predicted_energy, predicted_forces and
predicted_stress.

example:
  ase-uq predict model.uq structures.extxyz -o predicted.extxyz
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import models, options

if TYPE_CHECKING:
    from ase import Atoms

SHOWN_ROWS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model file")
    parser.add_argument("data", nargs="+", type=Path, help="files or folders; labels are optional")
    options.add_output(parser, "an .extxyz, .traj or .db file for the results")
    options.add_bars(parser)
    models.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from ase_uq.data.labels import naming
    from ase_uq.data.reading import read_structures
    from ase_uq.data.writing import beside_labels, check_writable, frame_writer
    from ase_uq.files import replacing

    if arguments.output:
        options.check_output(arguments.output, arguments.force, [arguments.model, *arguments.data])
        check_writable(arguments.output)
    calculator = models.load(arguments.model, arguments)
    calculator.set(**options.bar_settings(arguments))
    frames, rows = read_structures(arguments.data), []
    with ExitStack() as stack:
        if arguments.output:
            write = stack.enter_context(
                frame_writer(stack.enter_context(replacing(arguments.output)))
            )
        for index, atoms in enumerate(tqdm(frames, "predicting", disable=None, leave=False)):
            with naming(f"frame {index}"):
                predicted = calculator.snapshot(atoms)
            rows.append(_row(index, predicted))
            if arguments.output:
                write(beside_labels(predicted, atoms))

    lines = ["frame  formula                 energy (eV)   ± (eV)  largest force bar (eV/Å)"]
    for row in rows[:SHOWN_ROWS] if arguments.output else rows:
        force = (
            "-" if row["max_force_uncertainty"] is None else f"{row['max_force_uncertainty']:.4f}"
        )
        lines.append(
            f"{row['frame']:5}  {row['formula']:18} {row['energy']:16.4f} {row['uncertainty']:8.4f}"
            f"  {force:>8}{'  out of distribution' * row['out_of_distribution']}"
        )
    flagged, settings = sum(row["out_of_distribution"] for row in rows), calculator.settings
    lines.append(
        f"Bars are for {100 * (1 - settings.alpha):g}% coverage. {flagged} of {len(rows)} "
        f"structures are out of distribution (expect {1 - settings.ood_quantile:.0%} of good ones)."
    )
    lines += [f"Saved {arguments.output}"] * bool(arguments.output)
    options.report(arguments, {"alpha": settings.alpha, "frames": rows}, "\n".join(lines))


def _row(index: int, atoms: Atoms) -> dict[str, Any]:
    forces = atoms.arrays.get("force_uncertainty")
    return {
        "frame": index,
        "formula": atoms.get_chemical_formula(),
        "energy": atoms.calc.results["energy"],
        **{
            name: atoms.info[name]
            for name in ("uncertainty", "latent_distance", "out_of_distribution")
        },
        "max_force_uncertainty": None if forces is None else float(forces.max()),
        "max_novelty": float(atoms.arrays["novelty"].max()),
    }
