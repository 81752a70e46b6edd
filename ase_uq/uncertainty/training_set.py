"""The training structures as the bars know them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from ase import Atoms

from ase_uq.data.labels import Example
from ase_uq.errors import ModelFileError
from ase_uq.potentials.base import REACH, Potential, State
from ase_uq.potentials.chunks import checked_latents, in_chunks
from ase_uq.storage.arrays import ELEMENTS, NamedArrays, checked, prefixed, under
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.latent.space import LatentSpace
from ase_uq.uncertainty.posterior import TrainingRows, has_last_layer

WIDEST = 5.5
"""Å around an atom that count as its surroundings, unless the potential sees less."""
REFERENCES: dict[str, type[Reference]] = {}


class Reference(NamedArrays, ABC):
    """What a signal keeps of the training structures: a dataclass of arrays.

    Defining a subclass is enough for calibration to make it, and for the model file to hold it.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        REFERENCES[cls.name] = cls

    @classmethod
    @abstractmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        """Describe the training structures, which need not have labels."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Check the arrays of a file, and take them."""


@dataclass(frozen=True)
class TrainingLatents:
    """The latents of the training structures, which distances are measured from.

    They are valid for one set of weights, which ``fingerprint`` names.
    """

    fingerprint: str
    space: LatentSpace
    features: LatentSpace | None
    """The same for GMP features, if the scale needs it."""
    keys: np.ndarray
    """`structure_keys` of the structures."""
    offsets: np.ndarray
    """(119,) in eV, added to each atom's energy by atomic number."""
    explained_variance: float | None
    set_aside: bool = False
    """Whether they were taken from calibration data, and not given as the training set."""
    noise: float = 0.0
    """eV/Å: the size of the training labels' force components where symmetry makes them zero."""
    level_of_theory: dict[str, str] | None = None
    """What the labels stated, on which the offsets were fitted."""
    references: Mapping[str, Any] = field(default_factory=dict)
    """Each `Reference`, by name."""
    rows: TrainingRows | None = None
    """For a posterior, if the potential can have one."""

    @classmethod
    def of(
        cls,
        potential: Potential,
        frames: Sequence[Atoms],
        explained_variance: float | None,
        with_features: bool = False,
        keys: np.ndarray | None = None,
    ) -> TrainingLatents:
        """Embed the frames. Their ``keys`` are computed unless they are at hand."""

        means: list[np.ndarray] = []

        def space(rows: Iterable[np.ndarray]) -> LatentSpace:
            numbers = [atoms.numbers for atoms in frames]
            latents = []
            for own in rows:
                means.append(own.mean(axis=0))
                latents.append(own.astype(np.float32))
            return LatentSpace.from_latents(latents, numbers, explained_variance)

        latent = space(checked_latents(potential, frames, "training"))
        features = None
        rows = (
            TrainingRows.of(potential, frames, np.array(means))
            if has_last_layer(potential)
            else None
        )
        if with_features:
            chunks = in_chunks(frames)
            features = space(own for _, chunk in chunks for own in potential.all_features(chunk))
        keys = structure_keys(frames) if keys is None else keys
        offsets = np.zeros(ELEMENTS)
        return cls(
            potential.fingerprint, latent, features, keys, offsets, explained_variance, rows=rows
        )

    def state(self) -> State:
        arrays = prefixed("space", self.space.arrays) | {"keys": self.keys, "offsets": self.offsets}
        if self.features is not None:
            arrays |= prefixed("features", self.features.arrays)
        header: dict[str, Any] = {
            "fingerprint": self.fingerprint,
            "set_aside": self.set_aside,
            "noise": self.noise,
            "level_of_theory": self.level_of_theory,
            "references": list(self.references),
        }
        for name, reference in self.references.items():
            arrays |= prefixed(name, reference.arrays())
        if self.rows is not None:
            arrays |= prefixed("rows", self.rows.arrays())
        return header, arrays

    @classmethod
    def from_state(
        cls, header: dict[str, Any], arrays: dict[str, np.ndarray], with_features: bool
    ) -> TrainingLatents:
        features = under("features", arrays)
        if lacking := set(header["references"]) - REFERENCES.keys():
            raise ModelFileError(f"needs the signal {min(lacking)!r:.60}; import its module first")
        return cls(
            header["fingerprint"],
            LatentSpace(under("space", arrays)),
            LatentSpace(features) if features or with_features else None,
            checked(arrays, "keys", (None,), "i"),
            checked(arrays, "offsets", (ELEMENTS,)),
            header["settings"]["explained_variance"],
            bool(header["set_aside"]),
            float(header["noise"]),
            dict(header["level_of_theory"] or {}),
            {n: REFERENCES[n].from_arrays(under(n, arrays)) for n in header["references"]},
            TrainingRows.from_arrays(rows) if (rows := under("rows", arrays)) else None,
        )


def surroundings_reach(potential: Potential) -> float:
    """Return the Å around an atom that count as its surroundings."""
    return min(potential.pair_range, WIDEST) if potential.pair_range >= REACH else WIDEST


def label_noise(potential: Potential, examples: Sequence[Example]) -> float:
    """Return the root mean square of the force labels on atoms whose predicted force vanishes."""
    labelled = [own for own in examples if own.forces is not None]
    found = [np.empty((0, 3))]
    for start, chunk in in_chunks(own.atoms for own in labelled):
        for own, result in zip(labelled[start:], potential.predict_all(chunk), strict=False):
            if result.forces is not None and own.forces is not None:
                found.append(own.forces[abs(result.forces).max(axis=1) < 1e-4])
    forces = np.concatenate(found)
    return float(np.sqrt(np.mean(forces**2))) if len(forces) else 0.0
