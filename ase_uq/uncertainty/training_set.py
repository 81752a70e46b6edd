"""What a calibration keeps of the training structures.

The structures themselves are not stored. `TrainingLatents` holds their latent (last-layer) vectors,
which distances are measured from. A signal is a quantity that hints at the error and needs no
label, such as a change in bonding. Each signal that compares with the training set keeps a summary
of that set, called a `Reference`. Here that word does not mean the DFT method. A shape of 119 is a
table by atomic number.
"""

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

WIDEST_SURROUNDINGS = 5.5
"""Å. The radius of an atom's surroundings, unless the potential's cutoff is shorter."""
VANISHING_FORCE = 1e-4
"""eV/Å. A predicted force with no larger component is taken to be zero by symmetry."""
REFERENCES: dict[str, type[Reference]] = {}
"""Every subclass of `Reference`, by its name."""


class Reference(NamedArrays, ABC):
    """What a signal keeps of the training structures: a dataclass of arrays.

    Defining a subclass is enough for calibration to make it, and for the model file to hold it.
    """

    name: ClassVar[str]
    """The key in `TrainingLatents.references`, and the prefix of its arrays in a model file."""

    def __init_subclass__(cls) -> None:
        REFERENCES[cls.name] = cls

    @classmethod
    @abstractmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        """Describe the training structures, which need not have labels."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Check the arrays of a model file, and build the reference from them."""


@dataclass(frozen=True)
class TrainingLatents:
    """The latents of the training structures, which distances are measured from.

    They are valid for one set of weights, which ``fingerprint`` names.
    """

    fingerprint: str
    space: LatentSpace
    features: LatentSpace | None
    """The same kind of space for the network's input features, if the error scale needs it."""
    keys: np.ndarray
    """`structure_keys` of the structures."""
    offsets: np.ndarray
    """(119,) in eV, added to each atom's energy by atomic number."""
    explained_variance: float | None
    """The share of the variance that PCA kept, or None without PCA."""
    set_aside: bool = False
    """Whether they were taken from calibration data, and not given as the training set."""
    noise: float = 0.0
    """eV/Å: the size of the training labels' force components where symmetry makes them zero."""
    level_of_theory: dict[str, str] | None = None
    """The level of theory of the labels on which the offsets were fitted."""
    references: Mapping[str, Any] = field(default_factory=dict)
    """Each `Reference`, by name."""
    rows: TrainingRows | None = None
    """The matrices of the last-layer posterior, if the potential can have one."""

    @classmethod
    def of(
        cls,
        potential: Potential,
        frames: Sequence[Atoms],
        explained_variance: float | None,
        with_features: bool = False,
        keys: np.ndarray | None = None,
    ) -> TrainingLatents:
        """Compute the latents of the frames, and their ``keys`` unless those are given."""
        space, means = _space_and_means(
            checked_latents(potential, frames, "training"), frames, explained_variance
        )
        rows = None
        if has_last_layer(potential):
            rows = TrainingRows.of(potential, frames, np.array(means))
        features = None
        if with_features:
            chunks = in_chunks(frames)
            by_frame = (values for _, chunk in chunks for values in potential.all_features(chunk))
            features, _ = _space_and_means(by_frame, frames, explained_variance)
        if keys is None:
            keys = structure_keys(frames)
        offsets = np.zeros(ELEMENTS)
        return cls(
            potential.fingerprint, space, features, keys, offsets, explained_variance, rows=rows
        )

    def state(self) -> State:
        """Return the header and the arrays that a model file stores."""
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
        """Rebuild it from a model file, which must hold features if ``with_features`` is set."""
        features = under("features", arrays)
        rows = under("rows", arrays)
        names = header["references"]
        lacking = set(names) - REFERENCES.keys()
        if lacking:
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
            {name: REFERENCES[name].from_arrays(under(name, arrays)) for name in names},
            TrainingRows.from_arrays(rows) if rows else None,
        )


def _space_and_means(
    by_frame: Iterable[np.ndarray], frames: Sequence[Atoms], explained_variance: float | None
) -> tuple[LatentSpace, list[np.ndarray]]:
    """Return the space of each frame's vectors (atoms, D), and each frame's mean vector (D,)."""
    numbers = [atoms.numbers for atoms in frames]
    means = []
    vectors = []
    for values in by_frame:
        means.append(values.mean(axis=0))
        vectors.append(values.astype(np.float32))
    return LatentSpace.from_latents(vectors, numbers, explained_variance), means


def surroundings_reach(potential: Potential) -> float:
    """Return the radius in Å around an atom that counts as its surroundings.

    It is never below `REACH`, the radius within which signals are averaged over neighbours.
    """
    # ``pair_range`` is the cutoff of the potential's neighbour list, or zero if it gives none.
    if potential.pair_range >= REACH:
        return min(potential.pair_range, WIDEST_SURROUNDINGS)
    return WIDEST_SURROUNDINGS


def label_noise(potential: Potential, examples: Sequence[Example]) -> float:
    """Return the root mean square of the force labels on atoms whose predicted force vanishes."""
    labelled = [example for example in examples if example.forces is not None]
    noise = [np.empty((0, 3))]
    for start, chunk in in_chunks(example.atoms for example in labelled):
        for example, prediction in zip(
            labelled[start:], potential.predict_all(chunk), strict=False
        ):
            if prediction.forces is not None and example.forces is not None:
                vanishes = abs(prediction.forces).max(axis=1) < VANISHING_FORCE
                noise.append(example.forces[vanishes])
    forces = np.concatenate(noise)
    return float(np.sqrt(np.mean(forces**2))) if len(forces) else 0.0
