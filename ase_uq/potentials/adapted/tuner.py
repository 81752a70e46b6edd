"""`Tuner`: fine-tuning a copy of a pretrained network within a budget, for `TunedPotential`.

A first fit is cross-validated. Each "trial" tunes a copy without one fold of the labels and
predicts that fold, which gives errors to calibrate on. The final network starts from the mean of
the trials' weights and is tuned on all labels. Per-element energy offsets and the Pulay stress (a
constant gap between the labels' stress and the slope of their energy) are fitted directly, on a
sample of the labels. A "row" is an index into `Tuner.examples`, and a "key" is a hash that
identifies a structure. A label is "scored" if a trial holds it out.
"""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.data.composition import energies_by_element, representative, spanning
from ase_uq.data.example import Example, loss_weights
from ase_uq.data.labels import naming
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.potentials.adapted.cross_validation import (
    Residual,
    as_held_out,
    assign_folds,
    mean_error,
)
from ase_uq.potentials.adapted.replay import replay_share, variations
from ase_uq.potentials.base import CrossValidationResiduals, Potential, Prediction
from ase_uq.potentials.chunks import finite
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.training.batches import endless_draws
from ase_uq.potentials.training.budget import Budget, check_positive
from ase_uq.potentials.training.pulay_fit import PulayFit
from ase_uq.potentials.training.torch_network import TorchNetwork
from ase_uq.potentials.training.tuning import FINE_TUNING, TuningTarget, fine_tune
from ase_uq.runtime.interrupts import Interruption
from ase_uq.structures.identity import structure_keys

SECONDS = 600.0
"""The time limit of a fit for which the user gives no budget."""


@dataclass(frozen=True)
class TunerSettings:
    """How the budget and the labels of a fit are divided. The values were set by hand."""

    steps_per_label: int = 24
    """The default budget, up to ``max_steps`` and `SECONDS`."""
    max_steps: int = 3000
    """The most steps of a default budget."""
    warning_share: float = 0.9
    """A default fit warns if its limits allowed less than this share of the steps per label."""
    fold_count: int = 3
    """A fold holds at most one in this many labels. Only as many folds as needed get a trial."""
    trial_share: float = 0.4
    """The share of the budget for all trials together."""
    min_scored: int = 9
    """The number of held-out errors that 90% conformal error bars need."""
    enough_scored: int = 19
    """The number that 95% bars need. No further trial is run beyond it."""
    max_scored: int = 100
    """The most labels that are held out, in all trials together."""
    offset_sample: int = 60
    """The number of labels that the energy offsets are fitted to."""
    prediction_time_share: float = 0.05
    """The share of the time limit for predicting that sample once, or the held-out labels."""
    spare_predictions: int = 20
    """Time for this many further predictions is kept in reserve."""


TUNER = TunerSettings()


@dataclass(frozen=True)
class TuningOptions:
    """The options of `TunedPotential.fit`. They mean what they do in `GMPPotential.fit`."""

    max_steps: int | None = None
    max_seconds: float | None = None
    batch_size: int = 1
    learning_rate: float | None = None
    energy_weight: float = FINE_TUNING.loss_weights[0]
    force_weight: float = FINE_TUNING.loss_weights[1]
    stress_weight: float = FINE_TUNING.loss_weights[2]
    progress: bool | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        positive = ("max_steps", "max_seconds", "batch_size", "learning_rate", "energy_weight")
        check_positive(**{name: getattr(self, name) for name in positive})
        if not (self.force_weight >= 0 and self.stress_weight >= 0):
            raise InputError("no weight may be negative")


class TuningResult(NamedTuple):
    """A tuned network, with the residuals of its cross-validation."""

    network: TorchNetwork
    held_out: CrossValidationResiduals
    error_ratio: float
    """The held-out force error, divided by that of the base."""


@dataclass
class _Trials:
    """What the trials of a cross-validation have found. The residuals are keyed by row."""

    weights: list[dict[str, np.ndarray]] = field(default_factory=list)
    """The tuned weights of each trial that began."""
    tuned_residuals: dict[int, Residual] = field(default_factory=dict)
    untuned_residuals: dict[int, Residual] = field(default_factory=dict)

    def error_ratio(self) -> float:
        """Return the tuned error divided by the untuned, or NaN if no label was held out."""
        if not self.tuned_residuals:
            return np.nan
        # The small term keeps the ratio defined where the base is exact.
        tuned = mean_error(self.tuned_residuals.values()) + 1e-12
        untuned = mean_error(self.untuned_residuals.values()) + 1e-12
        return tuned / untuned

    def mean_weights(self) -> dict[str, np.ndarray]:
        """Return the mean of the trials' weights."""
        return {
            name: np.mean([weights[name] for weights in self.weights], axis=0)
            for name in self.weights[0]
        }


class Tuner:
    """One fit of the network of ``base``. ``examples`` are keyed by their index as frames.

    With an ``interruption``, the first Ctrl-C ends all training, and `validated` concludes with the
    weights so far. The fold of a trial that never began is scored with the untuned weights.
    """

    def __init__(
        self,
        base: Potential,
        examples: Mapping[int, Example],
        options: TuningOptions,
        seed: int,
        interruption: Interruption | None = None,
    ) -> None:
        self._interruption = interruption or Interruption(hold=False)
        self._start_time = time.monotonic()
        self.base = base
        self.options = options
        self.rng = np.random.default_rng(seed)
        self.frame_indices = list(examples)
        self.examples = list(examples.values())
        self.original: TorchNetwork = base.tunable()
        if options.device and options.device.partition(":")[0] != self.original.device.type:
            raise InputError(
                f"a network is tuned where it is, so load the base on {options.device!r} too"
            )
        self.steps = options.max_steps
        self.seconds = options.max_seconds
        if not (self.steps or self.seconds):
            self.steps = min(TUNER.steps_per_label * len(examples), TUNER.max_steps)
            self.seconds = SECONDS
        # The first loss weight is the energy's. It is zero if only the forces are labelled.
        self._rows_with_energy = [
            row for row, example in enumerate(self.examples) if loss_weights(example.atoms)[0]
        ]
        self._targets: dict[int, TuningTarget] = {}
        self._untuned_predictions: dict[int, Prediction] = {}
        self._steps_taken = 0
        self._seconds_per_prediction = 0.0
        self._offset_rows = self._choose_offset_rows()

    def continued(self, start: TorchNetwork, emphasis: Sequence[int]) -> TorchNetwork:
        """Return a copy of ``start`` that was tuned on all examples, without cross-validation.

        The rows in ``emphasis`` are drawn more often.
        """
        network = start.copy()
        rows = range(len(self.examples))
        self._fit_offsets_and_pulay(network, start, self._offset_rows)
        seconds = self._seconds_left(len(self._offset_rows))
        self._tune(network, rows, emphasis, share=1.0, seconds=seconds, note="")
        self._refit_offsets(network, self._offset_rows)
        return network

    def validated(self, unbiased: Potential) -> TuningResult:
        """Cross-validate, and then tune on all labels if the trials have shown a gain.

        The trials start from ``unbiased``: the base, or what that was tuned from if the base has
        already seen these labels.
        """
        keys = structure_keys(example.atoms for example in self.examples)
        folds = self._folds(keys, unbiased.training_keys)
        start = unbiased.tunable()
        network = start.copy()
        trials = self._run_trials(network, start, folds)
        by_row = trials.tuned_residuals
        ratio = trials.error_ratio()
        if ratio >= 1:  # the labels have nothing to teach but their energy zero and Pulay stress
            network.load(self.original.weights())
            by_row = trials.untuned_residuals
            ratio = 1.0
            self._fit_offsets_and_pulay(network, self.original, self._offset_rows)
        else:
            can_average = trials.weights and start is self.original
            network.load(trials.mean_weights() if can_average else self.original.weights())
            self._fit_offsets_and_pulay(network, network, self._offset_rows)
            seconds = self._seconds_left(len(self._offset_rows))
            if not self._interruption.happened:
                self._tune_on_all(network, list(range(len(keys))), seconds)
        residuals = [
            by_row.get(row) or Residual.unknown(len(example.atoms))
            for row, example in enumerate(self.examples)
        ]
        return TuningResult(network, as_held_out(keys, folds, residuals), ratio)

    def _run_trials(self, network: TorchNetwork, start: TorchNetwork, folds: np.ndarray) -> _Trials:
        """For each fold, reset ``network`` to ``start``, tune it without the fold, and test it."""
        trials = _Trials()
        tested_folds = np.unique(folds[folds >= 0])
        trial_count = len(tested_folds)
        scored_count = int(np.count_nonzero(folds >= 0))
        # Each scored label is predicted twice, by the tuned and by the untuned network.
        seconds = (
            self._seconds_left(2 * scored_count + 2 * len(self._offset_rows)) * TUNER.trial_share
        )
        for number, fold in enumerate(tested_folds, 1):
            trained = np.flatnonzero(folds != fold).tolist()
            tested = np.flatnonzero(folds == fold).tolist()
            network.load(start.weights())
            sample = [row for row in self._offset_rows if folds[row] != fold]
            if not sample:
                sample = [row for row in self._rows_with_energy if folds[row] != fold][:1]
            self._fit_offsets_and_pulay(network, start, sample)
            if not self._interruption.happened:
                share = TUNER.trial_share / trial_count
                note = f"trial {number} of {trial_count}"
                self._tune(network, trained, (), share, seconds / trial_count, note)
                trials.weights.append(network.weights())
            for row in tested:
                trials.tuned_residuals[row] = self._residual(self._predict(network, row), row)
            trials.untuned_residuals |= self._untuned_residuals(sample, tested)
        return trials

    def _tune_on_all(self, network: TorchNetwork, rows: Sequence[int], seconds: float) -> None:
        """Run the final stage. If it is interrupted, keep the better of its start and end."""
        before = network.weights()
        self._tune(network, rows, (), 1 - TUNER.trial_share, seconds, "all labels")
        self._refit_offsets(network, self._offset_rows)
        if not self._interruption.happened:
            self._warn_if_cut_short()
            return
        # Weights that were stopped at a high learning rate can be worse than those of the trials.
        stopped = network.weights()
        stopped_error = self._sample_error(network)
        network.load(before)
        if stopped_error < self._sample_error(network):
            network.load(stopped)

    def _sample_error(self, network: TorchNetwork) -> float:
        """Return the network's mean error on a few of the labels."""
        rows = self._offset_rows[: TUNER.enough_scored]
        return mean_error(self._residual(self._predict(network, row), row) for row in rows)

    def _choose_offset_rows(self) -> list[int]:
        """Return the rows that offsets are fitted to, and measure the time of one prediction.

        The rows needed to determine every element's offset come first, and are always taken.
        """
        numbers = [self.examples[row].atoms.numbers for row in self._rows_with_energy]
        # ``order`` is a random sample with every element, and ``needed`` are the first in it whose
        # compositions span those of the rest.
        order = representative(numbers, TUNER.offset_sample, self.rng)
        needed = spanning(numbers, order)
        sample = []
        times = []
        for index in dict.fromkeys([*needed, *order]):
            spent = time.monotonic() - self._start_time
            out_of_time = self.seconds and spent > TUNER.prediction_time_share * self.seconds
            if out_of_time and index not in needed:
                break
            sample.append(self._rows_with_energy[index])
            self._predict(self.original, sample[-1])
            times.append(time.monotonic() - self._start_time - spent)
        self._seconds_per_prediction = float(
            np.mean(times[1:] or times)
        )  # the first call may compile
        return sample

    def _folds(self, keys: np.ndarray, seen: np.ndarray | None) -> np.ndarray:
        """Return each example's fold, or -1 if it is always trained on. Copies stay together.

        ``keys`` identify the examples, and ``seen`` those that the network was trained on before.
        """
        energy_keys = keys[self._rows_with_energy]
        candidates = self._keys_to_hold_out(energy_keys, seen)
        limit = TUNER.max_scored
        if self.seconds:
            affordable = int(
                TUNER.prediction_time_share * self.seconds / self._seconds_per_prediction
            )
            limit = min(limit, max(TUNER.min_scored, affordable))
        distinct_count = len(set(energy_keys))
        fold_size = min(math.ceil(distinct_count / TUNER.fold_count), limit)
        trial_count = math.ceil(TUNER.enough_scored / fold_size)
        held_out = candidates[: min(limit, fold_size * trial_count)]
        if distinct_count < 2:
            held_out = []
        return assign_folds(keys, np.array(held_out), np.arange(len(held_out)) // fold_size)

    def _keys_to_hold_out(self, energy_keys: np.ndarray, seen: np.ndarray | None) -> list[int]:
        """Return, in random order, the keys of the labels that a trial may leave out."""
        unseen = np.setdiff1d(energy_keys, [] if seen is None else seen)
        shuffled = self.rng.permutation(unseen).tolist()
        # A label is essential if it alone fixes an element's energy offset. Its held-out error
        # would be of no use to the error bars.
        numbers = [self.examples[row].atoms.numbers for row in self._rows_with_energy]
        seen_first = sorted(range(len(numbers)), key=lambda index: energy_keys[index] in unseen)
        essential = set(energy_keys[spanning(numbers, seen_first)].tolist())
        spare = [key for key in shuffled if key not in essential]
        if len(essential) > 1 and len(spare) >= TUNER.min_scored:
            return spare
        return shuffled

    def _tune(
        self,
        network: TorchNetwork,
        rows: Sequence[int],
        emphasis: Sequence[int],
        share: float,
        seconds: float,
        note: str,
    ) -> None:
        """Tune on these rows for this ``share`` of the steps, and at most ``seconds``."""
        steps = max(1, round(share * self.steps)) if self.steps else None
        budget = Budget(steps, seconds if self.seconds else None, self.options.progress)
        budget.note = note
        rate = self.options.learning_rate or network.learning_rate
        batches = self._batches(rows, emphasis)
        with self._interruption.held():
            self._steps_taken += fine_tune(network, batches, budget, rate, self.original)

    def _batches(
        self, rows: Sequence[int], emphasis: Sequence[int]
    ) -> Iterator[list[TuningTarget]]:
        """Yield batches of these rows for ever. Some also get a replay structure.

        That is a distorted copy, labelled by the untuned network so that the tuned one does not
        forget what it knew.
        """
        draws = endless_draws(rows, emphasis, min(self.options.batch_size, len(rows)), self.rng)
        replay_structures = variations([self.examples[row].atoms for row in rows], self.rng)
        sample = [row for row in self._offset_rows if row in rows] or self._offset_rows
        shift = self._missing_offsets(self._predictions(self.original, sample))
        frames = [self.examples[row].atoms for row in self._rows_with_energy]
        energies = np.array([self.examples[row].energy for row in self._rows_with_energy])
        share = replay_share(frames, energies)
        for step in count(1):
            batch = [self._target(row) for row in next(draws)]
            if int(step * share) > int((step - 1) * share):
                batch += self._replay_targets(next(replay_structures), shift)
            yield batch

    def _target(self, row: int) -> TuningTarget:
        """Return one example in the form that the tuning loop takes. It is cached."""
        if row not in self._targets:
            example = self.examples[row]
            options = self.options
            weights = (options.energy_weight, options.force_weight, options.stress_weight)
            with naming(f"training frame {self.frame_indices[row]}"):
                # This is the mask of the atoms whose forces count.
                judged = self.base.judged_atoms(example.atoms)
                self._targets[row] = TuningTarget.of(self.original, example, judged, weights)
        return self._targets[row]

    def _replay_targets(self, atoms: Atoms, shift: np.ndarray) -> list[TuningTarget]:
        """Label a structure with the untuned network, or return [] if that refuses it."""
        try:
            (prediction,) = self.original.predictions([atoms])
        except InputError:  # as where GemNet-OC's only tagged atom was taken out
            return []
        energy = prediction.energy + shift[atoms.numbers].sum()
        example = Example(atoms, energy, prediction.forces, None)
        judged = self.base.judged_atoms(atoms)
        return [TuningTarget.of(self.original, example, judged, FINE_TUNING.loss_weights)]

    def _predict(self, network: TorchNetwork, row: int) -> Prediction:
        """Predict one example. The results of the untuned network are cached."""
        if network is self.original and row in self._untuned_predictions:
            return self._untuned_predictions[row]
        with self._interruption.held():
            return self._predict_anew(network, row)
        # A first Ctrl-C ended the block above. Concluding the fit still needs this prediction.
        return self._predict_anew(network, row)

    def _predict_anew(self, network: TorchNetwork, row: int) -> Prediction:
        with naming(f"training frame {self.frame_indices[row]}"):
            (prediction,) = network.predictions([self.examples[row].atoms])
            finite(prediction.energy, "energy")
        if network is self.original:
            self._untuned_predictions[row] = replace(prediction, latents=None)
        return prediction

    def _predictions(self, network: TorchNetwork, rows: Sequence[int]) -> dict[int, Prediction]:
        return {row: self._predict(network, row) for row in rows}

    def _missing_offsets(self, predictions: Mapping[int, Prediction]) -> np.ndarray:
        """Return the offsets (119,) in eV per atom that move these predictions to the labels."""
        missing = [
            self.examples[row].energy - prediction.energy for row, prediction in predictions.items()
        ]
        numbers = [self.examples[row].atoms.numbers for row in predictions]
        return energies_by_element(numbers, np.array(missing))

    def _pulay(self, predictions: Mapping[int, Prediction], present: PulayStress) -> PulayStress:
        """Return the labels' Pulay stress, from the predictions of a network with ``present``."""
        rows = [row for row, prediction in predictions.items() if prediction.stress is not None]
        fit = PulayFit({row: self.examples[row] for row in rows})
        if not (fit.rows and self.options.stress_weight):
            return present
        residuals = [self._residual(predictions[row], row) for row in fit.rows]
        energies = np.array([residual.energy for residual in residuals])
        stresses = np.array([residual.stress[:3].mean() for residual in residuals])
        return fit.revised(present, energies, stresses, earlier=present)

    def _fit_offsets_and_pulay(
        self, network: TorchNetwork, twin: TorchNetwork, rows: Sequence[int]
    ) -> None:
        """Fit the offsets and the Pulay stress of a network that has the weights of ``twin``."""
        predictions = self._predictions(twin, rows)
        network.offsets = twin.offsets + self._missing_offsets(predictions)
        network.pulay = self._pulay(predictions, twin.pulay)

    def _refit_offsets(self, network: TorchNetwork, rows: Sequence[int]) -> None:
        """Refit the offsets. The Pulay stress stays, as the weights were tuned with it."""
        network.offsets = network.offsets + self._missing_offsets(self._predictions(network, rows))

    def _untuned_residuals(
        self, sample: Sequence[int], tested: Sequence[int]
    ) -> dict[int, Residual]:
        """Return the base's residuals, with the offsets and the Pulay stress of ``sample``."""
        base = self.original
        seen = self._predictions(base, sample)
        shift = self._missing_offsets(seen)
        pulay = self._pulay(seen, base.pulay)
        residuals = {}
        for row, prediction in self._predictions(base, tested).items():
            atoms = self.examples[row].atoms
            energy, forces, stress = self._residual(prediction, row)
            energy += shift[atoms.numbers].sum()
            stress = stress + pulay.of(atoms) - base.pulay.of(atoms)
            residuals[row] = Residual(energy, forces, stress)
        return residuals

    def _residual(self, prediction: Prediction, row: int) -> Residual:
        """Return prediction minus label, with NaN for the forces that do not count."""
        label = self.examples[row]
        residual = Residual.between(prediction, label, len(label.atoms))
        residual.forces[~self.base.judged_atoms(label.atoms)] = np.nan
        return residual

    def _seconds_left(self, predictions: int) -> float:
        """Return the seconds left for training, if this many predictions are still to come."""
        spent = (
            time.monotonic()
            - self._start_time
            + (predictions + TUNER.spare_predictions) * self._seconds_per_prediction
        )
        # A `Budget` must be above zero.
        return max((self.seconds or 0.0) - spent, 1e-3)

    def _warn_if_cut_short(self) -> None:
        by_default = not (self.options.max_steps or self.options.max_seconds)
        wanted = TUNER.steps_per_label * len(self.examples)
        if by_default and self._steps_taken < wanted * TUNER.warning_share:
            warnings.warn(
                f"tuning took {self._steps_taken} steps, the most that the default budget allows, "
                f"and these labels could use about {wanted}. For a better model, give a larger "
                "max_seconds (--max-seconds)",
                AseUqWarning,
                stacklevel=4,
            )
