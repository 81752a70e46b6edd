"""`CorrectedPotential`: a frozen potential, made right for the user's labels."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from ase_uq.data.example import Example
from ase_uq.data.labels import rows_among, training_examples
from ase_uq.errors import InputError, NotFittedError
from ase_uq.potentials.base import HeldOut, Potential, Prediction, State, Supplied
from ase_uq.potentials.chunks import finite, shown
from ase_uq.potentials.combined.correction import FOLDS, Correction, Sample, cross_validated
from ase_uq.potentials.combined.correction_fit import CorrectionFit
from ase_uq.potentials.combined.fading import Fading
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.potentials.registry import backend, packed, rebuilt, unpacked
from ase_uq.runtime.interrupts import Interruption
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.structures.geometry import charge_and_spin, geometry_bytes

REMEMBERED = 1000
_BASE_RESULTS: WeakKeyDictionary[Any, dict[Any, Prediction]] = WeakKeyDictionary()
"""What each base gave for labelled structures, which active learning asks for in every round."""
_OF_THE_NETWORK = ("elements", "training_keys", "electronic_state", "level_of_theory")
_FORM = ("kept", "strength", "error_ratio")
Part = TypeVar("Part")


def fitted(part: Part | None) -> Part:
    """Return a part that only `CorrectedPotential.fit` makes."""
    if part is None:
        raise NotFittedError("this CorrectedPotential is not trained yet; call fit first")
    return part


class CorrectedPotential(Potential):
    """Any potential, made right for a few labelled structures. The ``base`` is not changed.

    Of SevenNet, CHGNet, MACE and GemNet-OC, a copy of the network is tuned. Any other base gets a
    correction, which is a small GMP network. Cross-validation chooses whether that adds to the base
    or stands in for it, and how strongly; "no change" is a candidate. Far from the labels it fades
    smoothly, and leaves the base with an energy offset for each element.

    `UncertainCalculator.calibrate` takes the very frames of `fit`, and uses their held-out errors.
    """

    backend = "corrected"
    brief_retraining = GMPPotential.brief_retraining

    def __new__(cls, base: Any = None, *arguments: Any, seed: int = 0, **options: Any) -> Self:
        tunes = cls is CorrectedPotential and isinstance(base, Potential) and base.tunable()
        return super().__new__(backend("tuned") if tunes else cls)

    def __init__(self, base: Potential, *, seed: int = 0) -> None:
        if not isinstance(base, Potential) or "forces" not in base.properties:
            raise InputError(
                f"the base must be a Potential with forces, not {type(base).__name__}; an ASE "
                "calculator, or a name such as 'chgnet', goes in CalculatorPotential"
            )
        self.base, self.seed = base, int(seed)
        self.properties = tuple(n for n in ("energy", "forces", "stress") if n in base.properties)
        self.geometry_only, self.free_atoms_only = base.geometry_only, base.free_atoms_only
        self.stored_whole = base.stored_whole
        self._correction: Correction | None = None
        self._digest = ""
        self._last: tuple[Any, Prediction] | None = None

    @property
    def correction(self) -> Correction:
        return fitted(self._correction)

    @property
    def error_ratio(self) -> float:
        """The held-out force error over the base's."""
        return self.correction.error_ratio

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        both = f"{self.base.fingerprint} {self._digest}"
        return self._digest and hashlib.sha256(both.encode()).hexdigest()

    @property
    def revision(self) -> object:  # type: ignore[override]
        return self.base.revision

    @property
    def conservative(self) -> bool:  # type: ignore[override]
        return self.base.conservative

    def fit(self, frames: Iterable[Atoms], **options: Any) -> Self:
        """Fit to five or more labelled structures. ``options`` go to `GMPPotential.fit`.

        If the fit is interrupted, the potential keeps the best correction so far.
        """
        samples = self._samples(training_examples(frames))
        if len({geometry_bytes(own.label.atoms) for own in samples}) < FOLDS:
            raise InputError(f"a correction needs at least {FOLDS} different labelled structures")
        options = {"validation_fraction": 0.0} | options
        if seconds := options.get("max_seconds"):
            options["max_seconds"] = seconds / 8  # that many networks are trained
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
        return GMPPotential().fit_options()

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        usable, old = training_examples(frames), self._correction
        samples, new = self._samples(usable), rows_among(usable, new)
        form: Sequence[float] = [getattr(old, name) for name in _FORM] if old else [1.0]
        if (restart or not old) and len(samples) >= FOLDS:
            brief = {"validation_fraction": 0.0, "max_steps": 150} | options
            form = cross_validated(samples, self.seed, brief)[:3]
        if form[1:] and not form[1]:  # more labels will teach what a few did not
            form = [form[0], 0.5, form[2]]

        def train(own: list[Atoms]) -> GMPPotential:
            network: Any = (
                rebuilt(old.network) if old and not restart else GMPPotential(seed=self.seed)
            )
            network.retrain(own, new, restart=not network.trained, **options)
            return network

        self._adopt(Correction.fitted(samples, train, *form))
        self.held_out = None

    def predict(self, atoms: Atoms) -> Prediction:
        correction, base = self.correction, self.base.predict(atoms)
        self._last = self._key(atoms), base  # the stress may be asked for next
        return correction.applied(atoms, base)

    def further(self, name: str, atoms: Atoms) -> Any:
        if name != "stress":
            return None
        base = self._last[1] if self._last and self._last[0] == self._key(atoms) else None
        base = base or self.base.predict(atoms)
        return self.correction.applied(
            atoms, replace(base, stress=self.base.further(name, atoms))
        ).stress

    def with_further(self, atoms: Atoms) -> Prediction:
        return self.correction.applied(atoms, self._of_base(atoms))

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        return list(map(self.with_further, frames))

    def latents(self, atoms: Atoms) -> np.ndarray:
        return self.all_latents([atoms])[0]

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        return self.correction.network.all_latents(frames)

    def along_latents(self, atoms: Atoms, weights: np.ndarray) -> Prediction:
        return self.correction.network.along_latents(atoms, weights)

    def supplied(self) -> Supplied:
        return self.base.supplied()

    def state(self) -> State:
        header, arrays = packed(self.base)
        settings, arrays = {"base": header, "seed": self.seed}, prefixed("base", arrays)
        if own := self._correction:
            settings["network"], weights = packed(own.network)
            settings["form"] = [float(getattr(own, name)) for name in _FORM]
            arrays |= prefixed("network", weights) | prefixed("fading", own.fading.arrays())
            arrays |= prefixed("held_out", self.held_out.arrays() if self.held_out else {})
            arrays["offsets"] = own.offsets
        return settings, arrays

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        base = unpacked(settings["base"], under("base", arrays), supplied)
        own = super().__new__(cls)  # a stored correction stays one, whatever its base allows
        cls.__init__(own, base, seed=settings["seed"])
        if "network" in settings:
            network: Any = unpacked(settings["network"], under("network", arrays), supplied)
            rest = (
                Fading.from_arrays(under("fading", arrays)),
                checked(arrays, "offsets", (ELEMENTS,)),
            )
            own._adopt(Correction(network, *rest, *map(float, settings["form"])))
            own.held_out = (
                HeldOut.from_arrays(held) if (held := under("held_out", arrays)) else None
            )
        return own

    def _adopt(self, correction: Correction) -> None:
        self._correction, self.pair_range = correction, correction.network.pair_range
        vars(self).update({name: getattr(correction.network, name) for name in _OF_THE_NETWORK})
        form = [float(getattr(correction, name)) for name in _FORM]
        self._digest = f"{correction.network.fingerprint} {form}"

    def _samples(self, usable: dict[int, Example]) -> list[Sample]:
        examples = list(usable.values())
        return [Sample(own, self._of_base(own.atoms)) for own in shown(examples, "base")]

    def _of_base(self, atoms: Atoms) -> Prediction:
        """Return the base's results. They are remembered for structures that carry labels."""
        base = self.base
        if not isinstance(atoms.calc, SinglePointCalculator):
            return base.with_further(atoms)
        known = _BASE_RESULTS.setdefault(next(iter(base.supplied().calculators), base), {})
        if (key := self._key(atoms)) not in known:
            if len(known) >= REMEMBERED:
                del known[next(iter(known))]
            own = base.with_further(atoms)
            finite(own.energy, "energy")
            known[key] = replace(own, latents=None, pairs=None)
        return known[key]

    def _key(self, atoms: Atoms) -> tuple[Any, ...]:
        rest = self.base.revision, charge_and_spin(atoms), atoms.constraints
        return self.base.fingerprint, geometry_bytes(atoms), atoms.get_tags().tobytes(), repr(rest)
