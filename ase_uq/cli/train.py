"""Split your data, train a potential, calibrate it, and test its bars.

examples:
  ase-uq train data.extxyz -o model.uq
  ase-uq train vasp_runs/ -o model.uq --group-by time --max-seconds 600
"""

from __future__ import annotations

import argparse
from pathlib import Path

from ase_uq.cli import options
from ase_uq.errors import InputError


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
    parser.add_argument("--max-steps", type=options.count, help="training budget; repeats exactly")
    parser.add_argument("--max-seconds", type=options.positive, help="training budget in seconds")
    parser.add_argument("--cutoff", type=options.positive, default=5.5, help="in Å (5.5)")
    parser.add_argument(
        "--hidden",
        nargs="+",
        type=options.count,
        default=[64, 64, 64],
        metavar="WIDTH",
        help="hidden layers (64 64 64)",
    )
    parser.add_argument(
        "--seed", type=options.seed, default=0, help="for the split and training (0)"
    )
    options.add_bars(parser)
    options.add_labels(parser)


def run(arguments: argparse.Namespace) -> None:
    options.check_output(arguments.output, arguments.force, arguments.data)

    from ase_uq import GMPDescriptor, GMPPotential, UncertainCalculator, split
    from ase_uq.conformal.quantile import require_scores, scores_needed
    from ase_uq.data.identity import check_one_state
    from ase_uq.evaluation import evaluate

    descriptor = GMPDescriptor(cutoff=arguments.cutoff)
    potential = GMPPotential(descriptor, hidden=arguments.hidden, seed=arguments.seed)
    calculator = UncertainCalculator(potential, **options.bar_settings(arguments))
    frames = options.read_labelled(arguments.data, arguments)
    check_one_state(data=frames)
    alpha, fractions = calculator.settings.alpha, arguments.fractions
    if fractions is None:
        share = max(0.1, scores_needed(alpha) / len(frames))
        if share > 0.5:
            raise InputError(
                f"too few structures: alpha={alpha:g} needs {scores_needed(alpha)} for calibration "
                f"and as many again to train and test on, and there are {len(frames)}"
            )
        fractions = (0.9 - share, share, 0.1)
    training, calibration, test = split(
        frames, fractions, seed=arguments.seed, group_by=arguments.group_by
    )
    require_scores(len(calibration), alpha)
    try:
        potential.fit(training, max_steps=arguments.max_steps, max_seconds=arguments.max_seconds)
    except KeyboardInterrupt:
        if potential.elements is None:
            raise
        calculator.calibrate(calibration, training=training).save(arguments.output)
        raise KeyboardInterrupt(f"the best weights so far are in {arguments.output}") from None
    calculator.calibrate(calibration, training=training).save(arguments.output)

    counts = {"training": len(training), "calibration": len(calibration), "test": len(test)}
    evaluation = evaluate(calculator, test) if test else None
    lines = [f"Trained on {len(training)} structures and calibrated on {len(calibration)}."]
    lines += [f"\n{evaluation}\n"] * bool(test) + [f"Saved {arguments.output}"]
    results = {"model": str(arguments.output), "structures": counts}
    options.report(
        arguments, results | {"test": evaluation and evaluation.todict()}, "\n".join(lines)
    )
