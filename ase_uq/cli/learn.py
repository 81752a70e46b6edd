"""Run active learning on a pool of structures or during MD, or find a minimum or a barrier.

The command chooses the structures that most need a reference calculation, labels them with the
--oracle, and updates the model. All is kept in the run folder, so running it again resumes.

examples:
  ase-uq learn run/ --model model.uq --training train.xyz --calibration cal.xyz \\
      --pool pool.xyz --oracle xtb --rounds 5 --batch-size 100 --workers 4
  ase-uq learn run/ --md start.xyz --oracle my_dft:make --temperature 500 --steps 40000
  ase-uq learn run/ --model sevennet --md start.xyz --oracle my_dft:make --temperature 500
  ase-uq learn run/ --relax guess.xyz --oracle my.inp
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
    from ase_uq import ActiveLearner, UncertainCalculator
    from ase_uq.learning.summary import Summary

POOL_DEFAULTS: dict[str, Any] = {
    "rounds": 5,
    "batch_size": 100,
    "selection": "diverse",
    "tolerance": None,
    "force_tolerance": None,
}
"""The settings of ``--pool`` that apply when neither a flag nor the run folder gives one."""
MD_FLAGS = (
    *map(options.flag_of, md.DYNAMICS_SETTINGS),
    *map(options.flag_of, md.OTHER_GUARD_LIMITS),
    "--guard-tolerance",
    "--walkers",
    "--bias",
    "--audit-rate",
    "--max-labels",
)
"""The flags of learning during MD."""
SEARCH_FLAGS = ("--fmax", "--max-labels")
"""The flags that the searches for a minimum and for a barrier share."""
FLAGS_BY_TASK = {
    "--pool": ("--rounds", "--batch-size", "--selection", "--tolerance", "--force-tolerance"),
    "--propose": ("--selection",),
    "--md": MD_FLAGS,
    "--relax": (*SEARCH_FLAGS, "--cell", "--pressure"),
    "--neb": (*SEARCH_FLAGS, "--images"),
}
"""The flags that only some tasks use. A task is named by the flag that selects it."""
TASKS_THAT_RUN_JOBS = ("--pool", "--md", "--relax", "--neb", "--retry-failed")
"""The tasks that may run reference calculations."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq learn``."""
    parser.add_argument("directory", type=Path, help="the run folder, new or to resume")
    _add_tasks(parser)
    _add_start_arguments(parser)
    labelling.add_arguments(parser, "the pool's labels are used, or structures are written out")
    _add_pool_arguments(parser)
    searching.add_arguments(parser)
    _add_md_arguments(parser)
    models.add_arguments(parser)
    options.add_label_arguments(parser)
    options.add_json(parser)


def _add_tasks(parser: argparse.ArgumentParser) -> None:
    files: dict[str, Any] = {"nargs": "+", "type": Path, "metavar": "PATH"}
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


def _add_start_arguments(parser: argparse.ArgumentParser) -> None:
    files: dict[str, Any] = {"nargs": "+", "type": Path, "metavar": "PATH"}
    group = parser.add_argument_group("the starting model (needed once; by default, a new one)")
    first = group.add_mutually_exclusive_group()
    first.add_argument(
        "--model", type=Path, help=f"{models.MODEL_HELP}; a search also takes a calculator's name"
    )
    first.add_argument("--backend", choices=options.TRAINABLE_BACKENDS, help="of a new model (gmp)")
    group.add_argument("--training", **files, help="the labelled structures that it was trained on")
    group.add_argument(
        "--calibration", **files, help="labelled structures that it was not trained on"
    )
    group.add_argument("--max-steps", type=options.count, help="budget of each retraining")
    group.add_argument("--calibration-share", type=float, help="labels spent on calibration (0.25)")
    group.add_argument("--seed", type=options.seed, help="for all random choices (0)")


def _add_pool_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --pool")
    group.add_argument("--rounds", type=options.count, help="how many rounds in all (5)")
    group.add_argument("--batch-size", type=options.count, help="labels in each round (100)")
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


def _add_md_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --md")
    group.add_argument("--walkers", type=options.count, help="MD runs from each start (1)")
    group.add_argument(
        "--max-labels",
        type=options.count,
        help="the budget of jobs (200); also for --relax and --neb (100)",
    )
    group.add_argument("--bias", type=options.weight, help="pull towards the unknown: try 0.2 (0)")
    group.add_argument("--audit-rate", type=float, help="share of trusted steps to check (0)")
    md.add_dynamics(parser, "--guard-tolerance")


def run(arguments: argparse.Namespace) -> None:
    """Check the arguments, open the run folder, do the chosen task and print its result."""
    _check_counts(arguments)
    task = _chosen_task(arguments)
    _refuse_flags_of_other_tasks(arguments, task)
    _refuse_unused_job_flags(arguments, task)
    _refuse_unused_input_flags(arguments, task)
    _check_prerequisites(arguments, task)

    from ase_uq import ActiveLearner

    is_search = task in ("--relax", "--neb")
    structures = searching.read_start(arguments) if is_search else _read_structures(arguments, task)
    start = _starting_model(arguments, is_search)
    data = labelling.retraining_inputs(arguments)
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
                searching.search_and_report(learner, arguments, structures)
            elif task == "--propose":
                _propose(learner, arguments, structures)
            else:
                _report(learner, arguments, _learn(learner, arguments, structures))


def _check_counts(arguments: argparse.Namespace) -> None:
    sizes = ("images", "workers", "rounds", "batch_size", "max_labels", "max_steps", "steps")
    check_sizes(**{name: getattr(arguments, name) for name in sizes})
    starts = len(arguments.md) if arguments.md else 1
    walkers = (arguments.walkers or 1) * starts
    check_sizes(walkers=walkers, labels=arguments.propose)


def _check_prerequisites(arguments: argparse.Namespace, task: str) -> None:
    """Refuse a task that lacks the oracle or the existing run folder that it needs."""
    if task == "--md" and not arguments.oracle:
        raise InputError("--md needs an --oracle to label its frames")
    # The other tasks only change the labels of an existing run.
    can_begin_a_run = task in FLAGS_BY_TASK
    if not can_begin_a_run and not (arguments.directory / "run.json").exists():
        hint = "; begin with --propose" if task == "--add-labels" else ""
        raise InputError(f"{arguments.directory} is not a run folder{hint}")


def _starting_model(arguments: argparse.Namespace, is_search: bool) -> UncertainCalculator | None:
    """Return the model that ``--model`` or ``--backend`` names, or None if neither is given."""
    from ase_uq import UncertainCalculator
    from ase_uq.workflows.models import new_potential

    if arguments.backend:
        return UncertainCalculator(new_potential(arguments.backend, arguments.seed or 0))
    if not arguments.model:
        return None
    if is_search:
        return models.load_or_wrap(arguments.model, arguments)
    return models.load_strictly(arguments.model, arguments)


def _chosen_task(arguments: argparse.Namespace) -> str:
    """Return the flag that selects the task. ``--propose`` takes precedence over its ``--pool``."""
    if arguments.propose and not arguments.pool:
        raise InputError("--propose needs a --pool to choose from")
    tasks = ("--propose", *TASKS_THAT_RUN_JOBS, "--add-labels", "--drop", "--accept")
    return next(task for task in tasks if task in arguments.given)


def _refuse_flags_of_other_tasks(arguments: argparse.Namespace, task: str) -> None:
    if task == "--md":
        reason = "is on the energy MAE of a --pool; the guard's flag is --guard-tolerance"
        options.refuse(arguments, ["--tolerance"], reason)
    for flag in arguments.given:
        tasks_with_flag = [name for name, flags in FLAGS_BY_TASK.items() if flag in flags]
        if tasks_with_flag and task not in tasks_with_flag:
            raise InputError(f"{flag} is for {' and '.join(tasks_with_flag)}, and not for {task}")


def _refuse_unused_job_flags(arguments: argparse.Namespace, task: str) -> None:
    """Refuse the flags for running or writing out jobs that this task would ignore."""
    if task not in TASKS_THAT_RUN_JOBS:
        reason = f"is not for {task}, which runs no job"
        options.refuse(arguments, ["--command", "--time-limit"], reason)
        if not (task == "--propose" and labelling.has_dft_input(arguments)):
            options.refuse(arguments, ["--oracle"], reason)
    if task not in ("--propose", "--relax", "--neb"):
        options.refuse(
            arguments, labelling.WRITING_FLAGS, f"is not for {task}, which writes no input"
        )
    if task in ("--pool", "--propose") and not arguments.oracle:
        # Workers stay allowed, since they also score a large pool.
        options.refuse(arguments, ["--command", "--time-limit"], "needs an --oracle")
    elif task == "--neb" and not arguments.oracle:
        # --workers stays allowed, since it sets how many images are written out at once.
        options.refuse(arguments, ["--command", "--time-limit", "--scheduler"], "needs an --oracle")
    else:
        labelling.refuse_unused(arguments)


def _refuse_unused_input_flags(arguments: argparse.Namespace, task: str) -> None:
    """Refuse the flags for reading labels or opening a model, if the task does neither."""
    reads_labels = task == "--add-labels" or (task == "--pool" and not arguments.oracle)
    if not (reads_labels or arguments.training or arguments.calibration):
        options.refuse(arguments, options.LABEL_FLAGS, "is for labels in files, and none are read")
    if not arguments.model:
        options.refuse(arguments, models.FLAGS, "needs a --model")


def _read_structures(arguments: argparse.Namespace, task: str) -> list[Any]:
    """Return the pool, or else the last frame of each ``--md`` file. Other tasks need none."""
    from ase_uq.data.reading import read_structures

    if task == "--pool" and not arguments.oracle:
        return options.read_labelled(arguments.pool, arguments)
    if arguments.pool:
        return read_structures(arguments.pool, arguments.elements)
    return [read_structures(path, arguments.elements)[-1] for path in arguments.md or ()]


def _propose(learner: ActiveLearner, arguments: argparse.Namespace, pool: list[Any]) -> None:
    """Choose structures from the pool, write them out, and say how to return their labels."""
    frames = learner.propose(pool, arguments.propose, selection=arguments.selection or "diverse")
    files = [atoms.info["file"] for atoms in frames]
    text = (
        f"Wrote {len(files)} structures to {Path(files[0]).parent}. "
        "Run a single point on each, then:\n"
        f"  ase-uq learn {arguments.directory} --add-labels RESULTS"
    )
    options.report(arguments, {"files": files}, text)


def _learn(learner: ActiveLearner, arguments: argparse.Namespace, structures: list[Any]) -> Any:
    """Do any task but a search or a proposal, and return the learner's summary."""
    if arguments.add_labels:
        return learner.add_labels(arguments.add_labels, **options.label_options(arguments))
    if arguments.drop:
        return learner.drop_labels(arguments.drop)
    if arguments.accept:
        return learner.accept_labels(arguments.accept)
    if arguments.retry_failed:
        return learner.retry_failed()
    if arguments.pool:
        return _learn_from_pool(learner, arguments, structures)
    return _learn_from_md(learner, arguments, structures)


def _learn_from_pool(
    learner: ActiveLearner, arguments: argparse.Namespace, pool: list[Any]
) -> Summary:
    """Learn from a pool. A flag that is left out has the value that the folder remembers."""
    from ase_uq.learning.storage.folder import RunFolder

    earlier = POOL_DEFAULTS | RunFolder(learner.directory).section("pool")
    keywords = {name: getattr(arguments, name) or earlier[name] for name in POOL_DEFAULTS}
    return learner.learn_from_pool(pool, **keywords)


def _learn_from_md(
    learner: ActiveLearner, arguments: argparse.Namespace, starts: list[Any]
) -> Summary:
    """Learn during MD. A flag that is left out has the value that the folder remembers."""
    from ase_uq.learning.md.model_policy import settings_for
    from ase_uq.learning.storage.folder import RunFolder

    folder = RunFolder(learner.directory)
    names = ("max_labels", "audit_rate", "bias")
    values = {name: getattr(arguments, name) for name in names}
    for_learning = {name: value for name, value in values.items() if value is not None}
    for_dynamics = md.given_settings(arguments)
    settings = settings_for(folder, for_learning | for_dynamics, starts)
    settings.check_all_are_used(for_dynamics)
    # A walker is one MD run. The folder stores their number for all starts together.
    earlier_walkers = folder.section("md").get("walkers", 0) // len(starts)
    walkers_per_start = arguments.walkers or earlier_walkers or 1
    return learner.learn_from_md(
        settings.make_thermostat(),
        starts * walkers_per_start,
        guard=settings.make_guard(),
        **{name: getattr(settings, name) for name in (*names, "steps", "interval")},
    )


def _report(learner: ActiveLearner, arguments: argparse.Namespace, summary: Any) -> None:
    """Print the learner's summary, and where its latest model is."""
    results = {field.name: getattr(summary, field.name) for field in fields(summary) if field.repr}
    lines = [f"{'Done' if summary.finished else 'Not finished'}; {summary}."]
    if learner.model_path.exists():  # the folder of an audit or a screening has none
        results["model"] = str(learner.model_path)
        lines.append(f"The latest model is {learner.model_path}")
        if not learner.calculator.calibrated:
            lines.append("It has too few calibration labels for error bars yet.")
    options.report(arguments, results, "\n".join(lines))
