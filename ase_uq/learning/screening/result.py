"""`Screening`: what was selected, as a table and as a picture."""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.storage.files import replacing

SHOWN, MOST_POINTS = 20, 5000
"""The rows that are printed, and the unlabelled candidates that are drawn."""


@dataclass(frozen=True)
class Screening:
    """What a screening found."""

    selected: list[int]
    """Indices among the candidates, the lowest first."""
    labels: int
    """The reference's calls."""
    basis: str
    """Whether it is a promise or an estimate, and of what."""
    directory: Path
    """It holds the labels, ``screening.csv`` with all candidates, and ``screening.png``."""
    table: list[dict[str, Any]] = field(repr=False)
    """For each selected one: its value by the model, by its label if it has one, and expected."""
    waiting: list[Atoms] = field(default_factory=list, repr=False)
    """Structures that were written out and have no result yet, each with ``info["file"]``."""
    structures: list[Atoms] = field(default_factory=list, repr=False)
    """Copies of the selected ones, without labels. Each has its index as ``info["candidate"]``."""

    def __str__(self) -> str:
        if self.waiting:
            return self.basis
        lines = [f"{len(self.selected)} selected, with {self.labels} labels ({self.basis})."]
        lines += [f"{'index':>7} {'formula':<18} {'model':>12} {'expected':>12}"] * bool(self.table)
        for row in self.table[:SHOWN]:
            lines.append(
                f"{row['index']:>7} {row['formula']:<18} {row['model']:>12.4f} "
                f"{row['expected']:>12.4f}" + "  labelled" * (row["reference"] is not None)
            )
        more = f"and {len(self.table) - SHOWN} more. " * (len(self.table) > SHOWN)
        return "\n".join([*lines, f"{more}See screening.csv and screening.png in {self.directory}"])


def rows_of(
    frames: Sequence[Atoms],
    places: Sequence[int],
    predicted: np.ndarray,
    expected: np.ndarray,
    truths: Mapping[int, float],
) -> list[dict[str, Any]]:
    """Return the table of all candidates. ``places`` are their indices in the user's source."""
    both = zip(frames, predicted.tolist(), expected.tolist(), strict=True)
    return [
        {"index": places[index], "formula": atoms.get_chemical_formula(), "model": own}
        | {"reference": truths.get(index), "expected": mean}
        for index, (atoms, own, mean) in enumerate(both)
    ]


def write(
    folder: Path, rows: list[dict[str, Any]], selected: Sequence[int], threshold: float | None
) -> None:
    """Write the table and the picture."""
    from matplotlib.figure import Figure

    picked = np.isin(np.arange(len(rows)), selected)
    with (
        replacing(folder / "screening.csv") as scratch,
        scratch.open("w", newline="", encoding="utf-8") as stream,
    ):
        writer = csv.DictWriter(stream, [*rows[0], "selected"])
        writer.writeheader()
        writer.writerows(row | {"selected": own} for row, own in zip(rows, picked, strict=True))
    points = np.array([(row["model"], row["expected"]) for row in rows])
    labelled = np.array([row["reference"] is not None for row in rows])
    figure = Figure(figsize=(6.5, 5), layout="constrained")
    panel = figure.subplots()
    for name, chosen, colour in (("left", ~picked, "grey"), ("selected", picked, "tab:blue")):
        if len(own := points[chosen & ~labelled]):
            own = own[:: 1 + len(own) // MOST_POINTS]
            panel.plot(*own.T, ".", color=colour, alpha=0.4, ms=4, label=f"{name}, as expected")
        if len(own := points[chosen & labelled]):
            panel.plot(*own.T, "o", color=colour, mec="black", ms=5, label=f"{name}, labelled")
    if threshold is not None:
        panel.axhline(threshold, color="tab:red", ls="--", lw=1, label="threshold")
    panel.set(xlabel="by the model", ylabel="by the reference")
    panel.ticklabel_format(useOffset=False)
    panel.legend(frameon=False)
    panel.spines[["top", "right"]].set_visible(False)
    with replacing(folder / "screening.png") as scratch:
        figure.savefig(scratch, dpi=110)
