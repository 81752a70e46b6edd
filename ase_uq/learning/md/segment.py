"""One stretch of guarded dynamics between two retrainings."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.errors import GeometryError
from ase_uq.guard.guard import Guard
from ase_uq.guard.observer import Observer
from ase_uq.learning.md.integrators import blow_up, has_blown_up, state_reader
from ase_uq.learning.md.reservoir import Reservoir
from ase_uq.learning.md.tracks import OnStep

SCOUT_STEPS = 60
WILD_FORCE = 8.0
"""eV/Å above the largest force component at the stop."""


class Segment:
    """Runs guarded dynamics, and collects frames to label."""

    def __init__(
        self,
        guard: Guard,
        atoms: Atoms,
        dynamics: Any,
        audits: Collection[int],
        samples: int,
        rng: np.random.Generator,
    ) -> None:
        self._guard = guard
        self._atoms = atoms
        self._dynamics = dynamics
        self._audits = audits
        self._start = dynamics.nsteps
        self._drawn = Reservoir[Atoms](samples, rng)
        self.trusted, self.step = atoms.copy(), dynamics.nsteps
        """The last trusted frame, and its step."""
        self.offender: Atoms | None = None
        self.samples = self._drawn.items
        """Some of the trusted frames, each as likely as any other."""
        self.audited: list[Atoms] = []
        self.converged = False
        self.reason = ""
        self.moved = True
        """False if the start itself was not trusted."""
        self._read_state = state_reader(dynamics)
        self.state = self._read_state()
        """That of the thermostat and the barostat at the last trusted frame."""

    def run(self, steps: int, on_step: OnStep, trust_start: bool) -> None:
        """Take up to ``steps`` steps."""
        collect = partial(self._collect, on_step)
        observer = Observer(
            self._dynamics,
            self._guard,
            collect,
            trust_start=trust_start,
            going_on=True,
            strict=True,
        )
        outcome = observer.run(steps)
        if error := observer.broken:
            raise blow_up(self._dynamics, str(error)) from error
        if has_blown_up(self._atoms, self._dynamics):
            raise blow_up(self._dynamics)
        self.offender = self._atoms.copy() if outcome.stopped else None
        self.converged = outcome.converged
        self.reason = outcome.cause
        self.moved = outcome.step > self._start

    def scout(self) -> list[Atoms]:
        """After a stop, return up to two frames from further along the path, the farther first.

        These steps are not trusted and do not count. They end early where forces grow wild.
        """
        dynamics = self._dynamics
        frames = list[Atoms]()
        dynamics.observers.clear()
        wild = WILD_FORCE + abs(self._atoms.get_forces()).max()
        with suppress(GeometryError):
            while len(frames) < SCOUT_STEPS and abs(self._atoms.get_forces()).max() < wild:
                if has_blown_up(self._atoms, dynamics):
                    break
                frames.append(self._atoms.copy())
                dynamics.run(steps=1)
        return [frames[-1], frames[len(frames) // 2]] if len(frames) > 3 else []

    def _collect(self, on_step: OnStep, step: int) -> None:
        atoms = self._atoms
        if step > self._start:
            if has_blown_up(atoms, self._dynamics):
                raise blow_up(self._dynamics)
            self.trusted, self.step, self.state = atoms.copy(), step, self._read_state()
            self._drawn.offer(lambda: self.trusted)
            if step in self._audits:
                self.audited.append(self.trusted)
        on_step(atoms, step)
