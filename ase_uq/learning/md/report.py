"""The report of an MD run that learned on the fly: ``summary.json``, ``bars.csv`` and a plot.

`TrajectoryPolicy` writes them into the run folder at the end of the run.

A "stop" is a frame that the guard objected to. The "audit" compares random frames of the finished
run with the reference.
"""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ase_uq.learning.storage.records import MDRecord
from ase_uq.learning.summary import Summary
from ase_uq.storage.files import json_text, replacing

PLOT_FILE = "run.png"


class FrameBars(NamedTuple):
    """One row of ``bars.csv``: the force errors of a trusted frame's worst atom, in eV/Å."""

    step: int
    guard_force_error: float
    """The largest error to expect, which the guard compares with its tolerance."""
    force_uncertainty: float
    """The widest force bar."""
    model_id: str
    """The model that computed the frame."""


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
        "picture": str(folder / PLOT_FILE),
        "audit": summary.check.todict() if summary.check else None,
    }


def write_tables(folder: Path, content: dict[str, Any], bars: Sequence[FrameBars]) -> None:
    """Write ``content``, as `figures` returns it, and the frames' bars into the folder."""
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
    error_panel, label_panel = figure.subplots(2, sharex=True, height_ratios=(5, 2))
    _draw_errors(error_panel, summary, bars, records, audited_steps)
    if error_panel.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper left", frameon=False, ncols=2)
    labels_by_step = sorted((record.plan.step, record.labels or 0) for record in records)
    corners = [(0, 0), *labels_by_step, (summary.steps, summary.labels)]
    label_panel.step(*np.transpose(corners), where="post")
    label_panel.set(xlabel="step", ylabel="labels bought", ylim=(0, None))
    label_panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    for panel in (error_panel, label_panel):
        panel.spines[["top", "right"]].set_visible(False)
    with replacing(folder / PLOT_FILE) as scratch:
        figure.savefig(scratch, dpi=110)


def _draw_errors(
    panel: Any,
    summary: Summary,
    bars: Sequence[FrameBars],
    records: Sequence[MDRecord],
    audited_steps: Sequence[int],
) -> None:
    """Plot the expected and the true force errors against the step, with the tolerance."""
    if bars:
        steps, expected, widest, _ = zip(*bars, strict=True)
        panel.plot(steps, widest, color="0.8", lw=0.8, label="widest force bar of a frame")
        panel.plot(steps, expected, lw=1, label="largest error that the guard expects")
    stops = [(record.plan.step, error) for record in records for error in record.stop_errors]
    if stops:
        label = "true error at a stop, before learning"
        panel.plot(*np.transpose(stops), "x", color="tab:orange", label=label)
    check = summary.check
    if check and check.force_error is not None:
        panel.plot(audited_steps, check.largest, "o", color="black", label="true error, audited")
    if check and check.tolerance:
        panel.axhline(check.tolerance, color="tab:red", ls="--", lw=1, label="tolerance")
    panel.set(ylabel="force, worst atom (eV/Å)", yscale="log")
