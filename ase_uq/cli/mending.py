"""What ``md`` and ``lammps`` do at a stop: learn with an oracle, or write out what to label."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import labelling, models, options
from ase_uq.errors import InputError
from ase_uq.learning.sizes import BUDGET, check_max_atoms, check_sizes
from ase_uq.storage.files import free_name, numbered

if TYPE_CHECKING:
    from ase import Atoms

    from ase_uq import Guard, UncertainCalculator
    from ase_uq.dynamics import Thermostat
    from ase_uq.learning.md.unbroken import Mender

MAX_ATOMS = 200
"""What DFT can afford, unless the user says otherwise."""
OF_LEARNING = ("max_labels", "max_steps", "directory", "training", "calibration")


def add_arguments(parser: argparse.ArgumentParser, directory: str) -> None:
    group = labelling.add_arguments(parser, "a stop writes out what to label", str(MAX_ATOMS))
    files: dict[str, Any] = {"nargs": "+", "type": Path, "metavar": "PATH"}
    group.add_argument("--max-labels", type=options.count, help=f"the budget of jobs ({BUDGET})")
    group.add_argument("--max-steps", type=options.count, help="budget of each retraining")
    group.add_argument("--directory", type=Path, help=f"keeps labels and models ({directory})")
    group.add_argument("--training", **files, help="the model's own data, so that it keeps them")
    group.add_argument("--calibration", **files, help="labelled structures that it never saw")


def inputs(arguments: argparse.Namespace) -> list[Path]:
    """Check the arguments, and return the files that they name."""
    check_max_atoms(arguments.max_atoms)
    check_sizes(max_labels=arguments.max_labels, max_steps=arguments.max_steps)
    for name in () if arguments.oracle else OF_LEARNING:
        if getattr(arguments, name):
            raise InputError(f"--{name.replace('_', '-')} needs an --oracle")
    oracle = [Path(arguments.oracle)] if arguments.oracle else []
    return [*oracle, *(arguments.training or ()), *(arguments.calibration or ())]


@contextmanager
def mender(
    arguments: argparse.Namespace, calculator: UncertainCalculator, guard: Guard, directory: Path
) -> Iterator[Mender]:
    from ase_uq.learning.md.unbroken import Mender

    data = {
        name: (paths := getattr(arguments, name)) and options.read_labelled(paths, arguments)
        for name in ("training", "calibration")
    }
    begun = (directory / "run.json").exists()
    with labelling.executor(arguments) as executor:
        yield Mender(
            calculator,
            guard,
            arguments.max_labels or BUDGET,
            **data,
            oracle=models.named_calculator(arguments.oracle),
            directory=directory,
            executor=executor,
            fit_options=arguments.max_steps and {"max_steps": arguments.max_steps},
            time_limit=arguments.time_limit,
            max_atoms=arguments.max_atoms or (None if begun else MAX_ATOMS),
            seed=getattr(arguments, "seed", None),
            callback=labelling.show_round,
        )


def run_md(
    arguments: argparse.Namespace,
    calculator: UncertainCalculator,
    thermostat: Thermostat,
    guard: Guard,
    start: Atoms,
    last: Atoms | None,
    show: Callable[[int], None],
) -> tuple[dict[str, Any], str]:
    """Run from the ``start``, or on from the output's ``last`` frame. Return what to report."""
    from ase_uq.learning.md.tracks import OneTrajectory

    output = arguments.output
    track = OneTrajectory(output, arguments.interval, arguments.steps, guard, last, show)
    with mender(arguments, calculator, guard, _folder(arguments)) as own:
        if own.history and not arguments.resume:
            raise InputError(f"{own.directory} holds a run; pass --resume, or another --directory")
        if not arguments.resume:
            output.unlink(missing_ok=True)  # else a kill would leave an older run to resume from
        mended = own.run_md(thermostat, start, track)
    more = "" if mended.finished else "\n--resume goes on, with a larger --max-labels if need be."
    return mended.todict(), f"{mended}{more}"


def write_cells(
    arguments: argparse.Namespace, calculator: UncertainCalculator, atoms: Atoms, stem: Path
) -> tuple[list[Path], str]:
    """Write what to label of the structure that stopped a run. Return the files and a note."""
    from ase_uq.data.keys import without_labels
    from ase_uq.learning.places import cells_at_worst
    from ase_uq.learning.pool.manual import check_format, write_structure

    try:
        check_format(arguments.format)
        cells = cells_at_worst(calculator, without_labels(atoms), arguments.max_atoms or MAX_ATOMS)
        (folder := free_name(f"{stem}-to-label")).mkdir()
        files = [folder / f"cell-{index + 1}.{arguments.format}" for index in range(len(cells))]
        for path, cell in zip(files, cells, strict=True):
            write_structure(path, cell, arguments.format, arguments.write_options or {})
    except InputError as error:
        return [], f"Nothing was written to label, since {error}."
    what = "it" if len(cells[0]) == len(atoms) else "small cells around its worst atoms"
    return files, f"{folder} holds {what}, to label and to add to the training data."


def _folder(arguments: argparse.Namespace) -> Path:
    """A new run leaves the labels of an earlier one alone, and a resume takes the latest."""
    name = f"{arguments.output.with_suffix('')}-labels"
    if arguments.directory:
        return arguments.directory
    earlier = list(takewhile(Path.exists, numbered(name)))
    return earlier[-1] if earlier and arguments.resume else free_name(name)
