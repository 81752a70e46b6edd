"""Split your data, train a potential, calibrate it, and test its bars.

examples:
  ase-uq train data.extxyz -o model.uq
  ase-uq train vasp_runs/ -o model.uq --group-by time --max-seconds 600
  ase-uq train data.extxyz -o ibuq.uq --backend ibuq
  ase-uq train few_dft/ -o tuned.uq --base sevennet
  ase-uq train few_dft/ -o student.uq --base sevennet --student
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import info, models, options
from ase_uq.errors import AseUqWarning

if TYPE_CHECKING:
    from ase_uq.workflows.training.result import Training

DEFAULT_LOSS_WEIGHTS = {"energy": 2, "force": 1, "stress": 0.1}
"""The default weight of each term in the loss. These copies serve only the help text."""
TRAIN_KEYWORDS = (
    "base",
    "student",
    "output",
    "backend",
    "size",
    "cutoff",
    "hidden",
    "message_layers",
    "charges",
    "fractions",
    "group_by",
    "save_split",
    "calculator",
    "device",
    "max_steps",
    "max_seconds",
    "energy_weight",
    "force_weight",
    "stress_weight",
    "seed",
)
"""The flags that `ase_uq.train` takes under the same name. It refuses those that it cannot use."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq train``."""
    parser.add_argument("data", nargs="+", type=Path, help="labelled files or folders")
    options.add_output(parser, "the model file (model.uq)", default=Path("model.uq"))
    parser.add_argument(
        "--fractions",
        nargs=3,
        type=float,
        metavar=("TRAIN", "CALIBRATE", "TEST"),
        help="shares of the data (0.8 0.1 0.1; a small set gives calibration what it needs)",
    )
    parser.add_argument(
        "--group-by",
        metavar="KEY",
        help="keep frames with one value of this info key together, "
        "or 'time' for consecutive blocks",
    )
    parser.add_argument(
        "--backend",
        choices=options.TRAINABLE_BACKENDS,
        help="GMP+SNN (the default), IB-UQ, four networks, or one with dropout",
    )
    parser.add_argument(
        "--size",
        choices=("standard", "large"),
        help="large is more accurate, and takes up to half an hour",
    )
    parser.add_argument(
        "--message-layers",
        type=int,
        choices=(0, 1),
        help="1 is more accurate, and about half as fast (0)",
    )
    parser.add_argument(
        "--charges",
        type=_charges,
        metavar="Na=1,Cl=-1",
        help="add the Coulomb energy of these charges, or 'none'. By default the data decide",
    )
    parser.add_argument(
        "--base",
        type=Path,
        metavar="NAME",
        help="start from this model: sevennet, sevennet-l3i5, sevennet-r2scan, chgnet, xtb, emt, "
        "a model file or module:function. "
        "A pretrained network is tuned, in 10 minutes at most, and any other gets a correction. "
        "Every structure then serves both to fit and to calibrate",
    )
    parser.add_argument(
        "--student",
        action="store_true",
        help="go on to teach a fast potential, which runs in LAMMPS, in 5 more minutes. The "
        "teacher is kept as NAME-teacher.uq, and is not fitted again when it is given as --base",
    )
    parser.add_argument(
        "--calculator", metavar="NAME", help="what a --base file wraps, if it cannot rebuild that"
    )
    parser.add_argument("--device", default="cpu", help="cpu or cuda (cpu)")
    parser.add_argument("--max-steps", type=options.count, help="training budget; repeats exactly")
    parser.add_argument("--max-seconds", type=options.positive, help="time for all the training")
    parser.add_argument("--cutoff", type=options.positive, help="in Å (5.5)")
    parser.add_argument(
        "--hidden",
        nargs="+",
        type=options.count,
        metavar="WIDTH",
        help="hidden layers (64 64 64)",
    )
    parser.add_argument(
        "--seed", type=options.seed, default=0, help="for the split and training (0)"
    )
    parser.add_argument(
        "--save-split",
        type=Path,
        metavar="FOLDER",
        help="write training.traj, calibration.traj and test.traj there, for ase-uq learn",
    )
    group = parser.add_argument_group("weights in the loss (0 ignores the forces or the stress)")
    for name, default in DEFAULT_LOSS_WEIGHTS.items():
        group.add_argument(
            f"--{name}-weight", type=options.weight, metavar="W", help=f"({default})"
        )
    options.add_bar_arguments(parser, calibrating=True)
    options.add_label_arguments(parser)


def _charges(text: str) -> dict[str, float]:
    """Read the value of ``--charges``."""
    items = [] if text.lower() == "none" else [item.partition("=") for item in text.split(",")]
    try:
        return {symbol.strip(): float(value) for symbol, _, value in items}
    except ValueError:
        message = f"expected charges such as Na=1,Cl=-1, or 'none', not {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def run(arguments: argparse.Namespace) -> None:
    """Train a model as the flags say, and print what was trained and how well it does."""
    from ase_uq.workflows.train import train

    models.look_in_present_folder(arguments.base)
    models.look_in_present_folder(arguments.calculator)
    training = train(
        arguments.data,
        force=arguments.force,
        on_note=_show_note,
        **{name: getattr(arguments, name) for name in TRAIN_KEYWORDS},
        **options.bar_settings(arguments),
        **options.label_options(arguments),
    )
    if arguments.student:
        results, text = _describe_student(training, arguments)
    elif arguments.base:
        results, text = _describe_adapted(training, arguments)
    else:
        results, text = _describe_new(training, arguments)
    options.report(arguments, results, text)


def _describe_new(training: Training, arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Return the results for ``--json`` and the text, for a potential trained from scratch."""
    frames = training.structures["training"]
    with_forces = sum("forces" in atoms.calc.results for atoms in frames)
    with_stress = sum("stress" in atoms.calc.results for atoms in frames)
    counts = {name: len(part) for name, part in training.structures.items()}
    results = {"model": str(arguments.output), "structures": counts, "test": None}
    text = (
        f"Trained on {len(frames)} structures ({with_forces} with forces, {with_stress} with "
        f"stress) and calibrated on {counts['calibration']}."
    )
    parts = training.calculator.potential.optional_parts()
    results |= parts
    if "states" in parts:
        text += f"\nIt knows {', '.join(parts['states'])}."
    if "long_range" in parts:
        text += f"\nIts long range comes from {parts['long_range']}."
    if training.evaluation:
        results["test"] = training.evaluation.todict()
        text += f"\n\n{training.evaluation.summary()}\n"
    return results, f"{text}\nSaved {arguments.output}"


def _describe_adapted(
    training: Training, arguments: argparse.Namespace
) -> tuple[dict[str, Any], str]:
    """Return the results for ``--json`` and the text, for a tuned or corrected base model."""
    results, text = info.describe_model(training.calculator)
    ratio = training.error_over_base
    if ratio is not None:
        results["error_over_base"] = ratio
        text += f"\nIts held-out force error is {ratio:.2f} times that of {arguments.base}."
    results["model"] = str(arguments.output)
    return results, f"{text}\nSaved {arguments.output}"


def _describe_student(
    training: Training, arguments: argparse.Namespace
) -> tuple[dict[str, Any], str]:
    """Return the results for ``--json`` and the text, for a student and its teacher."""
    teacher = training.teacher
    assert teacher is not None
    results, text = info.describe_model(training.calculator)
    real_count = len(training.structures["training"])
    model_labelled_count = len(training.structures["model_labelled"])
    results |= {"model": str(arguments.output), "teacher": str(teacher.path)}
    results["model_labelled"] = model_labelled_count
    text += f"\nIt learned from {real_count} real "
    text += f"and {model_labelled_count} model-labelled structures."
    if training.held_out_force_rmse is not None:
        results["held_out_force_rmse"] = training.held_out_force_rmse
        results["teacher_force_rmse"] = teacher.held_out_force_rmse
        text += (
            f"\nIts held-out force RMSE is {training.held_out_force_rmse:.3f} eV/Å, "
            f"and the teacher's {teacher.held_out_force_rmse:.3f}."
        )
    return results, f"{text}\nSaved {arguments.output}; its teacher is {teacher.path}"


def _show_note(message: str) -> None:
    """Show a remark on the training as a warning, which the command prints to stderr."""
    warnings.warn(message, AseUqWarning, stacklevel=2)
