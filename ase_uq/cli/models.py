"""Opening the model that a command names, and the flags that say how.

These are thin wrappers that pass the parsed flags on to `ase_uq.workflows.models`.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import options

if TYPE_CHECKING:
    from ase_uq import UncertainCalculator

MODEL_HELP = "a model file, sevennet, sevennet-l3i5 or chgnet"
"""The help text for an argument that names a model."""
FLAGS = ("--calculator", "--checkpoint", "--device")
"""The flags that say how a model is opened."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags for opening a model that wraps an ASE calculator or a pretrained network."""
    group = parser.add_argument_group("models that wrap another program")
    group.add_argument(
        "--calculator",
        metavar="NAME",
        help="emt, xtb or module:function, for a wrapped calculator that the file cannot rebuild",
    )
    group.add_argument("--checkpoint", type=Path, help="where GemNet-OC's weights have moved to")
    group.add_argument(
        "--device",
        help="cpu or cuda, for a pretrained model; ase-uq predict takes it for any model",
    )


def load(path: Path, arguments: argparse.Namespace) -> UncertainCalculator:
    """Open a model file, or the pretrained model of this name with its shipped bars."""
    from ase_uq.workflows.models import open_model

    look_in_present_folder(arguments.calculator)
    return open_model(
        path,
        calculator=arguments.calculator,
        checkpoint=arguments.checkpoint,
        device=arguments.device,
    )


def load_strictly(
    path: Path, arguments: argparse.Namespace, predicts_on_device: bool = False
) -> UncertainCalculator:
    """Open a model as `load` does, and refuse the flags that this model has no use for.

    ``predicts_on_device`` says that the command itself uses ``--device``, whatever the model.
    """
    from ase_uq.workflows.models import takes_checkpoint, takes_device

    calculator = load(path, arguments)
    potential = calculator.potential
    if not takes_checkpoint(potential):
        options.refuse(arguments, ["--checkpoint"], f"is for GemNet-OC, and {path} holds none")
    if not (predicts_on_device or takes_device(potential, bool(arguments.calculator))):
        reason = f"is for a pretrained network that the model loads itself, and {path} loads none"
        options.refuse(arguments, ["--device"], reason)
    return calculator


def notes(calculator: UncertainCalculator) -> list[str]:
    """Return what a reader of this model's bars should know, in sentences."""
    caveats = calculator.calibration.caveats if calculator.calibrated else []
    return [f"Note that {caveat}." for caveat in caveats]


def load_or_wrap(path: Path, arguments: argparse.Namespace) -> UncertainCalculator:
    """Open a model file, or wrap the pretrained model or calculator of this name."""
    from ase_uq.workflows.models import source_of, wrap_model

    if source_of(path) == "model file":
        return load(path, arguments)
    look_in_present_folder(path)
    return wrap_model(
        path,
        device=arguments.device,
        layer=getattr(arguments, "layer", None),
        default_tag=getattr(arguments, "default_tag", None),
    )


def named_calculator(name: str) -> Any:
    """Return a factory of the ASE calculator with this name, such as "emt" or "my_dft:make"."""
    from ase_uq.reference.oracles import NamedOracle

    look_in_present_folder(name)
    return NamedOracle(name)


def look_in_present_folder(name: Path | str | None) -> None:
    """Let a name of the form ``module:function`` find its module in the present folder."""
    if ":" in str(name) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
