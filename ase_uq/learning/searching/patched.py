"""A model that is made exact at some labels, with one `Surrogate` for each kind of structure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.data.composition import energies_by_element
from ase_uq.data.labels import Example
from ase_uq.learning.searching.search import gap
from ase_uq.learning.searching.surrogate import VALLEY, Kernel, Surrogate
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.geometry import geometry_bytes, has_stress
from ase_uq.structures.identity import kind_of

NOISE, SHOWN = 2e-4, 12
"""eV and eV/Å that a label may be missed by, and how many structures show a surrogate its pairs."""


class Variant(NamedTuple):
    """A way to fill in between the labels. All meet the labels, so they differ by what is open."""

    model: float
    """Multiplies the model's energies."""
    stiffness: float
    """Lets the energy rise away from the labels; see `Kernel`."""


PLAIN, VARIANTS = Variant(1.0, 0.0), (Variant(0.6, 0.0), Variant(1.4, 0.1))


class NoModel(Exception):
    """Nothing is known of this kind of structure."""

    def __init__(self, atoms: Atoms) -> None:
        self.atoms = atoms


class Remembered(Potential):
    """A potential times a ``factor``. Copies with other factors share what it has computed."""

    def __init__(self, potential: Potential, known: dict[Any, Prediction], factor: float) -> None:
        self._potential, self._known, self._factor = potential, known, factor

    def predict(self, atoms: Atoms) -> Prediction:
        if (key := (kind_of(atoms), geometry_bytes(atoms))) not in self._known:
            own = self._potential.with_further(atoms)
            self._known[key] = Prediction(own.energy, None, own.forces, stress=own.stress)
        own = self._known[key]
        forces, stress = (None if v is None else self._factor * v for v in (own.forces, own.stress))
        return Prediction(self._factor * own.energy, None, forces, stress=stress)


class Patched:
    """Call it with a structure for ASE's results. ``frames`` show where it will be used."""

    def __init__(
        self,
        labels: Sequence[Example],
        frames: Sequence[Atoms],
        prior_for: Callable[[Atoms, float], Potential | None],
        variant: Variant,
    ) -> None:
        self._labels, self._frames, self._variant = labels, frames, variant
        self._prior_for = lambda atoms: prior_for(atoms, variant.model)
        self._surrogates: dict[Any, Surrogate] = {}

    def __call__(self, atoms: Atoms) -> dict[str, Any]:
        kind, prior = kind_of(atoms), self._prior_for(atoms)
        labels = [own for own in self._labels if kind_of(own.atoms) == kind]
        if labels and len(atoms) == 1 and not atoms.pbc.any():
            return _results(labels[0].energy, np.zeros((1, 3)), None)
        if labels:
            if kind not in self._surrogates:
                self._surrogates[kind] = self._surrogate(labels, atoms, prior)
            self._surrogates[kind].calculate(atoms)
            return self._surrogates[kind].results
        if prior is None:
            raise NoModel(atoms)
        own = prior.with_further(atoms)
        return _results(own.energy + self._offsets()[atoms.numbers].sum(), own.forces, own.stress)

    def _surrogate(self, labels: list[Example], atoms: Atoms, prior: Potential | None) -> Surrogate:
        frames = [own for own in self._frames if kind_of(own) == kind_of(atoms)]
        frames = [atoms, *frames[:: -1 - len(frames) // SHOWN]]
        labels = sorted(labels, key=lambda own: min(gap(own.atoms, frame) for frame in frames))
        cell = has_stress(atoms) and all(own.stress is not None for own in labels)
        kernel = Kernel(VALLEY.length, VALLEY.amplitude, self._variant.stiffness, 0.0)
        if prior is None:
            factor = self._variant.model
            kernel = VALLEY._replace(
                stiffness=VALLEY.stiffness * factor, springs=VALLEY.springs * factor
            )
        frames += [own.atoms for own in labels]
        return Surrogate(labels, frames, kernel, prior, cell, noise=NOISE, always_prior=True)

    def _offsets(self) -> np.ndarray:
        """Return (119,) in eV: what takes the model's energy zero to that of the labels."""
        both = [(own, prior) for own in self._labels if (prior := self._prior_for(own.atoms))]
        left = np.array([own.energy - prior.predict(own.atoms).energy for own, prior in both])
        numbers = [own.atoms.numbers for own, _ in both]
        return energies_by_element(numbers, left) if both else np.zeros(119)


def _results(energy: float, forces: Any, stress: Any) -> dict[str, Any]:
    results = {"energy": energy, "free_energy": energy, "forces": forces}
    return results | ({} if stress is None else {"stress": stress})
