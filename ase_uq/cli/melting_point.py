"""Compute a crystal's melting point, with its bar.

It runs the crystal beside its melt under the guard, and needs no first guess. With --oracle, it
trains a model of the reference on both phases, and corrects its melting point. Run it again to
resume, or with more --steps or --max-labels and --force to go on.

examples:
  ase-uq melting-point model.uq copper.cif
  ase-uq melting-point sevennet aluminium.cif --pressure 10 --oracle al.pwi
"""

from __future__ import annotations

import argparse

from ase_uq.cli import labelling, numbers, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq melting-point``."""
    numbers.add_arguments(parser, "any cell of the crystal", "melting-point", budget=120)
    parser.add_argument("--pressure", type=options.finite, default=0.0, help="in GPa (0)")
    parser.add_argument(
        "--steps", type=options.count, default=10_000, help="of both phases, 4000 or more (10000)"
    )
    parser.add_argument(
        "--cell-atoms", type=options.count, default=640, help="of both phases together (640)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Run the dynamics, write the files, and print the summary."""
    frames, output = numbers.prepare(arguments, "melting-point", always_has_folder=True)

    from ase_uq import melting_point

    calculator = numbers.load_model(arguments)
    with (
        numbers.as_keywords(arguments) as keywords,
        labelling.resumable("the same command resumes"),
    ):
        found = melting_point(
            calculator,
            frames[-1],
            pressure=arguments.pressure,
            steps=arguments.steps,
            cell_atoms=arguments.cell_atoms,
            callback=labelling.show_round,
            **keywords,
        )
    found.save(output)
    results = {
        **numbers.as_json({"temperature": found.temperature}),
        "labels": found.labels,
        "notes": found.notes,
    }
    picture = output / "melting-point.png"
    options.report(arguments, results, f"{found}\nWrote {picture} and its tables.")
