"""The arguments that ``phonons``, ``diffusion`` and the other numbers share. This is no command."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import labelling, models, options

if TYPE_CHECKING:
    from ase import Atoms

    from ase_uq import UncertainCalculator
    from ase_uq.uncertainty.estimate import Estimate


def add_arguments(
    parser: argparse.ArgumentParser, structure: str, name: str, budget: int = 200
) -> None:
    """Add the model, the structure, the output and the oracle. ``name`` is the command's."""
    parser.add_argument("model", type=Path, help=models.MODEL_HELP)
    parser.add_argument("structure", type=Path, help=structure)
    options.add_output(parser, f"the folder for the picture and the tables (STRUCTURE-{name})")
    parser.add_argument("--alpha", type=float, help="share of errors outside the bars (0.1)")
    parser.add_argument("--seed", type=options.seed, default=0, help="for the bars (0)")
    options.add_elements(parser)
    group = labelling.add_arguments(parser, "the values are the model's", can_write=False)
    group.add_argument("--max-labels", type=options.count, help=f"the budget of jobs ({budget})")
    group.add_argument("--directory", type=Path, help=f"the run folder (ase-uq-{name})")
    models.add_arguments(parser)


def prepare(
    arguments: argparse.Namespace, name: str, always_has_folder: bool = False
) -> tuple[list[Atoms], Path]:
    """Refuse flags that would be ignored, and return the frames and the folder for results."""
    labelling.refuse_unused(arguments)
    if not arguments.oracle:
        options.refuse(arguments, ["--max-labels", "--max-atoms"], "needs an --oracle")
    if not (arguments.oracle or always_has_folder):
        options.refuse(arguments, ["--directory"], "needs an --oracle")

    from ase_uq.data.reading import read_structures
    from ase_uq.workflows.numbers.common import check_output_folder

    output = arguments.output or Path(f"{arguments.structure.stem}-{name}")
    check_output_folder(output, arguments.force)
    return read_structures(arguments.structure, arguments.elements), output


def load_model(arguments: argparse.Namespace) -> UncertainCalculator:
    """Open the model, with the ``--alpha`` that was given."""
    calculator = models.load_strictly(arguments.model, arguments)
    calculator.set(**options.bar_settings(arguments))
    return calculator


@contextmanager
def as_keywords(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the flags of `add_arguments` that the functions take as keyword arguments."""
    names = ("max_labels", "directory", "seed")
    with labelling.as_keywords(arguments) as keywords:
        yield keywords | {name: getattr(arguments, name) for name in names}


def as_json(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    """Return estimates in JSON's types."""
    import numpy as np

    return {
        name: {
            "value": np.asarray(estimate.value).tolist(),
            "uncertainty": np.asarray(estimate.uncertainty).tolist(),
            "unit": estimate.unit,
            "basis": estimate.basis,
        }
        for name, estimate in estimates.items()
    }
