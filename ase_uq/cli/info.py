"""Say what a model file or a set of data files holds.

examples:
  ase-uq info model.uq
  ase-uq info data.extxyz
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import models, options
from ase_uq.errors import AseUqWarning

if TYPE_CHECKING:
    from ase_uq import UncertainCalculator

MOST_LISTED_ITEMS = 60
"""A list in the printed table shows this many items, and only counts the rest."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of ``ase-uq info``."""
    parser.add_argument("files", nargs="+", type=Path, help=f"{models.MODEL_HELP}; or data files")
    options.add_json(parser)
    models.add_arguments(parser)
    options.add_label_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Print a summary of one model, or else of the structures in all the files."""
    from ase_uq.uncertainty.file import is_model_file
    from ase_uq.uncertainty.shipped import is_shipped

    first, *others = arguments.files
    if not others and (is_model_file(first) or is_shipped(first)):
        reading_flags = [*options.LABEL_FLAGS, "--elements"]
        options.refuse(arguments, reading_flags, f"is for data files, and {first} is a model")
        results, text = describe_model(models.load_strictly(first, arguments))
    else:
        options.refuse(arguments, models.FLAGS, "is for a model, and these are read as data files")
        results, text = _describe_data(arguments)
    options.report(arguments, results, text)


def _describe_data(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Return the facts about the data files and the same as text, and warn of their faults."""
    from ase_uq.data.summary import summarise

    arguments.theory = arguments.theory or "any"  # a mix of levels is reported, not refused
    results = summarise(options.read_labelled(arguments.files, arguments, required=False))
    for message in [*results["warnings"], results["mixed_levels"]]:
        if message:
            warnings.warn(message, AseUqWarning, stacklevel=1)
    shown = results | {"warnings": len(results["warnings"])}
    return results, _format_table(shown)


def describe_model(calculator: UncertainCalculator) -> tuple[dict[str, Any], str]:
    """Return the facts about a model, and the same as text."""
    from ase_uq.uncertainty.summary import summarise_model

    results = summarise_model(calculator.model)
    return results, _format_table(results)


def _format_table(results: dict[str, Any]) -> str:
    """Return two aligned columns, of names and of values."""
    width = max(map(len, results))
    lines = [
        f"{name.replace('_', ' '):{width}}  {_format_value(value)}"
        for name, value in results.items()
    ]
    return "\n".join(lines)


def _format_value(value: Any) -> str:
    """Return a range, a mapping, a list or a single value as one line of text."""
    if isinstance(value, dict) and value.keys() == {"min", "max", "unit"}:
        low = _format_value(value["min"])
        high = _format_value(value["max"])
        return f"{low} to {high} {value['unit']}".rstrip()
    if isinstance(value, dict):
        value = [f"{name} {_format_value(part)}" for name, part in value.items()]
    if isinstance(value, list):
        text = ", ".join(map(_format_value, value[:MOST_LISTED_ITEMS]))
        if len(value) > MOST_LISTED_ITEMS:
            text += f", and {len(value) - MOST_LISTED_ITEMS} more"
        return text or "none"
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.7g}" if isinstance(value, float) else str(value)
