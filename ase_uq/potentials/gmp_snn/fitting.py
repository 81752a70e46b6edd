"""The stages of one fit of the built-in potential, for `GMPPotential.fit`.

The main stage trains on all labels. If they include stresses, a short trial without the stresses
follows. It detects stress labels that contradict the energies, as a wrong sign or unit does. A
constant gap between the stress and the slope of the energy is no such fault: it is the Pulay
stress, which a `PulayTracker` fits during the main stage.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from ase import units
from scipy.special import stdtrit

from ase_uq.errors import AseUqWarning
from ase_uq.potentials.gmp_snn.gradients import ModelInTraining
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.pulay_tracker import PulayTracker, residuals
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.training.batches import TrainingBatch, endless_draws
from ase_uq.potentials.training.budget import Budget
from ase_uq.potentials.training.trainer import Schedule, Trainer


@dataclass(frozen=True)
class StressTrialSettings:
    """The trial without stress labels, and when it rejects them. The values were set by hand."""

    budget_share: float = 0.08
    """The share of the fit's steps or seconds that the trial takes."""
    min_steps: int = 150
    """The shortest trial."""
    rate_factor: float = 0.2
    """The trial's learning rate, over that of the fit."""
    min_fit_steps: int = 300
    """A shorter fit gets no trial, as its errors fall with more steps whatever the labels are."""
    sample_structures: int = 150
    """Errors are measured on at most this many training structures."""
    energy_gain: float = 1.6
    """The trial is much better if it divides the energy error by this factor."""
    energy_margin: float = 1e-4
    """eV per atom that it must gain on top, so that tiny errors decide nothing."""
    force_gain: float = 1.3
    """The trial is also much better if it divides the force error by this factor."""
    force_margin: float = 1e-3
    """eV/Å that it must gain on top."""
    min_conflict: float = 0.4
    """GPa. The stress labels are dropped only if the trial's stress is this far from them."""
    min_conflict_slope: float = 0.3
    """The regression of those stress errors on the labels must also have this slope."""
    false_alarm_rate: float = 1e-3
    """The significance level at which that slope must differ from zero."""
    refit_steps: int = 2000
    """The steps of a new fit without stress, unless the first fit had fewer."""
    min_refit_share: float = 0.5
    """That new fit has at least this share of the first fit's steps."""


STRESS_TRIAL = StressTrialSettings()


class _Errors(NamedTuple):
    """A model's mean absolute errors on some training structures."""

    energy: float
    """eV per atom."""
    force: float
    """eV/Å."""
    stress_conflict: float
    """GPa in the worst component if the errors look like a wrong sign or unit, and else zero."""

    def is_far_under(self, other: _Errors) -> bool:
        """Tell whether the energy error or the force error is much lower than the other's."""
        energy_limit = STRESS_TRIAL.energy_gain * self.energy + STRESS_TRIAL.energy_margin
        force_limit = STRESS_TRIAL.force_gain * self.force + STRESS_TRIAL.force_margin
        return other.energy > energy_limit or other.force > force_limit


@dataclass
class GMPFit:
    """One fit, from the model ``start``, on an endless stream of ``batches``.

    `model` and `history` always show the best weights so far, also after an interrupt.
    """

    start: GMPModel
    batches: Iterator[TrainingBatch]
    structures: Sequence[TrainingBatch]
    """All structures, which the next two divide."""
    training: Sequence[TrainingBatch]
    validation: Sequence[TrainingBatch]
    max_steps: int | None
    dropout: float
    device: str
    seed: int
    dropped_stress: bool = False
    """Whether the trial has rejected the stress labels."""
    _kept_trainer: Trainer | None = field(default=None, init=False)
    """The trainer whose weights are the result so far."""

    @property
    def model(self) -> GMPModel:
        """The best model so far. It has no Pulay stress if the stress labels were dropped."""
        model = self._kept_trainer.best if self._kept_trainer else self.start
        return replace(model, pulay=PulayStress()) if self.dropped_stress else model

    @property
    def history(self) -> list[dict[str, float]]:
        """The step and the validation loss at each checkpoint of that model's training."""
        return self._kept_trainer.history if self._kept_trainer else []

    def run(self, schedule: Schedule, tracker: PulayTracker | None, trained: bool) -> None:
        """Run the main stage. ``trained`` says that the start has been trained before."""
        network = ModelInTraining(self.start, self.dropout, self.device, self.seed)
        after_checkpoint = partial(tracker.after_checkpoint, network) if tracker else None
        self._kept_trainer = Trainer(network, schedule, after_checkpoint)
        if tracker and trained:
            tracker.revise(network)
        self._kept_trainer.run(self.batches, self.validation)

    def try_without_stress(self, schedule: Schedule, seconds: float | None) -> None:
        """Train on briefly without the stress, and keep to that if the other labels gain much.

        Stress labels may contradict the slope of the energies, through a unit or a sign. They
        outnumber the energies, so a fit follows them and spoils the energies.
        """
        steps = int(self.history[-1]["step"])
        if steps < STRESS_TRIAL.min_fit_steps:
            return
        trial_steps = int(STRESS_TRIAL.budget_share * steps)
        trial_schedule = _without_stress(schedule, trial_steps, STRESS_TRIAL.rate_factor, seconds)
        trial = self._trainer(trial_schedule)
        trial.run(self.batches, [])
        sample = self.training[:: 1 + len(self.training) // STRESS_TRIAL.sample_structures]
        before = _errors(self.model, sample)
        after = _errors(trial.best, sample)
        conflict = after.stress_conflict
        if not after.is_far_under(before) or conflict < STRESS_TRIAL.min_conflict:
            return

        budget = Budget(int(trial.history[-1]["step"]), None, schedule.budget.progress)
        if not self._gain_carries_over(replace(trial_schedule, budget=budget), schedule, sample):
            return

        self._kept_trainer = trial
        self.dropped_stress = True
        if seconds is None:  # weights that followed wrong labels are a poor start, so try anew
            share = np.clip(STRESS_TRIAL.refit_steps / steps, STRESS_TRIAL.min_refit_share, 1)
            refit_schedule = _without_stress(schedule, int(share * steps), 1.0, None)
            refit = self._trainer(refit_schedule, self.start)
            refit.run(self.batches, self.validation)
            refit_errors = _errors(refit.best, sample)
            if refit_errors.energy < after.energy:
                self._kept_trainer = refit
                after = refit_errors
        warnings.warn(
            f"the stress labels disagree with the slope of the energies by about "
            f"{conflict:.2g} GPa, so they were left out of training. That took the energy "
            f"error from {1e3 * before.energy:.2g} to {1e3 * after.energy:.2g} meV/atom. Check "
            "their unit and sign",
            AseUqWarning,
            stacklevel=3,
        )

    def _gain_carries_over(
        self, trial_schedule: Schedule, schedule: Schedule, sample: Sequence[TrainingBatch]
    ) -> bool:
        """Repeat the trial on half of the sample, and tell whether the other half gains much.

        The errors of a few structures fall with any further steps, and also as the network follows
        the noise of their energies. So a control with the stress labels gets the same steps.
        """
        size = len(next(self.batches).sizes)
        errors = []
        for stress_weight in (0.0, schedule.stress_weight):
            draws = endless_draws(sample[::2], [], size, np.random.default_rng(self.seed))
            trainer = self._trainer(replace(trial_schedule, stress_weight=stress_weight))
            trainer.run(map(TrainingBatch.join, draws), [])
            errors.append(_errors(trainer.best, sample[1::2]))
        without_stress, control = errors
        return without_stress.is_far_under(control)

    def _trainer(self, schedule: Schedule, start: GMPModel | None = None) -> Trainer:
        """Return a trainer that begins at ``start``, or by default at the best model so far."""
        network = ModelInTraining(start or self.model, self.dropout, self.device, self.seed)
        return Trainer(network, schedule)


def _without_stress(
    schedule: Schedule, steps: int, rate_factor: float, seconds: float | None
) -> Schedule:
    """Return the schedule with no weight on the stress, a new budget and a scaled rate."""
    budget = Budget(max(steps, STRESS_TRIAL.min_steps), seconds, schedule.budget.progress)
    rate = rate_factor * schedule.learning_rate
    return replace(schedule, budget=budget, learning_rate=rate, stress_weight=0.0)


def _errors(model: GMPModel, structures: Sequence[TrainingBatch]) -> _Errors:
    """Measure the errors. A constant shift of all energies per atom does not count."""
    energies, forces, stresses = residuals(ModelInTraining(model, 0.0, "cpu", 0), structures)
    energies /= [len(structure.numbers) for structure in structures]
    labels = np.concatenate([structure.virials / structure.volumes for structure in structures])
    known = np.isfinite(labels[:, 0, 0])
    return _Errors(
        float(abs(energies - np.median(energies)).mean()),
        float(abs(np.nan_to_num(forces)).mean()),
        _conflict(stresses[known].reshape(-1, 9), labels[known].reshape(-1, 9)),
    )


def _conflict(errors: np.ndarray, labels: np.ndarray) -> float:
    """Return the size in GPa of stress errors (S, 9) that correlate with the labels, or else 0.

    A wrong sign or unit gives errors in proportion to the labels. A Pulay stress gives a constant,
    and a network that has followed the noise of a few energies gives errors at random.
    """
    if len(labels) < 3:  # a line through two points leaves no scatter to judge it by
        return 0.0
    errors = errors - errors.mean(axis=0)
    labels = labels - labels.mean(axis=0)
    size = float(abs(errors).max(axis=1).mean() / units.GPa)
    if not labels.any():  # zeros that stand for no stress
        return size
    squares = (labels**2).sum(axis=1)
    products = (errors * labels).sum(axis=1)
    slope = products.sum() / squares.sum()
    degrees_of_freedom = len(labels) - 2
    standard_error = (
        np.std(products - slope * squares) / squares.mean() / np.sqrt(degrees_of_freedom)
    )
    # ``stdtrit`` is the quantile of Student's t distribution, and the test is two-sided.
    margin = stdtrit(degrees_of_freedom, 1 - STRESS_TRIAL.false_alarm_rate / 2) * standard_error
    return size if abs(slope) > max(STRESS_TRIAL.min_conflict_slope, margin) else 0.0
