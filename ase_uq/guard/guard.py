"""`Guard`, which stops any ASE dynamics or optimiser when the error bars grow too large.

This file holds the user's limits and writes the trajectory. `observer.py` checks the steps.

A "bar" is an error bar. An atom's "novelty" is its distance from the training data in the model's
latent space, scaled so that nine in ten calibration atoms are under 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import naming
from ase_uq.data.writing import check_writable, drop_torn_frame, frame_writer
from ase_uq.errors import InputError
from ase_uq.guard.limits import BAR_WORDING, Objection, Outcome, model_of, objection
from ase_uq.guard.observer import Observer, moving_images
from ase_uq.guard.pilots import run_maximum
from ase_uq.guard.tolerance import FORCE_TOLERANCE, NO_LABEL_STRAIN_TOLERANCE, STRAIN_TOLERANCE
from ase_uq.guard.trajectories import check_is_trajectory, ends_at_start
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.conformal.quantile import conformal_quantile, scores_needed

NOVELTY_WITHOUT_FORCES = 5.0
"""The limit on the novelty for a model that was calibrated without forces.

Such a model cannot estimate its force errors. A tenth of familiar atoms have a novelty over 1.
"""


class Guard:
    """Checks every step of a run, and aims to stop it before the forces are wrong.

    ``Guard()`` has a tolerance of 1 eV/Å, and stops a model that cannot meet it at once. With only
    ``max_`` limits, only those apply. Non-finite values, an unknown element, charge or spin, and
    ions beyond each other's reach always stop a run.

    Parameters
    ----------
    max_uncertainty
        The limit on the bar of the total energy, in eV.
    max_force_uncertainty
        The limit on the largest force bar, in eV/Å.
    max_novelty
        The limit on the largest novelty. A tenth of good atoms are over 1, so set it well above.
    tolerance
        Aim to stop before the true error of any atom's force passes this, in eV/Å. A relaxation or
        a band is held to it at its end, and is stopped on the way only if it gets much worse.
    strain_tolerance
        If the cell moves, stop before the error of the stress changes a length by this share,
        at the stiffness that the model predicts. It is 0.01, or 0.07 for bars that need no labels.
    """

    def __init__(
        self,
        max_uncertainty: float | None = None,
        max_force_uncertainty: float | None = None,
        max_novelty: float | None = None,
        *,
        tolerance: float | None = None,
        strain_tolerance: float | None = None,
    ) -> None:
        self.max_uncertainty = max_uncertainty
        self.max_force_uncertainty = max_force_uncertainty
        self.max_novelty = max_novelty
        self.tolerance = tolerance
        self.strain_tolerance = strain_tolerance
        for name, limit in vars(self).items():
            if limit is not None and not limit >= 0:
                raise InputError(f"{name} must not be negative or NaN, and is {limit}")
        if strain_tolerance is not None and 1 <= strain_tolerance < np.inf:
            raise InputError(f"strain_tolerance is a share, so 1% is 0.01; not {strain_tolerance}")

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
            The bar to limit: ``"force_uncertainty"``, ``"novelty"`` or ``"uncertainty"``.
        """
        if not isinstance(calculator, UncertainCalculator):
            raise InputError("pass the UncertainCalculator first, and then the pilot runs")
        if on not in BAR_WORDING:
            raise InputError(f"on must be {' or '.join(map(repr, BAR_WORDING))}, not {on!r}")
        if not 0 < false_stop_rate < 1:
            raise InputError(f"false_stop_rate must lie between 0 and 1, not {false_stop_rate}")
        runs = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
        needed = scores_needed(false_stop_rate)
        if len(runs) < needed:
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

    @property
    def given_limits(self) -> dict[str, float]:
        """The ``max_`` limits, by the name of their bar."""
        given = {name: getattr(self, f"max_{name}") for name in sorted(BAR_WORDING)}
        return {name: limit for name, limit in given.items() if limit is not None}

    def limits(self, calculator: UncertainCalculator) -> dict[str, float]:
        """Return the limit on each value that is checked for this calculator in a fixed cell."""
        given = self.given_limits
        if given and self.tolerance is None:
            return given
        limits = {"force_error": FORCE_TOLERANCE if self.tolerance is None else self.tolerance}
        if not calculator.quantiles.has_forces:
            limits["novelty"] = NOVELTY_WITHOUT_FORCES
        return limits | given

    def cell_limits(self, calculator: UncertainCalculator) -> dict[str, float]:
        """Return the additional limits for a cell that moves."""
        if self.strain_tolerance is not None:
            return {"strain_error": self.strain_tolerance}
        if self.given_limits and self.tolerance is None:
            return {}
        # This is set if the calibration came with the package, and so rests on no labels of the
        # user.
        has_no_labels = calculator.calibration.shipped_for
        return {"strain_error": NO_LABEL_STRAIN_TOLERANCE if has_no_labels else STRAIN_TOLERANCE}

    def run(
        self,
        dynamics: Any,
        steps: int,
        trajectory: PathLike | None = None,
        *,
        interval: int = 1,
        append: bool = False,
        force: bool = False,
        **options: Any,
    ) -> Outcome:
        """Take up to ``steps`` steps. ``options``, such as ``fmax``, go to ``dynamics.run``.

        Every ``interval``-th frame goes to ``trajectory`` (.extxyz, .traj, .db or .csv) with its
        bars. So does the last one, which has ``info["trusted"] == False`` if it stopped the run.
        With ``append``, dynamics that go on from the file do not write their first frame again.
        A file that is not the trajectory of a guarded run is refused, unless ``force`` is set.
        """
        if steps < 0 or interval < 1:
            raise InputError("steps must not be negative, and interval must be at least 1")
        self._check_bars_exist(dynamics)
        if trajectory is None:
            return Observer(dynamics, self).run(steps, **options)
        path = Path(trajectory).expanduser()
        check_writable(path)
        has_frames = path.exists() and path.stat().st_size > 0
        if has_frames and not force:
            check_is_trajectory(path)
        append = append and has_frames
        if append:
            drop_torn_frame(path)
        continuing = append and dynamics.nsteps > 0
        has_start = continuing or (append and ends_at_start(path, moving_images(dynamics)[-1]))
        recorded = _RecordedRun(dynamics, self, interval, continuing, has_start)
        with frame_writer(path, append) as write:
            return recorded.run(steps, write, options)

    def attach(self, dynamics: Any) -> None:
        """Make a plain ``dynamics.run()`` raise `UncertaintyExceeded` where `run` would stop."""
        self._check_bars_exist(dynamics)
        dynamics.attach(Observer(dynamics, self))

    def objection(self, atoms: Atoms) -> Objection | None:
        """Return why this structure is not trusted and its worst atom, or None if it is."""
        return objection(atoms, self.limits(model_of(atoms)))

    def _check_bars_exist(self, dynamics: Any) -> None:
        for atoms in moving_images(dynamics):
            model_of(atoms).model.require_calibration()
            for name in self.given_limits:
                model_of(atoms).get_property(name, atoms)  # raises if the model lacks this bar


class _RecordedRun:
    """A guarded run that writes every ``interval``-th frame and its last one.

    ``has_start`` says that the file already ends with the run's first frame.
    """

    def __init__(
        self, dynamics: Any, guard: Guard, interval: int, continuing: bool, has_start: bool
    ) -> None:
        self._interval = interval
        self._step_in_file = dynamics.nsteps if has_start else None
        self._has_unwritten_step = False
        self._observer = Observer(dynamics, guard, self._on_step, continuing=continuing)

    def run(self, steps: int, write: Callable[[Atoms], Any], options: dict[str, Any]) -> Outcome:
        """Take up to ``steps`` steps, and pass the frames to ``write``."""
        self._write = write
        observer = self._observer
        try:
            outcome = observer.run(steps, **options)
        except KeyboardInterrupt:
            self._write_latest_step()
            raise
        if outcome.stopped and not observer.broken and outcome.step != observer.latest_step:
            write(outcome.atoms)
        else:
            self._write_latest_step()
        return outcome

    def _on_step(self, step: int) -> None:
        self._has_unwritten_step = step != self._step_in_file
        self._step_in_file = None
        if step % self._interval == 0:
            self._write_latest_step()

    def _write_latest_step(self) -> None:
        frames = self._observer.latest_frames() if self._has_unwritten_step else []
        self._has_unwritten_step = False
        for atoms in frames:
            self._write(atoms)
