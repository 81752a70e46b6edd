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
from ase_uq.runtime.sizes import check_sizes

if TYPE_CHECKING:
    from ase_uq import ActiveLearner

POOL_DEFAULTS: dict[str, Any] = {
    "rounds": 5,
    "batch_size": 100,
    "selection": "diverse",
    "tolerance": None,
    "force_tolerance": None,
}
MD_FLAGS = (
    *(f"--{name}".replace("_", "-") for name in (*md.DYNAMICS, *md.FURTHER_LIMITS)),
    *("--guard-tolerance", "--walkers", "--bias", "--audit-rate", "--max-labels"),
)
SEARCH_FLAGS = ("--fmax", "--max-labels")
FLAGS_BY_TASK = {
    "--pool": ("--rounds", "--batch-size", "--selection", "--tolerance", "--force-tolerance"),
    "--propose": ("--selection",),
    "--md": MD_FLAGS,
    "--relax": (*SEARCH_FLAGS, "--cell", "--pressure"),
    "--neb": (*SEARCH_FLAGS, "--images"),
}
"""The flags that only some tasks use."""
BUYING_TASKS = ("--pool", "--md", "--relax", "--neb", "--retry-failed")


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
    group.add_argument("--rounds", type=options.count, help="in all (5)")
    group.add_argument("--batch-size", type=options.count, help="labels a round (100)")
    group.add_argument(
        "--selection",
        choices=("diverse", "distance", "random"),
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
    group.add_argument("--walkers", type=options.count, help="for each start (1)")
    group.add_argument(
        "--max-labels",
        type=options.count,
        help="the budget of jobs (200); also for --relax and --neb (100)",
    )
    group.add_argument("--bias", type=options.weight, help="pull towards the unknown: try 0.2 (0)")
    group.add_argument("--audit-rate", type=float, help="share of trusted steps to check (0)")
    md.add_dynamics(parser, "--guard-tolerance")
    models.add_arguments(parser)
    options.add_labels(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    sizes = ("images", "workers", "rounds", "batch_size", "max_labels", "max_steps", "steps")
    check_sizes(**{name: getattr(arguments, name) for name in sizes})
    walkers = (arguments.walkers or 1) * len(arguments.md or [None])
    check_sizes(walkers=walkers, labels=arguments.propose)
    task = _task(arguments)
    _refuse_unused(arguments, task)
    if task == "--md" and not arguments.oracle:
        raise InputError("--md needs an --oracle to label its frames")
    if task not in FLAGS_BY_TASK and not (arguments.directory / "run.json").exists():
        hint = "; begin with --propose" if task == "--add-labels" else ""
        raise InputError(f"{arguments.directory} is not a run folder{hint}")

    from ase_uq import ActiveLearner, UncertainCalculator
    from ase_uq.workflows.models import new_potential

    is_search = task in ("--relax", "--neb")
    structures = searching.starts(arguments) if is_search else _structures(arguments, task)
    load = models.load_or_wrap if is_search else models.load_strictly
    start = arguments.model and load(arguments.model, arguments)
    if arguments.backend:
        start = UncertainCalculator(new_potential(arguments.backend, arguments.seed or 0))
    data = labelling.model_data(arguments)
    with labelling.as_keywords(arguments) as keywords:
        learner = ActiveLearner(
            start,
            directory=arguments.directory,
            calibration_share=arguments.calibration_share,
            seed=arguments.seed,
            callback=labelling.show_round,
            **data,
            **keywords,
        )
        with labelling.resumable("the same command resumes the run"):
            if is_search:
                searching.work(learner, arguments, structures)
            elif task == "--propose":
                _propose(learner, arguments, structures)
            else:
                _report(learner, arguments, _learn(learner, arguments, structures))


def _task(arguments: argparse.Namespace) -> str:
    if arguments.propose and not arguments.pool:
        raise InputError("--propose needs a --pool to choose from")
    tasks = ("--propose", *BUYING_TASKS, "--add-labels", "--drop", "--accept")
    return next(task for task in tasks if task in arguments.given)


def _refuse_unused(arguments: argparse.Namespace, task: str) -> None:
    if task == "--md":
        reason = "is on the energy MAE of a --pool; the guard's flag is --guard-tolerance"
        options.refuse(arguments, ["--tolerance"], reason)
    for flag in arguments.given:
        users = [name for name, flags in FLAGS_BY_TASK.items() if flag in flags]
        if users and task not in users:
            raise InputError(f"{flag} is for {' and '.join(users)}, and not for {task}")
    if task not in BUYING_TASKS:
        options.refuse(
            arguments, ["--oracle", "--time-limit"], f"is not for {task}, which runs no job"
        )
    if task not in ("--propose", "--relax", "--neb"):
        options.refuse(
            arguments, labelling.WRITING_FLAGS, f"is not for {task}, which writes no input"
        )
    if task in ("--pool", "--propose") and not arguments.oracle:  # workers score a large pool too
        options.refuse(arguments, ["--time-limit"], "needs an --oracle")
    elif task == "--neb" and not arguments.oracle:  # as many images are written out at once
        options.refuse(arguments, ["--time-limit", "--scheduler"], "needs an --oracle")
    else:
        labelling.refuse_unused(arguments)
    reads_labels = task == "--add-labels" or (task == "--pool" and not arguments.oracle)
    if not (reads_labels or arguments.training or arguments.calibration):
        options.refuse(arguments, options.LABEL_FLAGS, "is for labels in files, and none are read")
    if not arguments.model:
        options.refuse(arguments, models.FLAGS, "needs a --model")


def _structures(arguments: argparse.Namespace, task: str) -> list[Any]:
    """Return the pool, or the start of each file."""
    from ase_uq.data.reading import read_structures

    if task == "--pool" and not arguments.oracle:
        return options.read_labelled(arguments.pool, arguments)
    if arguments.pool:
        return read_structures(arguments.pool, arguments.elements)
    return [read_structures(path, arguments.elements)[-1] for path in arguments.md or ()]


def _propose(learner: ActiveLearner, arguments: argparse.Namespace, pool: list[Any]) -> None:
    frames = learner.propose(pool, arguments.propose, selection=arguments.selection or "diverse")
    files = [atoms.info["file"] for atoms in frames]
    text = (
        f"Wrote {len(files)} structures to {Path(files[0]).parent}. "
        "Run a single point on each, then:\n"
        f"  ase-uq learn {arguments.directory} --add-labels RESULTS"
    )
    options.report(arguments, {"files": files}, text)


def _learn(learner: ActiveLearner, arguments: argparse.Namespace, structures: list[Any]) -> Any:
    """Do the task. A flag that is left out has the value that the folder remembers."""
    from ase_uq.learning.md.campaign import settings_for
    from ase_uq.learning.storage.folder import RunFolder

    if arguments.add_labels:
        return learner.add_labels(arguments.add_labels, **options.label_options(arguments))
    if arguments.drop:
        return learner.drop_labels(arguments.drop)
    if arguments.accept:
        return learner.accept_labels(arguments.accept)
    if arguments.retry_failed:
        return learner.retry_failed()
    folder = RunFolder(learner.directory)
    if arguments.pool:
        earlier = POOL_DEFAULTS | folder.section("pool")
        keywords = {name: getattr(arguments, name) or earlier[name] for name in POOL_DEFAULTS}
        return learner.learn_from_pool(structures, **keywords)
    names = ("max_labels", "audit_rate", "bias")
    given = {
        name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None
    }
    settings = settings_for(folder, given | md.given_settings(arguments), structures)
    settings.check_all_are_used(md.given_settings(arguments))
    earlier_walkers = folder.section("md").get("walkers", 0) // len(structures)
    return learner.learn_from_md(
        settings.make_thermostat(),
        structures * (arguments.walkers or earlier_walkers or 1),
        guard=settings.make_guard(),
        **{name: getattr(settings, name) for name in (*names, "steps", "interval")},
    )


def _report(learner: ActiveLearner, arguments: argparse.Namespace, summary: Any) -> None:
    results = {field.name: getattr(summary, field.name) for field in fields(summary) if field.repr}
    lines = [f"{'Done' if summary.finished else 'Not finished'}; {summary}."]
    if learner.model_path.exists():  # the folder of an audit or a screening has none
        results["model"] = str(learner.model_path)
        lines.append(f"The latest model is {learner.model_path}")
        if not learner.calculator.calibrated:
            lines.append("It has too few calibration labels for error bars yet.")
    options.report(arguments, results, "\n".join(lines))
