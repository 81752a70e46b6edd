"""One stretch of guarded dynamics between two retrainings."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.labels import with_results
from ase_uq.errors import GeometryError
from ase_uq.guard.guard import Guard
from ase_uq.guard.observer import Observer
from ase_uq.learning.sampling.integrators import blow_up, has_blown_up, state_reader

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
        rng: np.random.Generator,
    ) -> None:
        self._guard, self._atoms, self._dynamics = guard, atoms, dynamics
        self._audits, self._rng, self._start = audits, rng, dynamics.nsteps
        self.trusted, self.step = atoms.copy(), dynamics.nsteps
        """The last trusted frame, and its step."""
        self.offender: Atoms | None = None
        self.sample: Atoms | None = None
        """One of the trusted frames, each as likely as any other."""
        self.audited: list[Atoms] = []
        """These carry their predictions, and their bars in ``info`` (-1 on atoms not judged)."""
        self.converged, self.reason = False, ""
        self.moved = True
        """False if the start itself was not trusted."""
        self._read_state = state_reader(dynamics)
        self.state = self._read_state()
        """That of the thermostat and the barostat at the last trusted frame."""

    def run(
        self, steps: int, write: Callable[[Atoms], None], interval: int, trust_start: bool
    ) -> None:
        """Take up to ``steps`` steps, and write every ``interval``-th frame that is trusted."""
        collect = partial(self._collect, write, interval)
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
        self.converged, self.reason = outcome.converged, outcome.cause
        self.moved = outcome.step > self._start

    def scout(self) -> list[Atoms]:
        """After a stop, return up to two frames from further along the path, the farther first.

        These steps are not trusted and do not count. They end early where forces grow wild.
        """
        dynamics, frames = self._dynamics, list[Atoms]()
        dynamics.observers.clear()
        wild = WILD_FORCE + abs(self._atoms.get_forces()).max()
        with suppress(GeometryError):
            while len(frames) < SCOUT_STEPS and abs(self._atoms.get_forces()).max() < wild:
                if has_blown_up(self._atoms, dynamics):
                    break
                frames.append(self._atoms.copy())
                dynamics.run(steps=1)
        return [frames[-1], frames[len(frames) // 2]] if len(frames) > 3 else []

    def _collect(self, write: Callable[[Atoms], None], interval: int, step: int) -> None:
        atoms = self._atoms
        if step == self._start:
            return
        if has_blown_up(atoms, self._dynamics):
            raise blow_up(self._dynamics)
        self.trusted, self.step, self.state = atoms.copy(), step, self._read_state()
        if self._rng.random() * (step - self._start) < 1:
            self.sample = self.trusted
        if step in self._audits:
            bars, frame = atoms.calc.results_of(atoms).bars, with_results(atoms, atoms.calc.results)
            frame.info["audit_uncertainty"] = bars.uncertainty.item()
            if bars.has_forces:
                frame.info["audit_force_uncertainty"] = np.where(
                    bars.signals.judged, bars.force_uncertainty, -1
                )
            self.audited.append(frame)
        if step % interval == 0:
            frame = atoms.calc.snapshot(atoms)
            frame.info["step"] = step
            write(frame)
