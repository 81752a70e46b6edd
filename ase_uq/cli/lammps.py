"""Run a LAMMPS input script with a model file as its pair style.

In the script, after the box is made:
  pair_style ase_uq
  pair_coeff * * model.uq Cu Au

A guard's stop ends the script's runs, and the exit status is then 3. With --oracle, the run labels
and retrains where it would stop, and goes on.

examples:
  mpiexec -n 8 ase-uq lammps in.melt --tolerance 0.5
  mpiexec -n 8 ase-uq lammps in.melt --oracle my_dft:make --max-atoms 128
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ase_uq.cli import labelling, md, options

if TYPE_CHECKING:
    from ase_uq.workflows.lammps import Learning

STOPPED = 3
GUARD_FLAGS = ("--tolerance", *(f"--{name}".replace("_", "-") for name in md.FURTHER_LIMITS))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path, help="a LAMMPS input")
    parser.add_argument("--every", type=options.count, default=10, help="steps between bars (10)")
    parser.add_argument("--no-guard", action="store_true", help="take bars, but never stop")
    parser.add_argument("--single-precision", action="store_true", help="40%% less time a step")
    parser.add_argument("--log", default="log.lammps", help="LAMMPS's log file (log.lammps)")
    parser.add_argument(
        "--var", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="as lmp -var"
    )
    md.add_guard(parser)
    labelling.add_on_the_fly(parser, "SCRIPT-labels")
    options.add_labels(parser)


def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the ranks have the cores
    labelling.check_on_the_fly(arguments)
    if not (arguments.training or arguments.calibration):
        options.refuse(arguments, ["--elements"], "is for --training and --calibration")
    if arguments.no_guard:
        at_a_stop = ("--oracle", "--max-atoms", *labelling.WRITING_FLAGS, *GUARD_FLAGS)
        options.refuse(arguments, at_a_stop, "needs the guard, so leave out --no-guard")

    from ase_uq import Guard
    from ase_uq.reference.labelling import Labelling
    from ase_uq.workflows.lammps import LammpsRun, run_lammps

    writing = {name: getattr(arguments, name) for name in ("max_atoms", "format", "write_options")}
    stopped, summary = run_lammps(
        LammpsRun(
            arguments.script,
            guard=None if arguments.no_guard else Guard(**md.guard_limits(arguments)),
            to_label=Labelling(**writing),
            learning=partial(_learning, arguments) if arguments.oracle else None,
            every=arguments.every,
            single_precision=arguments.single_precision,
            log=Path(arguments.log),
            variables=arguments.var,
        )
    )
    if summary:
        verdict = "Done" if summary.finished else "Not finished"
        where = f"{_directory(arguments)} holds the latest model, and run.png shows the run."
        print(f"ase-uq: {verdict} at step {summary.steps}; {summary}.\n{where}", file=sys.stderr)
    return STOPPED if stopped else 0


@contextmanager
def _learning(arguments: argparse.Namespace) -> Iterator[Learning]:
    from ase_uq.learning.work import Start
    from ase_uq.reference.labelling import Labelling
    from ase_uq.workflows.lammps import Learning

    first = Start(**labelling.model_data(arguments))
    with labelling.as_keywords(arguments) as keywords:
        yield Learning(
            Labelling(**keywords),
            first,
            _directory(arguments),
            arguments.max_labels,
            labelling.show_round,
        )


def _directory(arguments: argparse.Namespace) -> Path:
    return arguments.directory or Path(f"{arguments.script.name}-labels")
