"""A model that is made exact at some labels, with one `Surrogate` for each kind of structure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.composition import energies_by_element
from ase_uq.data.labels import Example
from ase_uq.learning.searching.descent import move_between
from ase_uq.learning.searching.flaws import Flaws
from ase_uq.learning.searching.recording import Path
from ase_uq.learning.searching.search import gap
from ase_uq.learning.searching.surrogate import VALLEY, Surrogate
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.geometry import geometry_bytes, has_stress
from ase_uq.structures.identity import kind_of

NOISE = 1e-4
"""eV and eV/Å that a surrogate may miss the labels of a flawless reference by."""
SHOWN = 12
"""How many structures show a surrogate its pairs of atoms."""
EXACT = 2e-5
"""Å. A label this close is that of the structure itself, after the way through a text file."""
RANGE = 0.7
"""Å, as `move_between` counts them, that an optimiser may go beyond all that is known."""


class NeedsLabel(Exception):
    """Nothing is known around this structure, so the function cannot go on without its label."""

    def __init__(self, atoms: Atoms) -> None:
        self.atoms = atoms


class Remembered(Potential):
    """A potential that computes no structure twice. ``known`` holds its results."""

    def __init__(self, potential: Potential, known: dict[Any, Prediction]) -> None:
        self._potential = potential
        self._known = known
        self.pulay = potential.pulay

    def predict(self, atoms: Atoms) -> Prediction:
        key = kind_of(atoms), geometry_bytes(atoms)
        if key not in self._known:
            found = self._potential.predict_with_stress(atoms)
            self._known[key] = Prediction(found.energy, None, found.forces, stress=found.stress)
        return self._known[key]


class GPCorrectedModel:
    """Call it with a structure for ASE's results. ``frames`` show where it will be used."""

    def __init__(
        self,
        labels: Sequence[Example],
        frames: Sequence[Atoms],
        prior_for: Callable[[Atoms], Potential | None],
    ) -> None:
        self._prior_for = prior_for
        self._labels: dict[Any, list[Example]] = defaultdict(list)
        self._frames: dict[Any, list[Atoms]] = defaultdict(list)
        for label in labels:
            self._labels[kind_of(label.atoms)].append(label)
        for atoms in frames:
            self._frames[kind_of(atoms)].append(atoms)
        self._surrogates: dict[Any, Surrogate] = {}
        self._results: dict[Any, dict[str, Any]] = {}
        self._anchor: Atoms | None = None
        """The known structure that an optimiser was last seen near."""

    def __call__(self, atoms: Atoms, path: Path | None = None) -> dict[str, Any]:
        key = kind_of(atoms), geometry_bytes(atoms)
        if key not in self._results:
            if path and self._labels[key[0]]:
                self._check_it_is_in_range(atoms, path.start)
            self._results[key] = self._computed(atoms)
        return self._results[key]

    def labels_like(self, atoms: Atoms) -> list[Example]:
        """Return the labels that differ from this structure only in their geometry."""
        return self._labels[kind_of(atoms)]

    def label_of(self, atoms: Atoms) -> Example | None:
        """Return the label of this very structure, if it has one."""
        labels = self.labels_like(atoms)
        if labels and len(atoms) == 1 and not atoms.pbc.any():
            return labels[0]
        return next((label for label in labels if gap(label.atoms, atoms) < EXACT), None)

    def flaws(self, kind: Any) -> Flaws:
        """Return what the labels of one `kind_of` structure show of the reference."""
        return self._surrogates[kind].flaws if kind in self._surrogates else Flaws()

    @property
    def pulay(self) -> float:
        """The largest Pulay stress that any kind of structure shows, in eV/Å³."""
        return max((self.flaws(kind).pulay for kind in self._surrogates), key=abs, default=0.0)

    def _computed(self, atoms: Atoms) -> dict[str, Any]:
        if not self.labels_like(atoms):
            return self._of_the_model(atoms)
        label = self.label_of(atoms)
        if label and len(atoms) == 1 and not atoms.pbc.any():
            return _results(label.energy, np.zeros((1, 3)), None)
        surrogate = self._surrogate(atoms)
        if label:
            return _results(label.energy, label.forces, label.stress)
        surrogate.calculate(atoms)
        return surrogate.results

    def _of_the_model(self, atoms: Atoms) -> dict[str, Any]:
        prior = self._prior_for(atoms)
        if prior is None:
            raise NeedsLabel(atoms)
        predicted = prior.predict(atoms)
        energy = predicted.energy + self._offsets()[atoms.numbers].sum()
        return _results(energy, predicted.forces, predicted.stress)

    def _surrogate(self, atoms: Atoms) -> Surrogate:
        kind = kind_of(atoms)
        if kind in self._surrogates:
            return self._surrogates[kind]
        frames = self._frames[kind]
        frames = [atoms, *frames[:: -1 - len(frames) // SHOWN]]

        def distance(label: Example) -> float:
            return min(gap(label.atoms, frame) for frame in frames)

        labels = sorted(self._labels[kind], key=distance)
        cell = has_stress(atoms) and all(label.stress is not None for label in labels)
        prior = self._prior_for(atoms)
        # A model gives the bonds their stiffness, so the kernel need not.
        kernel = VALLEY if prior is None else VALLEY._replace(stiffness=0.0, springs=0.0)
        frames += [label.atoms for label in labels]
        surrogate = Surrogate(labels, frames, kernel, prior, cell, noise=NOISE, always_prior=True)
        self._surrogates[kind] = surrogate
        return surrogate

    def _check_it_is_in_range(self, atoms: Atoms, start: Atoms) -> None:
        """Stop an optimiser that runs away on the surrogate, and ask for a label at the edge."""
        kind = kind_of(atoms)
        anchor = self._anchor
        if anchor is not None and kind_of(anchor) == kind and move_between(anchor, atoms) < RANGE:
            return
        known = [start, *(label.atoms for label in self._labels[kind]), *self._frames[kind]]
        moves = [move_between(frame, atoms) for frame in known]
        self._anchor = anchor = known[int(np.argmin(moves))]
        if min(moves) >= RANGE:
            share = RANGE / min(moves)
            edge = atoms.copy()
            edge.positions = anchor.positions + share * (atoms.positions - anchor.positions)
            edge.cell = anchor.cell.array + share * (atoms.cell.array - anchor.cell.array)
            raise NeedsLabel(edge)

    def _offsets(self) -> np.ndarray:
        """Return (119,) in eV: what takes the model's energy zero to that of the labels."""
        numbers = []
        gaps = []
        for label in (label for labels in self._labels.values() for label in labels):
            prior = self._prior_for(label.atoms)
            if prior:
                numbers.append(label.atoms.numbers)
                gaps.append(label.energy - prior.predict(label.atoms).energy)
        return energies_by_element(numbers, np.array(gaps)) if gaps else np.zeros(119)


def _results(energy: float, forces: Any, stress: Any) -> dict[str, Any]:
    results = {"energy": energy, "free_energy": energy, "forces": forces}
    return results | ({} if stress is None else {"stress": stress})
