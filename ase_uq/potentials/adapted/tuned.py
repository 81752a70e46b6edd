"""`TunedPotential`: a fine-tuned copy of the network of a pretrained model.

This module holds the potential and its saved form. The fit itself is in `tuner`. The "base" is the
pretrained potential, and a label is the reference result for one structure. The Pulay stress is the
constant gap between a DFT code's stress and the strain derivative of its energy.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.data.example import Example
from ase_uq.data.labels import rows_among, training_examples
from ase_uq.data.theory import check_one_level
from ase_uq.errors import InputError, ModelFileError
from ase_uq.potentials.adapted.base import (
    AdaptedPotential,
    require_fitted,
    stored_base,
    stored_held_out,
)
from ase_uq.potentials.adapted.tuner import Tuner, TuningOptions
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
"""The fewest different labelled structures that `TunedPotential.fit` accepts."""


@dataclass(frozen=True)
class RetuningBudget:
    """The default budget of `TunedPotential.retrain`. The values were set by hand."""

    steps_per_label: int = 20
    """Steps for each new label, or for each label at all if tuning starts afresh."""
    min_steps: int = 60
    """The shortest default retraining."""
    max_steps: int = 400
    """The longest default retraining."""


RETUNING = RetuningBudget()


class TunedPotential(AdaptedPotential):
    """A copy of the base's network with tuned weights, and an energy offset for each element.

    `CorrectedPotential` makes one for any base whose network can be trained.
    """

    backend = "tuned"
    # The options of `retrain` for the many small rounds of learning during MD.
    brief_retraining = MappingProxyType({"max_steps": 40})

    def __init__(self, base: Potential, *, seed: int = 0) -> None:
        super().__init__(base, seed=seed)
        self._network: TorchNetwork | None = None
        self._error_ratio = np.nan

    @property
    def network(self) -> TorchNetwork:
        """The tuned network. Reading it before a fit raises `NotFittedError`."""
        return require_fitted(self._network)

    @property
    def error_ratio(self) -> float:
        """The held-out force error divided by the base's, or NaN if no label was held out."""
        return self._error_ratio

    def tunable(self) -> TorchNetwork | None:
        """Return the tuned network, so that it can be tuned further, or None before a fit."""
        return self._network

    def fit(self, frames: Iterable[Atoms], **options: Any) -> Self:
        """Tune a fresh copy of the base on five or more labelled structures.

        ``max_steps`` and ``max_seconds`` are for all of the fit. The other ``options`` are
        ``batch_size``, ``learning_rate``, ``progress`` and the weights of `GMPPotential.fit`.
        If tuning is interrupted, the potential keeps the best weights so far.
        """
        settings = self._checked_options(options)
        usable = training_examples(frames)
        attributes = self._data_attributes(usable, by_energy=True)
        keys = np.unique(structure_keys(example.atoms for example in usable.values()))
        if len(keys) < FEWEST:
            raise InputError(f"tuning needs at least {FEWEST} different labelled structures")
        # Cross-validation must not start from weights that were tuned on the labels it tests.
        unbiased = self.base
        while isinstance(unbiased, TunedPotential):
            if not np.isin(keys, np.asarray(unbiased.training_keys)).any():
                break
            unbiased = unbiased.base
        interruption = Interruption()
        result = Tuner(self.base, usable, settings, self.seed, interruption).validated(unbiased)
        self._adopt(result.network, result.held_out, result.error_ratio, attributes)
        interruption.release()
        return self

    def fit_options(self) -> frozenset[str]:
        """Return the names of the options that `fit` and `retrain` take."""
        return frozenset(field.name for field in fields(TuningOptions))

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        """Tune briefly on all frames, without cross-validation; see `Potential.retrain`."""
        usable = training_examples(frames)
        afresh = restart or self._network is None
        if not options.keys() & {"max_steps", "max_seconds"}:
            steps = RETUNING.steps_per_label * len(usable if afresh else new)
            options["max_steps"] = int(np.clip(steps, RETUNING.min_steps, RETUNING.max_steps))
        attributes = self._data_attributes(
            usable, by_energy=False, earlier=self.base if afresh else self
        )
        tuner = Tuner(self.base, usable, self._checked_options(options), self.seed + len(usable))
        start = tuner.original if afresh else self.network
        network = tuner.continued(start, rows_among(usable, new))
        self._adopt(network, held_out=None, ratio=np.nan, attributes=attributes)

    def predict(self, atoms: Atoms) -> Prediction:
        """Evaluate one structure with the tuned network."""
        return self.network.predictions([atoms])[0]

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        """Evaluate structures in batches, on the device that the network is on."""
        if bypasses_predict(self, "predict_all"):
            return super().predict_all(frames, device)
        return self.network.predictions(frames)

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return the tuned network's latents for each structure."""
        return [np.asarray(prediction.latents) for prediction in self.predict_all(frames)]

    def state(self) -> State:
        """Return the base's state and, after a fit, the tuned weights and residuals."""
        settings, arrays = self._base_state()
        if self._network:
            settings |= {
                "error_ratio": None if np.isnan(self._error_ratio) else self._error_ratio,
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
        """Rebuild the base, and load the stored weights into a copy of its network."""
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
            attributes = {name: settings[name] for name in ("electronic_state", "level_of_theory")}
            attributes["elements"] = frozenset(map(int, settings["elements"]))
            attributes["training_keys"] = checked(arrays, "training_keys", (None,), "i")
            ratio = float(settings["error_ratio"] or np.nan)
            potential._adopt(network, stored_held_out(arrays), ratio, attributes)
        return potential

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy it by way of its saved state."""
        return type(self).from_state, (*self.state(), self.supplied())

    def _checked_options(self, options: Mapping[str, Any]) -> TuningOptions:
        allowed = self.fit_options()
        unknown = options.keys() - allowed
        if unknown:
            raise InputError(
                f"unknown fit option {min(unknown)!r}; there are {', '.join(sorted(allowed))}"
            )
        return TuningOptions(**options)

    def _data_attributes(
        self, usable: Mapping[int, Example], by_energy: bool, earlier: Potential | None = None
    ) -> dict[str, Any]:
        """Return the attributes that describe the labels, which must be of one state and theory.

        The state is the charge and spin. With ``by_energy``, a mix of theories that shows only in
        the energies is refused too. The ``training_keys`` are hashes of the structures, and include
        those of ``earlier``, which is the base by default.
        """
        frames = [example.atoms for example in usable.values()]
        earlier_keys = (earlier or self.base).training_keys
        if earlier_keys is None:
            earlier_keys = structure_keys([])
        return {
            "electronic_state": check_one_state(training=frames),
            "level_of_theory": check_one_level(frames, by_energy=by_energy),
            "elements": frozenset(number for atoms in frames for number in atoms.numbers.tolist()),
            "training_keys": np.union1d(structure_keys(frames), earlier_keys),
        }

    def _adopt(
        self,
        network: TorchNetwork,
        held_out: CrossValidationResiduals | None,
        ratio: float,
        attributes: Mapping[str, Any],
    ) -> None:
        """Make this the network that predicts, and update the fingerprint and attributes."""
        digest = hashlib.sha256(self.base.fingerprint.encode())
        for values in (network.weights() | network.pulay.arrays()).values():
            digest.update(values.tobytes())
        self._network = network
        self.pulay = network.pulay
        self.fingerprint = digest.hexdigest()
        self.held_out = held_out
        self._error_ratio = ratio
        vars(self).update(attributes)
