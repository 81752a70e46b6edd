"""Label random frames of your own run, see whether its bars held, and get bars that do.

Run it again to resume, or with more --labels to add some.

example:
  ase-uq audit model.uq md.extxyz --oracle my_dft:make --workers 4 -o audited.uq

To run the reference calculations yourself:
  ase-uq audit model.uq md.extxyz --format vasp
  ase-uq audit model.uq md.extxyz --add-labels results/ -o audited.uq
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ase_uq.cli import labelling, models, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="the model file that made the run")
    parser.add_argument("trajectory", nargs="+", type=Path, help="the run")
    options.add_output(parser, "the newly calibrated model (model.uq in the audit's folder)")
    parser.add_argument("--labels", type=options.count, default=40, help="how many frames (40)")
    parser.add_argument("--seed", type=options.seed, default=0, help="for their choice (0)")
    parser.add_argument(
        "--directory", type=Path, help="keeps the labels (TRAJECTORY-audit, beside the run)"
    )
    parser.add_argument(
        "--add-labels", nargs="+", type=Path, metavar="PATH", help="your own single points"
    )
    labelling.add_arguments(parser, "the structures are written out")
    options.add_bars(parser)
    models.add_arguments(parser)
    options.add_labels(parser)


def run(arguments: argparse.Namespace) -> None:
    first = arguments.trajectory[0].absolute()
    if arguments.output:
        inputs = [arguments.model, *arguments.trajectory, *(arguments.add_labels or ())]
        options.check_output(arguments.output, arguments.force, inputs)

    from ase_uq import audit
    from ase_uq.data.reading import stream_structures

    calculator = models.load(arguments.model, arguments)
    calculator.set(**options.bar_settings(arguments))
    with labelling.executor(arguments) as executor:
        try:
            found = audit(
                calculator,
                stream_structures(arguments.trajectory, arguments.elements),
                arguments.oracle and models.named_calculator(arguments.oracle),
                labels=arguments.labels,
                seed=arguments.seed,
                directory=arguments.directory or first.with_name(f"{first.stem}-audit"),
                executor=executor,
                time_limit=arguments.time_limit,
                results=arguments.add_labels,
                format=arguments.format,
                write_options=arguments.write_options,
                **(options.label_options(arguments) if arguments.add_labels else {}),
            )
        except KeyboardInterrupt:
            raise KeyboardInterrupt("the same command resumes the audit") from None
    results: dict[str, Any] = {"labels": len(found.labelled), "directory": str(found.directory)}
    results["files"] = [atoms.info["file"] for atoms in found.waiting]
    text = str(found) + " Then run this again with --add-labels RESULTS" * bool(found.waiting)
    if found.calculator is not None and found.evaluation is not None:
        found.calculator.save(path := arguments.output or found.directory / "model.uq")
        results |= {"evaluation": found.evaluation.todict(), "model": str(path)}
        text += f"\n\nSaved {path}. Its bars are a promise for the frames of this run."
    options.report(arguments, results, text)
