"""The arguments of the commands that run reference calculations."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import models, options
from ase_uq.runtime.sizes import BUDGET, check_sizes

if TYPE_CHECKING:
    from concurrent.futures import Executor

STAGES = {
    "polish": "trained at length",
    "rehearsal": "learned where the guard objected to fresh runs",
    "check": "calibrated on fresh runs",
    "audit": "audited",
}
RUNNING_FLAGS = ("--time-limit", "--workers", "--scheduler")
WRITING_FLAGS = ("--format", "--write-options")
ON_THE_FLY_FLAGS = ("--max-labels", "--max-steps", "--directory", "--training", "--calibration")


def add_arguments(
    parser: argparse.ArgumentParser, without_oracle: str, max_atoms: str | None = "no limit"
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("labelling")
    group.add_argument(
        "--oracle",
        help=f"emt, xtb, chgnet, a model file or module:function; without it, {without_oracle}",
    )
    if max_atoms:
        group.add_argument(
            "--max-atoms",
            type=options.count,
            help=f"for one job; a larger structure gives way to small cells ({max_atoms})",
        )
    group.add_argument("--time-limit", type=options.positive, help="seconds for one job")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--workers", type=options.count, help="run jobs in this many processes")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run jobs on this Dask scheduler")
    group.add_argument("--format", help="ASE's name for the structures written out (extxyz)")
    group.add_argument(
        "--write-options",
        type=json.loads,
        metavar="JSON",
        help="""for ASE's writer, such as '{"pseudopotentials": {"Si": "Si.upf"}}' """,
    )
    return group


def add_on_the_fly(parser: argparse.ArgumentParser, directory: str) -> None:
    """Add the arguments of a run that learns where the guard objects."""
    group = add_arguments(parser, "a stop writes out what to label", "200")
    files: dict[str, Any] = {"nargs": "+", "type": Path, "metavar": "PATH"}
    group.add_argument("--max-labels", type=options.count, help=f"the budget of jobs ({BUDGET})")
    group.add_argument("--max-steps", type=options.count, help="budget of each retraining")
    group.add_argument("--directory", type=Path, help=f"keeps labels and models ({directory})")
    group.add_argument("--training", **files, help="the model's own data, so that it keeps them")
    group.add_argument("--calibration", **files, help="labelled structures that it never saw")


def refuse_unused(arguments: argparse.Namespace) -> None:
    """Jobs are either run by an oracle or written out, so refuse the flags of the other way."""
    if arguments.oracle:
        reason = "is for structures that are written out, and with an --oracle none are"
        options.refuse(arguments, WRITING_FLAGS, reason)
    else:
        options.refuse(arguments, RUNNING_FLAGS, "needs an --oracle")


def check_on_the_fly(arguments: argparse.Namespace) -> None:
    """Refuse those of the flags of `add_on_the_fly` that the run would ignore."""
    check_sizes(max_labels=arguments.max_labels, max_steps=arguments.max_steps)
    refuse_unused(arguments)
    if not arguments.oracle:
        options.refuse(arguments, ON_THE_FLY_FLAGS, "needs an --oracle")
    if not (arguments.training or arguments.calibration):
        options.refuse(arguments, options.LABEL_FLAGS, "is for --training and --calibration")


def model_data(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the ``training``, ``calibration`` and ``fit_options`` that the flags name."""
    files = {"training": arguments.training, "calibration": arguments.calibration}
    data = {
        name: paths and options.read_labelled(paths, arguments) for name, paths in files.items()
    }
    return data | {"fit_options": arguments.max_steps and {"max_steps": arguments.max_steps}}


@contextmanager
def as_keywords(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the flags of `add_arguments` as the package's functions take them."""
    names = ("time_limit", "max_atoms", "format", "write_options")
    keywords = {name: getattr(arguments, name) for name in names if name in arguments}
    keywords["oracle"] = arguments.oracle and models.named_calculator(arguments.oracle)
    with _executor(arguments) as executor:
        yield keywords | {"executor": executor}


@contextmanager
def resumable(hint: str) -> Iterator[None]:
    """Let an interrupt say how to go on."""
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(hint) from None


@contextmanager
def _executor(arguments: argparse.Namespace) -> Iterator[Executor | None]:
    """Yield what runs the jobs, or None for this process."""
    check_sizes(workers=arguments.workers)
    if arguments.scheduler:
        from ase_uq.runtime.optional import require

        with require("distributed", "dask").Client(arguments.scheduler) as client:
            yield client.get_executor(pure=False)
    elif arguments.workers:
        from ase_uq.reference.workers import process_pool

        with process_pool(arguments.workers) as pool:
            yield pool
    else:
        yield None


def show_round(row: dict[str, Any]) -> None:
    """Print a row of the learner's history."""
    parts = [f"round {row['round']}: {row['labels']} labels"]
    if row["step"] is not None:
        parts.append(STAGES.get(row["stage"], f"step {row['step']}"))
    errors = [("batch_energy_mae", "meV"), ("batch_force_mae", "meV/Å")]
    if known := [f"{1e3 * row[name]:.1f} {unit}" for name, unit in errors if row[name] is not None]:
        parts.append(f"MAE on the new ones before training {' and '.join(known)}")
    print(", ".join(parts), file=sys.stderr, flush=True)
