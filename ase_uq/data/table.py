"""Frames as the rows of a CSV file, for spreadsheets. ``writing.py`` uses this for a .csv."""

from __future__ import annotations

import csv
import io
import shutil
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.storage.files import replacing

_PER_ATOM_COLUMNS = ("force_uncertainty", "novelty")
"""The per-atom arrays whose largest value gets a column. They are the error bar on the force, and
the distance from the training data."""


def summary_row(atoms: Atoms) -> dict[str, Any]:
    """Return a frame's formula, energy and largest bars, and the numbers and text in ``info``."""
    row: dict[str, Any] = {"formula": atoms.get_chemical_formula()}
    if atoms.calc and "energy" in atoms.calc.results:
        row["energy"] = atoms.calc.results["energy"]
    for name in _PER_ATOM_COLUMNS:
        if name in atoms.arrays:
            row[f"max_{name}"] = atoms.arrays[name].max()
    from_info = {}
    for key, value in atoms.info.items():
        if isinstance(value, str | Real | np.bool_):
            column = f"info_{key}" if key in row else key
            from_info[column] = value
    return row | from_info


class Table:
    """The columns of one CSV file. A key that first appears in a later frame adds a column."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns = list[str]()
        if path.exists():
            with path.open(encoding="utf-8", newline="") as stream:
                self._columns = next(csv.reader(stream), [])
        self._columns_in_heading = len(self._columns)

    def text(self, atoms: Atoms) -> str:
        """Return the line of this frame, after the heading if the file has none yet."""
        row = {_escape_formula(str(key)): value for key, value in summary_row(atoms).items()}
        self._columns += [key for key in row if key not in self._columns]
        heading = ""
        if not self._columns_in_heading:
            heading = _csv_line(self._columns)
            self._columns_in_heading = len(self._columns)
        return heading + _csv_line([_escape_formula(row.get(key)) for key in self._columns])

    def complete_heading(self) -> None:
        """Name the columns that were added after the first line was written."""
        if len(self._columns) > self._columns_in_heading:
            with (
                replacing(self._path) as scratch,
                self._path.open(encoding="utf-8", newline="") as old,
                scratch.open("w", encoding="utf-8", newline="") as new,
            ):
                next(csv.reader(old))
                new.write(_csv_line(self._columns))
                shutil.copyfileobj(old, new)


def _escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that begins like a formula, which a spreadsheet would run."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def _csv_line(cells: list[Any]) -> str:
    stream = io.StringIO()
    csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return stream.getvalue()
