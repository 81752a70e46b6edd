"""The flags that are shared by all commands that need reference calculations, such as DFT.

A reference calculation is a "job", and its result is a "label". With ``--oracle``, which names the
reference calculator, the command runs the jobs itself. Without it, the command writes the
structures out for the user to run. The "guard" stops MD before the forces become unreliable. This
module also prints the progress of active learning.
"""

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

STAGE_DESCRIPTIONS = {
    "polish": "trained at length",
    "rehearsal": "learned where the guard objected to fresh runs",
    "check": "calibrated on fresh runs",
    "audit": "audited",
    "held out": "calibrated on fresh runs",
    "repair": "learned where the check failed",
    "end": "checked",
    "correction": "measured the model's error on its run",
}
"""How a line of progress describes the closing stages of a build, or of learning during MD."""
RUNNING_FLAGS = ("--command", "--time-limit", "--workers", "--scheduler")
"""The flags that apply only when an oracle runs the jobs."""
WRITING_FLAGS = ("--format", "--write-options")
"""The flags that apply only when the structures are written out."""
ON_THE_FLY_FLAGS = ("--max-labels", "--max-steps", "--directory", "--training", "--calibration")
"""The flags that apply only when MD learns on the fly, which needs an oracle."""


def add_arguments(
    parser: argparse.ArgumentParser,
    without_oracle: str | None,
    max_atoms: str | None = "no limit",
    can_write: bool = True,
) -> argparse._ArgumentGroup:
    """Add the flags that say how jobs are run or written out, and return their group.

    For the help text, ``without_oracle`` says what the command does without an ``--oracle``, and
    ``max_atoms`` is the default of ``--max-atoms``. If that is None, the flag is left out. If
    ``without_oracle`` is None, the oracle is required. Only a command that ``can_write`` its jobs
    out gets the flags for that.
    """
    group = parser.add_argument_group("labelling")
    group.add_argument(
        "--oracle",
        required=without_oracle is None,
        help="the reference: your input for pw.x, CP2K, ORCA or Gaussian, or folder for VASP; or "
        "pyscf:FUNCTIONAL/BASIS, emt, xtb, chgnet, a model file or module:function"
        + (f"; without it, {without_oracle}" if without_oracle else ""),
    )
    group.add_argument(
        "--command", help='how the program of that input starts, such as "mpirun -np 8 pw.x"'
    )
    if max_atoms:
        group.add_argument(
            "--max-atoms",
            type=options.count,
            help=f"the most atoms in a job; larger structures are cut into cells ({max_atoms})",
        )
    group.add_argument("--time-limit", type=options.positive, help="seconds for one job")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--workers", type=options.count, help="run jobs in this many processes")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run jobs on this Dask scheduler")
    if not can_write:
        return group
    group.add_argument(
        "--format",
        help="how structures are written out: a format of ASE (extxyz), or your DFT input",
    )
    group.add_argument(
        "--write-options",
        type=json.loads,
        metavar="JSON",
        help="""for ASE's writer, such as '{"pseudopotentials": {"Si": "Si.upf"}}' """,
    )
    return group


def add_on_the_fly(parser: argparse.ArgumentParser, directory: str) -> None:
    """Add the flags of MD that labels and retrains wherever the guard would stop it.

    ``directory`` is the default of ``--directory``, for the help text.
    """
    group = add_arguments(parser, "a stop writes out what to label", "200")
    files: dict[str, Any] = {"nargs": "+", "type": Path, "metavar": "PATH"}
    group.add_argument("--max-labels", type=options.count, help=f"the budget of jobs ({BUDGET})")
    group.add_argument("--max-steps", type=options.count, help="budget of each retraining")
    group.add_argument("--directory", type=Path, help=f"keeps labels and models ({directory})")
    group.add_argument("--training", **files, help="the model's training data, to retrain on too")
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


def retraining_inputs(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the ``training`` and ``calibration`` structures and the ``fit_options``.

    Each is None if its flag was not given.
    """
    data: dict[str, Any] = {"training": None, "calibration": None, "fit_options": None}
    if arguments.training:
        data["training"] = options.read_labelled(arguments.training, arguments)
    if arguments.calibration:
        data["calibration"] = options.read_labelled(arguments.calibration, arguments)
    if arguments.max_steps:
        data["fit_options"] = {"max_steps": arguments.max_steps}
    return data


@contextmanager
def as_keywords(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the flags of `add_arguments` as keyword arguments for the package's functions.

    The worker processes, or the connection to Dask, stay open until the block ends.
    """
    names = ("time_limit", "max_atoms", "format", "write_options")
    keywords = {name: getattr(arguments, name) for name in names if name in arguments}
    keywords["oracle"] = arguments.oracle
    if arguments.oracle:
        keywords["oracle"] = _oracle(arguments)
    with _executor(arguments) as executor:
        yield keywords | {"executor": executor}


def has_dft_input(arguments: argparse.Namespace) -> bool:
    """Tell whether the ``--oracle`` is the input of a DFT code."""
    from ase_uq.reference.oracles import names_an_input

    return bool(arguments.oracle) and names_an_input(arguments.oracle)


def _oracle(arguments: argparse.Namespace) -> Any:
    """Return the oracle that ``--oracle`` and ``--command`` describe."""
    from ase_uq.reference.inputs.oracle import input_oracle

    if has_dft_input(arguments):
        return input_oracle(arguments.oracle, command=arguments.command)
    oracle = models.named_calculator(arguments.oracle)
    options.refuse(arguments, ["--command"], "is for an --oracle that is the input of a DFT code")
    return oracle


def refuse_unused_in_proposing(arguments: argparse.Namespace) -> None:
    """With ``--propose``, refuse the flags that run jobs, and an oracle that is no DFT input."""
    options.refuse(arguments, RUNNING_FLAGS, "is not for --propose, which runs no job")
    if arguments.oracle and not has_dft_input(arguments):
        reason = "writes structures out, so leave out the --oracle, or name a DFT input there"
        options.refuse(arguments, ["--propose"], reason)


@contextmanager
def resumable(hint: str) -> Iterator[None]:
    """Attach ``hint``, which says how to resume, to a Ctrl-C within the block."""
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(hint) from None


@contextmanager
def _executor(arguments: argparse.Namespace) -> Iterator[Executor | None]:
    """Yield the executor that runs the jobs, or None if they run in this process."""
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
    """Print one line of progress to stderr, from a row of the learner's history."""
    parts = [f"round {row['round']}: {row['labels']} labels"]
    if row["step"] is not None:
        parts.append(STAGE_DESCRIPTIONS.get(row["stage"], f"step {row['step']}"))
    elif row["stage"]:
        parts.append(STAGE_DESCRIPTIONS.get(row["stage"], "trained"))
    units = {"batch_energy_mae": "meV", "batch_force_mae": "meV/Å"}
    errors = [f"{1e3 * row[key]:.1f} {unit}" for key, unit in units.items() if row[key] is not None]
    if errors:
        parts.append(f"MAE on the new ones before training {' and '.join(errors)}")
    print(", ".join(parts), file=sys.stderr, flush=True)
