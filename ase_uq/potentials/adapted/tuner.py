"""Tuning a copy of a network within a time limit, with errors on labels that it has not seen."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from ase_uq.potentials.training.torch_network import TorchNetwork
from ase_uq.potentials.training.pulay_fit import PulayFit
from ase_uq.potentials.training.tuning import WEIGHTS, TuningTarget, fine_tune
from ase_uq.runtime.interrupts import Interruption
from ase_uq.structures.identity import structure_keys

PASSES, MOST_STEPS, SECONDS = 24, 3000, 600.0
"""The default budget: so many steps for each label, up to a limit in steps and one in time."""
FOLDS, TRIAL_SHARE = 3, 0.4
"""A trial leaves out one fold of the labels. All trials together get this share of the steps."""
FEWEST_SCORED, ENOUGH_SCORED, MOST_SCORED = 9, 19, 100
"""Held-out errors. The first two are what bars need at α = 0.1 and 0.05."""
SAMPLE, SAMPLE_SHARE = 60, 0.05
"""Offsets are fitted to this many labels, or to what this share of the time allows."""


@dataclass(frozen=True)
class TuningOptions:
    """What `TunedPotential.fit` takes."""

    max_steps: int | None = None
    max_seconds: float | None = None
    batch_size: int = 1
    learning_rate: float | None = None
    energy_weight: float = WEIGHTS[0]
    force_weight: float = WEIGHTS[1]
    stress_weight: float = WEIGHTS[2]
    progress: bool | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        positive = "max_steps", "max_seconds", "batch_size", "learning_rate", "energy_weight"
        check_positive(**{name: getattr(self, name) for name in positive})
        if not (self.force_weight >= 0 and self.stress_weight >= 0):
            raise InputError("no weight may be negative")


class TuningResult(NamedTuple):
    network: TorchNetwork
    held_out: CrossValidationResiduals
    error_ratio: float
    """The held-out force error over the base's."""


class Tuner:
    """One fit. ``examples`` are keyed by their place among the user's frames.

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
        self._began = time.monotonic()
        self.base = base
        self.options = options
        self.rng = np.random.default_rng(seed)
        self.places = list(examples)
        self.examples = list(examples.values())
        self.original: TorchNetwork = base.tunable()
        if options.device and options.device.partition(":")[0] != self.original.device.type:
            raise InputError(
                f"a network is tuned where it is, so load the base on {options.device!r} too"
            )
        self.steps = options.max_steps
        self.seconds = options.max_seconds
        if not (self.steps or self.seconds):
            self.steps = min(PASSES * len(examples), MOST_STEPS)
            self.seconds = SECONDS
        self._with_energy = [i for i, own in enumerate(self.examples) if loss_weights(own.atoms)[0]]
        self._targets: dict[int, TuningTarget] = {}
        self._before: dict[int, Prediction] = {}
        self._taken = 0
        self._pace = 0.0
        self._sample = self._first_sample()

    def continued(self, start: TorchNetwork, emphasis: Sequence[int]) -> TorchNetwork:
        """Return a copy of ``start`` that was tuned on all examples."""
        network = start.copy()
        rows = range(len(self.examples))
        self._prepare(network, start, self._sample)
        self._tune(network, rows, emphasis, 1.0, self._left(len(self._sample)), "")
        self._refit_offsets(network, self._sample)
        return network

    def validated(self, unbiased: Potential) -> TuningResult:
        """Tune without a fold, score that, and then go on from the trials' mean with all.

        The trials start from ``unbiased``: the base, or what that was tuned from.
        """
        keys = structure_keys(own.atoms for own in self.examples)
        folds = self._folds(keys, unbiased.training_keys)
        start = unbiased.tunable()
        trials = np.unique(folds[folds >= 0])
        scored = np.flatnonzero(folds >= 0).tolist()
        network = start.copy()
        weights = []
        found: dict[int, Residual] = {}
        plain: dict[int, Residual] = {}
        seconds = self._left(2 * len(scored) + 2 * len(self._sample)) * TRIAL_SHARE
        for number, fold in enumerate(trials, 1):
            rows = np.flatnonzero(folds != fold)
            tested = np.flatnonzero(folds == fold).tolist()
            network.load(start.weights())
            sample = [row for row in self._sample if folds[row] != fold]
            sample = sample or [row for row in self._with_energy if folds[row] != fold][:1]
            self._prepare(network, start, sample)
            note = f"trial {number} of {len(trials)}"
            share = TRIAL_SHARE / len(trials)
            if not self._interruption.happened:
                self._tune(network, rows.tolist(), (), share, seconds / len(trials), note)
                weights.append(network.weights())
            found |= {row: self._residual(self._predict(network, row), row) for row in tested}
            plain |= self._untuned_residuals(sample, tested)
        ratio = np.nan
        if scored:  # the small term keeps the ratio defined where the base is exact
            ratio = (mean_error(found.values()) + 1e-12) / (mean_error(plain.values()) + 1e-12)
        if ratio >= 1:  # the labels have nothing to teach but their energy zero and Pulay stress
            network.load(self.original.weights())
            found = plain
            ratio = 1.0
            self._prepare(network, self.original, self._sample)
        else:
            if weights and start is self.original:
                network.load({name: np.mean([w[name] for w in weights], 0) for name in weights[0]})
            else:
                network.load(self.original.weights())
            self._prepare(network, network, self._sample)
            rows = np.arange(len(keys))
            seconds = self._left(len(self._sample))
            if not self._interruption.happened:
                self._tune_on_all(network, rows.tolist(), seconds)
        residuals = [
            found.get(row) or Residual.unknown(len(example.atoms))
            for row, example in enumerate(self.examples)
        ]
        return TuningResult(network, as_held_out(keys, folds, residuals), ratio)

    def _tune_on_all(self, network: TorchNetwork, rows: Sequence[int], seconds: float) -> None:
        before = network.weights()
        self._tune(network, rows, (), 1 - TRIAL_SHARE, seconds, "all labels")
        self._refit_offsets(network, self._sample)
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
        rows = self._sample[:ENOUGH_SCORED]
        return mean_error(self._residual(self._predict(network, row), row) for row in rows)

    def _first_sample(self) -> list[int]:
        """Return the examples that offsets are fitted to, and measure the seconds for each."""
        numbers = [self.examples[row].atoms.numbers for row in self._with_energy]
        order = representative(numbers, SAMPLE, self.rng)
        needed = spanning(numbers, order)
        sample = []
        times = []
        for place in dict.fromkeys([*needed, *order]):
            spent = time.monotonic() - self._began
            if place not in needed and self.seconds and spent > SAMPLE_SHARE * self.seconds:
                break
            sample.append(self._with_energy[place])
            self._predict(self.original, sample[-1])
            times.append(time.monotonic() - self._began - spent)
        self._pace = float(np.mean(times[1:] or times))  # the first call may compile
        return sample

    def _folds(self, keys: np.ndarray, seen: np.ndarray | None) -> np.ndarray:
        """Return each example's fold, or -1 if it is always trained on. Copies stay together."""
        usable = np.setdiff1d(keys[self._with_energy], [] if seen is None else seen)
        order = self.rng.permutation(usable).tolist()
        # A label that alone fixes an element's energy has an error of no use to the bars.
        numbers = [self.examples[row].atoms.numbers for row in self._with_energy]
        rows = sorted(range(len(numbers)), key=lambda row: keys[self._with_energy[row]] in usable)
        kept = set(keys[self._with_energy][spanning(numbers, rows)].tolist())
        spare = [key for key in order if key not in kept]
        if len(kept) > 1 and len(spare) >= FEWEST_SCORED:
            order = spare
        most = MOST_SCORED
        if self.seconds:
            most = min(most, max(FEWEST_SCORED, int(SAMPLE_SHARE * self.seconds / self._pace)))
        size = min(-(-len(set(keys[self._with_energy])) // FOLDS), most)
        order = order[: min(most, size * -(-ENOUGH_SCORED // size))]
        if len(set(keys[self._with_energy])) < 2:
            order = []
        return assign_folds(keys, np.array(order), np.arange(len(order)) // size)

    def _tune(
        self,
        network: TorchNetwork,
        rows: Sequence[int],
        emphasis: Sequence[int],
        share: float,
        seconds: float,
        note: str,
    ) -> None:
        steps = self.steps and max(1, round(share * self.steps))
        budget = Budget(steps, seconds if self.seconds else None, self.options.progress)
        budget.note = note
        rate = self.options.learning_rate or network.learning_rate
        with self._interruption.held():
            self._taken += fine_tune(
                network, self._batches(rows, emphasis), budget, rate, self.original
            )

    def _batches(self, rows: Sequence[int], emphasis: Sequence[int]) -> Iterator[list[TuningTarget]]:
        draws = endless_draws(rows, emphasis, min(self.options.batch_size, len(rows)), self.rng)
        unlike = variations([self.examples[row].atoms for row in rows], self.rng)
        sample = [row for row in self._sample if row in rows] or self._sample
        shift = self._shift(self._predictions(self.original, sample))
        scored = [self.examples[row] for row in self._with_energy]
        share = replay_share([own.atoms for own in scored], np.array([o.energy for o in scored]))
        for step in count(1):
            batch = [self._target(row) for row in next(draws)]
            if int(step * share) > int((step - 1) * share):
                batch += self._replayed(next(unlike), shift)
            yield batch

    def _target(self, row: int) -> TuningTarget:
        if row not in self._targets:
            own = self.examples[row]
            options = self.options
            weights = options.energy_weight, options.force_weight, options.stress_weight
            with naming(f"training frame {self.places[row]}"):
                judged = self.base.judged_atoms(own.atoms)
                self._targets[row] = TuningTarget.of(self.original, own, judged, weights)
        return self._targets[row]

    def _replayed(self, atoms: Atoms, shift: np.ndarray) -> list[TuningTarget]:
        try:
            (own,) = self.original.predictions([atoms])
        except InputError:  # as where GemNet-OC's only tagged atom was taken out
            return []
        example = Example(atoms, own.energy + shift[atoms.numbers].sum(), own.forces, None)
        return [TuningTarget.of(self.original, example, self.base.judged_atoms(atoms), WEIGHTS)]

    def _predict(self, network: TorchNetwork, row: int) -> Prediction:
        if network is self.original and row in self._before:
            return self._before[row]
        with self._interruption.held():
            return self._predict_anew(network, row)
        return self._predict_anew(network, row)

    def _predict_anew(self, network: TorchNetwork, row: int) -> Prediction:
        with naming(f"training frame {self.places[row]}"):
            (own,) = network.predictions([self.examples[row].atoms])
            finite(own.energy, "energy")
        if network is self.original:
            self._before[row] = replace(own, latents=None)
        return own

    def _predictions(self, network: TorchNetwork, rows: Sequence[int]) -> dict[int, Prediction]:
        return {row: self._predict(network, row) for row in rows}

    def _shift(self, predictions: Mapping[int, Prediction]) -> np.ndarray:
        """Return what the predicted energies lack, (119,) in eV for each atom."""
        left = [self.examples[row].energy - answer.energy for row, answer in predictions.items()]
        numbers = [self.examples[row].atoms.numbers for row in predictions]
        return energies_by_element(numbers, np.array(left))

    def _pulay(self, predictions: Mapping[int, Prediction], present: PulayStress) -> PulayStress:
        """Return the labels' Pulay stress, from the predictions of a network with ``present``."""
        rows = [row for row, answer in predictions.items() if answer.stress is not None]
        fit = PulayFit({row: self.examples[row] for row in rows})
        if not (fit.rows and self.options.stress_weight):
            return present
        residuals = [self._residual(predictions[row], row) for row in fit.rows]
        energies = np.array([residual.energy for residual in residuals])
        stresses = np.array([residual.stress[:3].mean() for residual in residuals])
        return fit.revised(present, energies, stresses, earlier=present)

    def _prepare(self, network: TorchNetwork, twin: TorchNetwork, rows: Sequence[int]) -> None:
        """Fit the offsets and the Pulay stress of a network that has the weights of ``twin``."""
        predictions = self._predictions(twin, rows)
        network.offsets = twin.offsets + self._shift(predictions)
        network.pulay = self._pulay(predictions, twin.pulay)

    def _refit_offsets(self, network: TorchNetwork, rows: Sequence[int]) -> None:
        """The Pulay stress stays, since the weights were tuned together with it."""
        network.offsets = network.offsets + self._shift(self._predictions(network, rows))

    def _untuned_residuals(
        self, sample: Sequence[int], tested: Sequence[int]
    ) -> dict[int, Residual]:
        """Return the base's residuals, with the offsets and the Pulay stress of ``sample``."""
        base = self.original
        seen = self._predictions(base, sample)
        shift = self._shift(seen)
        pulay = self._pulay(seen, base.pulay)
        residuals = {}
        for row, prediction in self._predictions(base, tested).items():
            atoms = self.examples[row].atoms
            energy, forces, stress = self._residual(prediction, row)
            energy += shift[atoms.numbers].sum()
            residuals[row] = Residual(
                energy, forces, stress + pulay.of(atoms) - base.pulay.of(atoms)
            )
        return residuals

    def _residual(self, prediction: Prediction, row: int) -> Residual:
        label = self.examples[row]
        residual = Residual.between(prediction, label, len(label.atoms))
        residual.forces[~self.base.judged_atoms(label.atoms)] = np.nan
        return residual

    def _left(self, predictions: int) -> float:
        """Return the seconds for training, if so many predictions are still to come."""
        spent = time.monotonic() - self._began + (predictions + 20) * self._pace
        return max((self.seconds or 0.0) - spent, 1e-3)

    def _warn_if_cut_short(self) -> None:
        by_default = not (self.options.max_steps or self.options.max_seconds)
        if by_default and self._taken < (wanted := PASSES * len(self.examples)) * 0.9:
            warnings.warn(
                f"tuning took {self._taken} steps, the most that the default budget allows, and "
                f"these labels could use about {wanted}. For a better model, give a larger "
                "max_seconds (--max-seconds)",
                AseUqWarning,
                stacklevel=4,
            )
