"""The table and the picture of a run's rounds."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ase_uq.learning.storage.records import MDPlan, Record
from ase_uq.storage.files import replacing

COLUMNS = (
    *("round", "task", "labels", "failed", "training", "calibration", "flagged"),
    *("batch_energy_mae", "batch_force_mae", "calibration_energy_mae", "calibration_force_error"),
    *("step", "alpha", "audit_coverage", "stage", "reason"),
)


def row_of(record: Record) -> dict[str, Any]:
    """Return the columns of a round; what does not apply to it is None."""
    reasons = record.plan.reasons if isinstance(record.plan, MDPlan) else []
    content = record.todict() | {"reason": "; ".join(reasons) or None}
    return {column: content.get(column) for column in COLUMNS}


def write_table(records: Sequence[Record], path: Path) -> None:
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, COLUMNS)
        writer.writeheader()
        writer.writerows(map(row_of, records))


def draw_learning_curve(records: Sequence[Record], path: Path) -> None:
    """Draw the errors, and the progress of MD, against the number of labels."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    rounds = [row_of(record) for record in records]
    table = {name: np.array([row[name] for row in rounds], dtype=float) for name in COLUMNS[2:-2]}
    batch = "each new batch, before training on it"
    held_out = "calibration set, after training"
    panels = {
        "energy MAE (meV)": (1e3, {batch: "batch_energy_mae", held_out: "calibration_energy_mae"}),
        "force error (meV/Å)": (
            1e3,
            {
                f"{batch} (MAE)": "batch_force_mae",
                f"{held_out} (mean length)": "calibration_force_error",
            },
        ),
        "MD steps done": (1, {"": "step"}),
    }
    shown = [
        name
        for name, (_, lines) in panels.items()
        if any((table[c] > 0).any() for c in lines.values())
    ]
    figure = Figure(figsize=(6.5, 0.6 + 2.3 * max(len(shown), 1)), layout="constrained")
    axes = figure.subplots(max(len(shown), 1), sharex=True, squeeze=False)[:, 0]
    for name, panel in zip(shown, axes, strict=False):
        factor, lines = panels[name]
        for label, column in lines.items():
            known = table[column] > 0
            style = ".-" if len(records) < 30 or "batch" not in column else "."
            panel.plot(
                table["labels"][known], factor * table[column][known], style, label=label, ms=5
            )
        panel.set_ylabel(name)
        if factor > 1:
            panel.set_yscale("log")
            low, high = panel.get_ylim()
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
            panel.yaxis.set_major_formatter("{x:,.10g}")
            panel.yaxis.set_minor_formatter(NullFormatter())
            panel.legend(frameon=False, fontsize=8, loc="best")
    axes[-1].set_xlabel("labels bought")
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)
