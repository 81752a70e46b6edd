"""New MD runs of the final model from the user's starts, which test it and calibrate it.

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
from ase_uq.guard.limits import Limits, Objection, limited_values, model_of, objection
from ase_uq.guard.observer import GROSS_ERROR, CellLimits, Observer
from ase_uq.learning.md.integrators import has_blown_up
from ase_uq.learning.md.reservoir import Reservoir
from ase_uq.learning.storage.choices import StoredChoices


@dataclass(frozen=True)
class FreshRunChoices(StoredChoices):
    """How fresh runs are watched. Both were set by hand."""

    longest_check_interval: int = 5
    """The most steps between two checks of the bars. Short runs are checked more often."""
    checks_between_excursions: int = 20
    """This many trusted checks in a row end an excursion beyond the guard's limits."""


class _EndOfRun(Exception):
    """The run has blown up, or has found as many untrusted frames as can be labelled."""


@dataclass(frozen=True)
class _GrossGuard:
    """A guard with widened limits, which stops a run only where the model fails grossly."""

    guard: Guard

    @property
    def given_limits(self) -> Limits:
        """No limits, since all of the guard's are widened."""
        return {}

    def limits(self, calculator: UncertainCalculator) -> Limits:
        """Return the guard's limits, each widened by the same factor."""
        factor = GROSS_ERROR.times_the_limit
        return {name: factor * limit for name, limit in self.guard.limits(calculator).items()}

    def cell_limits(self, calculator: UncertainCalculator) -> Limits:
        """Return no limits, since a strain error does not end a fresh run."""
        return {}

    def objection(self, atoms: Atoms) -> Objection | None:
        """Return why a structure is beyond the widened limits, or None."""
        return objection(atoms, self.limits(model_of(atoms)))


@dataclass
class FreshRuns:
    """Makes runs of one model, and collects random frames and those that the guard objects to.

    The runs go on where the guard objects, and end early only where the model fails grossly. An
    excursion is a stretch of a run with objections that follow each other closely.
    """

    guard: Guard
    make_dynamics: Callable[[Atoms], Any]
    """Attaches the model to a copy of a start, and returns its dynamics."""
    starts: Sequence[Atoms]
    steps: int
    """The length of each run."""
    sample_size: int
    """How many random frames to draw from all runs together."""
    rng: np.random.Generator
    choices: FreshRunChoices
    offenders: list[Atoms] = field(default_factory=list)
    """The worst frame of each excursion beyond the guard's limits."""
    broke_off: bool = False
    """Whether any run ended early."""
    _drawn: list[list[Atoms]] = field(default_factory=list)

    @property
    def sample(self) -> list[Atoms]:
        """Random frames, from each run in turn. Their ``info["run"]`` tells the runs apart."""
        turns = zip_longest(*self._drawn)
        return [atoms for turn in turns for atoms in turn if atoms is not None][: self.sample_size]

    def run(self, count: int, most_offenders: float = np.inf) -> None:
        """Add runs until there are ``count`` in all, or they have found ``most_offenders``."""
        while len(self._drawn) < count and len(self.offenders) < most_offenders:
            atoms = self.starts[len(self._drawn) % len(self.starts)].copy()
            atoms.info["run"] = len(self._drawn)
            drawn = Reservoir[Atoms](self.sample_size, self.rng)
            dynamics = self.make_dynamics(atoms)
            with suppress(_EndOfRun):
                self._run_one(atoms, dynamics, drawn, most_offenders)
            self.broke_off |= dynamics.nsteps < self.steps
            self._drawn.append(drawn.items)

    def _run_one(
        self, atoms: Atoms, dynamics: Any, drawn: Reservoir[Atoms], most_offenders: float
    ) -> None:
        """Run from one start. Offer its frames to ``drawn``, and add to the `offenders`."""
        calculator = model_of(atoms)
        cell = CellLimits(self.guard, dynamics, atoms)
        excursion_gap = self.choices.checks_between_excursions
        checks_since_objection = excursion_gap
        worst_excess = 0.0

        def note_objection() -> None:
            nonlocal checks_since_objection, worst_excess
            if has_blown_up(atoms, dynamics):
                raise _EndOfRun
            checks_since_objection += 1
            limits = {**self.guard.limits(calculator), **cell.exceeded()}
            if not objection(atoms, limits):
                return
            excess = _largest_ratio_to_limit(calculator, atoms, limits)
            if checks_since_objection > excursion_gap:  # a new excursion begins
                if len(self.offenders) == most_offenders:
                    raise _EndOfRun
                self.offenders.append(atoms.copy())
                worst_excess = excess
            elif excess > worst_excess:
                self.offenders[-1] = atoms.copy()
                worst_excess = excess
            checks_since_objection = 0

        def on_step(step: int) -> None:
            if step:
                note_objection()
                drawn.offer(atoms.copy)

        every = int(np.clip(self.steps // self.sample_size, 1, self.choices.longest_check_interval))
        gross = _GrossGuard(self.guard)
        observer = Observer(
            dynamics, gross, on_step, continuing=True, trust_start=True, every=every
        )
        if observer.run(self.steps).stopped and not observer.broken:
            note_objection()


def _largest_ratio_to_limit(calculator: UncertainCalculator, atoms: Atoms, limits: Limits) -> float:
    """Return by what factor the structure exceeds the limit that it exceeds most."""
    bars = calculator.results_of(atoms).bars
    return max(limited_values(bars, name).max() / (limits[name] + 1e-12) for name in limits)
