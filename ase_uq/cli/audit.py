"""Check the error bars of a finished run against reference calculations, and recalibrate them.

Random frames of the trajectory are labelled by the reference. The command reports how often the
model's bars covered the true errors, and saves a model that is calibrated on those frames.

Run it again to resume and to retry failed jobs. With a larger --labels, it adds more frames.

example:
  ase-uq audit model.uq md.extxyz --oracle my_dft:make --workers 4 -o audited.uq

To run the reference calculations yourself:
  ase-uq audit model.uq md.extxyz --format vasp
  ase-uq audit model.uq md.extxyz --add-labels results/ -o audited.uq
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import labelling, models, options
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import free_name, is_among

if TYPE_CHECKING:
    from ase_uq.learning.auditing import Audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq audit``."""
    parser.add_argument(
        "model", type=Path, help=f"the model that made the run: {models.MODEL_HELP}"
    )
    parser.add_argument("trajectory", nargs="+", type=Path, help="the run's trajectory files")
    options.add_output(parser, "the newly calibrated model (model.uq in the audit's folder)")
    parser.add_argument("--labels", type=options.count, help="how many frames to label (40)")
    parser.add_argument("--seed", type=options.seed, help="for the choice of frames (0)")
    parser.add_argument(
        "--directory", type=Path, help="keeps the labels (TRAJECTORY-audit, beside the run)"
    )
    parser.add_argument(
        "--add-labels",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="the results of reference calculations that you ran",
    )
    group = parser.add_argument_group("fine-tuning of sevennet or chgnet, on half of the labels")
    group.add_argument("--max-steps", type=options.count, help="the most training steps")
    group.add_argument(
        "--no-tuning", action="store_true", help="keep the weights, and fit only energy offsets"
    )
    labelling.add_arguments(parser, "the structures are written out")
    options.add_bar_arguments(parser)
    models.add_arguments(parser)
    options.add_label_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, run the audit, save the recalibrated model and print the findings."""
    check_sizes(labels=arguments.labels, workers=arguments.workers)
    labelling.refuse_unused(arguments)
    if not arguments.add_labels:
        reading_flags = set(options.LABEL_FLAGS) - {"--accept-labels"}
        options.refuse(arguments, reading_flags, "is for the files of --add-labels")
    first_file = arguments.trajectory[0].absolute()
    inputs = [arguments.model, *arguments.trajectory, *(arguments.add_labels or ())]
    if arguments.oracle:
        inputs.append(Path(arguments.oracle))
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
        result = audit(
            calculator,
            stream_structures(arguments.trajectory, arguments.elements),
            labels=arguments.labels,
            seed=arguments.seed,
            directory=arguments.directory or first_file.with_name(f"{first_file.stem}-audit"),
            tune=False if arguments.no_tuning else None,
            max_steps=arguments.max_steps,
            results=arguments.add_labels,
            **options.bar_settings(arguments),
            **keywords,
            **reading,
        )
    _save_and_report(result, arguments, inputs)


def _save_and_report(audit: Audit, arguments: argparse.Namespace, inputs: list[Path]) -> None:
    """Save the recalibrated model, if the audit got that far, and print what it found."""
    results: dict[str, Any] = {
        "labels": len(audit.labelled),
        "directory": str(audit.directory),
        # This says whether the new bars' coverage is proved, and not only estimated.
        "promise": audit.promise,
        "tuned_on": audit.tuned,
        "files": [atoms.info["file"] for atoms in audit.waiting],
    }
    text = str(audit)
    if audit.waiting:
        text += " Then run this again with --add-labels RESULTS"
    if audit.calculator is not None and audit.evaluation is not None:
        path = arguments.output or _default_output(audit.directory, inputs)
        audit.calculator.save(path)
        results |= {"evaluation": audit.evaluation.todict(), "model": str(path)}
        text += f"\n\nSaved {path}"
    options.report(arguments, results, text)


def _default_output(folder: Path, inputs: list[Path]) -> Path:
    """Return model.uq, or a new name where an earlier result of this folder is an input."""
    if any(is_among(earlier, inputs) for earlier in folder.glob("model*.uq")):
        return free_name(folder / "model", ".uq")
    return folder / "model.uq"
