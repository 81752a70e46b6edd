"""The ASE observer that checks a run after every step, in plain runs and during learning.

`Guard` supplies the limits, and `limits.py` checks one structure. This file follows the run: it
remembers the last trusted structure, lets an optimiser pass through poor structures on its way, and
adds the limit on the strain once the cell moves.

An "image" is a structure that the run moves. There is one, except in a nudged elastic band.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ase import Atoms
from ase.filters import StrainFilter, UnitCellFilter
from ase.optimize.basin import BasinHopping

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import GeometryError, InputError
from ase_uq.guard.causes import advice_for_start
from ase_uq.guard.limits import (
    Limits,
    Objection,
    Outcome,
    UncertaintyExceeded,
    exceeded,
    limited_values,
    model_of,
    objection,
    objection_to_model,
)
from ase_uq.guard.stiffness import StiffnessCache, stiffness_of
from ase_uq.runtime.interrupts import interruptible
from ase_uq.structures.geometry import changes_between


@dataclass(frozen=True)
class GrossErrorSettings:
    """The wider limits at which a run is stopped even where it may exceed the guard's limits.

    They hold for an optimiser before its last step. Both factors were set by hand.
    """

    times_the_limit: float = 5.0
    """An error is gross if it is over this factor times the guard's limit."""
    times_the_start: float = 2.0
    """It must also be over this factor times its value at the start, which may be a poor guess."""


GROSS_ERROR = GrossErrorSettings()
BAROSTAT_ATTRIBUTES = ("pfactor_given", "barostat_mass", "pressure", "_pressure_au")
"""Dynamics that have one of these attributes will move the cell, which is known before any step."""


class GuardLike(Protocol):
    """The part of a `Guard` that the `Observer` uses."""

    @property
    def given_limits(self) -> Limits:
        """The limits that the user has set on error bars. They are never widened."""

    def limits(self, calculator: UncertainCalculator) -> Limits:
        """Return the limits for a fixed cell."""

    def cell_limits(self, calculator: UncertainCalculator) -> Limits:
        """Return the additional limits for a cell that moves."""

    def objection(self, atoms: Atoms) -> Objection | None:
        """Return why a structure is not trusted, or None if it is."""


class CellLimits:
    """The guard's limit on the strain for one structure, which applies only if its cell moves."""

    def __init__(self, guard: GuardLike, dynamics: Any, atoms: Atoms) -> None:
        self._guard = guard
        self._atoms = atoms
        self._first_cell = atoms.cell.array.tobytes()
        has_barostat = any(
            getattr(dynamics, name, None) is not None for name in BAROSTAT_ATTRIBUTES
        )
        self._will_move = has_barostat or isinstance(dynamics.atoms, UnitCellFilter | StrainFilter)
        self._stiffness = StiffnessCache()

    def active(self) -> Limits:
        """Return the limit if the cell has moved or is about to, and else no limits."""
        if self._will_move or self._atoms.cell.array.tobytes() != self._first_cell:
            return self._guard.cell_limits(model_of(self._atoms))
        return {}

    def exceeded(self) -> Limits:
        """Return the limit if the structure exceeds it, and else no limits."""
        limits = self.active()
        if not limits:
            return {}
        bars = model_of(self._atoms).results_of(self._atoms).bars
        measure = partial(stiffness_of, bars)
        if self._stiffness.keeps_within(bars, limits["strain_error"], measure):
            return {}
        return limits


class Observer:
    """Checks every moving image of a run, and raises `UncertaintyExceeded` at an objection.

    It raises between two steps, where positions and momenta belong to the same time. The options
    are:

    - ``on_step`` is called with the number of each step that the run goes on from.
    - ``continuing`` says that the run continues an earlier one, so its start is no user's input.
    - ``trust_start`` lets the first structure pass unchecked.
    - ``strict`` holds an optimiser to the limits at every step, and not only at its last.
    - ``every`` checks only the steps that are multiples of it, and the last one.
    """

    def __init__(
        self,
        dynamics: Any,
        guard: GuardLike,
        on_step: Callable[[int], None] | None = None,
        *,
        continuing: bool = False,
        trust_start: bool = False,
        strict: bool = False,
        every: int = 1,
    ) -> None:
        self.dynamics = dynamics
        self.images = moving_images(dynamics)
        self._guard = guard
        self._on_step = on_step
        self._continuing = continuing
        self._trust_start = trust_start
        # Only an optimiser has ``fmax``. While lenient, only a gross error stops the run.
        self._is_lenient = hasattr(dynamics, "fmax") and not strict
        self._cell_limits = [CellLimits(guard, dynamics, atoms) for atoms in self.images]
        self._every = every
        self._last_step: int | None = None
        self._gross_limits_by_image: list[Limits] = []
        # Snapshots are functions that copy an image on demand, since most are never needed.
        self._trusted: list[Callable[[], Atoms]] = []
        self._latest = self._trusted
        self._step = -1
        self._skip_repeat = False
        self.trusted_step = -1
        """The last step that was within the limits."""
        self.latest_step = -1
        """The last step that the run went on from. For an optimiser, it may be a later one."""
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
            self._check_final_structure(start)
            if self.trusted_step != self._step:
                # An optimiser's result is held to the full limits.
                self._is_lenient = False
                self._skip_repeat = False
                self()
        except UncertaintyExceeded as stop:
            return stop.outcome
        except GeometryError as error:
            if not self._latest:
                raise
            self.broken = error
            broken = self.images[0].copy()
            reason = f"the step broke the structure, which is not in the trajectory: {error}"
            return Outcome(True, dynamics.nsteps + 1, reason, broken, self._last_trusted(0))
        finally:
            dynamics.observers.remove(attached)
        return self._finished_outcome(steps, converged)

    def __call__(self) -> None:
        """Check the present step. ASE calls this after each one."""
        if self.dynamics.nsteps % self._every and self.dynamics.nsteps != self._last_step:
            return
        is_repeat = self._skip_repeat and self._step == self.dynamics.nsteps
        self._skip_repeat = False
        if is_repeat:
            return
        is_first = self._step < 0
        self._step = self.dynamics.nsteps
        if is_first:
            self._prepare_at_first_step()
        is_trusted = True
        images_to_check = [] if is_first and self._trust_start else self.images
        for index, atoms in enumerate(images_to_check):
            found = self._guard.objection(atoms) or self._objection_to_cell(index)
            if found:
                self._stop_unless_tolerated(index, found, is_first)
                is_trusted = False
        self._latest = [model_of(atoms).deferred_snapshot(atoms) for atoms in self.images]
        self.latest_step = self._step
        if is_trusted:
            self._trusted = self._latest
            self.trusted_step = self._step
        if self._on_step:
            self._on_step(self._step)

    def trusted_frames(self) -> list[Atoms]:
        """Return the images at the last step that passed, with their results and bars."""
        return [_stamped(snapshot(), self.trusted_step, True) for snapshot in self._trusted]

    def latest_frames(self) -> list[Atoms]:
        """Return the images at the last step that the run went on from, with results and bars."""
        trusted = self._latest is self._trusted
        return [_stamped(snapshot(), self.latest_step, trusted) for snapshot in self._latest]

    def _prepare_at_first_step(self) -> None:
        if not self._continuing:
            self._check_model_accuracy()
        if self._is_lenient:
            gross_limits = map(self._gross_limits, self.images, self._cell_limits)
            self._gross_limits_by_image = list(gross_limits)

    def _stop_unless_tolerated(self, image: int, found: Objection, is_first: bool) -> None:
        """Raise for an objection, unless an optimiser is on its way and the error is not gross."""
        if not self._is_lenient or self._optimiser_has_ended():
            raise UncertaintyExceeded(self._stopped_outcome(image, found, is_first))
        gross = objection(self.images[image], self._gross_limits_by_image[image])
        if gross:
            worst = found if found.atom == gross.atom else gross
            raise UncertaintyExceeded(self._stopped_outcome(image, worst, is_first))

    def _finished_outcome(self, steps: int, converged: Any) -> Outcome:
        """Return the outcome of a run that was not stopped."""
        is_optimising = hasattr(self.dynamics, "fmax") and steps > 0
        final = self.trusted_frames()[0]
        ending = "finished"
        if is_optimising:
            ending = "converged" if converged else "not converged"
        reason = f"{ending} at step {self._step}, within the limits"
        has_converged = is_optimising and bool(converged)
        return Outcome(False, self._step, reason, final, final, converged=has_converged)

    def _last_trusted(self, image: int) -> Atoms | None:
        return self.trusted_frames()[image] if self._trusted else None

    def _objection_to_cell(self, image: int) -> Objection | None:
        limits = self._cell_limits[image].exceeded()
        return objection(self.images[image], limits) if limits else None

    def _check_model_accuracy(self) -> None:
        """Stop at once if the model's calibration errors are too large for the tolerance."""
        for atoms, cell in zip(self.images, self._cell_limits, strict=True):
            bars = model_of(atoms).results_of(atoms).bars
            if exceeded(bars, {}):  # an unknown element or charge gives a more useful message
                continue
            found = objection_to_model(model_of(atoms).model, self._limits(atoms, cell), bars)
            if found:
                start = _stamped(model_of(atoms).snapshot(atoms), self._step, False)
                stop = Outcome(True, self._step, found.cause, start, None, advice=found.advice)
                raise UncertaintyExceeded(stop)

    def _limits(self, atoms: Atoms, cell: CellLimits) -> Limits:
        return {**self._guard.limits(model_of(atoms)), **cell.active()}

    def _gross_limits(self, atoms: Atoms, cell: CellLimits) -> Limits:
        """Return the wider limits that hold for an optimiser that starts from these atoms."""
        limits = self._limits(atoms, cell)
        bars = model_of(atoms).results_of(atoms).bars
        wide = {}
        for name, limit in limits.items():
            at_start = limited_values(bars, name).max()
            wide[name] = max(
                GROSS_ERROR.times_the_limit * limit, GROSS_ERROR.times_the_start * at_start
            )
        return {**wide, **self._guard.given_limits}

    def _optimiser_has_ended(self) -> bool:
        """Tell whether this is the optimiser's last step, which ASE does not tell an observer."""
        dynamics = self.dynamics
        if dynamics.fmax is None:
            return False
        is_out_of_steps = 0 <= self.latest_step < dynamics.nsteps == dynamics.max_steps
        return is_out_of_steps or dynamics.converged()

    def _stopped_outcome(self, image: int, found: Objection, is_first: bool) -> Outcome:
        atoms = self.images[image]
        cause = found.cause
        if len(self.images) > 1:
            cause = f"in moving image {image + 1}, {cause}"
        advice = [found.advice] if found.advice else []
        if is_first and not self._continuing:
            to_do = advice_for_start(model_of(atoms).results_of(atoms).bars)
            advice.append(f"This is the starting structure, before any step: {to_do}")
        return Outcome(
            stopped=True,
            step=self._step,
            cause=cause,
            atoms=_stamped(model_of(atoms).snapshot(atoms), self._step, False),
            last_trusted=self._last_trusted(image),
            worst_atom=found.atom,
            advice=". ".join(advice),
        )

    def _check_final_structure(self, start: int) -> None:
        """Check the end of a run that a line search has left on a trial point."""
        if changes_between(self.latest_frames()[0], self.images[0], geometry_only=True):
            if self.latest_step == start:
                raise _unreported_steps_error(self.dynamics)
            self._skip_repeat = False
            self()


def _unreported_steps_error(dynamics: Any) -> InputError:
    return InputError(
        f"{type(dynamics).__name__} does not report its steps, so a guard cannot check them. "
        "Guard each of its relaxations instead, with guard.attach(optimizer)"
    )


def moving_images(dynamics: Any) -> list[Atoms]:
    """Return the structures that move: behind any filters, or the inner images of a band."""
    if isinstance(dynamics, BasinHopping) or not hasattr(dynamics, "observers"):
        raise _unreported_steps_error(dynamics)
    target = dynamics.atoms
    while not isinstance(target, Atoms) and not hasattr(target, "images"):
        target = target.atoms
    images = [target] if isinstance(target, Atoms) else list(target.images[1:-1])
    for atoms in images:
        model_of(atoms)  # refuses an image whose calculator has no error bars
    return images


def _stamped(atoms: Atoms, step: int, trusted: bool) -> Atoms:
    """Note the step and the guard's verdict in the atoms' ``info``, and return the atoms."""
    atoms.info.update(step=step, trusted=trusted)
    return atoms
