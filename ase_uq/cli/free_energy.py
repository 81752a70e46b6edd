"""Compute the free energy along a distance, an angle, a torsion or a transfer, with bars.

It places umbrella windows, and runs them under the guard. With --oracle, it trains a model of the
reference on them, and corrects its profile. Run it again to resume, or with more --steps or
--max-labels and --force to go on. Atoms count from 0.

examples:
  ase-uq free-energy model.uq butane.xyz --coordinate 0 1 2 3 --grid 0 180
  ase-uq free-energy sevennet enol.xyz --transfer 3 5 4 --grid -0.8 0.8 --oracle my.inp
"""

from __future__ import annotations

import argparse

from ase_uq.cli import labelling, numbers, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq free-energy``."""
    numbers.add_arguments(parser, "the structure that the windows start from", "free-energy")
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument(
        "--coordinate",
        nargs="+",
        type=int,
        metavar="ATOM",
        help="2, 3 or 4 atoms: a distance in Å, or an angle or a dihedral in degrees",
    )
    group.add_argument(
        "--transfer",
        nargs=3,
        type=int,
        metavar=("DONOR", "MOVING", "ACCEPTOR"),
        help="the moving atom's distance from the donor less that from the acceptor, in Å",
    )
    parser.add_argument(
        "--grid",
        nargs=2,
        type=options.finite,
        required=True,
        metavar=("FROM", "TO"),
        help="the range of the coordinate",
    )
    parser.add_argument("--points", type=options.count, default=73, help="of the grid (73)")
    parser.add_argument("--temperature", type=options.positive, default=300.0, help="in K (300)")
    parser.add_argument(
        "--steps", type=options.count, default=10_000, help="in each window, 2000 or more (10000)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Run the windows, write the files, and print the summary."""
    frames, output = numbers.prepare(arguments, "free-energy", always_has_folder=True)

    from ase_uq import free_energy_profile
    from ase_uq.dynamics.coordinates import Transfer
    from ase_uq.workflows.free_energy import even_grid

    atoms = frames[-1]
    coordinate = arguments.coordinate or Transfer(atoms, arguments.transfer)
    first, last = arguments.grid
    grid = even_grid(first, last, arguments.points)
    calculator = numbers.load_model(arguments)
    with (
        numbers.as_keywords(arguments) as keywords,
        labelling.resumable("the same command resumes"),
    ):
        found = free_energy_profile(
            calculator,
            atoms,
            coordinate,
            grid,
            temperature=arguments.temperature,
            steps=arguments.steps,
            callback=labelling.show_round,
            **keywords,
        )
    found.save(output)
    results = {
        "grid": found.grid.tolist(),
        **numbers.as_json({"profile": found.profile}),
        "labels": found.labels,
        "notes": found.notes,
    }
    options.report(arguments, results, f"{found}\nWrote {output / 'profile.png'} and its table.")
