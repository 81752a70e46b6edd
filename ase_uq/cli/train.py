"""Split your data, train a potential, calibrate it, and test its bars.

examples:
  ase-uq train data.extxyz -o model.uq
  ase-uq train vasp_runs/ -o model.uq --group-by time --max-seconds 600
  ase-uq train data.extxyz -o ibuq.uq --backend ibuq
  ase-uq train few_dft/ -o corrected.uq --base chgnet
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import models, options
from ase_uq.errors import AseUqWarning, InputError

if TYPE_CHECKING:
    from ase import Atoms

WEIGHTS = {"energy": 2, "force": 1, "stress": 0.1}
PARTS = ("training", "calibration", "test")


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
        help="correct this model: chgnet, sevennet, xtb, emt, a model file or module:function. "
        "Every structure then serves both to fit and to calibrate",
    )
    parser.set_defaults(calculator=None, checkpoint=None, layer=None, default_tag=None)
    parser.add_argument("--device", default="cpu", help="cpu or cuda (cpu)")
    parser.add_argument("--max-steps", type=options.count, help="training budget; repeats exactly")
    parser.add_argument("--max-seconds", type=options.positive, help="training budget in seconds")
    parser.add_argument("--cutoff", type=options.positive, default=5.5, help="in Å (5.5)")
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


def _correct(frames: list[Atoms], arguments: argparse.Namespace) -> None:
    from ase_uq import CorrectedPotential, UncertainCalculator
    from ase_uq.cli.info import describe_model
    from ase_uq.uncertainty.conformal.quantile import scores_needed

    flags = [
        name
        for name in ("fractions", "group_by", "save_split", "hidden")
        if getattr(arguments, name)
    ]
    flags += ["backend"] * (arguments.backend != "gmp") + ["size"] * (arguments.size != "standard")
    if flags:
        raise InputError(f"--base takes no --{flags[0].replace('_', '-')}")
    options.check_output(arguments.output, arguments.force, [arguments.base])
    base = models.load_or_wrap(arguments.base, arguments).potential
    potential = CorrectedPotential(base, seed=arguments.seed)
    calculator = UncertainCalculator(potential, **options.bar_settings(arguments))
    potential.fit(frames, **_fit_options(arguments))
    if len(frames) < (needed := scores_needed(calculator.settings.alpha)):
        _note(f"the model has no error bars, since those need {needed} structures")
    else:
        calculator.calibrate(frames)
    calculator.save(arguments.output)
    results, text = describe_model(calculator)
    ratio = potential.correction.error_ratio
    text += f"\nIn cross-validation, its force error is {ratio:.2f} times that of {arguments.base}."
    results |= {"model": str(arguments.output), "error_over_base": ratio}
    options.report(arguments, results, f"{text}\nSaved {arguments.output}")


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
