"""The ``ase-uq`` command: arguments and printing. Heavy imports wait until a command runs."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from ase_uq import __version__
from ase_uq.cli import (
    audit,
    calibrate,
    demo,
    evaluate,
    info,
    lammps,
    learn,
    md,
    predict,
    properties,
    screen,
    train,
)
from ase_uq.errors import AseUqError, AseUqWarning
from ase_uq.runtime.interrupts import interruptible

COMMANDS = (
    demo,
    train,
    calibrate,
    predict,
    evaluate,
    md,
    lammps,
    audit,
    learn,
    properties,
    screen,
    info,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    parser = _Parser(
        prog="ase-uq",
        description="Error bars for machine-learned potentials. Units are eV, Å, fs and K.",
        epilog="Start with: ase-uq demo",
    )
    parser.add_argument("--version", action="version", version=f"ase-uq {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in COMMANDS:
        description = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=description.splitlines()[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=command)
    arguments = parser.parse_args(argv)
    arguments.given = _given_flags(parser, arguments.command, argv)
    with warnings.catch_warnings(), _ending_gently():
        warnings.simplefilter("default", AseUqWarning)
        warnings.showwarning = _show_warning
        try:
            with interruptible():
                return arguments.run(arguments) or 0
        except BrokenPipeError:  # as under "| head"; Python would complain again on leaving
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except Exception as error:
            if os.environ.get("ASE_UQ_DEBUG"):
                raise
            text = " ".join(str(error).split())
            if not isinstance(error, AseUqError | OSError):
                text = f"{type(error).__name__}: {text} (ASE_UQ_DEBUG=1 shows where)"
            print(f"ase-uq: error: {text}", file=sys.stderr)
            return 1
        except KeyboardInterrupt as interrupt:
            print("ase-uq: interrupted", *interrupt.args, sep="; ", file=sys.stderr)
            return 130


def _given_flags(
    parser: argparse.ArgumentParser, command: argparse.ArgumentParser, argv: Sequence[str] | None
) -> list[str]:
    """Return the long names of the flags that the user typed, even with their default values."""
    flags = [action for action in command._actions if action.option_strings]
    for action in flags:
        action.default = argparse.SUPPRESS
    command._defaults.clear()
    typed = vars(parser.parse_args(argv))
    return [
        next(name for name in action.option_strings if name.startswith("--"))
        for action in flags
        if action.dest in typed
    ]


@contextmanager
def _ending_gently() -> Iterator[None]:
    """Take SIGTERM, which a queue sends at its time limit, as Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"ase-uq: note: {message}", file=sys.stderr)
