"""Frames as the rows of a CSV file, for spreadsheets."""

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

_LARGEST = ("force_uncertainty", "novelty")


def summary_row(atoms: Atoms) -> dict[str, Any]:
    """Return a frame's formula, energy and largest bars, and the numbers and text in ``info``."""
    row: dict[str, Any] = {"formula": atoms.get_chemical_formula()}
    if atoms.calc and "energy" in atoms.calc.results:
        row["energy"] = atoms.calc.results["energy"]
    row |= {f"max_{name}": atoms.arrays[name].max() for name in _LARGEST if name in atoms.arrays}
    plain = {k: v for k, v in atoms.info.items() if isinstance(v, str | Real | np.bool_)}
    return row | {f"info_{key}" if key in row else key: value for key, value in plain.items()}


class Table:
    """Turns frames into lines. A key that appears later adds a column on the right."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns = list[str]()
        if path.exists():
            with path.open(encoding="utf-8", newline="") as stream:
                self._columns = next(csv.reader(stream), [])
        self._headed = len(self._columns)

    def text(self, atoms: Atoms) -> str:
        row = {_inert(str(key)): value for key, value in summary_row(atoms).items()}
        self._columns += [key for key in row if key not in self._columns]
        heading = "" if self._headed else _line(self._columns)
        self._headed = self._headed or len(self._columns)
        return heading + _line([_inert(row.get(key)) for key in self._columns])

    def complete_heading(self) -> None:
        """Name the columns that were added after the first line was written."""
        if len(self._columns) > self._headed:
            with (
                replacing(self._path) as scratch,
                self._path.open(encoding="utf-8", newline="") as old,
                scratch.open("w", encoding="utf-8", newline="") as new,
            ):
                next(csv.reader(old))
                new.write(_line(self._columns))
                shutil.copyfileobj(old, new)


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def _line(cells: list[Any]) -> str:
    csv.writer(stream := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return stream.getvalue()
