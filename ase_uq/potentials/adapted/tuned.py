"""`TunedPotential`: a fine-tuned copy of the network of a pretrained model."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.data.example import Example
from ase_uq.data.labels import rows_among, training_examples
from ase_uq.data.theory import check_one_level
from ase_uq.errors import InputError, ModelFileError
from ase_uq.potentials.adapted.base import AdaptedPotential, fitted, stored_base, stored_held_out
from ase_uq.potentials.adapted.tuner import TuningOptions, Tuner
from ase_uq.potentials.base import (
    CrossValidationResiduals,
    Potential,
    Prediction,
    State,
    Supplied,
    bypasses_predict,
)
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.training.torch_network import TorchNetwork
from ase_uq.runtime.interrupts import Interruption
from ase_uq.storage.arrays import checked, prefixed
from ase_uq.structures.electronic_state import check_one_state
from ase_uq.structures.identity import structure_keys

FEWEST = 5
STEPS_PER_LABEL, RETRAINING_STEPS = 20, (60, 400)
"""The default budget of `retrain`, and its two limits."""


class TunedPotential(AdaptedPotential):
    """A copy of the base's network with tuned weights, and an energy offset for each element.

    `CorrectedPotential` makes one for any base whose network can be trained.
    """

    backend = "tuned"
    brief_retraining = MappingProxyType({"max_steps": 40})

    def __init__(self, base: Potential, *, seed: int = 0) -> None:
        super().__init__(base, seed=seed)
        self._network: TorchNetwork | None = None
        self._ratio = np.nan

    @property
    def network(self) -> TorchNetwork:
        return fitted(self._network)

    @property
    def error_ratio(self) -> float:
        """The held-out force error over the base's, or NaN if no label was held out."""
        return self._ratio

    def tunable(self) -> TorchNetwork | None:
        return self._network

    def fit(self, frames: Iterable[Atoms], **options: Any) -> Self:
        """Tune a fresh copy of the base on five or more labelled structures.

        ``max_steps`` and ``max_seconds`` are for all of the fit. The other ``options`` are
        ``batch_size``, ``learning_rate``, ``progress`` and the weights of `GMPPotential.fit`.
        If tuning is interrupted, the potential keeps the best weights so far.
        """
        settings = self._options(options)
        usable = training_examples(frames)
        facts = self._facts(usable, by_energy=True)
        if len(keys := np.unique(structure_keys(own.atoms for own in usable.values()))) < FEWEST:
            raise InputError(f"tuning needs at least {FEWEST} different labelled structures")
        unbiased = self.base
        while isinstance(unbiased, TunedPotential):  # trials must not start from what they score
            if not np.isin(keys, np.asarray(unbiased.training_keys)).any():
                break
            unbiased = unbiased.base
        interruption = Interruption()
        outcome = Tuner(self.base, usable, settings, self.seed, interruption).validated(unbiased)
        self._take(*outcome, facts)
        interruption.release()
        return self

    def fit_options(self) -> frozenset[str]:
        return frozenset(field.name for field in fields(TuningOptions))

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        usable = training_examples(frames)
        afresh = restart or self._network is None
        if not options.keys() & {"max_steps", "max_seconds"}:
            steps = STEPS_PER_LABEL * len(usable if afresh else new)
            options["max_steps"] = int(np.clip(steps, *RETRAINING_STEPS))
        facts = self._facts(usable, by_energy=False, earlier=self.base if afresh else self)
        tuner = Tuner(self.base, usable, self._options(options), self.seed + len(usable))
        start = tuner.original if afresh else self.network
        self._take(tuner.continued(start, rows_among(usable, new)), None, np.nan, facts)

    def predict(self, atoms: Atoms) -> Prediction:
        return self.network.predictions([atoms])[0]

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        if bypasses_predict(self, "predict_all"):
            return super().predict_all(frames, device)
        return self.network.predictions(frames)

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        return [np.asarray(prediction.latents) for prediction in self.predict_all(frames)]

    def state(self) -> State:
        settings, arrays = self._base_state()
        if self._network:
            settings |= {
                "error_ratio": None if np.isnan(self._ratio) else self._ratio,
                "elements": sorted(self.elements or ()),
                "electronic_state": self.electronic_state,
                "level_of_theory": self.level_of_theory,
            }
            arrays |= prefixed("weights", self._network.weights())
            arrays |= self._held_out_arrays() | self.pulay.arrays()
            arrays["training_keys"] = np.asarray(self.training_keys)
        return settings, arrays

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        base = stored_base(settings, arrays, supplied)
        if not base.tunable():
            raise ModelFileError("holds tuned weights, which this form of its base cannot take")
        potential = cls(base, seed=settings["seed"])
        if "elements" in settings:
            network = base.tunable().copy()
            weights = {
                name: checked(arrays, f"weights/{name}", values.shape)
                for name, values in network.weights().items()
            }
            network.load(weights)
            network.pulay = PulayStress.from_arrays(arrays)
            facts = {name: settings[name] for name in ("electronic_state", "level_of_theory")}
            facts["elements"] = frozenset(map(int, settings["elements"]))
            facts["training_keys"] = checked(arrays, "training_keys", (None,), "i")
            ratio = float(settings["error_ratio"] or np.nan)
            potential._take(network, stored_held_out(arrays), ratio, facts)
        return potential

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_state, (*self.state(), self.supplied())

    def _options(self, options: Mapping[str, Any]) -> TuningOptions:
        if unknown := options.keys() - (allowed := self.fit_options()):
            raise InputError(
                f"unknown fit option {min(unknown)!r}; there are {', '.join(sorted(allowed))}"
            )
        return TuningOptions(**options)

    def _facts(
        self, usable: Mapping[int, Example], by_energy: bool, earlier: Potential | None = None
    ) -> dict[str, Any]:
        """Return the attributes that describe the labels, after refusing a mix of kinds."""
        frames = [own.atoms for own in usable.values()]
        seen = (earlier or self.base).training_keys
        return {
            "electronic_state": check_one_state(training=frames),
            "level_of_theory": check_one_level(frames, by_energy=by_energy),
            "elements": frozenset(number for own in frames for number in own.numbers.tolist()),
            "training_keys": np.union1d(
                structure_keys(frames), seen if seen is not None else structure_keys([])
            ),
        }

    def _take(
        self,
        network: TorchNetwork,
        held_out: CrossValidationResiduals | None,
        ratio: float,
        facts: Mapping[str, Any],
    ) -> None:
        digest = hashlib.sha256(self.base.fingerprint.encode())
        for values in (network.weights() | network.pulay.arrays()).values():
            digest.update(values.tobytes())
        self._network = network
        self.pulay = network.pulay
        self.fingerprint = digest.hexdigest()
        self.held_out = held_out
        self._ratio = ratio
        vars(self).update(facts)
