"""Run a LAMMPS input script with a model file as its pair style.

In the script, after the box is made:
  pair_style ase_uq
  pair_coeff * * model.uq Cu Au

example:
  mpiexec -n 8 ase-uq lammps in.melt --tolerance 0.5
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import tempfile
from pathlib import Path

from ase_uq.cli import md, options
from ase_uq.errors import InputError, MissingPackageError

STYLE = re.compile(r"^[ \t]*pair_style[ \t]+ase[_-]uq\b.*$", re.M)
COEFFICIENTS = re.compile(r"^[ \t]*pair_coeff[ \t]+\*[ \t]+\*[ \t]+(.+)$", re.M)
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


def run(arguments: argparse.Namespace) -> None:
    text = arguments.script.read_text("utf-8-sig", "replace")
    style = STYLE.search(text)
    if not style or not (coefficients := COEFFICIENTS.search(text, style.end())):
        raise InputError(
            f"{arguments.script} needs the lines 'pair_style ase_uq' and, after it, "
            "'pair_coeff * * MODEL ELEMENTS'"
        )
    if Path(arguments.log).resolve() == arguments.script.resolve():
        raise InputError(f"{arguments.log} is the script; choose another --log")
    _check_log(Path(arguments.log))
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the ranks have the cores

    from ase_uq.lammps.pair_style import INSTALL, attach

    try:
        from lammps import lammps
    except ImportError:
        raise MissingPackageError(f"this needs LAMMPS's Python module; {INSTALL}") from None
    variables = [word for pair in arguments.var for word in ("-var", *pair)]
    lmp = lammps(cmdargs=["-log", arguments.log, *variables])
    try:
        with tempfile.TemporaryDirectory() as folder:
            # As files, so that labels and jumps work within each half.
            before, after = Path(folder, "before"), Path(folder, "after")
            before.write_text(STYLE.sub("", text[: coefficients.start()]), "utf-8")
            after.write_text(text[coefficients.end() :], "utf-8")
            lmp.file(str(before))
            words = re.sub(
                r"\$\{(\w+)\}", lambda own: str(lmp.extract_variable(own[1])), coefficients[1]
            )
            model, *elements = shlex.split(words, comments=True)
            guard = None if arguments.no_guard else md.make_guard(arguments)
            every, single = arguments.every, arguments.single_precision
            attach(lmp, model, elements, guard=guard, every=every, single_precision=single)
            lmp.file(str(after))
    finally:
        lmp.close()


def _check_log(path: Path) -> None:
    """LAMMPS empties its log first of all, so that must be no model and no data file."""
    if path.is_file():
        with path.open("rb") as stream:
            beginning = stream.read(len(LOG_BEGINS))
        if not LOG_BEGINS.startswith(beginning):
            raise InputError(f"{path} exists, and is no log of LAMMPS; choose another --log")
