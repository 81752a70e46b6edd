"""Compute a crystal's phonons, heat capacity and thermal expansion, with bars.

With --oracle, the reference computes the few displacements that symmetry leaves. The results go
into a folder, as a picture, CSV files and phonopy_params.yaml. It needs the extra "phonons".

examples:
  ase-uq phonons silicon.uq silicon.cif --relax --expansion
  ase-uq phonons sevennet salt.cif --oracle salt.pwi --supercell 2 --born BORN
"""

from __future__ import annotations

import argparse
from pathlib import Path

from ase_uq.cli import labelling, numbers, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq phonons``."""
    numbers.add_arguments(parser, "a crystal, best as its primitive cell", "phonons")
    parser.add_argument(
        "--supercell", nargs="+", type=options.count, metavar="N", help="one or three (10 Å wide)"
    )
    parser.add_argument("--relax", action="store_true", help="relax the cell and the atoms first")
    parser.add_argument("--born", type=Path, help="phonopy's BORN file, for a polar crystal")
    parser.add_argument("--expansion", action="store_true", help="also the thermal expansion")
    parser.add_argument(
        "--temperature",
        type=options.positive,
        default=300.0,
        help="of the printed values, in K (300)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Compute the phonons, write their files, and print the summary."""
    frames, output = numbers.prepare(arguments, "phonons")

    from ase_uq import phonons

    calculator = numbers.load_model(arguments)
    temperature = arguments.temperature
    with (
        numbers.as_keywords(arguments) as keywords,
        labelling.resumable("the same command resumes"),
    ):
        found = phonons(
            calculator,
            frames[-1],
            supercell=arguments.supercell,
            born=arguments.born,
            relax=arguments.relax,
            **keywords,
        )
        found.save(output, arguments.expansion)
        estimates = {"heat_capacity": found.heat_capacity(temperature)}
        if arguments.expansion:
            estimates["thermal_expansion"] = found.thermal_expansion(temperature)
    estimates["frequencies_at_gamma"] = found.frequencies((0, 0, 0))
    imaginary = [{"q": q.tolist(), "frequency": frequency} for q, frequency in found.imaginary]
    results = numbers.as_json(estimates) | {"imaginary": imaginary}
    results |= {"labels": found.labels, "notes": found.notes, "output": str(output)}
    text = found.summary(temperature, arguments.expansion)
    options.report(arguments, results, f"{text}\nWrote {output / 'phonons.png'} and its tables.")
