"""`EnsemblePotential`: the mean of several potentials, with their spread as the error scale.

This is the usual committee of models. Calibration turns its spread into conformal error bars: the
spread is the "error scale", to which a bar is proportional.
"""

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
"""The widths of the hidden layers of each default member. They differ so that the errors do."""
_AVERAGED = ("energy", "forces", "energies", "stress")
"""The fields of `Prediction` that are averaged over the members."""


class EnsemblePotential(Potential):
    """The mean of several potentials, with their standard deviation as the error scale.

    By default the ``members`` are four built-in potentials of different shapes and seeds. The
    latents, which describe each atom for the error bars, are the first member's.
    """

    backend = "ensemble"
    # Its saved state determines all its results, provided that the same holds for every member.
    stored_whole = True
    deviation_properties = ("energy_deviation", "force_deviation")

    def __init__(self, members: Iterable[Potential] | None = None, *, seed: int = 0) -> None:
        if members is None:
            members = [
                GMPPotential(hidden=hidden, seed=seed + index)
                for index, hidden in enumerate(ARCHITECTURES)
            ]
        members = list(members)
        self.members = members
        if len(members) < 2 or not all(isinstance(member, Potential) for member in members):
            raise InputError("an ensemble needs two or more Potentials")
        if not all("forces" in member.properties for member in members):
            raise InputError("every member of an ensemble must give forces")
        self.properties = tuple(
            name for name in _AVERAGED if all(name in member.properties for member in members)
        )
        self.learns_states = all(member.learns_states for member in members)
        self.pair_range = members[0].pair_range
        self.lone_elements = frozenset.intersection(*(member.lone_elements for member in members))
        self.conservative = all(member.conservative for member in members)
        self.free_atoms_only = any(member.free_atoms_only for member in members)
        self.stored_whole = self.stored_whole and all(member.stored_whole for member in members)

    # These attributes are computed on every access, since the members may be retrained one by one.

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        """A hash of the members' fingerprints, or "" if none is trained."""
        fingerprints = [member.fingerprint for member in self.members]
        if not any(fingerprints):
            return ""
        return hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()

    @property
    def trained(self) -> bool:
        """Whether any member has weights."""
        return any(member.trained for member in self.members)

    @property
    def elements(self) -> frozenset[int] | None:  # type: ignore[override]
        """The atomic numbers that all members were trained on, if known."""
        known = [member.elements for member in self.members if member.elements is not None]
        return frozenset.intersection(*known) if known else None

    @property
    def training_keys(self) -> np.ndarray | None:  # type: ignore[override]
        """The hashes of the structures that any member was trained on, if known."""
        keys = [member.training_keys for member in self.members if member.training_keys is not None]
        return np.unique(np.concatenate(keys)) if keys else None

    @property
    def geometry_only(self) -> bool:  # type: ignore[override]
        """Whether no member reads more than elements, positions and cell."""
        return all(member.geometry_only for member in self.members)

    @property
    def long_range(self) -> str:  # type: ignore[override]
        """The first member's long-range electrostatics, if all members have some."""
        kinds = [member.long_range for member in self.members]
        return kinds[0] if all(kinds) else ""

    def optional_parts(self) -> dict[str, Any]:
        """Describe the optional parts of the first member."""
        return self.members[0].optional_parts()

    def foreign_state(self, atoms: Atoms) -> str | None:
        """Return the first objection of a member to the structure's charge and spin."""
        causes = (member.foreign_state(atoms) for member in self.members)
        return next(filter(None, causes), None)

    @property
    def electronic_state(self) -> dict[str, Any] | None:  # type: ignore[override]
        """The charge and spin of the first member that states them."""
        states = (member.electronic_state for member in self.members)
        return next((state for state in states if state), None)

    @property
    def level_of_theory(self) -> dict[str, str] | None:  # type: ignore[override]
        """The level of theory of the first member that states one."""
        levels = (member.level_of_theory for member in self.members)
        return next((level for level in levels if level), None)

    @property
    def pulay(self) -> PulayStress:  # type: ignore[override]
        """The mean of the constants that the members add to their stress."""
        return PulayStress.total([member.pulay for member in self.members], 1 / len(self.members))

    @property
    def revision(self) -> object:  # type: ignore[override]
        """A value that follows the changes of the members that their fingerprints miss."""
        return [member.revision for member in self.members]

    @property
    def brief_retraining(self) -> Mapping[str, Any]:  # type: ignore[override]
        """The members' options for a short retraining, or none if they disagree."""
        options = self.members[0].brief_retraining
        all_agree = all(member.brief_retraining == options for member in self.members)
        return options if all_agree else {}

    def fit(self, frames: Iterable[Atoms], **options: Any) -> Self:
        """Train each member in turn. A budget in seconds is for all of them together."""
        frames = as_frames(frames, "training")
        for member in [as_trainable(member) for member in self.members]:
            member.fit(frames, **self._options_per_member(options))
        return self

    def fit_options(self) -> frozenset[str]:
        """Return the names of the training options that every member takes."""
        return frozenset.intersection(*(member.fit_options() for member in self.members))

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        """Retrain each member in turn; see `Potential.retrain`."""
        for member in self.members:
            member.retrain(frames, new, restart=restart, **self._options_per_member(options))

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the members' mean prediction, with their standard deviations."""
        return _mean([member.predict(atoms) for member in self.members])

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        """Evaluate several structures, as one batch for each member."""
        if bypasses_predict(self, "predict_all"):
            return super().predict_all(frames, device)
        predictions = (member.predict_all(frames, device) for member in self.members)
        return list(map(_mean, zip(*predictions, strict=True)))

    def has_complete_batches(self) -> bool:
        """Tell whether every member's batches hold all that single calls give."""
        if bypasses_predict(self, "has_complete_batches"):
            return False
        return all(member.has_complete_batches() for member in self.members)

    def extra_property(self, name: str, atoms: Atoms) -> Any:
        """Return the mean of an on-demand property, or None if a member lacks it."""
        values = []
        for member in self.members:
            value = member.extra_property(name, atoms)
            values.append(getattr(member.predict(atoms), name) if value is None else value)
        return None if any(value is None for value in values) else np.mean(values, axis=0)

    def deviations(self, atoms: Atoms) -> Deviations:
        """Return the standard deviations of the members' energies and forces."""
        return disagreement([member.predict(atoms) for member in self.members])

    def check_latents(self, frames: Sequence[Atoms]) -> None:
        """Check the latents of the first member."""
        self.members[0].check_latents(frames)

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return the first member's latents for each structure."""
        return self.members[0].all_latents(frames)

    def latents(self, atoms: Atoms) -> np.ndarray:
        """Return the first member's latents (atoms, components)."""
        return self.members[0].latents(atoms)

    def supplied(self) -> Supplied:
        """Return the calculators and the device that rebuilding the members needs."""
        parts = [member.supplied() for member in self.members]
        calculators = [calculator for part in parts for calculator in part.calculators]
        device = max(part.device or "" for part in parts)
        return Supplied(calculator=calculators, device=device or None)

    def state(self) -> State:
        """Return the members' states, with each one's arrays under its index."""
        headers = []
        arrays = dict[str, np.ndarray]()
        for index, (header, member_arrays) in enumerate(map(packed, self.members)):
            headers.append(header)
            arrays |= prefixed(str(index), member_arrays)
        return {"members": headers}, arrays

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        """Rebuild the ensemble from what `state` returned."""
        members = enumerate(settings["members"])
        return cls(unpacked(header, under(str(i), arrays), supplied) for i, header in members)

    def _options_per_member(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the training options with any time limit divided among the members."""
        if options.get("max_seconds") is None:
            return options
        return options | {"max_seconds": options["max_seconds"] / len(self.members)}


def _mean(predictions: Sequence[Prediction]) -> Prediction:
    """Average the members' predictions for one structure. The latents are the first's."""
    means: dict[str, Any] = {}
    for name in _AVERAGED:
        values = [getattr(prediction, name) for prediction in predictions]
        means[name] = None if any(value is None for value in values) else np.mean(values, axis=0)
    means["energy"] = float(means["energy"])
    return replace(predictions[0], **means, deviations=disagreement(predictions))
