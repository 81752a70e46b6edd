"""The two baselines whose error scale is a disagreement: an ensemble, and dropout."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.data.labels import as_frames
from ase_uq.errors import InputError
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.model.distances import Deviations
from ase_uq.potentials.base import Potential, Prediction, State, Supplied
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.potential import GMPPotential, predictions
from ase_uq.potentials.registry import packed, unpacked
from ase_uq.potentials.training.batches import Batch
from ase_uq.potentials.training.budget import Budget
from ase_uq.storage.arrays import checked, prefixed, under
from ase_uq.structures.identity import changes_between, frozen_copy

ARCHITECTURES = ((64, 64, 64), (128, 64, 64), (64, 64), (48, 48, 48, 48))
_AVERAGED = ("energy", "forces", "energies", "stress")


def disagreement(votes: Sequence[Prediction]) -> Deviations:
    """Return the standard deviations among several predictions for one structure."""
    forces = np.sqrt(np.var([np.asarray(v.forces) for v in votes], axis=0, ddof=1).mean(axis=1))
    return Deviations(np.std([vote.energy for vote in votes], ddof=1, keepdims=True), forces)


class EnsemblePotential(Potential):
    """The mean of several potentials, with their standard deviation as the error scale.

    By default the ``members`` are four GMP networks of different shapes and seeds. Latents are the
    first member's.
    """

    backend = "ensemble"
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
        self.conservative = all(member.conservative for member in members)
        self.free_atoms_only = any(member.free_atoms_only for member in members)
        self._last: tuple[str, Atoms, Deviations] | None = None

    # These follow the members, which may be retrained one by one.

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        prints = [member.fingerprint for member in self.members]
        return hashlib.sha256(" ".join(prints).encode()).hexdigest() if any(prints) else ""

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
        return self.members[0].electronic_state

    def fit(self, frames: Iterable[Atoms], **options: Any) -> Self:
        """Train each member in turn. A budget in seconds is for all of them together."""
        frames = as_frames(frames, "training")
        if not all(hasattr(member, "fit") for member in self.members):
            raise InputError("a member of this ensemble cannot be trained")
        for member in self.members:
            member.fit(frames, **self._shared(options))  # type: ignore[attr-defined]
        return self

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        for member in self.members:
            member.retrain(frames, new, restart=restart, **self._shared(options))

    def predict(self, atoms: Atoms) -> Prediction:
        votes = [member.predict(atoms) for member in self.members]
        self._last = self.fingerprint, frozen_copy(atoms, self.geometry_only), disagreement(votes)
        means: dict[str, Any] = {
            name: None if any(v is None for v in values) else np.mean(values, axis=0)
            for name in _AVERAGED
            for values in [[getattr(vote, name) for vote in votes]]
        }
        means["energy"] = float(means["energy"])
        return replace(votes[0], **means)

    def further(self, name: str, atoms: Atoms) -> Any:
        values = [getattr(member.predict(atoms), name) for member in self.members]
        pairs = zip(self.members, values, strict=True)
        values = [member.further(name, atoms) if own is None else own for member, own in pairs]
        return None if any(value is None for value in values) else np.mean(values, axis=0)

    def deviations(self, atoms: Atoms) -> Deviations:
        last = self._last
        if (
            last is None
            or last[0] != self.fingerprint
            or changes_between(last[1], atoms, self.geometry_only)
        ):
            return disagreement([member.predict(atoms) for member in self.members])
        return last[2]

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        return self.members[0].all_latents(frames)

    def latents(self, atoms: Atoms) -> np.ndarray:
        return self.members[0].latents(atoms)

    def state(self) -> State:
        headers, arrays = [], dict[str, np.ndarray]()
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


class DropoutPotential(GMPPotential):
    """A GMP network trained with dropout, with the spread over some masks as the error scale.

    Results come from the whole network. The ``samples`` masks are fixed and shared by all atoms, so
    that the bars are invariant and repeat.
    """

    backend = "dropout"
    deviation_properties = ("energy_deviation", "force_deviation")

    def __init__(
        self,
        descriptor: GMPDescriptor | None = None,
        *,
        hidden: Sequence[int] = (64, 64, 64),
        reference_energies: Mapping[str, float] | None = None,
        seed: int = 0,
        rate: float = 0.2,
        samples: int = 4,
    ) -> None:
        super().__init__(
            descriptor, hidden=hidden, reference_energies=reference_energies, seed=seed
        )
        if not 0 < rate < 1 or samples not in range(2, 1001):
            raise InputError("rate must lie between 0 and 1, and samples from 2 to 1000")
        self._dropout, self.samples = float(rate), int(samples)

    def deviations(self, atoms: Atoms) -> Deviations:
        self.model  # noqa: B018  (refuses an untrained potential)
        pairs = self._neighbors.pairs(atoms)
        return disagreement([predictions(model, [atoms], pairs)[0] for model in self._thinned])

    def _conclude(self, model: GMPModel, structures: Sequence[Batch], budget: Budget) -> None:
        draws = np.random.default_rng(self.seed).random((self.samples, sum(self.hidden)))
        self._restore(model, {"masks": draws >= self._dropout})

    def _restore(self, model: GMPModel, arrays: dict[str, np.ndarray]) -> None:
        self._masks = checked(arrays, "masks", (self.samples, sum(self.hidden)), "b")
        first, *later = model.weights.layers
        self._thinned = []
        for mask in self._masks / (1 - self._dropout):
            factors = np.split(mask, np.cumsum(self.hidden)[:-1])
            layers = [np.r_[f, 1][:, None] * layer for f, layer in zip(factors, later, strict=True)]
            weights = replace(model.weights, layers=(first, *layers))
            self._thinned.append(replace(model, weights=weights))
        self._adopt(model)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"rate": self._dropout, "samples": self.samples}

    def _arrays(self) -> dict[str, np.ndarray]:
        return super()._arrays() | {"masks": self._masks}
