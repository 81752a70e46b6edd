"""Any function of a calculator, at the reference's accuracy, from labels where its result rests."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.data.labels import Example, as_example, naming
from ase_uq.errors import InputError
from ase_uq.learning.run import Run, digest
from ase_uq.learning.searching.patched import PLAIN, VARIANTS, NoModel, Patched, Remembered, Variant
from ase_uq.learning.searching.search import SAME, Ended, Search, gap
from ase_uq.learning.searching.witness import Witness
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.identity import kind_of
from ase_uq.uncertainty.estimate import Estimate, as_numbers

CLOSE = 0.02
"""Å. A label this near to a structure confirms it."""
SAFETY = 2.0
"""The bar is so many times what the result differs by between the `VARIANTS`."""
SHARE = 0.25
"""Of the points of a scan or of finite differences are labelled in a round, but two at least."""


class Answer(NamedTuple):
    value: np.ndarray
    witness: Witness


class Property(Search):
    """See `ActiveLearner.learn_property`."""

    task = "property"

    def __init__(self, run: Run, function: Callable[[Any], Any], tolerance: Any, unit: str) -> None:
        super().__init__(run)
        if not callable(function):
            raise InputError("pass a function that takes a calculator and returns numbers")
        self._tolerance = np.asarray(tolerance)
        if self._tolerance.dtype.kind not in "iuf" or not (self._tolerance > 0).all():
            raise InputError(f"tolerance must be above zero, not {tolerance!r}")
        self._function, self._unit = function, unit
        self._computed: dict[Any, Prediction] = {}
        self._frames: list[Atoms] = []
        self._earlier: list[Example] = []
        self._stressed: set[Any] = set()
        self._value, self._bar = np.array(np.nan), np.array(np.inf)

    def find_jobs(self) -> None:
        """A function is known by what the bare model makes of it."""
        try:
            first, again = self._answer(PLAIN), self._answer(PLAIN)
        except NoModel as unknown:
            frames, text = [unknown.atoms], getattr(self._function, "__qualname__", "")
        else:
            self._check(first, again)
            frames, text = first.witness.asked[:1], " ".join(f"{v:.3g}" for v in first.value.flat)
        self.name = digest(frames, text=text)
        super().find_jobs()
        # Other questions' labels serve too. Later ones would make a resume take another way.
        first_round = self._plans[0].round if self._plans else np.inf
        labels = [job for job in self._store.usable.values() if job.round < first_round]
        earlier = [job for job in labels if "forces" in job.results]
        self._earlier = [as_example(job.atoms) for job in earlier]
        self._relies_on.update(job.number for job in earlier)

    def needs(self, atoms: Atoms) -> list[str]:
        return ["forces", "stress"] if kind_of(atoms) in self._stressed else ["forces"]

    def search(self) -> None:
        before = None
        while True:
            answer = self._with_a_model(PLAIN)
            self._value, self._frames = answer.value, answer.witness.asked
            resting = [*answer.witness.ends, *answer.witness.others]
            gaps = np.array(list(map(self._gap_to_labels, resting)))
            moved = np.inf if before is None else abs(answer.value - before)
            self._bar = moved + np.zeros(answer.value.shape)
            confirmed = np.isfinite(gaps).all() and (moved <= self._tolerance).all()
            if confirmed or gaps.max() < CLOSE or (self._is_scanned(answer) and self.known):
                variants = [self._with_a_model(own).value - answer.value for own in VARIANTS]
                self._bar = SAFETY * np.abs(variants).max(axis=0)
                if gaps[: len(answer.witness.ends)].max(initial=0) >= CLOSE:
                    self._bar = np.maximum(self._bar, moved)
                if (self._bar <= self._tolerance).all():
                    return
            if not (chosen := self._next(answer)):
                raise Ended("all that it rests on is labelled; converge the function more tightly")
            # Only a round that has labelled every kind, and failed nowhere, can confirm anything.
            whole = all(self._label(chosen))
            before = answer.value if whole else None

    def outcome(self) -> Estimate:
        reason, bar = self.reason, self._bar + np.zeros(self._value.shape)
        if self.converged:
            reason = "the reference has labelled the structures that the result rests on"
            # The variants do not show where the function's own optimisers would have stopped.
            bar = np.where(np.isfinite(self._tolerance), self._tolerance, bar)
        found = self._value, bar, reason
        return Estimate(*found, unit=self._unit, labels=self.labels, converged=self.converged)

    @property
    def _all_labels(self) -> list[Example]:
        return [*self._earlier, *self.known]

    def _prior(self, atoms: Atoms, factor: float) -> Potential | None:
        prior = self.prior_for(atoms)
        return prior and Remembered(prior, self._computed, factor)

    def _answer(self, variant: Variant) -> Answer:
        witness = Witness(Patched(self._all_labels, self._frames, self._prior, variant))
        value = as_numbers(self._function(witness), "the function")
        self._stressed |= witness.stressed
        if not witness.asked:
            raise InputError(
                "the function never used the calculator that it was given. If it keeps results in "
                "files, as Vibrations does, let it use a new folder each time"
            )
        return Answer(value, witness)

    def _with_a_model(self, variant: Variant) -> Answer:
        """Where the model knows nothing, the first structure of each kind is labelled at once."""
        while True:
            try:
                return self._answer(variant)
            except NoModel as unknown:
                if not self._label([unknown.atoms])[0]:
                    raise Ended("the job of its first structure failed") from None

    def _check(self, first: Answer, again: Answer) -> None:
        if not np.isfinite(first.value).all():
            raise InputError(f"on the model, the function gives {first.value}")
        if self._tolerance.shape not in ((), first.value.shape):
            raise InputError(f"give one tolerance, or one for each value {first.value.shape}")
        if (abs(first.value - again.value) > self._tolerance / 4).any():
            raise InputError(
                "the function gives other results from call to call, so no label can confirm one. "
                "Fix its seeds; for an average over a run, use thermal_average"
            )
        for atoms in (*first.witness.ends, *first.witness.others):
            with naming(atoms.get_chemical_formula()):
                self.check_can_be_labelled(atoms)

    def _label(self, frames: Sequence[Atoms]) -> list[Example | None]:
        for atoms in frames:
            self.check_can_be_labelled(atoms)
        labels = self.label(frames)
        if self._stressed and not any(own.stress is not None for own in self._all_labels):
            raise Ended("the function needs the stress, and the oracle gives none")
        return labels

    def _gap_to_labels(self, atoms: Atoms, more: Sequence[Atoms] = ()) -> float:
        frames, kind = [*(own.atoms for own in self._all_labels), *more], kind_of(atoms)
        return min((gap(own, atoms) for own in frames if kind_of(own) == kind), default=np.inf)

    def _is_scanned(self, answer: Answer) -> bool:
        """Tell whether only points of scans lack a label. The variants show if they need one."""
        ends, others = answer.witness.ends, answer.witness.others
        near = all(self._gap_to_labels(atoms) < CLOSE for atoms in ends)
        return near and all(self._gap_to_labels(atoms) < np.inf for atoms in others)

    def _next(self, answer: Answer) -> list[Atoms]:
        """Return the optimisers' ends that have moved, and the least known of the other points."""
        for near in (CLOSE, 2 * SAME):
            chosen, kinds = list[Atoms](), defaultdict(list)
            for atoms in answer.witness.ends:
                chosen += [atoms] * (self._gap_to_labels(atoms, chosen) >= near)
            for atoms in answer.witness.others:
                kinds[kind_of(atoms)].append(atoms)
            for frames in kinds.values():
                for _ in range(max(2, round(SHARE * len(frames)))):
                    gaps = [self._gap_to_labels(atoms, chosen) for atoms in frames]
                    chosen += [frames[int(np.argmax(gaps))]] * (max(gaps) >= near)
            if chosen:
                return chosen
        return []
