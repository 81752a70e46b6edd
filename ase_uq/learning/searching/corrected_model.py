"""The model on which `ActiveLearner.learn_property` runs a user's function.

It is the learner's potential, corrected by Gaussian processes so that it is exact at the labels.
A function may evaluate several kinds of structure, such as a crystal and a cell with a vacancy.
Structures are of one kind if they differ only in their geometry (`kind_of`), and each kind that has
labels gets one `Surrogate`.

A label is the reference's result for one structure. The "flaws" of the reference are its noise and
its Pulay stress, as far as the labels show them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.composition import energies_by_element
from ase_uq.data.labels import Example
from ase_uq.learning.searching.descent import move_between
from ase_uq.learning.searching.flaws import Flaws
from ase_uq.learning.searching.recording import OptimiserPath
from ase_uq.learning.searching.search import max_displacement
from ase_uq.learning.searching.surrogate import Surrogate, SurrogateSettings
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.geometry import geometry_bytes, has_stress
from ase_uq.structures.identity import kind_of
from ase_uq.structures.symmetry import Symmetry

SAME_STRUCTURE = 2e-5
"""Å. A label this close to a structure is its label, with positions rounded by a text file."""


@dataclass(frozen=True)
class PropertyModelSettings(StoredChoices):
    """How the corrected model is fitted, and how far it is trusted. Set by hand."""

    noise: float = 1e-4
    """eV and eV/Å by which a surrogate may miss the labels of a reference that has no noise."""
    frames_for_pairs: int = 12
    """Up to this many of the function's structures show a surrogate which pairs of atoms count."""
    trust_radius: float = 0.7
    """Å that an optimiser may go from the nearest known structure. A strain counts as a move too;
    see `move_between`."""
    asymmetric_force: float = 3e-3
    """eV/Å by which a label's forces may miss its symmetry, as rounded positions let them."""
    asymmetry_in_fmax: float = 0.5
    """They may also miss it by this share of an optimiser's ``fmax``, which it would ignore."""
    asymmetry_in_noises: float = 5.0
    """They may also miss it by this many times the noise of the reference's forces."""


class NeedsLabel(Exception):
    """Nothing is known around this structure, so the function cannot go on without its label."""

    def __init__(self, atoms: Atoms) -> None:
        self.atoms = atoms


class CachedPotential(Potential):
    """A potential that computes no structure twice. The dictionary ``cache`` holds its results."""

    def __init__(self, potential: Potential, cache: dict[Any, Prediction]) -> None:
        self._potential = potential
        self._cache = cache
        self.pulay = potential.pulay

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the energy, forces and stress, without latents."""
        key = kind_of(atoms), geometry_bytes(atoms)
        if key not in self._cache:
            full = self._potential.predict_with_stress(atoms)
            self._cache[key] = Prediction(full.energy, None, full.forces, stress=full.stress)
        return self._cache[key]


class GPCorrectedModel:
    """A potential that is corrected to agree with some ``labels``. Calling it gives ASE's results.

    ``frames`` show where it will be used. ``prior_for`` returns the potential to correct for a
    structure, or None if there is none.
    """

    def __init__(
        self,
        labels: Sequence[Example],
        frames: Sequence[Atoms],
        prior_for: Callable[[Atoms], Potential | None],
        settings: PropertyModelSettings,
        surrogate_settings: SurrogateSettings,
    ) -> None:
        self._prior_for = prior_for
        self._settings = settings
        self._surrogate_settings = surrogate_settings
        self._labels: dict[Any, list[Example]] = defaultdict(list)
        self._frames: dict[Any, list[Atoms]] = defaultdict(list)
        for label in labels:
            self._labels[kind_of(label.atoms)].append(label)
        for atoms in frames:
            self._frames[kind_of(atoms)].append(atoms)
        self._surrogates: dict[Any, Surrogate] = {}
        self._results: dict[Any, dict[str, Any]] = {}
        self._symmetries: dict[Any, Symmetry] = {}
        self._anchor: Atoms | None = None
        """The known structure that an optimiser was last seen near."""

    def __call__(self, atoms: Atoms, path: OptimiserPath | None = None) -> dict[str, Any]:
        """Return a structure's results, or raise `NeedsLabel`. ``path`` is its optimiser's."""
        kind = kind_of(atoms)
        key = kind, geometry_bytes(atoms)
        if key not in self._results:
            if path and self._labels[kind]:
                self._check_it_is_in_range(atoms, path.start)
            self._results[key] = self._compute(atoms)
        if path is None or _is_isolated_atom(atoms):
            return self._results[key]
        results = self._with_slope_at_a_label(atoms, self._results[key])
        return self._with_symmetry(atoms, results, path)

    def labels_like(self, atoms: Atoms) -> list[Example]:
        """Return the labels that differ from this structure only in their geometry."""
        return self._labels[kind_of(atoms)]

    def label_of(self, atoms: Atoms) -> Example | None:
        """Return the label of this very structure, if it has one."""
        for label in self.labels_like(atoms):
            if _is_isolated_atom(atoms) or max_displacement(label.atoms, atoms) < SAME_STRUCTURE:
                return label
        return None

    def flaws(self, kind: Any) -> Flaws:
        """Return the noise and Pulay stress that the labels of one kind of structure show."""
        return self._surrogates[kind].flaws if kind in self._surrogates else Flaws()

    @property
    def pulay(self) -> float:
        """The largest Pulay stress that any kind of structure shows, in eV/Å³."""
        return max((self.flaws(kind).pulay for kind in self._surrogates), key=abs, default=0.0)

    def _compute(self, atoms: Atoms) -> dict[str, Any]:
        """Take the results from a label, or else the surrogate, or else the potential."""
        if not self.labels_like(atoms):
            return self._from_the_potential(atoms)
        label = self.label_of(atoms)
        if label and _is_isolated_atom(atoms):
            return _ase_results(label.energy, np.zeros((1, 3)), None)
        surrogate = self._surrogate_for(atoms)  # also for a label, since the fit finds the flaws
        if label:
            return _ase_results(label.energy, label.forces, label.stress)
        surrogate.calculate(atoms)
        return surrogate.results

    def _with_slope_at_a_label(self, atoms: Atoms, results: dict[str, Any]) -> dict[str, Any]:
        """Add how the surrogate changes between a label and a structure that rounds to it.

        An optimiser that takes tiny steps would otherwise find the surface flat there.
        """
        label = self.label_of(atoms)
        if label is None or geometry_bytes(label.atoms) == geometry_bytes(atoms):
            return results
        surrogate = self._surrogate_for(atoms)
        surrogate.calculate(label.atoms)
        at_label = surrogate.results
        surrogate.calculate(atoms)
        names = results.keys() & at_label.keys()
        changes = {name: surrogate.results[name] - at_label[name] for name in names}
        return {name: value + changes.get(name, 0.0) for name, value in results.items()}

    def _with_symmetry(
        self, atoms: Atoms, results: dict[str, Any], path: OptimiserPath
    ) -> dict[str, Any]:
        """Average the forces and the stress over the structure's symmetry.

        On the reference, an optimiser keeps the symmetry that it starts with, and so can rest on a
        saddle. A surrogate is not exactly symmetric, and would push it off.
        """
        if path.symmetry is None or not path.symmetry.holds_for(atoms):
            key = kind_of(atoms), geometry_bytes(atoms)
            if key not in self._symmetries:
                self._symmetries[key] = Symmetry(atoms)
            path.symmetry = self._symmetries[key]
            path.keeps_symmetry = self._labels_obey(path.symmetry, atoms, path.fmax)
        if path.symmetry.is_trivial or not path.keeps_symmetry:
            return results
        averaged = {"forces": path.symmetry.averaged_vectors(results["forces"])}
        if "stress" in results:
            averaged["stress"] = path.symmetry.averaged_stress(results["stress"])
        return results | averaged

    def _labels_obey(self, symmetry: Symmetry, atoms: Atoms, fmax: float) -> bool:
        """Tell whether the labels with this symmetry have forces with it. A field may break it."""
        settings = self._settings
        allowed = max(
            settings.asymmetric_force,
            settings.asymmetry_in_fmax * fmax,
            settings.asymmetry_in_noises * self.flaws(kind_of(atoms)).force_noise,
        )
        for label in self.labels_like(atoms):
            forces = np.asarray(label.forces)
            is_asymmetric = abs(symmetry.averaged_vectors(forces) - forces).max() > allowed
            if is_asymmetric and symmetry.holds_for(label.atoms):
                return False
        return True

    def _from_the_potential(self, atoms: Atoms) -> dict[str, Any]:
        """Return the uncorrected results, with the labels' zero of energy."""
        prior = self._prior_for(atoms)
        if prior is None:
            raise NeedsLabel(atoms)
        predicted = prior.predict(atoms)
        energy = predicted.energy + self._element_offsets()[atoms.numbers].sum()
        return _ase_results(energy, predicted.forces, predicted.stress)

    def _surrogate_for(self, atoms: Atoms) -> Surrogate:
        """Return the surrogate of this kind of structure, which is fitted when first needed."""
        kind = kind_of(atoms)
        if kind in self._surrogates:
            return self._surrogates[kind]
        all_frames = self._frames[kind]
        stride = 1 + len(all_frames) // self._settings.frames_for_pairs
        frames = [atoms, *all_frames[::-stride]]

        def distance(label: Example) -> float:
            return min(max_displacement(label.atoms, frame) for frame in frames)

        labels = sorted(self._labels[kind], key=distance)
        fits_stress = has_stress(atoms) and all(label.stress is not None for label in labels)
        prior = self._prior_for(atoms)
        kernel = self._surrogate_settings.fit.minimum_kernel
        if prior is not None:  # a potential gives the bonds their stiffness, so the kernel need not
            kernel = kernel._replace(mean_stiffness=0.0, spring_stiffness=0.0)
        self._surrogates[kind] = Surrogate(
            labels,
            [*frames, *(label.atoms for label in labels)],
            kernel,
            self._surrogate_settings,
            prior,
            cell=fits_stress,
            noise=self._settings.noise,
            always_prior=True,
        )
        return self._surrogates[kind]

    def _check_it_is_in_range(self, atoms: Atoms, start: Atoms) -> None:
        """Stop an optimiser that runs away on the surrogate, and ask for a label at the edge."""
        radius = self._settings.trust_radius
        kind = kind_of(atoms)
        anchor = self._anchor
        if anchor is not None and kind_of(anchor) == kind and move_between(anchor, atoms) < radius:
            return
        known = [start, *(label.atoms for label in self._labels[kind]), *self._frames[kind]]
        distances = [move_between(frame, atoms) for frame in known]
        anchor = known[int(np.argmin(distances))]
        self._anchor = anchor
        if min(distances) >= radius:
            share = radius / min(distances)
            edge = atoms.copy()
            edge.positions = anchor.positions + share * (atoms.positions - anchor.positions)
            edge.cell = anchor.cell.array + share * (atoms.cell.array - anchor.cell.array)
            raise NeedsLabel(edge)

    def _element_offsets(self) -> np.ndarray:
        """Return the eV, by atomic number, that take the potential's zero to that of the labels."""
        numbers = []
        differences = []
        for label in chain.from_iterable(self._labels.values()):
            prior = self._prior_for(label.atoms)
            if prior:
                numbers.append(label.atoms.numbers)
                differences.append(label.energy - prior.predict(label.atoms).energy)
        if not differences:
            return np.zeros(ELEMENTS)
        return energies_by_element(numbers, np.array(differences))


def _is_isolated_atom(atoms: Atoms) -> bool:
    """Tell whether this is one atom in vacuum, whose results are the same at any position."""
    return len(atoms) == 1 and not atoms.pbc.any()


def _ase_results(energy: float, forces: Any, stress: Any) -> dict[str, Any]:
    results = {"energy": energy, "free_energy": energy, "forces": forces}
    if stress is not None:
        results["stress"] = stress
    return results
