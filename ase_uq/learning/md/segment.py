"""One segment of guarded MD, from a walker's last state to a stop or a set number of steps.

`Walkers` runs one segment for each walker in a round, and labels some of the frames collected here.

A walker is one MD trajectory of a learning run. A "stop" is where the guard objects to a frame.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.errors import GeometryError
from ase_uq.guard.guard import Guard
from ase_uq.guard.observer import Observer
from ase_uq.learning.md.integrators import blow_up_error, has_blown_up, state_reader
from ase_uq.learning.md.reservoir import Reservoir
from ase_uq.learning.md.tracks import OnStep
from ase_uq.learning.storage.choices import StoredChoices


@dataclass(frozen=True)
class ScoutChoices(StoredChoices):
    """How far MD goes on beyond a stop, to find more frames to label. All were set by hand."""

    most_steps: int = 60
    """The most steps that are taken beyond the stop."""
    wild_force: float = 8.0
    """eV/Å. Scouting ends where a force component exceeds the largest at the stop by this much."""
    fewest_frames: int = 4
    """A shorter path gives no frames, since they would lie right beside the stop."""


class Segment:
    """Runs guarded dynamics, and collects the frames that may be labelled.

    These are the frame that the guard objects to, those at the ``audit_steps``, and a random sample
    of ``sample_size`` trusted ones.
    """

    def __init__(
        self,
        guard: Guard,
        atoms: Atoms,
        dynamics: Any,
        audit_steps: Collection[int],
        sample_size: int,
        rng: np.random.Generator,
    ) -> None:
        self._guard = guard
        self._atoms = atoms
        self._dynamics = dynamics
        self._audit_steps = audit_steps
        self._first_step = dynamics.nsteps
        self._drawn = Reservoir[Atoms](sample_size, rng)
        self.trusted = atoms.copy()
        """The last trusted frame."""
        self.step = dynamics.nsteps
        """The step of that frame."""
        self.offender: Atoms | None = None
        """The frame that the guard objected to, if it stopped the segment."""
        self.samples = self._drawn.items
        """Some of the trusted frames, each as likely as any other."""
        self.audited: list[Atoms] = []
        """The trusted frames at the audit steps."""
        self.converged = False
        """Whether the dynamics are an optimiser that has converged."""
        self.reason = ""
        """Why the segment ended."""
        self.moved = True
        """False if the start itself was not trusted."""
        self._read_state = state_reader(dynamics)
        self.state = self._read_state()
        """The state of the thermostat and the barostat at the last trusted frame."""

    def run(self, steps: int, on_step: OnStep, trust_start: bool) -> None:
        """Take up to ``steps`` steps. With ``trust_start``, the first structure is not checked."""
        collect = partial(self._collect, on_step)
        observer = Observer(
            self._dynamics,
            self._guard,
            collect,
            trust_start=trust_start,
            continuing=True,
            strict=True,
        )
        outcome = observer.run(steps)
        if observer.broken:
            raise blow_up_error(self._dynamics, str(observer.broken)) from observer.broken
        if has_blown_up(self._atoms, self._dynamics):
            raise blow_up_error(self._dynamics)
        self.offender = self._atoms.copy() if outcome.stopped else None
        self.converged = outcome.converged
        self.reason = outcome.cause
        self.moved = outcome.step > self._first_step

    def scout(self, choices: ScoutChoices) -> list[Atoms]:
        """After a stop, return up to two frames from further along the path, the farther first.

        These steps are not trusted and do not count. They end early where forces grow wild.
        """
        dynamics = self._dynamics
        frames = list[Atoms]()
        dynamics.observers.clear()
        wild = choices.wild_force + abs(self._atoms.get_forces()).max()
        with suppress(GeometryError):
            while len(frames) < choices.most_steps and abs(self._atoms.get_forces()).max() < wild:
                if has_blown_up(self._atoms, dynamics):
                    break
                frames.append(self._atoms.copy())
                dynamics.run(steps=1)
        if len(frames) < choices.fewest_frames:
            return []
        return [frames[-1], frames[len(frames) // 2]]

    def _collect(self, on_step: OnStep, step: int) -> None:
        """Remember a step that the guard has trusted, and pass it on to ``on_step``."""
        atoms = self._atoms
        if step > self._first_step:
            if has_blown_up(atoms, self._dynamics):
                raise blow_up_error(self._dynamics)
            self.trusted = atoms.copy()
            self.step = step
            self.state = self._read_state()
            self._drawn.offer(lambda: self.trusted)
            if step in self._audit_steps:
                self.audited.append(self.trusted)
        on_step(atoms, step)
