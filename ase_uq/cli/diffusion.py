"""Compute each element's self-diffusion in a liquid or a solid, with bars.

It runs guarded MD in the given cell. With --oracle, it first builds a model of the reference for
these conditions. Run it again to resume, or with more --steps and --force to go on.

examples:
  ase-uq diffusion model.uq melt.xyz --temperature 1500
  ase-uq diffusion sevennet electrolyte.cif --repeat 2 --temperature 600 800 1000 --oracle my.pwi
"""

from __future__ import annotations

import argparse

from ase_uq.cli import labelling, numbers, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq diffusion``."""
    numbers.add_arguments(parser, "a liquid or a solid, at its density", "diffusion", budget=80)
    parser.add_argument(
        "--temperature",
        nargs="+",
        type=options.positive,
        required=True,
        metavar="K",
        help="one or more",
    )
    parser.add_argument(
        "--steps", type=options.count, default=20_000, help="of each run, 2000 or more (20000)"
    )
    parser.add_argument("--timestep", type=options.positive, help="in fs (2, or 0.5 with hydrogen)")
    parser.add_argument(
        "--repeat", nargs="+", type=options.count, metavar="N", help="make a supercell first"
    )


def run(arguments: argparse.Namespace) -> None:
    """Run the dynamics, write the files, and print the summary."""
    frames, output = numbers.prepare(arguments, "diffusion", always_has_folder=True)

    from ase_uq import diffusion

    calculator = numbers.load_model(arguments)
    temperatures = arguments.temperature
    with (
        numbers.as_keywords(arguments) as keywords,
        labelling.resumable("the same command resumes"),
    ):
        found = diffusion(
            calculator,
            frames[-1],
            temperature=temperatures if len(temperatures) > 1 else temperatures[0],
            steps=arguments.steps,
            timestep=arguments.timestep,
            repeat=arguments.repeat,
            callback=labelling.show_round,
            **keywords,
        )
    found.save(output)
    results = {
        "coefficients": numbers.as_json(found.coefficients),
        "activation_energies": numbers.as_json(found.activation_energies),
        "labels": found.labels,
        "notes": found.notes,
    }
    options.report(arguments, results, f"{found}\nWrote {output / 'diffusion.png'} and its tables.")
