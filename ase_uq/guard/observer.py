"""The observer that a guard attaches to dynamics, and how a guarded run ends."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import AseUqError, AseUqWarning, InputError
from ase_uq.structures.geometry import changes_between

if TYPE_CHECKING:
    from ase_uq.guard.guard import Guard

_AT_THE_START = ". This is the starting structure, before any step: "
_REMEDIES = {
    False: "either it is unlike the training data (relax it, or add such structures), or the "
    "limit is too tight for this model",
    True: "add structures with that element to the training and calibration data",
}


@dataclass(frozen=True)
class Outcome:
    """How a guarded run ended. Structures are copies, with momenta, results and bars."""

    stopped: bool
    step: int
    """The dynamics' own step count."""
    reason: str
    atoms: Atoms
    """The offending structure, or the final one if the run was not stopped."""
    last_trusted: Atoms | None
    """The last structure that passed; None if the first one did not."""
    worst_atom: int | None = None
    converged: bool = False
    """Whether an optimiser reached its ``fmax``."""

    def __str__(self) -> str:
        return f"stopped at step {self.step}: {self.reason}" if self.stopped else self.reason


class UncertaintyExceeded(AseUqError, RuntimeError):
    """Raised between two steps by an attached guard; ``outcome`` has the details."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


class Watch:
    """The observer. It raises between steps, where positions and momenta belong together."""

    def __init__(self, guard: Guard, dynamics: Any) -> None:
        self.guard, self.dynamics = guard, dynamics
        self.images = moving_images(dynamics.atoms)
        for atoms in self.images:
            for name in guard.limits(atoms.calc):
                atoms.calc.get_property(name, atoms)  # fails now if there is no such bar
        self.trusted: list[Callable[[], Atoms]] | None = None
        self.skip_repeat, self._first_step = False, dynamics.nsteps
        self._step = self._written = -1
        self._going_on = False
        self._write: Callable[[Atoms], None] | None = None

    def record_to(self, write: Callable[[Atoms], None], interval: int, going_on: bool) -> None:
        """If the run is ``going_on``, its first frame is the last one of the file."""
        self._write, self._interval = write, interval
        self._written, self._going_on = self._first_step if going_on else -1, going_on

    def __call__(self) -> None:
        repeat, self.skip_repeat = self.skip_repeat and self._step == self.dynamics.nsteps, False
        if repeat:
            return
        self._step, states = self.dynamics.nsteps, []
        for index, atoms in enumerate(self.images):
            if objection := self.guard.objection(atoms):
                reason = f"in moving image {index + 1}, " * (len(self.images) > 1) + objection[0]
                if self.trusted is None and self._step == self._first_step and not self._going_on:
                    unseen = atoms.calc.bars(atoms).arrays.unknown.item()
                    reason += _AT_THE_START + _REMEDIES[unseen]
                offender = self._stamped(atoms.calc.snapshot(atoms), False)
                self._record([offender])
                raise UncertaintyExceeded(
                    Outcome(
                        True, self._step, reason, offender, self.last_trusted(index), objection[1]
                    )
                )
            states.append(atoms.calc.deferred_snapshot(atoms))
        self.trusted, self._trusted_step = states, self._step
        if self._write and self._step % self._interval == 0:
            self.flush()

    def last_trusted(self, image: int) -> Atoms | None:
        return self._stamped(self.trusted[image](), True) if self.trusted else None

    def catch_up(self) -> None:
        """Check the end of a run whose driver, such as basin hopping, moves atoms unobserved."""
        last = self.last_trusted(0)
        if last is not None and changes_between(last, self.images[0], geometry_only=True):
            name = type(self.dynamics).__name__
            message = f"{name} does not report its steps, so only its last structure was checked"
            warnings.warn(message, AseUqWarning, stacklevel=3)
            self.skip_repeat, self._written = False, -1
            self()

    def flush(self) -> None:
        """Write the last trusted frame, unless that has been done."""
        if self._write and self.trusted and self._written < self._trusted_step:
            self._record([self._stamped(state(), True) for state in self.trusted])

    def finish(self, converged: bool | None) -> Outcome:
        self.flush()
        final = self.last_trusted(0)
        assert final is not None
        ending = {None: "finished", True: "converged", False: "not converged"}[converged]
        reason = f"{ending} at step {self._step}, within the limits"
        return Outcome(False, self._step, reason, final, final, converged=bool(converged))

    def _stamped(self, atoms: Atoms, trusted: bool) -> Atoms:
        atoms.info.update(step=self._trusted_step if trusted else self._step, trusted=trusted)
        return atoms

    def _record(self, frames: list[Atoms]) -> None:
        self._written = frames[0].info["step"]
        for atoms in frames:
            if self._write:
                self._write(atoms)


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
