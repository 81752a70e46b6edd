"""The ``ase-uq`` command: it parses arguments, runs a subcommand, and reports errors in one line.

Each subcommand is a module of this package with the functions ``add_arguments(parser)`` and
``run(arguments)``. The module's docstring is its help text. Heavy imports wait until a subcommand
runs, so that ``--help`` is quick.
"""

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
    build,
    calibrate,
    demo,
    diffusion,
    evaluate,
    free_energy,
    info,
    lammps,
    learn,
    md,
    melting_point,
    phonons,
    predict,
    properties,
    screen,
    thermo,
    train,
)
from ase_uq.errors import AseUqError, AseUqWarning
from ase_uq.runtime.interrupts import interruptible

COMMANDS = (
    demo,
    build,
    train,
    calibrate,
    predict,
    evaluate,
    md,
    lammps,
    audit,
    learn,
    properties,
    phonons,
    thermo,
    diffusion,
    free_energy,
    melting_point,
    screen,
    info,
)
"""The modules of the subcommands, in the order in which the help lists them."""

EXIT_ERROR = 1
"""The exit status of a command that failed."""
EXIT_USAGE = 2
"""The exit status for arguments that cannot be parsed, as is usual with argparse."""
EXIT_INTERRUPTED = 130
"""The exit status after Ctrl-C: 128 + SIGINT, as shells report it."""
EXIT_BROKEN_PIPE = 141
"""The exit status when the reader of the output has closed it: 128 + SIGPIPE."""


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, without the whole usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status.

    Besides the parsed values, the command's ``arguments`` hold ``given``, the list of flags that
    the user typed. With ASE_UQ_DEBUG set in the environment, an error shows its traceback.
    """
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    arguments.given = _given_flags(parser, arguments.subparser, argv)
    with warnings.catch_warnings(), _sigterm_as_interrupt():
        warnings.simplefilter("default", AseUqWarning)
        warnings.showwarning = _show_warning
        return _run_command(arguments)


def _build_parser() -> argparse.ArgumentParser:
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
            module.__name__.rpartition(".")[2].replace("_", "-"),
            help=description.splitlines()[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, subparser=command)
    return parser


def _run_command(arguments: argparse.Namespace) -> int:
    """Run the chosen subcommand, and turn an exception into a message and an exit status."""
    try:
        with interruptible():
            return arguments.run(arguments) or 0
    except BrokenPipeError:
        # This happens under "| head". Python would complain again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except Exception as error:
        if os.environ.get("ASE_UQ_DEBUG"):
            raise
        text = " ".join(str(error).split())
        if not isinstance(error, AseUqError | OSError):
            text = f"{type(error).__name__}: {text} (ASE_UQ_DEBUG=1 shows where)"
        print(f"ase-uq: error: {text}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt as interrupt:
        print("ase-uq: interrupted", *interrupt.args, sep="; ", file=sys.stderr)
        return EXIT_INTERRUPTED


def _given_flags(
    parser: argparse.ArgumentParser, command: argparse.ArgumentParser, argv: Sequence[str] | None
) -> list[str]:
    """Return the long names of the flags that the user typed, even with their default values.

    argparse does not record this. So the defaults are removed from ``command``, and the line is
    parsed again.
    """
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
def _sigterm_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM, which a batch queue sends at its time limit, like Ctrl-C."""
    # Only the main thread may set a signal handler.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    """Print a warning as a one-line note, without its file and line number."""
    print(f"ase-uq: note: {message}", file=sys.stderr)
