"""`CorrectedPotential`: a fixed base potential plus a learned correction (Δ-learning).

This module holds the potential, its caches and its saved form. The correction's formula and
cross-validation are in `correction`, and the way that it fades far from the labels is in `fading`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from ase_uq.data.example import Example
from ase_uq.data.labels import rows_among, training_examples
from ase_uq.errors import InputError
from ase_uq.potentials.adapted.base import (
    AdaptedPotential,
    require_fitted,
    stored_base,
    stored_held_out,
)
from ase_uq.potentials.adapted.correction import (
    CORRECTION,
    KINDS,
    Correction,
    Sample,
    cross_validated,
    new_network,
)
from ase_uq.potentials.adapted.correction_fit import CorrectionFit
from ase_uq.potentials.adapted.fading import Fading
from ase_uq.potentials.adapted.tuned import TunedPotential
from ase_uq.potentials.base import Potential, Prediction, State, Supplied, bypasses_predict
from ase_uq.potentials.chunks import finite, shown
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.registry import packed, rebuilt, unpacked
from ase_uq.runtime.interrupts import Interruption
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.structures.geometry import charge_and_spin, geometry_bytes

MAX_CACHED_RESULTS = 1000
"""The most results that `_BASE_RESULTS` keeps for one base. The oldest is dropped first."""
_BASE_RESULTS: WeakKeyDictionary[Any, dict[Any, Prediction]] = WeakKeyDictionary()
"""What each base gave for labelled structures, which active learning asks for in every round."""
_DATA_ATTRIBUTES = ("elements", "training_keys", "electronic_state", "level_of_theory")
"""The attributes that describe the labels, which are copied from the correction's network."""


class _Parts(NamedTuple):
    """The two parts of the last prediction, from which its stress may be asked for next."""

    key: tuple[Any, ...]
    base: Prediction
    # The correction network's part, without the energy offsets.
    term: Prediction


class CorrectedPotential(AdaptedPotential):
    """Any potential, adapted to a few labelled structures. The ``base`` is not changed.

    For SevenNet, CHGNet, MACE and GemNet-OC, the constructor returns a `TunedPotential`, which
    tunes a copy of the network. Any other base gets a correction: a small built-in potential
    (`GMPPotential`) that learns what the base lacks. Cross-validation chooses its strength, a
    factor from 0 (no change) to 1. Far from the labels the correction fades smoothly, and leaves
    the base with an energy offset for each element.

    `UncertainCalculator.calibrate` takes the very frames of `fit`, and uses their held-out errors.
    """

    backend = "corrected"
    learns_states = True
    brief_retraining = GMPPotential.brief_retraining

    def __new__(cls, base: Any = None, *arguments: Any, seed: int = 0, **options: Any) -> Any:
        if cls is CorrectedPotential and isinstance(base, Potential) and base.tunable():
            return TunedPotential(base, *arguments, seed=seed, **options)
        return super().__new__(cls)

    def __init__(self, base: Potential, *, seed: int = 0) -> None:
        super().__init__(base, seed=seed)
        self._correction: Correction | None = None
        self._digest = ""
        self._last: _Parts | None = None

    @property
    def correction(self) -> Correction:
        """The fitted correction. Reading it before a fit raises `NotFittedError`."""
        return require_fitted(self._correction)

    @property
    def error_ratio(self) -> float:
        """The force error in cross-validation, divided by that of the base."""
        return self.correction.error_ratio

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        """A hash of the base and the correction, or "" before a fit."""
        both = f"{self.base.fingerprint} {self._digest}"
        if not self._digest:
            return ""
        return hashlib.sha256(both.encode()).hexdigest()

    def fit(self, frames: Iterable[Atoms], **options: Any) -> Self:
        """Fit to five or more labelled structures. ``options`` go to `GMPPotential.fit`.

        If the fit is interrupted, the potential keeps the best correction so far.
        """
        samples = self._samples(training_examples(frames))
        needed = CORRECTION.fold_count
        if len({geometry_bytes(sample.label.atoms) for sample in samples}) < needed:
            raise InputError(f"a correction needs at least {needed} different labelled structures")
        options = {"validation_fraction": 0.0} | options
        if options.get("max_seconds"):
            options["max_seconds"] = options["max_seconds"] / CORRECTION.networks_per_fit
        fit = CorrectionFit(samples, self.seed, options)
        interruption = Interruption()
        with interruption.held():
            correction, held_out = fit.run(self.base)
        if interruption.happened:
            correction, held_out = fit.best_so_far()
        self._adopt(correction)
        self.held_out = held_out
        interruption.release()
        return self

    def fit_options(self) -> frozenset[str]:
        """Return the names of the training options, which are those of `GMPPotential`."""
        return GMPPotential().fit_options()

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        """Train the correction further on all frames; see `Potential.retrain`.

        Only a restart or a first fit chooses the strength anew, by a brief cross-validation.
        """
        usable = training_examples(frames)
        samples = self._samples(usable)
        new_rows = rows_among(usable, new)
        old = self._correction
        kind = type(old) if old else Correction
        strength = old.strength if old else 1.0
        error_ratio = old.error_ratio if old else 1.0
        if (restart or not old) and len(samples) >= CORRECTION.fold_count:
            steps = CORRECTION.retraining_fold_steps
            brief = {"validation_fraction": 0.0, "max_steps": steps} | options
            kind = Correction
            strength, error_ratio, _ = cross_validated(samples, self.seed, brief)
        if not strength:  # a correction that did not help may do so with more labels
            strength = CORRECTION.retraining_strength

        def train(training: list[Atoms]) -> GMPPotential:
            network: Any = rebuilt(old.network) if old and not restart else new_network(self.seed)
            network.retrain(training, new_rows, restart=not network.trained, **options)
            return network

        self._adopt(kind.fitted(samples, train, strength, error_ratio))
        self.held_out = None

    def widen_fading_to_cover(self, earlier: CorrectedPotential) -> None:
        """Widen the region of full correction to cover that of an ``earlier`` version."""
        fading = self.correction.fading.including(earlier.correction.fading)
        self._adopt(replace(self.correction, fading=fading))

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the base's prediction plus the correction."""
        parts = self._parts(atoms)
        return self.correction.added(atoms, parts.base, parts.term)

    def extra_property(self, name: str, atoms: Atoms) -> Any:
        """Return the stress, for a base that computes it only on demand."""
        if name != "stress":
            return None
        parts = self._last
        if parts is None or parts.key != self._cache_key(atoms):
            parts = self._parts(atoms)
        base = replace(parts.base, stress=self.base.extra_property(name, atoms))
        return self.correction.added(atoms, base, parts.term).stress

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        """Evaluate several structures, with cached base results for labelled ones."""
        if bypasses_predict(self, "predict_all"):
            return super().predict_all(frames, device)
        return [self.correction.applied(atoms, self._base_prediction(atoms)) for atoms in frames]

    def has_complete_batches(self) -> bool:
        """Tell whether `predict_all` includes the stress, as it does unless overridden."""
        return not bypasses_predict(self, "has_complete_batches")

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return the latents of the correction's network for each structure."""
        return self.correction.network.all_latents(frames)

    def foreign_state(self, atoms: Atoms) -> str | None:
        """Say why the correction was never trained on this charge and spin, or return None."""
        return self.correction.network.foreign_state(atoms)

    def optional_parts(self) -> dict[str, Any]:
        """Describe the states of the correction, if it has several."""
        return self._correction.network.optional_parts() if self._correction else {}

    def along_latents(self, atoms: Atoms, weights: np.ndarray) -> Prediction:
        """Differentiate the latents of the correction's network; see `LastLayer`."""
        return self.correction.network.along_latents(atoms, weights)

    def state(self) -> State:
        """Return the base's state and, after a fit, the correction and its residuals."""
        settings, arrays = self._base_state()
        correction = self._correction
        if correction:
            settings["network"], weights = packed(correction.network)
            settings["form"] = correction.form
            arrays |= prefixed("network", weights)
            arrays |= prefixed("fading", correction.fading.arrays())
            arrays |= self._held_out_arrays()
            arrays["offsets"] = correction.offsets
        return settings, arrays

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        """Rebuild the base and the correction from what `state` returned."""
        base = stored_base(settings, arrays, supplied)
        potential = super().__new__(cls)  # a stored correction stays one, whatever its base allows
        cls.__init__(potential, base, seed=settings["seed"])
        if "network" in settings:
            network: Any = unpacked(settings["network"], under("network", arrays), supplied)
            fading = Fading.from_arrays(under("fading", arrays))
            offsets = checked(arrays, "offsets", (ELEMENTS,))
            # ``kind`` is the number under which `KINDS` lists the class of the correction.
            kind, strength, error_ratio = map(float, settings["form"])
            potential._adopt(KINDS[kind](network, fading, offsets, strength, error_ratio))
            potential.held_out = stored_held_out(arrays)
        return potential

    def _adopt(self, correction: Correction) -> None:
        """Make this the correction that predicts, and update all that follows from it."""
        self._correction = correction
        self._last = None
        # The Pulay stress is the constant gap between a DFT code's stress and the strain derivative
        # of its energy.
        self.pulay = PulayStress.total([self.base.pulay, correction.network.pulay])
        self.geometry_only = self.base.geometry_only and correction.network.geometry_only
        self.pair_range = correction.network.pair_range
        vars(self).update({name: getattr(correction.network, name) for name in _DATA_ATTRIBUTES})
        self._digest = f"{correction.network.fingerprint} {correction.form}"

    def _parts(self, atoms: Atoms) -> _Parts:
        """Evaluate the base and the correction, and remember both."""
        correction = self.correction
        base = self.base.predict(atoms)
        parts = _Parts(self._cache_key(atoms), base, correction.term(atoms))
        self._last = parts
        return parts

    def _samples(self, usable: dict[int, Example]) -> list[Sample]:
        """Pair each label with the base's prediction."""
        examples = list(usable.values())
        return [
            Sample(example, self._base_prediction(example.atoms))
            for example in shown(examples, "base")
        ]

    def _base_prediction(self, atoms: Atoms) -> Prediction:
        """Return the base's results. They are cached for structures that carry labels."""
        base = self.base
        if not isinstance(atoms.calc, SinglePointCalculator):
            return base.predict_with_stress(atoms)
        # A reloaded potential wraps the same calculator, so the cache belongs to that if it can.
        calculators = base.supplied().calculators
        cache = _BASE_RESULTS.setdefault(calculators[0] if calculators else base, {})
        key = self._cache_key(atoms)
        if key not in cache:
            if len(cache) >= MAX_CACHED_RESULTS:
                del cache[next(iter(cache))]
            prediction = base.predict_with_stress(atoms)
            finite(prediction.energy, "energy")
            cache[key] = replace(prediction, latents=None, pairs=None)
        return cache[key]

    def _cache_key(self, atoms: Atoms) -> tuple[Any, ...]:
        """Return all that the base's result for this structure depends on."""
        rest = self.base.revision, charge_and_spin(atoms), atoms.constraints
        return self.base.fingerprint, geometry_bytes(atoms), atoms.get_tags().tobytes(), repr(rest)


# Whatever `CorrectedPotential(base)` returns passes an isinstance check against that name.
CorrectedPotential.register(TunedPotential)
