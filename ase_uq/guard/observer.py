"""The one loop that checks dynamics after every step, for plain runs and for learning."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import AseUqWarning, GeometryError, InputError
from ase_uq.guard.limits import Objection, Outcome, UncertaintyExceeded, remedy
from ase_uq.structures.geometry import changes_between


class Observer:
    """Checks every moving image. It raises between steps, where positions and momenta agree.

    ``on_trusted`` is called with each step that passes. With ``going_on``, the run continues an
    earlier one, and with ``trust_start`` its first structure passes unchecked.
    """

    def __init__(
        self,
        dynamics: Any,
        check: Callable[[Atoms], Objection | None],
        on_trusted: Callable[[int], None] | None = None,
        *,
        going_on: bool = False,
        trust_start: bool = False,
    ) -> None:
        self.dynamics, self.images = dynamics, moving_images(dynamics.atoms)
        self._check, self._on_trusted = check, on_trusted
        self._going_on, self._trust_start = going_on, trust_start
        self._trusted: list[Callable[[], Atoms]] = []
        self._step, self._skip_repeat = -1, False
        self.trusted_step = -1
        """The last step that passed."""
        self.broken: GeometryError | None = None
        """Why the last step could not be evaluated, if that ended the run."""

    def run(self, steps: int, **options: Any) -> Outcome:
        """Take up to ``steps`` steps. ``options`` go to ``dynamics.run``."""
        dynamics = self.dynamics
        dynamics.attach(self)
        attached = dynamics.observers[-1]
        try:
            self()
            # A run that starts at step 0 calls its observers once more before it moves.
            self._skip_repeat = True
            converged = dynamics.run(steps=steps, **options) if steps else False
            self._catch_up()
        except UncertaintyExceeded as stop:
            return stop.outcome
        except GeometryError as error:
            if not self._trusted:
                raise
            self.broken, broken = error, self.images[0].copy()
            reason = f"the step broke the structure, which is not in the trajectory: {error}"
            return Outcome(True, dynamics.nsteps + 1, reason, broken, self.trusted_frames()[0])
        finally:
            dynamics.observers.remove(attached)
        optimising, final = hasattr(dynamics, "fmax") and steps > 0, self.trusted_frames()[0]
        ending = ("converged" if converged else "not converged") if optimising else "finished"
        reason = f"{ending} at step {self._step}, within the limits"
        converged = optimising and bool(converged)
        return Outcome(False, self._step, reason, final, final, converged=converged)

    def __call__(self) -> None:
        repeat, self._skip_repeat = self._skip_repeat and self._step == self.dynamics.nsteps, False
        if repeat:
            return
        first, self._step, states = self._step < 0, self.dynamics.nsteps, []
        for index, atoms in enumerate(self.images):
            if not (first and self._trust_start) and (objection := self._check(atoms)):
                raise UncertaintyExceeded(self._stop(index, *objection, first))
            states.append(atoms.calc.deferred_snapshot(atoms))
        self._trusted, self.trusted_step = states, self._step
        if self._on_trusted:
            self._on_trusted(self._step)

    def trusted_frames(self) -> list[Atoms]:
        """Return the images at the last step that passed, with their results and bars."""
        return [_stamped(state(), self.trusted_step, True) for state in self._trusted]

    def _stop(self, image: int, reason: str, atom: int | None, first: bool) -> Outcome:
        atoms = self.images[image]
        reason = f"in moving image {image + 1}, " * (len(self.images) > 1) + reason
        if first and not self._going_on:
            advice = remedy(atoms.calc.results_of(atoms))
            reason += f". This is the starting structure, before any step: {advice}"
        offender = _stamped(atoms.calc.snapshot(atoms), self._step, False)
        before = self.trusted_frames()[image] if self._trusted else None
        return Outcome(True, self._step, reason, offender, before, atom)

    def _catch_up(self) -> None:
        """Check the end of a run whose driver, such as basin hopping, moves atoms unobserved."""
        if changes_between(self.trusted_frames()[0], self.images[0], geometry_only=True):
            name = type(self.dynamics).__name__
            message = f"{name} does not report its steps, so only its last structure was checked"
            warnings.warn(message, AseUqWarning, stacklevel=4)
            self._skip_repeat = False
            self()


def moving_images(target: Any) -> list[Atoms]:
    """Return the structures that move: behind any filters, or the inner images of a band."""
    while not isinstance(target, Atoms) and not hasattr(target, "images"):
        target = target.atoms
    images = [target] if isinstance(target, Atoms) else list(target.images[1:-1])
    for atoms in images:
        if not isinstance(atoms.calc, UncertainCalculator):
            raise InputError(
                f"a guard needs an UncertainCalculator, not {type(atoms.calc).__name__}"
            )
    return images


def _stamped(atoms: Atoms, step: int, trusted: bool) -> Atoms:
    atoms.info.update(step=step, trusted=trusted)
    return atoms
