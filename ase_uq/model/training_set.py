"""The structures that distances are measured from, and the energy offsets fitted on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from ase_uq.data.composition import energies_by_element, representative
from ase_uq.data.labels import Example, as_examples, is_prediction
from ase_uq.latent.space import LatentSpace
from ase_uq.model.chunks import Survey, checked_latents, finite, in_chunks, shown
from ase_uq.model.distances import Evidence
from ase_uq.model.scales.table import METHODS
from ase_uq.model.settings import Settings
from ase_uq.potentials.base import Potential, State
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under

OFFSET_SAMPLE = 300


@dataclass(frozen=True)
class TrainingLatents:
    """It belongs to the weights with this ``fingerprint``."""

    fingerprint: str
    space: LatentSpace
    features: LatentSpace | None
    """The same for GMP features, if the scale needs it."""
    keys: np.ndarray
    """`structure_keys` of the reference structures."""
    offsets: np.ndarray
    """(119,) in eV, added to each atom's energy by atomic number."""
    explained_variance: float | None
    set_aside: bool = False
    """Whether it was taken from calibration data, and not given as the training set."""

    @classmethod
    def of(
        cls, potential: Potential, frames: Sequence[Atoms], keys: np.ndarray, settings: Settings
    ) -> TrainingLatents:
        def space(rows: Iterable[np.ndarray]) -> LatentSpace:
            numbers = [atoms.numbers for atoms in frames]
            latents = [own.astype(np.float32) for own in rows]
            return LatentSpace.from_latents(latents, numbers, settings.explained_variance)

        latent, features = space(checked_latents(potential, frames, "training")), None
        if needs_features(settings):
            chunks = in_chunks(frames)
            features = space(own for _, chunk in chunks for own in potential.all_features(chunk))
        offsets = np.zeros(ELEMENTS)
        return cls(
            potential.fingerprint, latent, features, keys, offsets, settings.explained_variance
        )

    def evidence(self, survey: Survey, settings: Settings, device: str = "cpu") -> Evidence:
        return survey.evidence(self.space, self.features, settings.neighbors, device)

    def state(self) -> State:
        arrays = prefixed("space", self.space.arrays) | {"keys": self.keys, "offsets": self.offsets}
        if self.features is not None:
            arrays |= prefixed("features", self.features.arrays)
        return {"fingerprint": self.fingerprint, "set_aside": self.set_aside}, arrays

    @classmethod
    def from_state(
        cls, header: dict[str, Any], arrays: dict[str, np.ndarray], settings: Settings
    ) -> TrainingLatents:
        features = under("features", arrays)
        return cls(
            header["fingerprint"],
            LatentSpace(under("space", arrays)),
            LatentSpace(features) if features or needs_features(settings) else None,
            checked(arrays, "keys", (None,), "i"),
            checked(arrays, "offsets", (ELEMENTS,)),
            settings.explained_variance,
            bool(header["set_aside"]),
        )


def needs_features(settings: Settings) -> bool:
    return settings.scale in METHODS and METHODS[settings.scale].scale.needs == "features"


def labelled_sample(frames: Sequence[Atoms]) -> list[Example]:
    """Return some of the frames that carry a stored reference energy."""
    labelled = []
    for atoms in frames:
        stored = isinstance(atoms.calc, SinglePointCalculator)
        energy = atoms.calc.results.get("energy") if stored else None
        if energy is not None and not is_prediction(atoms, energy):
            labelled.append(atoms)
    chosen = representative([a.numbers for a in labelled], OFFSET_SAMPLE, np.random.default_rng(0))
    return as_examples([labelled[index] for index in chosen], "reference") if labelled else []


def fitted_offsets(potential: Potential, examples: Sequence[Example]) -> np.ndarray:
    """Return the energies (119,) in eV, by atomic number, that the potential's lack."""
    left = [
        example.energy - finite(potential.predict(example.atoms).energy, "energy")
        for example in shown(examples, "offsets")
    ]
    return energies_by_element([example.atoms.numbers for example in examples], np.array(left))
