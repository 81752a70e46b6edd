"""Give a model error bars, from labelled structures that it was not trained on.

Use reference results for structures like those that you will predict.

examples:
  ase-uq calibrate chgnet my_dft/ -o chgnet.uq
  ase-uq calibrate gemnet_checkpoint.pt slabs.extxyz -o gemnet.uq
  ase-uq calibrate model.uq run_600K.extxyz -o model_600K.uq
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ase_uq.cli import info, models, options

if TYPE_CHECKING:
    from ase_uq import UncertainCalculator

SOURCES_BY_FLAG = {
    "--calculator": ("model file",),
    "--checkpoint": ("model file",),
    "--device": ("model file", "GemNet-OC checkpoint", "pretrained model"),
    "--layer": ("pretrained model", "calculator"),
    "--default-tag": ("GemNet-OC checkpoint",),
}
"""The kinds of model that each flag applies to. It is refused for any other kind."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq calibrate``."""
    parser.add_argument(
        "model",
        type=Path,
        help="a model file, a GemNet-OC checkpoint or name, chgnet, sevennet, "
        "emt, xtb or module:function",
    )
    parser.add_argument("data", nargs="+", type=Path, help="labelled files or folders")
    options.add_output(parser, "the new model file", required=True)
    parser.add_argument(
        "--training",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="structures to measure distances from (by default, those the model stores)",
    )
    parser.add_argument("--layer", help="path of the torch layer that gives a calculator's latents")
    parser.add_argument("--default-tag", type=int, help="GemNet-OC's tag for structures with none")
    parser.add_argument(
        "--explained-variance",
        type=float,
        help="reduce the latents by PCA to this share of their variance, such as 0.9",
    )
    options.add_bar_arguments(parser, calibrating=True)
    models.add_arguments(parser)
    options.add_label_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Open the model, calibrate it on the data, save it and describe it."""
    inputs = [arguments.model, *arguments.data, *(arguments.training or ())]
    options.check_output(arguments.output, arguments.force, inputs)

    from ase_uq.uncertainty.crossing import rows_of
    from ase_uq.uncertainty.file import MODEL

    MODEL.check_replaceable(arguments.output)
    calculator = _open_model(arguments)
    frames = options.read_labelled(arguments.data, arguments)
    if arguments.training and rows_of(calculator.potential.held_out, frames) is not None:
        reason = "has no use where the data are the very structures that the model was fitted to"
        options.refuse(arguments, ["--training"], reason)
    training = None
    if arguments.training:
        training = options.read_labelled(arguments.training, arguments, required=False)
    changes = options.bar_settings(arguments)
    if arguments.explained_variance is not None:
        changes["explained_variance"] = arguments.explained_variance
    calculator.calibrate(frames, training, **changes).save(arguments.output)
    results, text = info.describe_model(calculator)
    options.report(arguments, results, f"{text}\nSaved {arguments.output}")


def _open_model(arguments: argparse.Namespace) -> UncertainCalculator:
    """Open or wrap the model, after refusing the flags that are for another kind of model."""
    from ase_uq.workflows.models import source_of

    source = source_of(arguments.model)
    for flag, sources in SOURCES_BY_FLAG.items():
        if source not in sources:
            reason = f"is for a {' or a '.join(sources)}, and {arguments.model} names a {source}"
            options.refuse(arguments, [flag], reason)
    if source == "model file":
        return models.load_strictly(arguments.model, arguments)
    return models.load_or_wrap(arguments.model, arguments)
