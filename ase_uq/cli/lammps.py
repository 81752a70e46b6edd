"""Run a LAMMPS input script with a model file as its pair style.

In the script, after the box is made:
  pair_style ase_uq
  pair_coeff * * model.uq Cu Au

A guard watches the error bars. If the forces become unreliable, it ends the script's runs, and the
exit status is 3. With --oracle, the run instead gets reference labels there, retrains and goes on.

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
    from ase_uq.workflows.lammps import LearningOptions

EXIT_STOPPED = 3
"""The exit status when the guard has stopped a run."""
GUARD_FLAGS = ("--tolerance", *map(options.flag_of, md.OTHER_GUARD_LIMITS))
"""The flags that set the guard's limits."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq lammps``."""
    parser.add_argument("script", type=Path, help="a LAMMPS input")
    parser.add_argument("--every", type=options.count, default=10, help="steps between bars (10)")
    parser.add_argument("--no-guard", action="store_true", help="compute bars, but never stop")
    parser.add_argument("--single-precision", action="store_true", help="40%% less time a step")
    parser.add_argument("--log", default="log.lammps", help="LAMMPS's log file (log.lammps)")
    parser.add_argument(
        "--var", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="as lmp -var"
    )
    md.add_guard(parser)
    labelling.add_on_the_fly(parser, "SCRIPT-labels")
    options.add_label_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the script, and return the exit status. Every MPI rank calls this."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the MPI ranks already occupy the cores
    labelling.check_on_the_fly(arguments)
    if not (arguments.training or arguments.calibration):
        options.refuse(arguments, ["--elements"], "is for --training and --calibration")
    if arguments.no_guard:
        flags_that_need_a_guard = (
            "--oracle",
            "--max-atoms",
            *labelling.WRITING_FLAGS,
            *GUARD_FLAGS,
        )
        options.refuse(
            arguments, flags_that_need_a_guard, "needs the guard, so leave out --no-guard"
        )

    from ase_uq import Guard
    from ase_uq.reference.labelling import Labelling
    from ase_uq.workflows.lammps import LammpsRun, run_lammps

    writing = {name: getattr(arguments, name) for name in ("max_atoms", "format", "write_options")}
    stopped, summary = run_lammps(
        LammpsRun(
            arguments.script,
            guard=None if arguments.no_guard else Guard(**md.guard_limits(arguments)),
            to_label=Labelling(**writing),
            learning=partial(_learning_options, arguments) if arguments.oracle else None,
            every=arguments.every,
            single_precision=arguments.single_precision,
            log=Path(arguments.log),
            variables=arguments.var,
        )
    )
    if summary:
        verdict = "Done" if summary.finished else "Not finished"
        where = f"{_run_folder(arguments)} holds the latest model, and run.png shows the run."
        print(f"ase-uq: {verdict} at step {summary.steps}; {summary}.\n{where}", file=sys.stderr)
    return EXIT_STOPPED if stopped else 0


@contextmanager
def _learning_options(arguments: argparse.Namespace) -> Iterator[LearningOptions]:
    """Read the model's data, and keep the workers open for as long as the run learns."""
    from ase_uq.learning.work import Start
    from ase_uq.reference.labelling import Labelling
    from ase_uq.workflows.lammps import LearningOptions

    start = Start(**labelling.retraining_inputs(arguments))
    with labelling.as_keywords(arguments) as keywords:
        yield LearningOptions(
            Labelling(**keywords),
            start,
            _run_folder(arguments),
            arguments.max_labels,
            labelling.show_round,
        )


def _run_folder(arguments: argparse.Namespace) -> Path:
    return arguments.directory or Path(f"{arguments.script.name}-labels")
