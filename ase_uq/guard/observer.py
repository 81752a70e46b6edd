"""The loop that checks ASE's dynamics after every step, for plain runs and for learning."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from ase import Atoms
from ase.filters import StrainFilter, UnitCellFilter
from ase.optimize.basin import BasinHopping

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import GeometryError, InputError
from ase_uq.guard.causes import remedy
from ase_uq.guard.limits import (
    Limits,
    Objection,
    Outcome,
    UncertaintyExceeded,
    exceeded,
    measured,
    model_of,
    objection,
    too_rough,
)
from ase_uq.guard.stiffness import KnownStiffness, stiffness_of
from ase_uq.runtime.interrupts import interruptible
from ase_uq.structures.geometry import changes_between

GROSS, WORSE = 5.0, 2.0
"""On its way, an optimiser may pass a tolerance this many times, or its start that many."""
BAROSTATS = ("pfactor_given", "barostat_mass", "pressure", "_pressure_au")
"""Attributes of ASE's dynamics and of ours that tell, before any step, that the cell will move."""


class Judge(Protocol):
    """What the loop needs of a `Guard`."""

    @property
    def given_limits(self) -> Limits: ...

    def limits(self, calculator: UncertainCalculator) -> Limits: ...

    def cell_limits(self, calculator: UncertainCalculator) -> Limits: ...

    def objection(self, atoms: Atoms) -> Objection | None: ...


class CellLimits:
    """The guard's further limits, which hold for a structure whose cell moves."""

    def __init__(self, guard: Judge, dynamics: Any, atoms: Atoms) -> None:
        self._guard = guard
        self._atoms = atoms
        self._start = atoms.cell.array.tobytes()
        has_barostat = any(getattr(dynamics, name, None) is not None for name in BAROSTATS)
        self._will_move = has_barostat or isinstance(dynamics.atoms, UnitCellFilter | StrainFilter)
        self._stiffness = KnownStiffness()

    def in_force(self) -> Limits:
        """Return them if the cell has moved or is about to."""
        if self._will_move or self._atoms.cell.array.tobytes() != self._start:
            return self._guard.cell_limits(model_of(self._atoms))
        return {}

    def now(self) -> Limits:
        """Return those that the structure exceeds. At most steps, this needs no new stiffness."""
        limits = self.in_force()
        if not limits:
            return {}
        bars = model_of(self._atoms).results_of(self._atoms).bars
        measure = partial(stiffness_of, bars)
        return {} if self._stiffness.keeps_within(bars, limits["strain_error"], measure) else limits


class Observer:
    """Checks every moving image. It raises between steps, where positions and momenta agree.

    ``on_step`` is called with each step that the run goes on from. With ``going_on``, the run
    continues an earlier one, and with ``trust_start`` its first structure passes unchecked. Unless
    it is ``strict``, an optimiser may pass through structures that are not trusted. With ``every``,
    only each so many steps and the last one are checked.
    """

    def __init__(
        self,
        dynamics: Any,
        guard: Judge,
        on_step: Callable[[int], None] | None = None,
        *,
        going_on: bool = False,
        trust_start: bool = False,
        strict: bool = False,
        every: int = 1,
    ) -> None:
        self.dynamics = dynamics
        self.images = moving_images(dynamics)
        self._guard = guard
        self._on_step = on_step
        self._going_on = going_on
        self._trust_start = trust_start
        self._on_the_way = hasattr(dynamics, "fmax") and not strict
        self._cells = [CellLimits(guard, dynamics, atoms) for atoms in self.images]
        self._every = every
        self._last_step: int | None = None
        self._gross: list[Limits] = []
        self._trusted: list[Callable[[], Atoms]] = []
        self._latest = self._trusted
        self._step = -1
        self._skip_repeat = False
        self.trusted_step = self.latest_step = -1
        """The last step that passed, and the last that the run went on from."""
        self.broken: GeometryError | None = None
        """Why the last step could not be evaluated, if that ended the run."""

    @interruptible()
    def run(self, steps: int, **options: Any) -> Outcome:
        """Take up to ``steps`` steps. ``options`` go to ``dynamics.run``."""
        dynamics = self.dynamics
        start = self.dynamics.nsteps
        self._last_step = start + steps
        dynamics.attach(self)
        attached = dynamics.observers[-1]
        try:
            self()
            # A run that starts at step 0 calls its observers once more before it moves.
            self._skip_repeat = True
            converged = dynamics.run(steps=steps, **options) if steps else False
            self._catch_up(start)
            if self.trusted_step != self._step:  # an optimiser's result
                self._on_the_way = self._skip_repeat = False
                self()
        except UncertaintyExceeded as stop:
            return stop.outcome
        except GeometryError as error:
            if not self._latest:
                raise
            self.broken, broken = error, self.images[0].copy()
            reason = f"the step broke the structure, which is not in the trajectory: {error}"
            return Outcome(True, dynamics.nsteps + 1, reason, broken, self._last_trusted(0))
        finally:
            dynamics.observers.remove(attached)
        optimising = hasattr(dynamics, "fmax") and steps > 0
        final = self.trusted_frames()[0]
        ending = ("converged" if converged else "not converged") if optimising else "finished"
        reason = f"{ending} at step {self._step}, within the limits"
        converged = optimising and bool(converged)
        return Outcome(False, self._step, reason, final, final, converged=converged)

    def __call__(self) -> None:
        if self.dynamics.nsteps % self._every and self.dynamics.nsteps != self._last_step:
            return
        repeat = self._skip_repeat and self._step == self.dynamics.nsteps
        self._skip_repeat = False
        if repeat:
            return
        first = self._step < 0
        self._step = self.dynamics.nsteps
        trusted = True
        if first and not self._going_on:
            self._check_the_models()
        if first and self._on_the_way:
            self._gross = list(map(self._gross_limits, self.images, self._cells))
        for index, atoms in enumerate([] if first and self._trust_start else self.images):
            if found := self._guard.objection(atoms) or self._of_the_cell(index):
                if not self._on_the_way or self._at_the_end():
                    raise UncertaintyExceeded(self._stop(index, found, first))
                if gross := objection(atoms, self._gross[index]):
                    worst = found if found.atom == gross.atom else gross
                    raise UncertaintyExceeded(self._stop(index, worst, first))
                trusted = False
        self._latest = [model_of(atoms).deferred_snapshot(atoms) for atoms in self.images]
        self.latest_step = self._step
        if trusted:
            self._trusted, self.trusted_step = self._latest, self._step
        if self._on_step:
            self._on_step(self._step)

    def trusted_frames(self) -> list[Atoms]:
        """Return the images at the last step that passed, with their results and bars."""
        return [_stamped(state(), self.trusted_step, True) for state in self._trusted]

    def latest_frames(self) -> list[Atoms]:
        """Return the same for the last step that the run went on from."""
        trusted = self._latest is self._trusted
        return [_stamped(state(), self.latest_step, trusted) for state in self._latest]

    def _last_trusted(self, image: int) -> Atoms | None:
        return self.trusted_frames()[image] if self._trusted else None

    def _of_the_cell(self, image: int) -> Objection | None:
        limits = self._cells[image].now()
        return objection(self.images[image], limits) if limits else None

    def _check_the_models(self) -> None:
        for atoms, cell in zip(self.images, self._cells, strict=True):
            bars = model_of(atoms).results_of(atoms).bars
            if exceeded(bars, {}):  # an unknown element says more
                continue
            if found := too_rough(model_of(atoms).model, self._limits(atoms, cell), bars):
                start = _stamped(model_of(atoms).snapshot(atoms), self._step, False)
                stop = Outcome(True, self._step, found.cause, start, None, advice=found.advice)
                raise UncertaintyExceeded(stop)

    def _limits(self, atoms: Atoms, cell: CellLimits) -> Limits:
        return {**self._guard.limits(model_of(atoms)), **cell.in_force()}

    def _gross_limits(self, atoms: Atoms, cell: CellLimits) -> Limits:
        limits = self._limits(atoms, cell)
        bars = model_of(atoms).results_of(atoms).bars
        starts = {name: measured(bars, name).max() for name in limits}
        wide = {name: max(GROSS * limits[name], WORSE * starts[name]) for name in limits}
        return {**wide, **self._guard.given_limits}

    def _at_the_end(self) -> bool:
        """An attached guard is not told that the run ends."""
        dynamics = self.dynamics
        if dynamics.fmax is None:
            return False
        return 0 <= self.latest_step < dynamics.nsteps == dynamics.max_steps or dynamics.converged()

    def _stop(self, image: int, found: Objection, first: bool) -> Outcome:
        atoms = self.images[image]
        advice = [found.advice]
        cause = f"in moving image {image + 1}, " * (len(self.images) > 1) + found.cause
        if first and not self._going_on:
            to_do = remedy(model_of(atoms).results_of(atoms).bars)
            advice.append(f"This is the starting structure, before any step: {to_do}")
        offender = _stamped(model_of(atoms).snapshot(atoms), self._step, False)
        ends = offender, self._last_trusted(image), found.atom
        return Outcome(True, self._step, cause, *ends, advice=". ".join(filter(None, advice)))

    def _catch_up(self, start: int) -> None:
        """Check the end of a run that a line search has left on a trial point."""
        if changes_between(self.latest_frames()[0], self.images[0], geometry_only=True):
            if self.latest_step == start:
                raise _hides_its_steps(self.dynamics)
            self._skip_repeat = False
            self()


def _hides_its_steps(dynamics: Any) -> InputError:
    return InputError(
        f"{type(dynamics).__name__} does not report its steps, so a guard cannot check them. "
        "Guard each of its relaxations instead, with guard.attach(optimizer)"
    )


def moving_images(dynamics: Any) -> list[Atoms]:
    """Return the structures that move: behind any filters, or the inner images of a band."""
    if isinstance(dynamics, BasinHopping) or not hasattr(dynamics, "observers"):
        raise _hides_its_steps(dynamics)
    target = dynamics.atoms
    while not isinstance(target, Atoms) and not hasattr(target, "images"):
        target = target.atoms
    images = [target] if isinstance(target, Atoms) else list(target.images[1:-1])
    for atoms in images:
        model_of(atoms)
    return images


def _stamped(atoms: Atoms, step: int, trusted: bool) -> Atoms:
    atoms.info.update(step=step, trusted=trusted)
    return atoms
