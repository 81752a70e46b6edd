"""Compute a molecule's frequencies, zero-point energy and Gibbs energy, with bars.

The molecule goes to the minimum or the saddle next to it. With --oracle, the values are the
reference's, from about one job for each vibration. Of a band, the highest image is taken.

examples:
  ase-uq thermo model.uq ethanol.xyz --temperature 350
  ase-uq thermo model.uq run/relaxed-1a2b3c.extxyz --oracle my.inp --directory run
"""

from __future__ import annotations

import argparse

from ase_uq.cli import labelling, numbers, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq thermo``."""
    numbers.add_arguments(parser, "a molecule, or a result of learn --relax or --neb", "thermo")
    parser.add_argument(
        "--temperature", type=options.positive, default=298.15, help="in K (298.15)"
    )
    parser.add_argument("--saddle", action="store_true", help="the structure is a rough saddle")
    parser.add_argument(
        "--symmetry-number", type=options.count, help="of the rotations (from the shape)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Compute the thermochemistry, write its files, and print the summary."""
    frames, output = numbers.prepare(arguments, "thermo")

    from ase_uq import thermochemistry
    from ase_uq.workflows.thermochemistry import top_of_band

    calculator = numbers.load_model(arguments)
    top = top_of_band(arguments.structure, frames)
    with (
        numbers.as_keywords(arguments) as keywords,
        labelling.resumable("the same command resumes"),
    ):
        found = thermochemistry(
            calculator,
            top or frames[-1],
            temperature=arguments.temperature,
            saddle=arguments.saddle or top is not None,
            symmetry_number=arguments.symmetry_number,
            **keywords,
        )
    found.save(output)
    names = ("frequencies", "zero_point_energy", "gibbs", "gibbs_correction")
    results = numbers.as_json({name: getattr(found, name) for name in names})
    results |= {name: getattr(found, name) for name in ("order", "labels", "notes")}
    options.report(arguments, results, f"{found}\nWrote {output / 'thermo.png'} and its tables.")
