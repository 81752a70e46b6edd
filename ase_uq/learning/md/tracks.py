"""Where the trusted frames of learning during MD are written."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ase import Atoms

from ase_uq.data.keys import GUARD_ERROR
from ase_uq.data.writing import frame_writer
from ase_uq.guard.limits import model_of
from ase_uq.guard.tolerance import force_errors
from ase_uq.guard.trajectories import MODEL_ID, model_id
from ase_uq.learning.md.output import Output, move_to
from ase_uq.learning.md.settings import MDSettings
from ase_uq.learning.storage.records import Walker

OnStep = Callable[[Atoms, int], None]
"""Gets the moving atoms and their step, at the start of a segment and at each trusted step."""


class Track(Protocol):
    whole: bool
    """Whether every step must be guarded, so that the trajectory has no gap."""

    def catch_up(self, walker: Walker, atoms: Atoms) -> Atoms:
        """Move a walker on to what is written already, and return its atoms."""

    def writing(self, index: int, walker: Walker) -> AbstractContextManager[OnStep]:
        """Open the file for one segment."""


@dataclass
class WalkerFiles:
    """``walker-N.extxyz`` in the run folder. A killed round is cut off and made again."""

    folder: Path
    interval: int
    whole = False

    def catch_up(self, walker: Walker, atoms: Atoms) -> Atoms:
        return atoms

    @contextmanager
    def writing(self, index: int, walker: Walker) -> Iterator[OnStep]:
        path = self.folder / f"walker-{index}.extxyz"
        start = walker.step

        def on_step(atoms: Atoms, step: int) -> None:
            if step > start and step % self.interval == 0:
                write(_frame(atoms, step))

        if path.exists():
            os.truncate(path, walker.trajectory_bytes)
        with frame_writer(path, append=True) as write:
            yield on_step
        walker.trajectory_bytes = path.stat().st_size


@dataclass
class OneTrajectory:
    """The user's own file, as a plain guarded run writes it. It is only ever added to."""

    output: Output
    settings: MDSettings
    stated: Mapping[str, Any]
    """What each frame says of the run in its ``info``, unless that is None."""
    progress: Callable[[int], Any]
    whole = True

    def catch_up(self, walker: Walker, atoms: Atoms) -> Atoms:
        last = self.output.last
        if last is not None and last.info["step"] > walker.step:
            walker.step = int(last.info["step"])
            walker.state = {}
            move_to(last, atoms)
        return atoms

    @contextmanager
    def writing(self, index: int, walker: Walker) -> Iterator[OnStep]:
        start = walker.step
        output = self.output
        guard = self.settings.make_guard()

        def on_step(atoms: Atoms, step: int) -> None:
            self.progress(step)
            is_due = step % self.settings.interval == 0 or step == self.settings.steps
            if not is_due or (output.last is not None and step <= output.last.info["step"]):
                return
            frame = _frame(atoms, step)
            frame.info |= {key: value for key, value in self.stated.items() if value is not None}
            # A start that has just been labelled passes unchecked.
            frame.info["trusted"] = step > start or not guard.objection(atoms)
            bars = model_of(atoms).results_of(atoms).bars
            frame.info[GUARD_ERROR] = float(force_errors(bars).max())
            write(frame)
            output.last = frame
            output.pending.unlink(missing_ok=True)

        with frame_writer(output.path, append=output.last is not None) as write:
            yield on_step


def _frame(atoms: Atoms, step: int) -> Atoms:
    frame = (calculator := model_of(atoms)).snapshot(atoms)
    frame.info |= {"step": step, MODEL_ID: model_id(calculator)}
    return frame
