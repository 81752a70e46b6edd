"""`Guard`: stop any ASE dynamics or optimiser when the error bars grow."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.identity import changes_between
from ase_uq.data.writing import frame_writer
from ase_uq.errors import AseUqError, AseUqWarning, GeometryError, InputError
from ase_uq.files import PathLike

DEFAULT_FORCE_UNCERTAINTY = 1.0
DEFAULT_NOVELTY = (5.0, 30.0)
HARMLESS_ERROR = 0.05
"""eV/Å. Within `DEFAULT_NOVELTY`, a model may go as far as its usual error would grow to this."""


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


class Guard:
    """Limits on the error bars, checked after every step.

    With no limit given, a run stops at a novelty of 5 (up to 30 for a model with tiny errors), or
    at a force bar of 1 eV/Å (or five usual errors, if that is more). Otherwise only the given
    limits apply. Non-finite values and elements that were never trained on always stop a run.

    Parameters
    ----------
    max_uncertainty
        On the bar of the total energy, in eV.
    max_force_uncertainty
        On the largest force bar, in eV/Å.
    max_novelty
        On the largest novelty. A tenth of good atoms are over 1, so set it well above that.
    """

    def __init__(
        self,
        max_uncertainty: float | None = None,
        max_force_uncertainty: float | None = None,
        max_novelty: float | None = None,
    ) -> None:
        self.max_uncertainty = max_uncertainty
        self.max_force_uncertainty = max_force_uncertainty
        self.max_novelty = max_novelty
        for name, limit in vars(self).items():
            if limit is not None and not limit >= 0:
                raise InputError(f"{name} must not be negative or NaN, and is {limit}")

    def limits(self, calculator: UncertainCalculator) -> dict[str, float]:
        """Return the limit on each property that is checked for this calculator."""
        given = {
            "force_uncertainty": self.max_force_uncertainty,
            "novelty": self.max_novelty,
            "uncertainty": self.max_uncertainty,
        }
        limits = {name: limit for name, limit in given.items() if limit is not None}
        if limits:
            return limits
        quantiles, (lowest, highest) = calculator.quantiles, DEFAULT_NOVELTY
        if not quantiles.has_forces:
            return {"novelty": lowest}
        room = HARMLESS_ERROR / max(quantiles.usual_force_error, HARMLESS_ERROR / highest)
        # A rough model, such as a general-purpose one, would otherwise stop on its ordinary bars.
        widest = max(DEFAULT_FORCE_UNCERTAINTY, lowest * quantiles.usual_force_error)
        return {"novelty": max(room, lowest), "force_uncertainty": widest}

    def run(
        self,
        dynamics: Any,
        steps: int,
        trajectory: PathLike | None = None,
        *,
        interval: int = 1,
        append: bool = False,
        **options: Any,
    ) -> Outcome:
        """Take up to ``steps`` steps. ``options``, such as ``fmax``, go to ``dynamics.run``.

        Every ``interval``-th frame goes to ``trajectory`` (.extxyz, .traj or .db) with its bars.
        So does the last one, which has ``info["trusted"] == False`` if it stopped the run.
        """
        if steps < 0 or interval < 1:
            raise InputError("steps must not be negative, and interval must be at least 1")
        watch = _Watch(self, dynamics)
        with ExitStack() as stack:
            if trajectory is not None:
                watch.record_to(stack.enter_context(frame_writer(trajectory, append)), interval)
            dynamics.attach(watch)
            stack.callback(dynamics.observers.remove, dynamics.observers[-1])
            try:
                watch()
                # A run that starts at step 0 calls its observers once more before it moves.
                watch.skip_repeat = True
                converged = dynamics.run(steps=steps, **options) if steps else False
                watch.catch_up()
            except UncertaintyExceeded as stop:
                return stop.outcome
            except GeometryError as error:
                if watch.trusted is None:
                    raise
                watch.flush()
                reason = f"the step broke the structure, which is not in the trajectory: {error}"
                broken = watch.images[0].copy()
                return Outcome(True, dynamics.nsteps + 1, reason, broken, watch.last_trusted(0))
            return watch.finish(bool(converged) if hasattr(dynamics, "fmax") and steps else None)

    def attach(self, dynamics: Any) -> None:
        """Make a plain ``dynamics.run()`` raise `UncertaintyExceeded` where `run` would stop."""
        dynamics.attach(_Watch(self, dynamics))

    def objection(self, atoms: Atoms) -> tuple[str, int | None] | None:
        """Return why this structure is not trusted and its worst atom, or None if it is."""
        calculator = atoms.calc
        bars = calculator.bars(atoms)

        def judged(name: str) -> np.ndarray:
            return np.where(bars.evidence.judged, getattr(bars, name), 0)

        values = {
            "forces": calculator.results.get("forces"),
            "momenta": atoms.arrays.get("momenta"),
        }
        for name, vectors in values.items():
            if vectors is not None and not np.isfinite(vectors).all():
                atom = int(np.isfinite(vectors).all(axis=1).argmin())
                return f"the {name} are not finite, first on {_named(atoms, atom)}", atom
        for name in ("energy", "stress"):
            if not np.isfinite(calculator.results.get(name, 0)).all():
                return f"the {name} is not finite", None
        if bars.unseen.any():
            atom = int(bars.unseen.argmax())
            return (
                f"{_named(atoms, atom)} is of an element that was never trained on, "
                "or not yet calibrated",
                atom,
            )
        for name, limit in self.limits(calculator).items():
            # A model that never learned the forces of fixed atoms is not judged by them.
            value = np.max(getattr(bars, name) if name == "uncertainty" else judged(name))
            if not value <= limit:
                atom = int(np.argmax(judged("novelty" if name == "uncertainty" else name)))
                what, unit = _WORDS[name]
                size = f"{value:.3g}{unit}, over the limit of {limit:.3g}{unit}"
                size = size if np.isfinite(value) else "not finite"
                return f"{what.format(atom=_named(atoms, atom))} is {size}", atom
        return None


_WORDS = {
    "uncertainty": ("the energy uncertainty (most novel: {atom})", " eV"),
    "force_uncertainty": ("the force uncertainty of {atom}", " eV/Å"),
    "novelty": ("the novelty of {atom}", ""),
}
_AT_THE_START = ". This is the starting structure, before any step: "
_REMEDIES = {
    False: "either it is unlike the training data (relax it, or add such structures), or the "
    "limit is too tight for this model",
    True: "add structures with that element to the training and calibration data",
}


def _named(atoms: Atoms, atom: int) -> str:
    return f"atom {atom} ({atoms.symbols[atom]})"


class _Watch:
    """The observer. It raises between steps, where positions and momenta belong together."""

    def __init__(self, guard: Guard, dynamics: Any) -> None:
        self.guard, self.dynamics = guard, dynamics
        self.images = _images(dynamics.atoms)
        for atoms in self.images:
            for name in guard.limits(atoms.calc):
                atoms.calc.get_property(name, atoms)  # fails now if there is no such bar
        self.trusted: list[Callable[[], Atoms]] | None = None
        self.skip_repeat, self._first_step = False, dynamics.nsteps
        self._step = self._written = -1
        self._write: Callable[[Atoms], None] | None = None

    def record_to(self, write: Callable[[Atoms], None], interval: int) -> None:
        self._write, self._interval = write, interval

    def __call__(self) -> None:
        repeat, self.skip_repeat = self.skip_repeat and self._step == self.dynamics.nsteps, False
        if repeat:
            return
        self._step, states = self.dynamics.nsteps, []
        for index, atoms in enumerate(self.images):
            if objection := self.guard.objection(atoms):
                reason = f"in moving image {index + 1}, " * (len(self.images) > 1) + objection[0]
                if self.trusted is None and self._step == self._first_step:
                    unseen = atoms.calc.bars(atoms).unseen.any()
                    reason += _AT_THE_START + _REMEDIES[bool(unseen)]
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
            self._record_trusted()

    def last_trusted(self, image: int) -> Atoms | None:
        return self._stamped(self.trusted[image](), True) if self.trusted else None

    def catch_up(self) -> None:
        """Check the end of a run whose driver, such as basin hopping, moves atoms unobserved."""
        last = self.last_trusted(0)
        if last is not None and changes_between(last, self.images[0], geometry_only=True):
            name = type(self.dynamics).__name__
            message = f"{name} does not report its steps, so only its last structure was checked"
            warnings.warn(message, AseUqWarning, stacklevel=3)
            self.skip_repeat = False
            self()

    def flush(self) -> None:
        if self._written != self._step:
            self._record_trusted()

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

    def _record_trusted(self) -> None:
        if self._write and self.trusted:
            self._record([self._stamped(state(), True) for state in self.trusted])

    def _record(self, frames: list[Atoms]) -> None:
        self._written = self._step
        for atoms in frames:
            if self._write:
                self._write(atoms)


def _images(target: Any) -> list[Atoms]:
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
