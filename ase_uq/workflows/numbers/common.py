"""The arguments, bars and files that `phonons`, `diffusion` and the other numbers share."""

from __future__ import annotations

import csv
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from matplotlib.axes import Axes

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import check_structure
from ase_uq.errors import InputError
from ase_uq.guard.guard import Guard
from ase_uq.learning.searching.relaxation import Relaxation
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.inquiry import Inquiry
from ase_uq.learning.work import Start, Work
from ase_uq.observables.differences import why_no_variants
from ase_uq.observables.propagation import spread_of
from ase_uq.observables.spread import Spread, Value
from ase_uq.reference.labelling import Labelling
from ase_uq.storage.files import PathLike, check_folder, replacing
from ase_uq.uncertainty.estimate import Estimate
from ase_uq.workflows.numbers.stages import Stopped

DEFAULT_MAX_LABELS = 200
"""The default budget of jobs."""
MEMBERS = 16
"""How many variants of a model give its bar. Each repeats the whole calculation."""
MOST_STEPS = 1000
"""The most steps of a relaxation on the model."""
ASK_FOR_AN_ORACLE = "An oracle (--oracle) gives the reference's value"


def checked_structure(calc: UncertainCalculator, atoms: Atoms) -> Atoms:
    """Check the first two arguments of a workflow, and return a copy without results or momenta."""
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"calc must be an UncertainCalculator, not {type(calc).__name__}")
    if not isinstance(atoms, Atoms):
        raise InputError(f"the structure must be Atoms, not {type(atoms).__name__}")
    check_structure(atoms)
    copy = without_labels(atoms)
    copy.arrays.pop("momenta", None)
    return copy


def inquiry_for(
    task: str,
    oracle: Any,
    max_labels: int | None,
    max_atoms: int | None,
    directory: PathLike | None,
    executor: Executor | None,
    time_limit: float | None,
) -> Inquiry | None:
    """Return the source of labels. Without an oracle, refuse the arguments that need one."""
    if oracle is not None:
        labelling = Labelling(oracle, executor, time_limit, max_atoms)
        budget = DEFAULT_MAX_LABELS if max_labels is None else max_labels
        return Inquiry(task, labelling, directory, budget)
    refuse_without_oracle(
        max_labels=max_labels,
        max_atoms=max_atoms,
        directory=directory,
        executor=executor,
        time_limit=time_limit,
    )
    return None


def refuse_without_oracle(**arguments: Any) -> None:
    """Refuse any of these arguments that was given, since only an oracle would use it."""
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name} needs an oracle")


def relaxed_by_reference(
    calc: UncertainCalculator | None, atoms: Atoms, inquiry: Inquiry, fmax: float, cell: bool
) -> tuple[Atoms, int]:
    """Return the reference's minimum near a structure, and the labels that the search took.

    A folder that already has a model, from an earlier search, keeps that one.
    """
    has_model = bool(inquiry.folder.section("learner"))
    work = Work(inquiry.folder, Start(None if has_model else calc))
    found = work.search(inquiry.max_labels - inquiry.labels, Relaxation, atoms, fmax, cell)
    if not found.converged:
        raise InputError(f"the relaxation has not converged: {found.reason}")
    inquiry.max_labels -= found.labels
    return without_labels(found.atoms), found.labels


def relaxed_by_model(calc: UncertainCalculator, atoms: Atoms, fmax: float, cell: bool) -> Atoms:
    """Return the model's minimum near a structure, unless the guard stops the way there."""
    relaxed = atoms.copy()
    relaxed.calc = UncertainCalculator.of(calc.model)
    optimiser = BFGS(FrechetCellFilter(relaxed) if cell else relaxed, logfile=None)
    outcome = Guard().run(optimiser, MOST_STEPS, fmax=fmax)
    if not outcome.converged:
        raise InputError(f"the model cannot relax this: {outcome.cause}. {ASK_FOR_AN_ORACLE}")
    return relaxed.copy()


def by_the_model(
    calc: UncertainCalculator,
    function: Callable[[Any], Value],
    guarded: Atoms,
    seed: int,
    kind: str | None = None,
) -> Spread[Value]:
    """Run a function of a calculator on the model, with a bar if the model can give one.

    It cannot without variants, or if the guard objects to the ``guarded`` structure. ``kind`` goes
    to `spread_of`.
    """
    calc.model.require_calibration()
    atoms = guarded.copy()
    atoms.calc = UncertainCalculator.of(calc.model)
    objection = Guard().objection(atoms)
    cause = objection.cause if objection else why_no_variants(calc.model)
    if not cause:
        return spread_of(calc, function, MEMBERS, seed, kind)
    return Spread(function(atoms.calc), (), np.inf, unknown_model_error(cause), calc.settings.alpha)


def unknown_model_error(cause: str) -> str:
    """Say why the model's part of a bar is unknown, and what to do about it."""
    return f"the model's error is unknown, since {cause}. {ASK_FOR_AN_ORACLE}"


def stated_alpha(calc: UncertainCalculator) -> float | None:
    """Return the α of a sampled result, or None if its coverage was not measured for this model."""
    return None if calc.calibration.posterior is None else calc.settings.alpha


def unknown(stop: Stopped, alpha: float, unit: str, has_oracle: bool) -> Estimate:
    """Return the value of a run that cannot support one."""
    advice = f". {ASK_FOR_AN_ORACLE}" if stop.is_of_model and not has_oracle else ""
    return Estimate(np.nan, np.inf, stop.cause + advice, alpha, unit)


def model_reason(bar: float, basis: str) -> str:
    """Say what the model's part of a bar rests on, given the basis of its bar on the energies."""
    if np.isinf(bar):
        return unknown_model_error(basis)
    return (
        "the model's part of the bar is an estimate from its own error bars, and no DFT checked it"
    )


def learned_rows(labels: int, directory: Path) -> dict[str, str]:
    """Return the lines of a summary that say where the labels and the trained model are."""
    folder = RunFolder(directory)
    model = folder.model_path(len(folder.records))
    return {"labels": f"{labels}, in {directory}", "model": str(model)}


def what_would_narrow(model_error: float, sampling_error: float, has_labels: bool) -> str:
    """Say how to narrow a bar with these two parts."""
    if model_error <= sampling_error:
        return "more steps would narrow the bar most"
    remedy = "more labels (--max-labels)" if has_labels else "an oracle (--oracle)"
    return f"the model's error is most of the bar, so {remedy} would narrow it"


def check_output_folder(folder: Path, force: bool) -> None:
    """Refuse a folder for results that holds files already, unless they may be replaced."""
    check_folder(folder)
    if folder.is_file():
        raise InputError(f"cannot write into {folder}: it is a file")
    if folder.is_dir() and any(folder.iterdir()) and not force:
        raise InputError(
            f"{folder} holds files; choose another name, or pass --force. That replaces only the "
            "picture and the tables, and keeps any labels and trajectories"
        )


def write_csv(path: Path, columns: Mapping[str, Any]) -> None:
    """Write columns of numbers of one length, under their names."""
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(columns)
        for row in zip(*columns.values(), strict=True):
            writer.writerow(f"{value:.10g}" for value in row)


def line_with_band(panel: Axes, x: np.ndarray, values: np.ndarray, bars: np.ndarray) -> None:
    """Draw a curve, with a band where its bar is finite."""
    bars = np.where(np.isfinite(bars), bars, np.nan)
    panel.fill_between(x, values - bars, values + bars, color="tab:blue", alpha=0.3, lw=0)
    panel.plot(x, values, color="tab:blue", lw=1)


def title_of_bars(estimate: Estimate) -> str:
    """Return the title that says what the bands of a picture are."""
    if not np.isfinite(estimate.uncertainty).all():
        return "The error is unknown"
    if estimate.alpha is None:
        return "The bands are error bars whose coverage is not measured"
    return f"The bands are {1 - estimate.alpha:.0%} error bars"


def table(rows: Mapping[str, Any], notes: list[str]) -> str:
    """Return named values as aligned lines, followed by the notes as sentences."""
    width = max(map(len, rows))
    lines = [f"{name:<{width}}  {value}" for name, value in rows.items()]
    return "\n".join([*lines, *(f"{note[0].upper()}{note[1:]}." for note in notes)])
