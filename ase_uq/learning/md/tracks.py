"""The trajectory files that learning during MD writes its trusted frames to.

A `Track` is the destination. `WalkerFiles` keeps one file for each walker when the goal is a model,
and `UserTrajectory` extends the user's file when the goal is that trajectory.

A walker is one MD trajectory. It moves in segments, each of which ends in a round of learning that
records where the walker stands. A frame is trusted if the guard has not objected to it.
"""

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
from ase_uq.learning.md.log import Log
from ase_uq.learning.md.output import Output, move_to
from ase_uq.learning.md.settings import MDSettings
from ase_uq.learning.storage.records import Walker

OnStep = Callable[[Atoms, int], None]
"""Gets the moving atoms and their step, at the start of a segment and at each trusted step."""


class Track(Protocol):
    """The destination of the walkers' trusted frames."""

    guards_every_step: bool
    """Whether every step must be guarded, so that the trajectory has no gap."""

    def catch_up(self, walker: Walker, atoms: Atoms) -> Atoms:
        """Move a walker on to the last frame that is already written, and return its atoms."""

    def writing(self, index: int, walker: Walker) -> AbstractContextManager[OnStep]:
        """Open the file of walker ``index`` for one segment of MD, and give the step callback."""


@dataclass
class WalkerFiles:
    """One file ``walker-N.extxyz`` for each walker in the run folder.

    It gets every ``interval``-th frame. The frames of a killed round are cut off and made again.
    """

    folder: Path
    interval: int
    guards_every_step = False

    def catch_up(self, walker: Walker, atoms: Atoms) -> Atoms:
        """Return the atoms unchanged, since frames written after the last round are made again."""
        return atoms

    @contextmanager
    def writing(self, index: int, walker: Walker) -> Iterator[OnStep]:
        """Cut the file back to the walker's recorded length, and append a segment's frames."""
        path = self.folder / f"walker-{index}.extxyz"
        start = walker.step

        def on_step(atoms: Atoms, step: int) -> None:
            if step > start and step % self.interval == 0:
                write(_stamped_snapshot(atoms, step))

        if path.exists():
            os.truncate(path, walker.trajectory_bytes)
        with frame_writer(path, append=True) as write:
            yield on_step
        walker.trajectory_bytes = path.stat().st_size


@dataclass
class UserTrajectory:
    """The user's trajectory, in the form that a plain guarded run writes. It is only added to."""

    output: Output
    log: Log
    settings: MDSettings
    stated: Mapping[str, Any]
    """The entries that each frame gets in its ``info``, except those that are None."""
    progress: Callable[[int], Any]
    """It is called with the number of each step."""
    guards_every_step = True

    def catch_up(self, walker: Walker, atoms: Atoms) -> Atoms:
        """Move the walker to the file's last frame, if that is later than the last round."""
        last = self.output.last
        if last is not None and last.info["step"] > walker.step:
            walker.step = int(last.info["step"])
            walker.state = {}
            move_to(last, atoms)
        return atoms

    @contextmanager
    def writing(self, index: int, walker: Walker) -> Iterator[OnStep]:
        """Append the frames of a segment that are due and that the file does not have yet."""
        start = walker.step
        output = self.output
        guard = self.settings.make_guard()

        def on_step(atoms: Atoms, step: int) -> None:
            self.progress(step)
            is_due = step % self.settings.interval == 0 or step == self.settings.steps
            if not is_due or (output.last is not None and step <= output.last.info["step"]):
                return
            frame = _stamped_snapshot(atoms, step)
            frame.info |= {key: value for key, value in self.stated.items() if value is not None}
            # A start that has just been labelled passes unchecked.
            frame.info["trusted"] = step > start or not guard.objection(atoms)
            bars = model_of(atoms).results_of(atoms).bars
            frame.info[GUARD_ERROR] = float(force_errors(bars).max())
            self.log.add(atoms, step)
            write(frame)
            output.last = frame
            # This hidden file named the run folder for a resume. From now on, the frames name it.
            output.pending.unlink(missing_ok=True)

        with frame_writer(output.path, append=output.last is not None) as write:
            yield on_step


def _stamped_snapshot(atoms: Atoms, step: int) -> Atoms:
    """Return a copy of the atoms with their results, their step and the name of their model."""
    calculator = model_of(atoms)
    frame = calculator.snapshot(atoms)
    frame.info |= {"step": step, MODEL_ID: model_id(calculator)}
    return frame
