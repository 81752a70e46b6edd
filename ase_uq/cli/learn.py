"""Learn from a pool or during MD, or find a minimum or a barrier. Run it again to resume.

examples:
  ase-uq learn run/ --model model.uq --training train.xyz --calibration cal.xyz \\
      --pool pool.xyz --oracle xtb --rounds 5 --batch-size 100 --workers 4
  ase-uq learn run/ --md start.xyz --oracle my_dft:make --temperature 500 --steps 40000
  ase-uq learn run/ --model sevennet --md start.xyz --oracle my_dft:make --temperature 500
  ase-uq learn run/ --relax guess.xyz --oracle my_dft:make
  ase-uq learn run/ --neb first.xyz last.xyz --oracle my_dft:make --workers 3

To run the reference calculations yourself:
  ase-uq learn run/ --training train.xyz --calibration cal.xyz --pool pool.xyz --propose 50
  ase-uq learn run/ --add-labels results/
"""

from __future__ import annotations

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import labelling, md, models, options, searching
from ase_uq.errors import InputError
from ase_uq.learning.sizes import BUDGET, check_sizes

if TYPE_CHECKING:
    from ase_uq import ActiveLearner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files: dict[str, Any] = {"nargs": "+", "type": Path, "metavar": "PATH"}
    parser.add_argument("directory", type=Path, help="the run folder, new or to resume")
    task = parser.add_argument_group("what to do").add_mutually_exclusive_group(required=True)
    task.add_argument("--pool", **files, help="learn from these candidate structures")
    task.add_argument("--md", **files, help="learn in MD; each file's last frame starts a walker")
    task.add_argument("--add-labels", **files, help="take the results of proposed structures")
    task.add_argument("--relax", type=Path, metavar="PATH", help="relax this file's last frame")
    task.add_argument("--neb", **files, help="find the barrier of a band, or between two ends")
    task.add_argument(
        "--drop", nargs="+", type=options.count, metavar="JOB", help="withdraw labels"
    )
    task.add_argument(
        "--accept", nargs="+", type=options.count, metavar="JOB", help="use held-back labels"
    )
    task.add_argument("--retry-failed", action="store_true", help="run the failed jobs again")

    group = parser.add_argument_group("the start (needed once; with none, a new model is begun)")
    first = group.add_mutually_exclusive_group()
    first.add_argument(
        "--model", type=Path, help=f"{models.MODEL}; a search also takes a calculator's name"
    )
    first.add_argument("--backend", choices=options.TRAINABLE, help="of a new model (gmp)")
    group.add_argument("--training", **files, help="the labelled structures that it was trained on")
    group.add_argument(
        "--calibration", **files, help="labelled structures that it was not trained on"
    )
    group.add_argument("--max-steps", type=options.count, help="budget of each retraining")
    group.add_argument("--calibration-share", type=float, help="labels spent on calibration (0.25)")
    group.add_argument("--seed", type=options.seed, help="for all random choices (0)")

    labelling.add_arguments(parser, "a pool's own labels, or files to run yourself")
    group = parser.add_argument_group("with --pool")
    group.add_argument("--rounds", type=options.count, default=5, help="in all (5)")
    group.add_argument("--batch-size", type=options.count, default=100, help="labels a round (100)")
    group.add_argument(
        "--selection",
        choices=("diverse", "distance", "random"),
        default="diverse",
        help="widest bars without near-duplicates (the default), farthest first, or at random",
    )
    group.add_argument(
        "--tolerance", type=options.positive, help="end early at this energy MAE, in eV"
    )
    group.add_argument(
        "--force-tolerance", type=options.positive, help="the same for forces, in eV/Å"
    )
    group.add_argument(
        "--propose", type=options.count, metavar="N", help="only write N structures to label"
    )

    searching.add_arguments(parser)
    group = parser.add_argument_group("with --md")
    group.add_argument("--walkers", type=options.count, default=1, help="for each start (1)")
    group.add_argument(
        "--max-labels",
        type=options.count,
        help="the budget of jobs (200); also for --relax and --neb (100)",
    )
    group.add_argument(
        "--bias", type=options.weight, default=0.0, help="pull towards the unknown: try 0.2 (0)"
    )
    group.add_argument(
        "--audit-rate", type=float, default=0.0, help="share of trusted steps to check (0)"
    )
    md.add_dynamics(parser, "--guard-tolerance")
    models.add_arguments(parser)
    parser.set_defaults(layer=None, default_tag=None)
    options.add_labels(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    sizes = ("images", "workers", "rounds", "batch_size", "max_labels", "max_steps", "steps")
    check_sizes(**{name: getattr(arguments, name) for name in sizes})
    check_sizes(walkers=arguments.walkers * len(arguments.md or [None]), labels=arguments.propose)
    if arguments.propose and not arguments.pool:
        raise InputError("--propose needs a --pool to choose from")
    if arguments.add_labels and not (arguments.directory / "run.json").exists():
        raise InputError(f"{arguments.directory} is not a run folder; begin with --propose")
    search = "--relax" if arguments.relax else "--neb" if arguments.neb else None
    if not arguments.md and (arguments.audit_rate or (arguments.max_labels and not search)):
        raise InputError("--max-labels and --audit-rate are for --md; a pool has --rounds")
    if arguments.md and not arguments.oracle:
        raise InputError("--md needs an --oracle to label its frames")
    amends = arguments.drop or arguments.accept or arguments.retry_failed
    if amends and not (arguments.directory / "run.json").exists():
        raise InputError(f"{arguments.directory} is not a run folder")
    if arguments.pressure is not None and not (arguments.md or arguments.relax):
        raise InputError("--pressure is for --md and --relax")

    from ase_uq import ActiveLearner, UncertainCalculator
    from ase_uq.data.reading import read_structures

    structures: list[Any] = [
        read_structures(path, arguments.elements) for path in arguments.md or ()
    ]
    if arguments.pool:
        own_labels = not arguments.oracle and not arguments.propose
        structures = [
            options.read_labelled(arguments.pool, arguments)
            if own_labels
            else read_structures(arguments.pool, arguments.elements)
        ]
    if search:
        structures = searching.starts(arguments)
    start = arguments.model and (models.load_or_wrap if search else models.load)(
        arguments.model, arguments
    )
    if arguments.backend:
        start = UncertainCalculator(models.untrained(arguments.backend, arguments.seed or 0))
    with labelling.executor(arguments) as executor:
        learner = ActiveLearner(
            start,
            training=arguments.training and options.read_labelled(arguments.training, arguments),
            calibration=arguments.calibration
            and options.read_labelled(arguments.calibration, arguments),
            oracle=arguments.oracle and models.named_calculator(arguments.oracle),
            directory=arguments.directory,
            executor=executor,
            fit_options=arguments.max_steps and {"max_steps": arguments.max_steps},
            calibration_share=arguments.calibration_share,
            time_limit=arguments.time_limit,
            max_atoms=arguments.max_atoms,
            seed=arguments.seed,
            callback=labelling.show_round,
            format=arguments.format,
            write_options=arguments.write_options,
        )
        try:
            (searching.work if search else _work)(learner, arguments, structures)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("the same command resumes the run") from None


def _work(learner: ActiveLearner, arguments: argparse.Namespace, structures: list[Any]) -> None:
    if arguments.propose:
        frames = learner.propose(
            structures[0],
            arguments.propose,
            selection=arguments.selection,
            format=arguments.format,
            write_options=arguments.write_options,
        )
        files = [atoms.info["file"] for atoms in frames]
        text = (
            f"Wrote {len(files)} structures to {Path(files[0]).parent}. "
            "Run a single point on each, then:\n"
            f"  ase-uq learn {arguments.directory} --add-labels RESULTS"
        )
        options.report(arguments, {"files": files}, text)
        return
    if arguments.add_labels:
        summary = learner.add_labels(arguments.add_labels, **options.label_options(arguments))
    elif arguments.drop:
        summary = learner.drop_labels(arguments.drop)
    elif arguments.accept:
        summary = learner.accept_labels(arguments.accept)
    elif arguments.retry_failed:
        summary = learner.retry_failed()
    elif arguments.pool:
        summary = learner.learn_from_pool(
            structures[0],
            arguments.rounds,
            arguments.batch_size,
            selection=arguments.selection,
            tolerance=arguments.tolerance,
            force_tolerance=arguments.force_tolerance,
        )
    else:
        guard = md.make_guard(arguments)
        summary = learner.learn_from_md(
            md.make_thermostat(arguments),
            [frames[-1] for frames in structures] * arguments.walkers,
            steps=arguments.steps,
            guard=guard if any(vars(guard).values()) else None,
            max_labels=arguments.max_labels or BUDGET,
            audit_rate=arguments.audit_rate,
            bias=arguments.bias,
        )
    results = {field.name: getattr(summary, field.name) for field in fields(summary) if field.repr}
    verdict = "Done" if summary.finished else "Not finished"
    text = f"{verdict}; {summary}.\nThe latest model is {learner.model_path}"
    text += "\nIt has too few calibration labels for error bars yet." * (
        not learner.calculator.calibrated
    )
    options.report(arguments, results | {"model": str(learner.model_path)}, text)
