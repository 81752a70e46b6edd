"""The end of learning during MD: running the final model afresh, to test it and to calibrate it.

The frames of a learning run come from many models, and from wherever those stopped. Only runs of
the final model are like the runs that the user will make.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import Limits, Objection, measured, model_of, objection
from ase_uq.guard.observer import GROSS, CellLimits, Observer
from ase_uq.learning.md.integrators import has_blown_up
from ase_uq.learning.md.reservoir import Reservoir

RUNS, EVERY = 3, 5
"""The fewest runs, and the steps between two looks at the bars."""
APART = 20
"""Trusted looks that end one excursion beyond the guard."""


class _EndOfRun(Exception):
    """The run has blown up, or has found as many offenders as can be labelled."""


@dataclass(frozen=True)
class _GrossGuard:
    """Stops a run only where the model fails grossly."""

    guard: Guard

    @property
    def given_limits(self) -> Limits:
        return {}

    def limits(self, calculator: UncertainCalculator) -> Limits:
        return {name: GROSS * limit for name, limit in self.guard.limits(calculator).items()}

    def cell_limits(self, calculator: UncertainCalculator) -> Limits:
        return {}

    def objection(self, atoms: Atoms) -> Objection | None:
        return objection(atoms, self.limits(model_of(atoms)))


@dataclass
class FreshRuns:
    """Runs go on where the guard objects, and end only where the model fails grossly."""

    guard: Guard
    make: Callable[[Atoms], Any]
    """Attaches the model to a copy of a start, and returns its dynamics."""
    starts: Sequence[Atoms]
    steps: int
    size: int
    """How many frames to draw."""
    rng: np.random.Generator
    offenders: list[Atoms] = field(default_factory=list)
    """The worst frame of each excursion beyond the guard."""
    broke_off: bool = False
    """Whether any run ended early."""
    _drawn: list[list[Atoms]] = field(default_factory=list)

    @property
    def sample(self) -> list[Atoms]:
        """Random frames, from each run in turn. Their ``info["run"]`` tells the runs apart."""
        turns = zip_longest(*self._drawn)
        return [atoms for turn in turns for atoms in turn if atoms is not None][: self.size]

    def run(self, count: int, most_offenders: float = np.inf) -> None:
        """Go on until there are so many runs, or until they have found ``most_offenders``."""
        while len(self._drawn) < count and len(self.offenders) < most_offenders:
            atoms = self.starts[len(self._drawn) % len(self.starts)].copy()
            atoms.info["run"] = len(self._drawn)
            drawn = Reservoir[Atoms](self.size, self.rng)
            dynamics = self.make(atoms)
            with suppress(_EndOfRun):
                self._follow(atoms, dynamics, drawn, most_offenders)
            self.broke_off |= dynamics.nsteps < self.steps
            self._drawn.append(drawn.items)

    def _follow(
        self, atoms: Atoms, dynamics: Any, drawn: Reservoir[Atoms], most_offenders: float
    ) -> None:
        calculator = model_of(atoms)
        cell = CellLimits(self.guard, dynamics, atoms)
        calm_looks = APART
        peak = 0.0

        def note_objection() -> None:
            nonlocal calm_looks, peak
            if has_blown_up(atoms, dynamics):
                raise _EndOfRun
            calm_looks += 1
            limits = {**self.guard.limits(calculator), **cell.now()}
            if not objection(atoms, limits):
                return
            bars = calculator.results_of(atoms).bars
            excess = max(measured(bars, name).max() / (limits[name] + 1e-12) for name in limits)
            if calm_looks > APART:
                if len(self.offenders) == most_offenders:
                    raise _EndOfRun
                self.offenders.append(atoms.copy())
                peak = excess
            elif excess > peak:
                self.offenders[-1] = atoms.copy()
                peak = excess
            calm_looks = 0

        def look(step: int) -> None:
            if step:
                note_objection()
                drawn.offer(atoms.copy)

        every = int(np.clip(self.steps // self.size, 1, EVERY))
        gross = _GrossGuard(self.guard)
        observer = Observer(dynamics, gross, look, going_on=True, trust_start=True, every=every)
        if observer.run(self.steps).stopped and not observer.broken:
            note_objection()
