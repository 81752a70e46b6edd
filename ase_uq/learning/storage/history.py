"""The history of a run: a table with one row for each round, and a plot of its learning curve.

They are written to ``history.csv`` and ``learning-curve.png`` in the run folder. Both are made from
the rounds' records, for the user to read; a resumed run does not depend on them.
"""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ase_uq.learning.storage.records import MDPlan, Record
from ase_uq.storage.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMNS = (
    "round",
    "task",
    "labels",
    "failed",
    "training",
    "calibration",
    "flagged",
    "batch_energy_mae",
    "batch_force_mae",
    "calibration_energy_mae",
    "calibration_force_error",
    "step",
    "alpha",
    "audit_coverage",
    "stage",
    "reason",
)
"""The table's columns. ``records.py`` describes them; "reason" joins a plan's ``reasons``."""
TEXT_COLUMNS = ("task", "stage", "reason")
"""The columns that hold no numbers."""


class _Panel(NamedTuple):
    """One panel of the learning curve."""

    axis_label: str
    columns: dict[str, str]
    """The column of the table that each line shows, by the line's entry in the legend."""
    shows_errors: bool
    """Errors are converted from eV to meV, and get a logarithmic axis."""


BATCH_LEGEND = "each new batch, before training on it"
CALIBRATION_LEGEND = "calibration set, after training"
PANELS = (
    _Panel(
        "energy MAE (meV)",
        {BATCH_LEGEND: "batch_energy_mae", CALIBRATION_LEGEND: "calibration_energy_mae"},
        shows_errors=True,
    ),
    _Panel(
        "force error (meV/Å)",
        {
            f"{BATCH_LEGEND} (MAE)": "batch_force_mae",
            f"{CALIBRATION_LEGEND} (mean length)": "calibration_force_error",
        },
        shows_errors=True,
    ),
    _Panel("MD steps done", {"": "step"}, shows_errors=False),
)
"""The panels from top to bottom. One that has no data is left out."""
MEV_PER_EV = 1e3
MANY_ROUNDS = 30
"""From this many rounds on, the errors of the batches are drawn as points without a line."""
WIDE_AXIS_RATIO = 300
"""A logarithmic axis that spans this factor or more has ticks only at the powers of ten."""


def row_of(record: Record) -> dict[str, Any]:
    """Return the columns of a round; what does not apply to it is None."""
    reasons = record.plan.reasons if isinstance(record.plan, MDPlan) else []
    content = record.todict() | {"reason": "; ".join(reasons) or None}
    return {column: content.get(column) for column in COLUMNS}


def write_table(records: Sequence[Record], path: Path) -> None:
    """Write the table as a CSV file, in the place of any earlier one."""
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, COLUMNS)
        writer.writeheader()
        writer.writerows(map(row_of, records))


def draw_learning_curve(records: Sequence[Record], path: Path) -> None:
    """Plot the errors, and the progress of MD, against the number of labels."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows = [row_of(record) for record in records]
    table = {
        column: np.array([row[column] for row in rows], dtype=float)
        for column in COLUMNS
        if column not in TEXT_COLUMNS
    }
    panels = [panel for panel in PANELS if _has_data(panel, table)]
    panel_count = max(len(panels), 1)
    figure = Figure(figsize=(6.5, 0.6 + 2.3 * panel_count), layout="constrained")
    all_axes = figure.subplots(panel_count, sharex=True, squeeze=False)[:, 0]
    for panel, axes in zip(panels, all_axes, strict=False):
        _draw_panel(axes, panel, table)
    all_axes[-1].set_xlabel("labels bought")
    all_axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)


def _has_data(panel: _Panel, table: dict[str, np.ndarray]) -> bool:
    return any((table[column] > 0).any() for column in panel.columns.values())


def _draw_panel(axes: Axes, panel: _Panel, table: dict[str, np.ndarray]) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    factor = MEV_PER_EV if panel.shows_errors else 1
    has_many_rounds = len(table["round"]) >= MANY_ROUNDS
    for legend, column in panel.columns.items():
        known = table[column] > 0
        style = "." if has_many_rounds and "batch" in column else ".-"
        axes.plot(table["labels"][known], factor * table[column][known], style, label=legend, ms=5)
    axes.set_ylabel(panel.axis_label)
    if panel.shows_errors:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        ticks_per_decade = (1, 2, 5) if high < WIDE_AXIS_RATIO * low else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=ticks_per_decade))
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.legend(frameon=False, fontsize=8, loc="best")
