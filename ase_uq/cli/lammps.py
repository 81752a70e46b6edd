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
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ase_uq.cli import md, mending, options
from ase_uq.errors import InputError, MissingPackageError

STOPPED = 3
LOG_BEGINS = b"LAMMPS ("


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
    mending.add_arguments(parser, "SCRIPT-labels")
    options.add_labels(parser)


def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the ranks have the cores
    mending.inputs(arguments)
    if arguments.oracle and arguments.no_guard:
        raise InputError("--oracle learns where the guard objects, so leave out --no-guard")

    from ase_uq.lammps.pair_style import INSTALL, check_version
    from ase_uq.lammps.script import check_script, run_script

    check_script(arguments.script)
    if Path(arguments.log).resolve() == arguments.script.resolve():
        raise InputError(f"{arguments.log} is the script; choose another --log")
    _check_log(Path(arguments.log))
    try:
        from lammps import lammps
    except ImportError:
        raise MissingPackageError(f"this needs LAMMPS's Python module; {INSTALL}") from None
    variables = [word for pair in arguments.var for word in ("-var", *pair)]
    with ExitStack() as stack:
        lmp = lammps(cmdargs=["-log", arguments.log, *variables])
        stack.callback(lmp.close)
        check_version(lmp)
        job = _Job(lmp, arguments, stack)
        try:
            run_script(lmp, arguments.script, job.attach)
        except Exception as error:
            if job.style and job.style.error:
                raise job.style.error from None
            if type(error) is not Exception and not type(error).__module__.startswith("lammps"):
                raise
            if not job.stopped:  # after a stop, a script may well miss the results of its runs
                raise InputError(f"LAMMPS: {error}") from None
        return job.conclude()


class _Job:
    """What the script's ``pair_coeff`` lines share."""

    def __init__(self, lmp: Any, arguments: argparse.Namespace, stack: ExitStack) -> None:
        from ase_uq.lammps.ranks import communicator
        from ase_uq.lammps.watch import Watch

        self._lmp, self._arguments, self._stack = lmp, arguments, stack
        self._guard = None if arguments.no_guard else md.make_guard(arguments)
        self._watch = Watch(self._guard, communicator(lmp), Path(), True) if self._guard else None
        self._first = ""
        self.style: Any = None

    @property
    def stopped(self) -> bool:
        return bool(self._watch and self._watch.stops)

    def attach(self, model: str, elements: list[str]) -> None:
        from ase_uq.lammps.healing import Healing
        from ase_uq.lammps.pair_style import attach_watched, check_accuracy, check_model, opened

        arguments, watch, calculator = self._arguments, self._watch, opened(model)
        check_model(calculator, elements, self._guard, arguments.every)
        if not arguments.oracle:
            check_accuracy(calculator, self._guard)
        self._first = self._first or calculator.potential.fingerprint
        if watch and arguments.oracle:
            if calculator.potential.fingerprint != self._first:
                raise InputError("with --oracle, all pair_coeff lines must name the same model")
            folder = arguments.directory or Path(f"{arguments.script.name}-labels")
            mender = mending.mender(arguments, calculator, watch.guard, folder)
            watch.healing = watch.healing or Healing(
                watch.ranks, lambda: self._stack.enter_context(mender)
            )
        if watch:
            watch.on_stop = lambda own, outcome: mending.write_cells(
                arguments, own, outcome.atoms, Path("stopped")
            )[1]
        own = arguments.every, arguments.single_precision
        self.style = attach_watched(self._lmp, calculator, elements, watch, *own)

    def conclude(self) -> int:
        """Audit the run if it has an oracle, and return the exit status."""
        if not self.style:
            raise InputError(f"{self._arguments.script} never came to 'pair_style ase_uq'")
        if self._watch and self._watch.healing:
            mended = self._watch.healing.conclude(finished=not self.stopped)
            if self._lmp.extract_setting("world_rank") == 0:
                print(f"ase-uq: {mended}", file=sys.stderr)
        return STOPPED * self.stopped


def _check_log(path: Path) -> None:
    """LAMMPS empties its log first of all, so that must be no model and no data file."""
    if path.is_file():
        with path.open("rb") as stream:
            beginning = stream.read(len(LOG_BEGINS))
        if not LOG_BEGINS.startswith(beginning):
            raise InputError(f"{path} exists, and is no log of LAMMPS; choose another --log")
