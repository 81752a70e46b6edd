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
import math
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import models, options
from ase_uq.errors import AseUqWarning, InputError

if TYPE_CHECKING:
    from ase import Atoms

    from ase_uq import UncertainCalculator

WEIGHTS = {"energy": 2, "force": 1, "stress": 0.1}
PARTS = ("training", "calibration", "test")
TEACHER_SHARE = 0.5
"""Of ``--max-seconds``, where a student follows."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
        choices=options.TRAINABLE,
        default="gmp",
        help="GMP+SNN (the default), IB-UQ, four networks, or one with dropout",
    )
    parser.add_argument(
        "--size",
        choices=("standard", "large"),
        default="standard",
        help="large is more accurate, and takes up to half an hour",
    )
    parser.add_argument(
        "--base",
        type=Path,
        metavar="NAME",
        help="start from this model: sevennet, chgnet, xtb, emt, a model file or module:function. "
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
    parser.set_defaults(checkpoint=None, layer=None, default_tag=None)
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
    for name, default in WEIGHTS.items():
        group.add_argument(
            f"--{name}-weight", type=options.weight, metavar="W", help=f"({default})"
        )
    options.add_bars(parser, calibrating=True)
    options.add_labels(parser)


def run(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    _check_flags(arguments)
    options.check_output(arguments.output, arguments.force, arguments.data)
    parts = {name: arguments.save_split / f"{name}.traj" for name in PARTS if arguments.save_split}
    for path in parts.values():
        if path.parent.exists():
            options.check_output(path, arguments.force, arguments.data)

    from ase_uq import EnsemblePotential, UncertainCalculator, split, split_isolated_atoms
    from ase_uq.data.example import loss_weights
    from ase_uq.data.writing import write_trajectory
    from ase_uq.evaluation.evaluation import evaluate
    from ase_uq.structures.electronic_state import check_one_state
    from ase_uq.uncertainty.conformal.quantile import require_scores, scores_needed
    from ase_uq.uncertainty.file import MODEL

    MODEL.check_replaceable(arguments.output)
    frames = options.read_labelled(arguments.data, arguments)
    check_one_state(data=frames)
    frames, free_atoms = split_isolated_atoms(frames)
    if arguments.student:
        return _teach(frames, free_atoms, arguments, started)
    if arguments.base:
        return _correct(frames, arguments)
    if free_atoms:
        _note(f"the isolated atoms ({', '.join(free_atoms)}) serve as reference energies only")
    _warn_of_missed_forces(frames)
    potential = models.untrained(
        arguments.backend,
        arguments.seed,
        arguments.cutoff,
        arguments.hidden,
        free_atoms,
        arguments.size,
    )
    calculator = UncertainCalculator(potential, **options.bar_settings(arguments))
    alpha, fractions = calculator.settings.alpha, arguments.fractions
    if fractions is None:
        share = max(0.1, scores_needed(alpha) / max(len(frames), 1))
        if share > 0.5:
            raise InputError(
                f"too few structures: alpha={alpha:g} needs {scores_needed(alpha)} for calibration "
                f"and as many again to train and test on, and there are {len(frames)}"
            )
        fractions = (0.9 - share, share, 0.1)
    training, calibration, test = split(
        frames, fractions, seed=arguments.seed, group_by=arguments.group_by
    )
    # A placeholder energy cannot be scored, so such frames can only train.
    training += [a for a in (*calibration, *test) if not loss_weights(a)[0]]
    calibration, test = ([a for a in own if loss_weights(a)[0]] for own in (calibration, test))
    require_scores(len(calibration), alpha)
    if calculator.settings.scale == "learned":
        require_scores(len(calibration) - 2, alpha, "calibration structures left after the scale")
    sets = dict(zip(PARTS, (training, calibration, test), strict=True))

    def save(finished: UncertainCalculator) -> None:
        finished.calibrate(calibration, training=training).save(arguments.output)
        for name, path in parts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_trajectory(path, sets[name])

    try:
        potential.fit(training, **_fit_options(arguments))
    except KeyboardInterrupt:
        begun = [own for own in getattr(potential, "members", [potential]) if own.trained]
        if not begun:
            raise
        best = EnsemblePotential(begun) if begun[1:] else begun[0]
        lost = potential.deviation_properties and not best.deviation_properties
        scale = "auto" if lost else calculator.settings.scale
        save(UncertainCalculator(best, **vars(calculator.settings.changed({"scale": scale}))))
        raise KeyboardInterrupt(f"the best weights so far are in {arguments.output}") from None
    save(calculator)
    for caveat in calculator.calibration.caveats:
        _note(caveat)
    counts = {name: len(part) for name, part in sets.items()}
    evaluation = evaluate(calculator, test, training=training) if test else None
    forces, stress = (
        sum(name in a.calc.results for a in training) for name in ("forces", "stress")
    )
    lines = [
        f"Trained on {len(training)} structures ({forces} with forces, {stress} with stress) "
        f"and calibrated on {len(calibration)}."
    ]
    lines += [f"\n{evaluation.summary()}\n"] if evaluation else []
    lines.append(f"Saved {arguments.output}")
    results = {"model": str(arguments.output), "structures": counts}
    options.report(
        arguments, results | {"test": evaluation and evaluation.todict()}, "\n".join(lines)
    )


def _fit_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = "max_steps", "max_seconds", "device", *(f"{name}_weight" for name in WEIGHTS)
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _check_flags(arguments: argparse.Namespace) -> None:
    if not arguments.base:
        if arguments.student or arguments.calculator:
            flag = "student" if arguments.student else "calculator"
            raise InputError(f"--{flag} needs --base, such as --base sevennet")
        return
    flags = [name for name in ("fractions", "group_by", "save_split") if getattr(arguments, name)]
    flags += ["backend"] * (arguments.backend != "gmp")
    if not arguments.student:
        flags += ["hidden"] * bool(arguments.hidden) + ["size"] * (arguments.size != "standard")
        flags += ["cutoff"] * bool(arguments.cutoff)
    if flags:
        raise InputError(f"--base takes no --{flags[0].replace('_', '-')}")
    options.check_output(arguments.output, arguments.force, [arguments.base])

    from ase_uq.uncertainty.scales import SCALES

    if arguments.scale in SCALES and SCALES[arguments.scale].needs in ("labels", "deviations"):
        raise InputError(f"--base takes no --scale {arguments.scale}")


def _correct(frames: list[Atoms], arguments: argparse.Namespace) -> None:
    from ase_uq.cli.info import describe_model

    base = models.load_or_wrap(arguments.base, arguments).potential
    calculator = _corrected(base, frames, arguments, _fit_options(arguments))
    calculator.save(arguments.output)
    results, text = describe_model(calculator)
    ratio = calculator.potential.error_ratio  # type: ignore[attr-defined]
    if not math.isnan(ratio):  # as where the base was trained on every label
        text += f"\nIts held-out force error is {ratio:.2f} times that of {arguments.base}."
        results["error_over_base"] = ratio
    results["model"] = str(arguments.output)
    options.report(arguments, results, f"{text}\nSaved {arguments.output}")


def _corrected(
    base: Any, frames: list[Atoms], arguments: argparse.Namespace, fit_options: dict[str, Any]
) -> UncertainCalculator:
    from ase_uq import CorrectedPotential, UncertainCalculator
    from ase_uq.potentials.adapted.tuner import SECONDS
    from ase_uq.uncertainty.conformal.quantile import scores_needed

    potential = CorrectedPotential(base, seed=arguments.seed)
    calculator = UncertainCalculator(potential, **options.bar_settings(arguments))
    verb, default = ("tuning", SECONDS) if base.tunable() else ("correcting", None)
    _note(f"{verb} {arguments.base} on {len(frames)} structures{_within(fit_options, default)}")
    potential.fit(frames, **fit_options)
    held = potential.held_out
    needed = scores_needed(calculator.settings.alpha)
    if not held or (held.folds >= 0).sum() < needed:
        _note(f"the model has no error bars, since those need {needed} held-out structures")
    else:
        calculator.calibrate(frames)
    return calculator


def _teach(
    frames: list[Atoms], free_atoms: dict[str, float], arguments: argparse.Namespace, started: float
) -> None:
    import numpy as np

    from ase_uq import UncertainCalculator
    from ase_uq.cli.info import describe_model
    from ase_uq.data.example import is_left_out
    from ase_uq.learning.distillation.student import SECONDS, teach
    from ase_uq.uncertainty.conformal.quantile import require_scores, scores_needed

    frames = [atoms for atoms in frames if not is_left_out(atoms)]
    shape = arguments.cutoff, arguments.hidden, free_atoms, arguments.size
    student = models.untrained("gmp", arguments.seed, *shape)
    calculator = UncertainCalculator(student, **options.bar_settings(arguments))
    require_scores(len(frames), alpha := calculator.settings.alpha, "labelled structures")
    for number in {number for atoms in frames for number in atoms.numbers.tolist()}:
        student.descriptor.densities[number]  # refuses an element that a student cannot learn
    teacher, path = _teacher(frames, arguments)
    count = int((teacher.held_out.folds >= 0).sum())
    require_scores(count, alpha, "structures that the teacher's fit left out")
    budget = _fit_options(arguments)
    if arguments.max_seconds:
        budget["max_seconds"] = max(started + arguments.max_seconds - time.monotonic(), 1e-3)
    _note(f"{path} now teaches the student{_within(budget, SECONDS)}")
    try:
        grown = teach(student, teacher, frames, scores=scores_needed(alpha), **budget)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"the teacher is kept; go on with --base {path}") from None
    calculator.calibrate(frames).save(arguments.output)
    results, text = describe_model(calculator)
    results |= {"model": str(arguments.output), "teacher": str(path), "model_labelled": len(grown)}
    text += f"\nIt learned from {len(frames)} real and {len(grown)} model-labelled structures."
    scored = np.repeat(student.held_out.folds >= 0, student.held_out.sizes)
    errors = [own.held_out.forces[scored] for own in (student, teacher)]
    if not np.isnan(errors).all():
        own, other = (float(np.sqrt(np.nanmean(each**2))) for each in errors)
        results |= {"held_out_force_rmse": own, "teacher_force_rmse": other}
        text += f"\nIts held-out force RMSE is {own:.3f} eV/Å, and the teacher's {other:.3f}."
    options.report(arguments, results, f"{text}\nSaved {arguments.output}; its teacher is {path}")


def _teacher(frames: list[Atoms], arguments: argparse.Namespace) -> tuple[Any, Path]:
    """Return a model that was fitted to the frames, and its file. A new one is saved at once."""
    import numpy as np

    from ase_uq.structures.identity import structure_keys
    from ase_uq.uncertainty.crossing import rows_of
    from ase_uq.uncertainty.file import MODEL

    base = models.load_or_wrap(arguments.base, arguments).potential
    if rows_of(base.held_out, frames) is not None:
        return base, arguments.base
    if base.training_keys is not None and np.isin(structure_keys(frames), base.training_keys).any():
        raise InputError(
            f"{arguments.base} was trained on some of these structures, and has no held-out errors "
            "for this very set, so the student's bars would be too narrow. Give the structures "
            "that it was fitted to, or start from its own base"
        )
    path = arguments.output.with_name(f"{arguments.output.stem}-teacher.uq")
    hint = f", or go on from it with --base {path}"
    options.check_output(path, arguments.force, [*arguments.data, arguments.base], hint)
    MODEL.check_replaceable(path)
    budget = _fit_options(arguments)
    if arguments.max_seconds:
        budget["max_seconds"] *= TEACHER_SHARE
    teacher = _corrected(base, frames, arguments, budget)
    teacher.save(path)
    return teacher.potential, path


def _within(budget: dict[str, Any], default: float | None) -> str:
    seconds = budget.get("max_seconds", None if "max_steps" in budget else default)
    return f", for up to {seconds:.0f} s" if seconds else ""


def _note(message: str) -> None:
    warnings.warn(message, AseUqWarning, stacklevel=2)


def _warn_of_missed_forces(frames: list[Atoms]) -> None:
    from ase_uq.data.keys import unused_vectors

    bare = [atoms for atoms in frames if "forces" not in atoms.calc.results]
    if names := sorted({name for atoms in bare for name in unused_vectors(atoms)}):
        _note(
            f"{len(bare)} frames have no forces; "
            f"if {' or '.join(names)} holds them, pass --forces-key"
        )
