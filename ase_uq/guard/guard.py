"""`Guard`: stop any ASE dynamics or optimiser when the error bars grow."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.conformal.quantile import conformal_quantile, scores_needed
from ase_uq.data.labels import naming
from ase_uq.data.writing import frame_writer
from ase_uq.errors import GeometryError, InputError
from ase_uq.guard.observer import Outcome, UncertaintyExceeded, Watch
from ase_uq.guard.pilots import judged_values, run_maximum
from ase_uq.storage.files import PathLike

DEFAULT_FORCE_UNCERTAINTY = 1.0
DEFAULT_NOVELTY = (5.0, 30.0)
HARMLESS_ERROR = 0.05
"""eV/Å. Within `DEFAULT_NOVELTY`, a model may go as far as its usual error would grow to this."""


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

    @classmethod
    def from_pilot_runs(
        cls,
        calculator: UncertainCalculator,
        runs: Iterable[Any],
        false_stop_rate: float = 0.05,
        *,
        steps: int | None = None,
        on: str = "force_uncertainty",
    ) -> Self:
        """Return the guard that stops at most this share of runs like the trusted pilots.

        The limit is the conformal quantile of the pilots' maxima, so it needs no labels. It holds
        for independent runs of the same system, conditions, length and model.

        Parameters
        ----------
        runs
            Each is a trajectory file, a list of frames, or dynamics that run for ``steps`` here.
            A rate of 5% needs 19 of them, and 10% needs 9.
        on
            ``"force_uncertainty"``, ``"novelty"`` or ``"uncertainty"``.
        """
        if not isinstance(calculator, UncertainCalculator):
            raise InputError("pass the UncertainCalculator first, and then the pilot runs")
        if on not in _WORDS:
            raise InputError(f"on must be {' or '.join(map(repr, _WORDS))}, not {on!r}")
        if not 0 < false_stop_rate < 1:
            raise InputError(f"false_stop_rate must lie between 0 and 1, not {false_stop_rate}")
        runs = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
        if len(runs) < (needed := scores_needed(false_stop_rate)):
            raise InputError(
                f"a false-stop rate of {false_stop_rate:g} needs at least {needed} pilot runs, "
                f"and there are {len(runs)}"
            )
        maxima = []
        for index, run in enumerate(runs):
            with naming(f"pilot run {index}"):
                maxima.append(run_maximum(calculator, run, on, steps))
        return cls(**{f"max_{on}": conformal_quantile(np.array(maxima), false_stop_rate)})

    def __repr__(self) -> str:
        given = (f"{name}={limit:.4g}" for name, limit in vars(self).items() if limit is not None)
        return f"Guard({', '.join(given)})"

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

        Every ``interval``-th frame goes to ``trajectory`` (.extxyz, .traj, .db or .csv) with its
        bars. So does the last one, which has ``info["trusted"] == False`` if it stopped the run.
        With ``append``, dynamics that are past step 0 do not write their first frame again.
        """
        if steps < 0 or interval < 1:
            raise InputError("steps must not be negative, and interval must be at least 1")
        watch = Watch(self, dynamics)
        with ExitStack() as stack:
            if trajectory is not None:
                going_on = append and dynamics.nsteps > 0 and Path(trajectory).exists()
                write = stack.enter_context(frame_writer(trajectory, append))
                watch.record_to(write, interval, going_on)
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
            except KeyboardInterrupt:
                watch.flush()
                raise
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
        dynamics.attach(Watch(self, dynamics))

    def objection(self, atoms: Atoms) -> tuple[str, int | None] | None:
        """Return why this structure is not trusted and its worst atom, or None if it is."""
        calculator = atoms.calc
        bars = calculator.bars(atoms)
        for name, values in (
            ("forces", calculator.results.get("forces")),
            ("momenta", atoms.arrays.get("momenta")),
        ):
            if values is not None and not math.isfinite(np.vdot(values, values)):
                atom = int(np.nan_to_num(abs(values), nan=np.inf).max(axis=1).argmax())
                return f"the {name} are not finite, first on {_named(atoms, atom)}", atom
        for name in ("energy", "stress"):
            if name in calculator.results and not np.isfinite(calculator.results[name]).all():
                return f"the {name} is not finite", None
        if bars.arrays.unknown[0]:
            atom = int(bars.arrays.unseen.argmax())
            return (
                f"{_named(atoms, atom)} is of an element that was never trained on, "
                "or not yet calibrated",
                atom,
            )
        for name, limit in self.limits(calculator).items():
            value = judged_values(calculator, atoms, name).max()
            if not value <= limit:
                blame = "novelty" if name == "uncertainty" else name
                atom = int(judged_values(calculator, atoms, blame).argmax())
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


def _named(atoms: Atoms, atom: int) -> str:
    return f"atom {atom} ({atoms.symbols[atom]})"
