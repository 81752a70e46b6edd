"""Command-line arguments that several subcommands share, and the printing of their results.

It holds argparse types that check numbers, functions that add groups of flags to a parser, and
functions that turn the parsed flags into keyword arguments for the package's functions.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.errors import InputError
from ase_uq.storage.files import json_text
from ase_uq.workflows.outputs import check_output as check_output

if TYPE_CHECKING:
    from ase import Atoms

BAR_SETTINGS = ("alpha", "force_coverage", "scale")
"""The settings of the error bars that `add_bar_arguments` offers as flags."""
LABEL_FLAGS = (
    "--energy-key",
    "--forces-key",
    "--stress-key",
    "--energy-unit",
    "--theory",
    "--accept-labels",
)
"""The flags that say how labelled files are read."""
TRAINABLE_BACKENDS = ("gmp", "ibuq", "ensemble", "dropout")
"""The kinds of potential that can be trained from scratch: the choices of ``--backend``."""


def positive(text: str) -> float:
    """Parse a finite number above zero."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
    return float(text)


def finite(text: str) -> float:
    """Parse any finite number."""
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"must be a number, not {text}")
    return float(text)


def weight(text: str) -> float:
    """Parse a finite number that is zero or above."""
    return 0.0 if float(text) == 0 else positive(text)


def count(text: str) -> int:
    """Parse a whole number from 1 up."""
    positive(text)
    return int(text)


def seed(text: str) -> int:
    """Parse a random seed, which is a whole number from 0 up."""
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must not be negative, not {text}")
    return int(text)


def flag_of(name: str) -> str:
    """Return the flag for an argument's name, such as "--max-steps" for "max_steps"."""
    return "--" + name.replace("_", "-")


def refuse(arguments: argparse.Namespace, flags: Collection[str], reason: str) -> None:
    """Refuse any of these flags that the user gave, since the command would ignore it.

    The message is the flag followed by the ``reason``, such as "needs an --oracle".
    """
    for flag in arguments.given:
        if flag in flags:
            raise InputError(f"{flag} {reason}")


def add_label_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how to read reference energies, forces and stresses from files."""
    group = parser.add_argument_group("labels (the usual keys are found automatically)")
    for name in ("energy", "forces", "stress"):
        group.add_argument(f"--{name}-key", metavar="KEY", help=f"where the {name} label is")
    group.add_argument(
        "--energy-unit", metavar="UNIT", help="eV, meV, kcal/mol, kJ/mol, Hartree or Rydberg"
    )
    group.add_argument(
        "--theory", metavar="LEVEL", help="take only frames of this level, such as PBE, or 'any'"
    )
    group.add_argument(
        "--accept-labels",
        action="store_true",
        help="take labels as they are, even if they look wrong or did not converge",
    )
    add_elements(parser)


def add_elements(parser: argparse.ArgumentParser) -> None:
    """Add ``--elements``, which names the atom types of a LAMMPS file."""
    parser.add_argument(
        "--elements", nargs="+", metavar="SYMBOL", help="one for each atom type of a LAMMPS file"
    )


def read_labelled(source: Any, arguments: argparse.Namespace, required: bool = True) -> list[Atoms]:
    """Read structures as the label flags say. If labels are ``required``, each must have one."""
    from ase_uq.data.reading import read_dataset

    return read_dataset(source, **label_options(arguments), require_labels=required)


def label_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags of `add_label_arguments` as keyword arguments of `read_dataset`."""
    names = ("energy_key", "forces_key", "stress_key", "energy_unit", "theory", "accept_labels")
    return {name: getattr(arguments, name) for name in (*names, "elements")}


def add_bar_arguments(parser: argparse.ArgumentParser, calibrating: bool = False) -> None:
    """Add the flags for the error bars. Only a ``calibrating`` command may choose the scale."""
    group = parser.add_argument_group("error bars (by default, a saved model keeps its settings)")
    group.add_argument("--alpha", type=float, help="share of errors outside the bars (0.1)")
    group.add_argument(
        "--force-coverage",
        choices=("atom", "structure"),
        help="cover each atom (the default), or all atoms of a structure at once",
    )
    if calibrating:
        group.add_argument(
            "--scale",
            metavar="NAME",
            help="what bars are proportional to: auto (the default), learned, latent, deviation, "
            "feature, mahalanobis, constant, element, nll-latent, nll-feature or raw-deviation",
        )


def bar_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the error-bar flags that were given, as settings of `UncertainCalculator`."""
    given = {name: getattr(arguments, name, None) for name in BAR_SETTINGS}
    return {name: value for name, value in given.items() if value is not None}


def add_output(parser: argparse.ArgumentParser, help_text: str, **options: Any) -> None:
    """Add ``--output``, ``--force`` and ``--json``. ``options`` go to argparse for the first."""
    parser.add_argument("-o", "--output", type=Path, metavar="PATH", help=help_text, **options)
    parser.add_argument("--force", action="store_true", help="replace an existing output")
    add_json(parser)


def refuse_force_without_output(arguments: argparse.Namespace) -> None:
    """Refuse ``--force`` in a command that writes nothing unless it is given an output."""
    if not arguments.output:
        refuse(arguments, ["--force"], "needs an --output to replace")


def add_json(parser: argparse.ArgumentParser) -> None:
    """Add ``--json``, which makes `report` print JSON in the place of text."""
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def report(arguments: argparse.Namespace, results: dict[str, Any], text: str) -> None:
    """Print the text, or the results as JSON, in which an infinite bar is null."""
    print(json_text(results) if arguments.json else text)
