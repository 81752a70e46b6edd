"""`EnsemblePotential`: the mean of several potentials, with their spread as the error scale."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.data.labels import as_frames
from ase_uq.errors import InputError
from ase_uq.potentials.base import (
    Deviations,
    Potential,
    Prediction,
    State,
    Supplied,
    as_trainable,
    bypasses_predict,
    disagreement,
)
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.registry import packed, unpacked
from ase_uq.storage.arrays import prefixed, under

ARCHITECTURES = ((64, 64, 64), (128, 64, 64), (64, 64), (48, 48, 48, 48))
_AVERAGED = ("energy", "forces", "energies", "stress")


class EnsemblePotential(Potential):
    """The mean of several potentials, with their standard deviation as the error scale.

    By default the ``members`` are four GMP networks of different shapes and seeds. Latents are the
    first member's.
    """

    backend = "ensemble"
    stored_whole = True
    deviation_properties = ("energy_deviation", "force_deviation")

    def __init__(self, members: Iterable[Potential] | None = None, *, seed: int = 0) -> None:
        if members is None:
            members = [GMPPotential(hidden=h, seed=seed + i) for i, h in enumerate(ARCHITECTURES)]
        self.members = members = list(members)
        if len(members) < 2 or not all(isinstance(member, Potential) for member in members):
            raise InputError("an ensemble needs two or more Potentials")
        if not all("forces" in member.properties for member in members):
            raise InputError("every member of an ensemble must give forces")
        self.properties = tuple(n for n in _AVERAGED if all(n in m.properties for m in members))
        self.geometry_only = all(member.geometry_only for member in members)
        self.pair_range = members[0].pair_range
        self.lone_elements = frozenset.intersection(*(member.lone_elements for member in members))
        self.conservative = all(member.conservative for member in members)
        self.free_atoms_only = any(member.free_atoms_only for member in members)
        self.stored_whole = self.stored_whole and all(member.stored_whole for member in members)

    # These follow the members, which may be retrained one by one.

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        prints = [member.fingerprint for member in self.members]
        return hashlib.sha256(" ".join(prints).encode()).hexdigest() if any(prints) else ""

    @property
    def trained(self) -> bool:
        return any(member.trained for member in self.members)

    @property
    def elements(self) -> frozenset[int] | None:  # type: ignore[override]
        known = [member.elements for member in self.members if member.elements is not None]
        return frozenset.intersection(*known) if known else None

    @property
    def training_keys(self) -> np.ndarray | None:  # type: ignore[override]
        keys = [member.training_keys for member in self.members if member.training_keys is not None]
        return np.unique(np.concatenate(keys)) if keys else None

    @property
    def electronic_state(self) -> dict[str, Any] | None:  # type: ignore[override]
        return next((m.electronic_state for m in self.members if m.electronic_state), None)

    @property
    def level_of_theory(self) -> dict[str, str] | None:  # type: ignore[override]
        return next((m.level_of_theory for m in self.members if m.level_of_theory), None)

    @property
    def pulay(self) -> PulayStress:  # type: ignore[override]
        return PulayStress.total([member.pulay for member in self.members], 1 / len(self.members))

    @property
    def revision(self) -> object:  # type: ignore[override]
        return [member.revision for member in self.members]

    @property
    def brief_retraining(self) -> Mapping[str, Any]:  # type: ignore[override]
        options = self.members[0].brief_retraining
        return options if all(own.brief_retraining == options for own in self.members) else {}

    def fit(self, frames: Iterable[Atoms], **options: Any) -> Self:
        """Train each member in turn. A budget in seconds is for all of them together."""
        frames = as_frames(frames, "training")
        for member in [as_trainable(member) for member in self.members]:
            member.fit(frames, **self._shared(options))
        return self

    def fit_options(self) -> frozenset[str]:
        return frozenset.intersection(*(member.fit_options() for member in self.members))

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        for member in self.members:
            member.retrain(frames, new, restart=restart, **self._shared(options))

    def predict(self, atoms: Atoms) -> Prediction:
        return _mean([member.predict(atoms) for member in self.members])

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        if bypasses_predict(self, "predict_all"):
            return super().predict_all(frames, device)
        votes = (member.predict_all(frames, device) for member in self.members)
        return list(map(_mean, zip(*votes, strict=True)))

    def has_complete_batches(self) -> bool:
        if bypasses_predict(self, "has_complete_batches"):
            return False
        return all(member.has_complete_batches() for member in self.members)

    def extra_property(self, name: str, atoms: Atoms) -> Any:
        values = []
        for member in self.members:
            own = member.extra_property(name, atoms)
            values.append(getattr(member.predict(atoms), name) if own is None else own)
        return None if any(value is None for value in values) else np.mean(values, axis=0)

    def deviations(self, atoms: Atoms) -> Deviations:
        return disagreement([member.predict(atoms) for member in self.members])

    def check_latents(self, frames: Sequence[Atoms]) -> None:
        self.members[0].check_latents(frames)

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        return self.members[0].all_latents(frames)

    def latents(self, atoms: Atoms) -> np.ndarray:
        return self.members[0].latents(atoms)

    def supplied(self) -> Supplied:
        parts = [member.supplied() for member in self.members]
        calculators = [calculator for part in parts for calculator in part.calculators]
        return Supplied(calculator=calculators, device=max(p.device or "" for p in parts) or None)

    def state(self) -> State:
        headers = []
        arrays = dict[str, np.ndarray]()
        for index, (header, own) in enumerate(map(packed, self.members)):
            headers.append(header)
            arrays |= prefixed(str(index), own)
        return {"members": headers}, arrays

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        members = enumerate(settings["members"])
        return cls(unpacked(header, under(str(i), arrays), supplied) for i, header in members)

    def _shared(self, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("max_seconds") is None:
            return options
        return options | {"max_seconds": options["max_seconds"] / len(self.members)}


def _mean(votes: Sequence[Prediction]) -> Prediction:
    means: dict[str, Any] = {}
    for name in _AVERAGED:
        values = [getattr(vote, name) for vote in votes]
        means[name] = None if any(own is None for own in values) else np.mean(values, axis=0)
    means["energy"] = float(means["energy"])
    return replace(votes[0], **means, deviations=disagreement(votes))
