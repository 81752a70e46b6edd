"""The arguments of the commands that run reference calculations."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ase_uq.cli import options
from ase_uq.learning.sizes import check_sizes

if TYPE_CHECKING:
    from concurrent.futures import Executor

STAGES = {
    "polish": "trained at length",
    "rehearsal": "learned where the guard objected to fresh runs",
    "check": "calibrated on fresh runs",
    "audit": "audited",
}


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
    group.add_argument(
        "--format", default="extxyz", help="ASE's name for the structures written out (extxyz)"
    )
    group.add_argument(
        "--write-options",
        type=json.loads,
        metavar="JSON",
        help="""for ASE's writer, such as '{"pseudopotentials": {"Si": "Si.upf"}}' """,
    )
    return group


@contextmanager
def executor(arguments: argparse.Namespace) -> Iterator[Executor | None]:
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
