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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, help=f"{models.MODEL}; or data files")
    options.add_json(parser)
    models.add_arguments(parser)
    options.add_labels(parser)


def run(arguments: argparse.Namespace) -> None:
    from ase_uq.data.summary import summarise
    from ase_uq.uncertainty.file import is_model_file
    from ase_uq.uncertainty.shipped import is_shipped

    first, *others = arguments.files
    if not others and (is_model_file(first) or is_shipped(first)):
        reading_flags = [*options.LABEL_FLAGS, "--elements"]
        options.refuse(arguments, reading_flags, f"is for data files, and {first} is a model")
        options.report(arguments, *describe_model(models.load_strictly(first, arguments)))
    else:
        options.refuse(arguments, models.FLAGS, "is for a model, and these are read as data files")
        arguments.theory = arguments.theory or "any"  # a mix is reported, not refused
        results = summarise(options.read_labelled(arguments.files, arguments, required=False))
        for text in filter(None, [*results["warnings"], results["mixed_levels"]]):
            warnings.warn(text, AseUqWarning, stacklevel=1)
        shown = results | {"warnings": len(results["warnings"])}
        options.report(arguments, results, _table(shown))


def describe_model(calculator: UncertainCalculator) -> tuple[dict[str, Any], str]:
    """Return the facts about a model, and the same as text."""
    from ase_uq.uncertainty.summary import summarise_model

    results = summarise_model(calculator.model)
    return results, _table(results)


def _table(results: dict[str, Any]) -> str:
    width = max(map(len, results))
    return "\n".join(f"{name.replace('_', ' '):{width}}  {_text(v)}" for name, v in results.items())


def _text(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"min", "max", "unit"}:
        return f"{_text(value['min'])} to {_text(value['max'])} {value['unit']}".rstrip()
    if isinstance(value, dict):
        value = [f"{name} {_text(part)}" for name, part in value.items()]
    if isinstance(value, list):
        more = f", and {len(value) - 60} more" * (len(value) > 60)
        return ", ".join(map(_text, value[:60])) + more or "none"
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.7g}" if isinstance(value, float) else str(value)
