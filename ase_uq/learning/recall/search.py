"""Finding structures like those that a model was trained on, from its file alone.

The file holds the mean latent vector of each training structure, and some of those serve as
targets. This is an evolutionary search: guesses are varied at random, and those whose latents come
nearest to a target are varied further. Only what the model's bars trust is kept in the end, with
the model's predictions as its labels. ``memory.py`` uses the result in place of the training set.

A latent vector describes an atom in the network's last layer. An atom's "novelty" is its latent
distance from the training data, scaled so that nine in ten calibration atoms are under 1. A "usual"
error is one that nine in ten calibration errors stay under.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import CalculatorError

from ase_uq.data.labels import TEACHER, check_structure, with_results
from ase_uq.errors import InputError
from ase_uq.guard.tolerance import TAIL, force_errors
from ase_uq.learning.recall.guesses import first_guesses, md_frames, rattled, varied
from ase_uq.learning.recall.settings import RecallSettings
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.structures.electronic_state import check_one_state
from ase_uq.structures.geometry import STATE_KEYS
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.model import CalibratedModel

RANDOM_STREAM = 2**28
"""Joins the run's seed, so that the search draws other random numbers than the rest of the run."""


class _Candidate(NamedTuple):
    """A structure that the search has tried."""

    atoms: Atoms
    point: np.ndarray
    """Its standardised mean latent."""
    costs: np.ndarray
    """(T,): how unlike each of the T targets it is."""
    trusted: bool
    """Whether its expected errors are small enough for the model to label it."""


def recalled(
    model: CalibratedModel, examples: Sequence[Atoms], seed: int, settings: RecallSettings
) -> list[Atoms]:
    """Return structures that the model knows well, labelled by itself. There may be none.

    ``examples`` are structures of the run, which serve as first guesses and are never returned.
    """
    rng = np.random.default_rng([seed, RANDOM_STREAM])
    search = _Search(model, examples[0], rng, settings)
    trials = settings.tuned_trials if model.potential.tunable() else settings.trials
    is_cheap = isinstance(model.potential, GMPPotential)
    md_share = settings.md_share if is_cheap else settings.costly_md_share
    elements = sorted(model.calibration.training.space.elements)
    for atoms in first_guesses(model.calibration, examples, trials // 2, rng, settings):
        search.add_candidate(rattled(atoms, rng, settings))
    if not search.candidates:
        return []
    for _ in range(trials):
        parent = search.choose_parent()
        if rng.random() < md_share:
            search.add_md_frames(md_frames(parent, model.potential, rng, settings), len(parent))
        elif rng.integers(2):
            search.add_candidate(rattled(parent, rng, settings))
        else:
            search.add_candidate(varied(parent, elements, rng, settings))
    return search.best_matches()


class _Search:
    """The candidates so far, each with its cost for every target.

    ``example`` is a structure of the run, whose charge and spin all candidates get.
    """

    def __init__(
        self,
        model: CalibratedModel,
        example: Atoms,
        rng: np.random.Generator,
        settings: RecallSettings,
    ) -> None:
        self._model = model
        self._example = example
        self._rng = rng
        self._settings = settings
        self._space = model.calibration.training.space
        stored = self._space.arrays["structure_points"]
        self._targets = np.resize(
            rng.permutation(stored), (self._settings.max_structures, stored.shape[1])
        )
        self.candidates: list[_Candidate] = []

    def choose_parent(self) -> Atoms:
        """Return one of the best matches of a random target."""
        target = self._rng.integers(len(self._targets))
        ranked = np.argsort([candidate.costs[target] for candidate in self.candidates])
        return self.candidates[self._rng.choice(ranked[: self._settings.parent_choices])].atoms

    def add_md_frames(self, run: Iterator[Atoms], size: int) -> None:
        """Add the first frames of an MD run of ``size`` atoms as candidates."""
        with suppress(InputError):  # atoms have collided, which ends the run
            for atoms in islice(run, self._settings.md_atom_budget // size + 1):
                self.add_candidate(atoms)

    def add_candidate(self, atoms: Atoms) -> None:
        """Add a candidate, unless the model cannot take it."""
        if not self._space.elements.issuperset(atoms.numbers.tolist()):
            return
        with suppress(InputError, CalculatorError):
            check_structure(atoms)
            self._set_charge_and_spin(atoms)
            bars = self._model.predict([atoms]).bars
            point = self._space.standardised(bars.signals.means)
            # The unit is the latent distance beyond which a structure is out of distribution.
            gaps = np.linalg.norm(self._targets - point, axis=1) / bars.pooled.distance
            error_ratio = self._error_ratio(bars)
            # A mean latent can match while the atoms do not, so their novelty and errors count too.
            costs = (
                self._settings.target_weight * gaps
                + bars.novelty.mean()
                + np.log(max(error_ratio, 1.0))
            )
            if np.isfinite(costs).all():
                trusted = error_ratio <= self._settings.max_error_ratio
                self.candidates.append(_Candidate(atoms, point[0], costs, trusted))

    def best_matches(self) -> list[Atoms]:
        """Return the best trusted match of each target that is no near copy of another's."""
        remaining = [candidate for candidate in self.candidates if candidate.trusted]
        min_distance = self._settings.min_separation * self._typical_target_spacing()
        chosen = []
        for target in range(len(self._targets)):
            if not remaining:
                break
            match = remaining[np.argmin([candidate.costs[target] for candidate in remaining])]
            chosen.append(self._labelled(match.atoms))
            remaining = [
                other
                for other in remaining
                if np.linalg.norm(other.point - match.point) > min_distance
            ]
        return chosen

    def _typical_target_spacing(self) -> float:
        """Return the median distance from a target to the nearest other one."""
        gaps = np.linalg.norm(self._targets[:, None] - self._targets, axis=2)
        return float(np.median(gaps.min(axis=1, where=gaps > 0, initial=gaps.max())))

    def _error_ratio(self, bars: Bars) -> float:
        """Return the largest expected error of a force or the energy, over the model's usual one.

        For a model without force bars, the largest novelty of an atom takes its place.
        """
        if not bars.has_forces:
            return float(bars.novelty.max())
        calibration = bars.calibration
        usual_energies, usual_forces, _ = calibration.rule.usual[bars.signals.numbers].T
        # A rare element may have far larger errors than the rest, even in the data. So each
        # element's usual error counts, but no less than that of all atoms together (``pooled``).
        usual_forces = np.maximum(usual_forces, bars.pooled.usual_force_error)
        # `force_errors` is scaled by TAIL, from a 90% bar to the largest error to expect, and by
        # the ``guard_factor`` that learning has measured. The usual error gets the same factors.
        # The tiny terms keep a usual error of zero from dividing by zero.
        usual_guarded_forces = TAIL * calibration.guard_factor * usual_forces + 1e-12
        force_ratios = force_errors(bars) / usual_guarded_forces
        usual_energy = self._settings.energy_error_allowance * usual_energies.sum() + 1e-12
        # The bounded bar leaves out what the data do not determine, as for a new composition.
        return float(max(force_ratios.max(), bars.bounded_energy_bars()[0] / usual_energy))

    def _set_charge_and_spin(self, atoms: Atoms) -> None:
        """Give a candidate the charge and spin of the run, since a model knows only one state."""
        example = self._example
        atoms.info = {
            key: value for key, value in example.info.items() if key.lower() in STATE_KEYS
        }
        if example.has("initial_charges"):
            total = example.get_initial_charges().sum()
            atoms.set_initial_charges(np.full(len(atoms), total / len(atoms)))
        if example.has("initial_magmoms"):
            total = np.linalg.norm(example.get_initial_magnetic_moments().sum(axis=0))
            atoms.set_initial_magnetic_moments(np.full(len(atoms), total / len(atoms)))
        check_one_state(recalled=[example, atoms])

    def _labelled(self, atoms: Atoms) -> Atoms:
        """Return a copy with the model's prediction as its label.

        An energy whose error bar is infinite gets no weight in training.
        """
        (result,) = self._model.stream([atoms])
        labels = {"energy": result.energy, "forces": result.forces, "stress": result.stress}
        frame = with_results(
            atoms, {name: value for name, value in labels.items() if value is not None}
        )
        frame.info[TEACHER] = "the first model"
        if not np.isfinite(result.uncertainty):  # as for a composition that it never had
            frame.info["config_energy_weight"] = 0.0
        return frame
