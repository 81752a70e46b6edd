"""The files that sum up one unbroken trajectory: its figures, its bars and its picture."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ase_uq.learning.storage.records import MDRecord
from ase_uq.learning.summary import Summary
from ase_uq.storage.files import json_text, replacing

PICTURE = "run.png"


class FrameBars(NamedTuple):
    """Of one trusted frame. Both bars are in eV/Å, for its worst atom."""

    step: int
    guard_force_error: float
    """What the guard holds against its tolerance."""
    force_uncertainty: float
    model_id: str


def figures(summary: Summary, stopped: bool, folder: Path, model: Path) -> dict[str, Any]:
    """Return the content of ``summary.json``. A run that ``stopped`` did not reach its end."""
    return {
        "reason": summary.reason,
        "step": summary.steps,
        "labels": summary.labels,
        "failed": summary.failed,
        "stopped": stopped,
        "retrainings": summary.retrainings,
        "promise": summary.promise,
        "reference": summary.reference,
        "zero_changes": summary.zero_changes,
        "model": str(model),
        "picture": str(folder / PICTURE),
        "audit": summary.check.todict() if summary.check else None,
    }


def write_tables(folder: Path, content: dict[str, Any], bars: Sequence[FrameBars]) -> None:
    """Write the run's `figures`, and the bars of its frames."""
    with (
        replacing(folder / "bars.csv") as scratch,
        scratch.open("w", newline="", encoding="utf-8") as stream,
    ):
        csv.writer(stream).writerows([FrameBars._fields, *bars])
    with replacing(folder / "summary.json") as scratch:
        scratch.write_text(json_text(content), encoding="utf-8")


def draw(
    folder: Path,
    summary: Summary,
    bars: Sequence[FrameBars],
    records: Sequence[MDRecord],
    audited_steps: Sequence[int],
) -> None:
    """Draw the bars along the run, the true errors of its labels, and how many were bought."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(5, 2))
    if bars:
        steps, expected, widest, _ = zip(*bars, strict=True)
        top.plot(steps, widest, color="0.8", lw=0.8, label="widest force bar of a frame")
        top.plot(steps, expected, lw=1, label="largest error that the guard expects")
    stops = [(record.plan.step, error) for record in records for error in record.stop_errors]
    if stops:
        label = "true error at a stop, before learning"
        top.plot(*np.transpose(stops), "x", color="tab:orange", label=label)
    check = summary.check
    if check and check.force_error is not None:
        top.plot(audited_steps, check.largest, "o", color="black", label="true error, audited")
    if check and check.tolerance:
        top.axhline(check.tolerance, color="tab:red", ls="--", lw=1, label="tolerance")
    top.set(ylabel="force, worst atom (eV/Å)", yscale="log")
    if top.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper left", frameon=False, ncols=2)
    spent = sorted((record.plan.step, record.labels or 0) for record in records)
    bottom.step(*np.transpose([(0, 0), *spent, (summary.steps, summary.labels)]), where="post")
    bottom.set(xlabel="step", ylabel="labels bought", ylim=(0, None))
    bottom.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    for panel in (top, bottom):
        panel.spines[["top", "right"]].set_visible(False)
    with replacing(folder / PICTURE) as scratch:
        figure.savefig(scratch, dpi=110)
