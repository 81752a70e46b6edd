"""A potential together with its calibration: the object that predicts with error bars.

The ASE calculator and the LAMMPS pair style are both adapters around a `CalibratedModel`.

Its bars come from signals, which hint at the error without a label, such as the distance from the
training data. Its energy offsets, one for each element, move the energy zero to that of the labels.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from ase_uq.errors import InputError, NotCalibratedError
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.potentials.chunks import in_chunks, naming_frames
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.calibrating import calibrate
from ase_uq.uncertainty.calibration import Calibration, GroupQuantiles
from ase_uq.uncertainty.conformal.quantiles import Quantiles
from ase_uq.uncertainty.groups import Grouping
from ase_uq.uncertainty.results import Result, Results
from ase_uq.uncertainty.settings import NEED_RECALIBRATION, Settings
from ase_uq.uncertainty.signals import Signals


@dataclass(frozen=True, eq=False)
class CalibratedModel:
    """A potential, the settings of its bars and its calibration: all that a model file holds.

    It knows no simulation engine, and keeps no state of any one structure. It never changes, so
    threads may share it. Its potential can be retrained, though, and the ``stored`` calibration
    then no longer applies.
    """

    potential: Potential
    settings: Settings
    stored: Calibration | None = None

    def predict(self, frames: Sequence[Atoms], device: str = "cpu") -> Results:
        """Evaluate one structure or many. They must not change while the results are in use."""
        if len(frames) == 1 and device == "cpu":
            return self.results(frames, [self.potential.predict(frames[0])])
        return self.results(frames, self.potential.predict_all(frames, device), device)

    def results(
        self, frames: Sequence[Atoms], predictions: Sequence[Prediction], device: str = "cpu"
    ) -> Results:
        """Add the energy offsets and the bars to predictions of this potential."""
        calibration = self.matching_calibration()
        bars = None
        refusal = self._refusal(calibration)
        if calibration and not refusal:
            training = calibration.training
            neighbors = self.settings.neighbors
            signals = Signals(self.potential, training, neighbors, frames, predictions, device)
            bars = self.bars_of(signals)
        offsets = self._offsets if calibration else None
        return Results(self.potential, frames, predictions, offsets, bars, refusal)

    def bars_of(self, signals: Signals) -> Bars:
        """Return the bars of measured structures. The caller has checked that it is calibrated."""
        assert self.stored is not None
        return Bars(signals, self.stored, self.settings, self._quantiles)

    def stream(self, frames: Iterable[Atoms], device: str = "cpu") -> Iterator[Result]:
        """Yield all properties of each frame, holding only a few thousand atoms at a time."""

        def records(chunk: Sequence[Atoms]) -> list[Result]:
            return self.results(chunk, self.potential.complete_all(chunk, device), device).records()

        for start, chunk in in_chunks(_unchanging(frames)):
            yield from naming_frames(records, chunk, "", count(start))

    def calibrated_on(
        self,
        frames: Iterable[Atoms],
        training: Iterable[Atoms] | None = None,
        grouping: Grouping | None = None,
        **changes: Any,
    ) -> CalibratedModel:
        """Return the model calibrated on labelled ``frames``, with these ``changes`` of settings.

        ``training`` holds the structures that latent distances are measured from. Without it, those
        of the present calibration are used again where they can be.
        """
        previous = self.matching_calibration()
        settings = self.settings.changed(changes)
        earlier = None
        # The training latents of a calibration that came with the package are not reused. They hold
        # every element, and have no offsets for the user's energy zero.
        if previous and not previous.shipped_for:
            earlier = previous.training
        calibration = calibrate(self.potential, settings, frames, training, earlier, grouping)
        return CalibratedModel(self.potential, settings, calibration)

    def with_settings(self, **changes: Any) -> CalibratedModel:
        """Return the model under other settings. An α with too few scores is refused."""
        changed = replace(self, settings=self.settings.changed(changes))
        for model in (changed, self):
            if model.calibrated:
                model.calibration.check(self.potential, changed.settings)
                break
        return changed

    def matching_calibration(self) -> Calibration | None:
        """Return the stored calibration if it was made for the present weights."""
        stored = self.stored
        if stored is None or stored.training.fingerprint != self.potential.fingerprint:
            return None
        # Probes are stored predictions, which show a change that the hash of the weights misses.
        if stored.probes and stored.probes.mismatch(self.potential):
            return None
        return stored

    def why_no_bars(self) -> str | None:
        """Return why bars are refused, or None if they are not."""
        return self._refusal(self.matching_calibration())

    @property
    def calibrated(self) -> bool:
        """Whether the model can give error bars."""
        return self.why_no_bars() is None

    def require_calibration(self) -> Calibration:
        """Return the calibration, or raise `NotCalibratedError` if none applies."""
        reason = self.why_no_bars()
        if reason:
            raise NotCalibratedError(f"no error bars: {reason}; call calibrate()")
        assert self.stored is not None
        return self.stored

    calibration = property(require_calibration)

    def quantiles(self, group: int | None = None) -> Quantiles:
        """Return the factors and cutoffs of one calibration group, or of all structures."""
        self.require_calibration()
        return self._quantiles[group]

    @cached_property
    def _quantiles(self) -> GroupQuantiles:
        assert self.stored is not None
        return self.stored.quantiles_by_group(self.potential, self.settings)

    @cached_property
    def _offsets(self) -> np.ndarray | None:
        """The energy offsets in eV by atomic number, or None if all are zero."""
        assert self.stored is not None
        return self.stored.training.offsets if self.stored.training.offsets.any() else None

    def _refusal(self, calibration: Calibration | None) -> str | None:
        """Return why there are no bars, given the `matching_calibration`, or None if there are."""
        if self.stored is None:
            return "this calculator is not calibrated yet"
        if calibration is None:
            return "the potential was retrained or changed after its calibration"
        if self.changed_setting:
            return f"{self.changed_setting} was changed after calibration"
        return None

    @cached_property
    def changed_setting(self) -> str | None:
        """The setting, if any, that differs from the one that the stored scores were made with."""
        assert self.stored is not None
        present = vars(self.settings)
        calibrated = vars(self.stored.settings)
        return next(
            (name for name in NEED_RECALIBRATION if present[name] != calibrated[name]), None
        )


def _unchanging(frames: Iterable[Atoms]) -> Iterator[Atoms]:
    """Yield the frames, as copies if they come from an iterator that might move them later."""
    is_sequence = isinstance(frames, Sequence)
    for atoms in frames:
        if not isinstance(atoms, Atoms):
            raise InputError("predict takes a list or an iterator of Atoms, such as ase.io.iread")
        if is_sequence:
            yield atoms
        else:  # an iterator may yield one moving Atoms object again and again
            copy = atoms.copy()
            copy.calc = atoms.calc if isinstance(atoms.calc, SinglePointCalculator) else None
            yield copy
