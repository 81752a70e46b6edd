"""Recognising the trajectory files that a guarded run has written.

Such a file holds only predictions and can be made again, so `Guard.run` may overwrite or extend it.
Any other file may hold the user's labels, and is refused.
"""

from __future__ import annotations

import csv
import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.formats import stream_frames
from ase_uq.data.keys import label_keys
from ase_uq.data.labels import attached_results, is_prediction
from ase_uq.data.writing import before_torn_frame
from ase_uq.errors import InputError

MODEL_ID = "model_id"
"""The key of ``info`` by which a frame says which model made it."""


def model_id(calculator: UncertainCalculator) -> str:
    """Return a short name for the model's weights, such as ``#3fa9c01b77de``."""
    return "#" + calculator.potential.fingerprint[:12]


def check_is_trajectory(path: Path) -> None:
    """Raise `InputError` unless a guard wrote every frame, and none has been labelled since."""
    with suppress(InputError, UnicodeError, csv.Error):
        is_guarded = _guarded_csv_rows(path) if path.suffix == ".csv" else _guarded_frames(path)
        if set(is_guarded) == {True}:
            return
    raise InputError(
        f"{path} exists, and is not the trajectory of a guarded run; choose another name"
    )


def ends_at_start(path: Path, start: Atoms) -> bool:
    """Tell whether the file ends with step 0 of a run from these atoms, as after an early kill."""
    if path.suffix == ".csv" or not path.stat().st_size:
        return False
    last = deque(stream_frames(path), maxlen=1)[0]
    if last.info.get("step") != 0 or len(last) != len(start):
        return False
    return np.allclose(last.positions, start.positions, rtol=0, atol=1e-7)


def _guarded_frames(path: Path) -> Iterator[bool]:
    """Tell for each complete frame whether a guard wrote it. A kill may have torn the last one."""
    intact_part = before_torn_frame(path) if path.suffix.endswith("xyz") else None
    frame_count = intact_part.frames if intact_part else None
    return map(_is_guarded, islice(stream_frames(path), frame_count))


def _is_guarded(atoms: Atoms) -> bool:
    """Tell whether a frame has the guard's mark and a predicted energy, and no label."""
    energy = attached_results(atoms).get("energy")
    # The frame that stopped a run may have an energy that is not finite.
    broken = energy is not None and not math.isfinite(energy)
    predicted = broken or is_prediction(atoms, energy)
    return "trusted" in atoms.info and predicted and not label_keys(atoms)


def _guarded_csv_rows(path: Path) -> Iterator[bool]:
    """Tell for each complete row of a table whether a guard wrote it."""
    with path.open(encoding="utf-8", newline="") as stream:
        for row in csv.DictReader(line for line in stream if line.endswith("\n")):
            yield "trusted" in row and row.get("energy", "") == row.get("predicted_energy")
