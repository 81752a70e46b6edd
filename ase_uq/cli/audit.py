"""Label random frames of your own run, see whether its bars held, and get bars that do.

Run it again to resume and to retry failed jobs, or with more --labels to add some.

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
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import free_name, is_among


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help=f"what made the run: {models.MODEL}")
    parser.add_argument("trajectory", nargs="+", type=Path, help="the run")
    options.add_output(parser, "the newly calibrated model (model.uq in the audit's folder)")
    parser.add_argument("--labels", type=options.count, help="how many frames (40)")
    parser.add_argument("--seed", type=options.seed, help="for their choice (0)")
    parser.add_argument(
        "--directory", type=Path, help="keeps the labels (TRAJECTORY-audit, beside the run)"
    )
    parser.add_argument(
        "--add-labels", nargs="+", type=Path, metavar="PATH", help="your own single points"
    )
    group = parser.add_argument_group("with sevennet or chgnet, which half of the labels tune")
    group.add_argument("--max-steps", type=options.count, help="the budget of that tuning")
    group.add_argument(
        "--no-tuning", action="store_true", help="keep the weights, and fit only energy offsets"
    )
    labelling.add_arguments(parser, "the structures are written out")
    options.add_bars(parser)
    models.add_arguments(parser)
    options.add_labels(parser)


def run(arguments: argparse.Namespace) -> None:
    check_sizes(labels=arguments.labels, workers=arguments.workers)
    labelling.refuse_unused(arguments)
    if not arguments.add_labels:
        reading_flags = set(options.LABEL_FLAGS) - {"--accept-labels"}
        options.refuse(arguments, reading_flags, "is for the files of --add-labels")
    first = arguments.trajectory[0].absolute()
    inputs = [arguments.model, *arguments.trajectory, *(arguments.add_labels or ())]
    inputs += [Path(arguments.oracle)] if arguments.oracle else []
    if arguments.output:
        options.check_output(arguments.output, arguments.force, inputs)

    from ase_uq import audit
    from ase_uq.data.reading import stream_structures
    from ase_uq.uncertainty.file import MODEL

    if arguments.output:
        MODEL.check_replaceable(arguments.output)
    calculator = models.load_strictly(arguments.model, arguments)
    reading = options.label_options(arguments) if arguments.add_labels else {}
    reading["accept_labels"] = arguments.accept_labels
    with (
        labelling.as_keywords(arguments) as keywords,
        labelling.resumable("the same command resumes the audit"),
    ):
        found = audit(
            calculator,
            stream_structures(arguments.trajectory, arguments.elements),
            labels=arguments.labels,
            seed=arguments.seed,
            directory=arguments.directory or first.with_name(f"{first.stem}-audit"),
            tune=False if arguments.no_tuning else None,
            max_steps=arguments.max_steps,
            results=arguments.add_labels,
            **options.bar_settings(arguments),
            **keywords,
            **reading,
        )
    results: dict[str, Any] = {"labels": len(found.labelled), "directory": str(found.directory)}
    results |= {"promise": found.promise, "tuned_on": found.tuned}
    results["files"] = [atoms.info["file"] for atoms in found.waiting]
    text = str(found) + " Then run this again with --add-labels RESULTS" * bool(found.waiting)
    if found.calculator is not None and found.evaluation is not None:
        found.calculator.save(path := arguments.output or _default_output(found.directory, inputs))
        results |= {"evaluation": found.evaluation.todict(), "model": str(path)}
        text += f"\n\nSaved {path}"
    options.report(arguments, results, text)


def _default_output(folder: Path, inputs: list[Path]) -> Path:
    """Return model.uq, or a new name where an earlier result of this folder is an input."""
    if any(is_among(earlier, inputs) for earlier in folder.glob("model*.uq")):
        return free_name(folder / "model", ".uq")
    return folder / "model.uq"
