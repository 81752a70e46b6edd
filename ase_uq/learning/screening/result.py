"""The outcome of `screen`: the `Screening` that it returns, and the table and plot it writes."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.storage.files import replacing

MAX_PRINTED_ROWS = 20
"""Printing a `Screening` lists up to this many of the selected candidates."""
MAX_PLOTTED_POINTS = 5000
"""Each group of unlabelled candidates is thinned to at most this many points in the plot."""


@dataclass(frozen=True)
class Screening:
    """The candidates that a screening has selected, and what that choice rests on."""

    selected: list[int]
    """Indices among the candidates, the lowest first."""
    labels: int
    """The number of reference calls."""
    basis: str
    """Whether the selection is a promise (proved) or only an estimate, and of what."""
    directory: Path
    """It holds the labels, ``screening.csv`` with all candidates, and ``screening.png``."""
    table: list[dict[str, Any]] = field(repr=False)
    """One row for each selected candidate; see `table_rows`."""
    waiting: list[Atoms] = field(default_factory=list, repr=False)
    """Structures that were written out and have no result yet, each with ``info["file"]``."""
    structures: list[Atoms] = field(default_factory=list, repr=False)
    """Copies of the selected ones, without labels. Each has its index as ``info["candidate"]``."""

    def __str__(self) -> str:
        if self.waiting:
            return self.basis
        lines = [f"{len(self.selected)} selected, with {self.labels} labels ({self.basis})."]
        if self.table:
            lines.append(f"{'index':>7} {'formula':<18} {'model':>12} {'expected':>12}")
        lines += map(_printed_row, self.table[:MAX_PRINTED_ROWS])
        footer = f"See screening.csv and screening.png in {self.directory}"
        if len(self.table) > MAX_PRINTED_ROWS:
            footer = f"and {len(self.table) - MAX_PRINTED_ROWS} more. {footer}"
        return "\n".join([*lines, footer])


def table_rows(
    frames: Sequence[Atoms],
    source_indices: Sequence[int],
    predicted: np.ndarray,
    expected: np.ndarray,
    true_values: Mapping[int, float],
) -> list[dict[str, Any]]:
    """Return one row for each candidate.

    A row has the candidate's ``index`` in the user's source, its ``formula``, and three values of
    the quantity: by the ``model``, by the ``reference`` (None without a label), and as ``expected``
    of the reference after learning from all labels.
    """
    return [
        {
            "index": source_indices[index],
            "formula": atoms.get_chemical_formula(),
            "model": predicted[index].item(),
            "reference": true_values.get(index),
            "expected": expected[index].item(),
        }
        for index, atoms in enumerate(frames)
    ]


def write_report(
    folder: Path, rows: list[dict[str, Any]], selected: Sequence[int], threshold: float | None
) -> None:
    """Write ``screening.csv`` and ``screening.png``. ``selected`` are indices among the rows."""
    is_selected = np.isin(np.arange(len(rows)), selected)
    _write_table(folder / "screening.csv", rows, is_selected)
    _draw_parity_plot(folder / "screening.png", rows, is_selected, threshold)


def _printed_row(row: Mapping[str, Any]) -> str:
    line = f"{row['index']:>7} {row['formula']:<18} {row['model']:>12.4f} {row['expected']:>12.4f}"
    if row["reference"] is not None:
        line += "  labelled"
    return line


def _write_table(path: Path, rows: list[dict[str, Any]], is_selected: np.ndarray) -> None:
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, [*rows[0], "selected"])
        writer.writeheader()
        for row, selected in zip(rows, is_selected, strict=True):
            writer.writerow(row | {"selected": selected})


def _draw_parity_plot(
    path: Path, rows: list[dict[str, Any]], is_selected: np.ndarray, threshold: float | None
) -> None:
    """Plot the reference's value of each candidate, known or expected, against the model's."""
    from matplotlib.figure import Figure

    points = np.array([(row["model"], row["expected"]) for row in rows])
    has_label = np.array([row["reference"] is not None for row in rows])
    figure = Figure(figsize=(6.5, 5), layout="constrained")
    panel = figure.subplots()
    groups = [("left", ~is_selected, "grey"), ("selected", is_selected, "tab:blue")]
    for name, in_group, colour in groups:
        expected = points[in_group & ~has_label]
        if len(expected):
            thinned = expected[:: 1 + len(expected) // MAX_PLOTTED_POINTS]
            panel.plot(*thinned.T, ".", color=colour, alpha=0.4, ms=4, label=f"{name}, as expected")
        labelled = points[in_group & has_label]
        if len(labelled):
            panel.plot(*labelled.T, "o", color=colour, mec="black", ms=5, label=f"{name}, labelled")
    if threshold is not None:
        panel.axhline(threshold, color="tab:red", ls="--", lw=1, label="threshold")
    panel.set(xlabel="by the model", ylabel="by the reference")
    panel.ticklabel_format(useOffset=False)
    panel.legend(frameon=False)
    panel.spines[["top", "right"]].set_visible(False)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)
