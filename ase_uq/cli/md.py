"""Run MD that stops before the forces are wrong.

A guard watches the error bars, and stops the run when they pass its limits. A stop is a result, not
an error: the exit status is 0, and the last frame is the one that passed a limit. With --oracle,
the run instead gets reference labels there, retrains and goes on.

examples:
  ase-uq md model.uq large.xyz --temperature 1800 --oracle my_dft:make --max-atoms 128
  ase-uq md model.uq start.xyz --temperature 300 --steps 100000 -o md.extxyz
  ase-uq md model.uq start.xyz --temperature 600 --tolerance 0.3
  ase-uq md model.uq warm.extxyz --thermostat nve
  ase-uq md model.uq crystal.cif --repeat 3 --pressure 0 --final-temperature 1800
  ase-uq md model.uq start.xyz --steps 200000 -o md.extxyz --resume
"""

from __future__ import annotations

import argparse
import sqlite3
from pathlib import Path
from typing import Any

from ase_uq.cli import labelling, models, numbers, options

DYNAMICS_SETTINGS = (
    "steps",
    "thermostat",
    "temperature",
    "final_temperature",
    "ramp_steps",
    "pressure",
    "cell_shape",
    "timestep",
    "friction",
)
"""The flags of `add_dynamics` that describe the dynamics, by their names in `run_md`."""
OTHER_GUARD_LIMITS = ("strain_tolerance", "max_uncertainty", "max_force_uncertainty", "max_novelty")
"""The guard's limits besides the tolerance on force errors, whose flag differs between commands."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq md``."""
    parser.add_argument("model", type=Path, help=models.MODEL_HELP)
    parser.add_argument("structure", type=Path, help="a file whose last frame is the start")
    options.add_output(
        parser, "the .extxyz, .traj, .db or .csv trajectory (md.extxyz)", default=Path("md.extxyz")
    )
    parser.add_argument("--interval", type=options.count, help="steps between saved frames (10)")
    parser.add_argument(
        "--resume",
        "--continue",
        action="store_true",
        help="go on from the output's last frame, with its settings; name the --oracle again",
    )
    parser.add_argument(
        "--repeat",
        nargs="+",
        type=options.count,
        metavar="N",
        help="make a supercell: N times along each periodic axis, or A B C times",
    )
    add_dynamics(parser)
    parser.add_argument("--seed", type=options.seed, help="for the thermostat (0)")
    labelling.add_on_the_fly(parser, "OUTPUT-labels")
    options.add_label_arguments(parser)
    options.add_bar_arguments(parser)
    models.add_arguments(parser)


def add_dynamics(parser: argparse.ArgumentParser, tolerance_flag: str = "--tolerance") -> None:
    """Add the flags for the integrator, thermostat and barostat, and those of `add_guard`."""
    group = parser.add_argument_group("dynamics")
    group.add_argument("--steps", type=options.count, help="the most steps to run (10000)")
    group.add_argument(
        "--thermostat",
        choices=("bussi", "langevin", "nve"),
        help="bussi (the default) leaves diffusion as it is, langevin slows it, and nve is none",
    )
    group.add_argument("--temperature", type=options.positive, help="in K (300)")
    group.add_argument(
        "--final-temperature", type=options.positive, metavar="K", help="ramp evenly to this"
    )
    group.add_argument("--ramp-steps", type=options.count, help="the ramp's length (all steps)")
    group.add_argument(
        "--pressure",
        type=options.finite,
        help="keep this pressure, in GPa (by default, the cell is fixed)",
    )
    group.add_argument(
        "--cell-shape",
        choices=("auto", "free", "fixed"),
        help="at that pressure; with auto (the default), a solid's is free and a liquid's is held",
    )
    group.add_argument(
        "--timestep", type=options.positive, help="in fs (0.5 with hydrogen, otherwise 2)"
    )
    group.add_argument(
        "--friction", type=options.positive, help="the thermostat's rate, in 1/fs (0.01)"
    )
    add_guard(parser, tolerance_flag)


def add_guard(parser: argparse.ArgumentParser, tolerance_flag: str = "--tolerance") -> None:
    """Add the flags for the guard's limits. ``tolerance_flag`` spells that on the force error."""
    group = parser.add_argument_group("guard (with none of these, the tolerance is 1 eV/Å)")
    group.add_argument(
        tolerance_flag,
        dest="guard_tolerance",
        type=options.positive,
        metavar="ERROR",
        help="stop before an atom's true force error passes this, in eV/Å",
    )
    group.add_argument(
        "--strain-tolerance",
        type=options.positive,
        metavar="SHARE",
        help="on the error of a moving cell's lengths (0.01, or 0.07 for bars with no labels)",
    )
    group.add_argument(
        "--max-uncertainty", type=options.positive, help="limit on the energy bar, in eV"
    )
    group.add_argument(
        "--max-force-uncertainty",
        type=options.positive,
        help="limit on any atom's force bar, in eV/Å",
    )
    group.add_argument(
        "--max-novelty",
        type=options.positive,
        help="limit on any atom's distance from the training data; 1 is their edge",
    )


def guard_limits(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags of `add_guard`, as `Guard` takes them."""
    limits = {name: getattr(arguments, name) for name in OTHER_GUARD_LIMITS}
    return limits | {"tolerance": arguments.guard_tolerance}


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return those of the flags of `add_dynamics` that were given, as `run_md` takes them."""
    if arguments.thermostat == "nve":
        options.refuse(arguments, ["--friction"], "is for a thermostat, and nve has none")
    settings = {name: getattr(arguments, name) for name in DYNAMICS_SETTINGS} | guard_limits(
        arguments
    )
    return {name: value for name, value in settings.items() if value is not None}


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, run the dynamics, and print how it ended."""
    labelling.check_on_the_fly(arguments)
    settings = given_settings(arguments)
    inputs = [arguments.model, arguments.structure]
    if arguments.oracle:
        inputs.append(Path(arguments.oracle))
    inputs += [*(arguments.training or ()), *(arguments.calibration or ())]
    output = arguments.output
    options.check_output(output, arguments.force or arguments.resume, inputs, " or --resume")

    from ase_uq import run_md
    from ase_uq.data.reading import read_structures

    start = read_structures(arguments.structure, arguments.elements)[-1]
    calculator = models.load_strictly(arguments.model, arguments)
    data = labelling.retraining_inputs(arguments)
    with (
        labelling.as_keywords(arguments) as keywords,
        labelling.resumable(f"--resume goes on from the end of {output}"),
    ):
        try:
            outcome = run_md(
                calculator,
                start,
                output=output,
                resume=arguments.resume,
                force=arguments.force,
                interval=arguments.interval,
                repeat=arguments.repeat,
                seed=arguments.seed,
                max_labels=arguments.max_labels,
                directory=arguments.directory,
                callback=labelling.show_round,
                **settings,
                **options.bar_settings(arguments),
                **data,
                **keywords,
            )
        except (OSError, sqlite3.Error) as error:
            raise OSError(f"cannot write {output} ({error}); see --resume") from error
    _report(outcome, arguments)


def _report(outcome: Any, arguments: argparse.Namespace) -> None:
    """Print how the run ended, its notes, and where the trajectory is."""
    results, lines = (
        _describe_learning_run(outcome) if outcome.learning else _describe_guarded_run(outcome)
    )
    notes = [f"Note that {note}." for note in outcome.notes]
    results |= {"time_fs": outcome.time, "trajectory": str(arguments.output), "notes": notes}
    headline = lines[0]
    lines += [note for note in notes if note.removesuffix(".") not in headline]
    results |= {"log": str(outcome.log), "means": numbers.as_json(outcome.means.values)}
    if outcome.means.values or not outcome.stopped:
        lines.append(str(outcome.means))
    lines.append(f"Saved {outcome.time:g} fs in {arguments.output}, with the log {outcome.log}")
    options.report(arguments, results, "\n".join(lines))


def _describe_guarded_run(outcome: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the results for ``--json`` and the lines of text, for a run without an oracle."""
    results = {name: getattr(outcome, name) for name in ("stopped", "step", "reason", "worst_atom")}
    lines = [f"MD {outcome}."]
    if outcome.note:
        results["to_label"] = [str(path) for path in outcome.to_label]
        lines.append(outcome.note)
    if outcome.to_label:
        lines[-1] += " Then --resume takes the retrained model."
    return results, lines


def _describe_learning_run(outcome: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the results for ``--json`` and the lines of text, for a run with an oracle."""
    figures = outcome.figures
    files = f"The latest model is {figures['model']}, and {figures['picture']} shows the run."
    lines = [f"{outcome}.", files]
    if outcome.stopped:
        lines.append("--resume goes on, with a larger --max-labels if need be.")
    return dict(figures), lines
