"""Finding structures like those that a model was trained on, from its file alone.

The file holds the mean latent vector of each training structure, and some of those serve as
targets. This is an evolutionary search: guesses are varied at random, and those whose latents come
nearest to a target are varied further. The best matches are kept, with the model's predictions as
their labels. ``memory.py`` uses the result in place of the training set.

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
from ase_uq.uncertainty.latent.thinning import thinned
from ase_uq.uncertainty.model import CalibratedModel

RANDOM_STREAM = 2**28
"""Joins the run's seed, so that the search draws other random numbers than the rest of the run."""
USE = "recalled_use"
"""The key in a recalled structure's ``info`` that holds one of the next three."""
CERTAIN = "certain"
"""It is trained on, and the error bars count it as known. This holds too if the key is missing."""
UNCERTAIN = "uncertain"
"""It is trained on, but narrows no error bar, since the model may be unsure of its label."""
HELD_OUT = "held out"
"""It is never trained on, and so shows how much a retraining has changed."""


class _Candidate(NamedTuple):
    """A structure that the search has tried."""

    atoms: Atoms
    point: np.ndarray
    """Its standardised mean latent."""
    costs: np.ndarray
    """(T,): how unlike each of the T targets it is."""
    error_ratio: float
    """Its largest expected error, over the model's usual one."""


def recalled(
    model: CalibratedModel, examples: Sequence[Atoms], seed: int, settings: RecallSettings
) -> list[Atoms]:
    """Return structures like the model's data, labelled by itself; see `USE`. There may be none.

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
        drawn = np.resize(rng.permutation(stored), (settings.max_structures, stored.shape[1]))
        self._targets = np.concatenate([drawn, thinned(stored, settings.rare_targets)])
        self._typical_spacing = float(np.median(_spacings(drawn)))
        self._isolation = np.maximum(_spacings(self._targets) / self._typical_spacing, 1.0)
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
            gaps = np.linalg.norm(self._targets - point, axis=1)
            error_ratio = self._error_ratio(bars)
            # A mean latent can match while the atoms do not, so their novelty and errors count too.
            # The atoms of an isolated training structure are novel themselves.
            costs = (
                self._settings.target_weight * np.log1p(gaps / self._typical_spacing)
                + bars.novelty.mean() / self._isolation
                + np.log(max(error_ratio, 1.0))
            )
            if np.isfinite(costs).all():
                self.candidates.append(_Candidate(atoms, point[0], costs, error_ratio))

    def best_matches(self) -> list[Atoms]:
        """Return the labelled structures to train on, and after them those that are held out."""
        uses = self._to_train_on()
        uses |= dict.fromkeys(self._held_out(list(uses)), HELD_OUT)
        frames = []
        for row, use in uses.items():
            frame = self._labelled(self.candidates[row].atoms)
            frame.info[USE] = use
            frames.append(frame)
        return frames

    def _to_train_on(self) -> dict[int, str]:
        """Return the row and use of up to two matches for each target, without near copies.

        The first is one that the model is sure of. The second may be less certain, since the model
        is not sure of its most strained training structures either.
        """
        settings = self._settings
        points, costs, ratios = self._columns()
        is_free = np.ones(len(points), bool)
        max_ratios = {CERTAIN: settings.max_error_ratio, UNCERTAIN: settings.max_uncertain_ratio}
        chosen = {}
        for target in range(len(self._targets)):
            for use, max_ratio in max_ratios.items():
                rows = np.flatnonzero(is_free & (ratios <= max_ratio))
                if len(rows):
                    row = int(rows[costs[rows, target].argmin()])
                    chosen[row] = use
                    distances = np.linalg.norm(points - points[row], axis=1)
                    is_free &= distances > settings.min_separation * self._typical_spacing
        return chosen

    def _held_out(self, trained: list[int]) -> list[int]:
        """Return each target's best match that is as far from the ``trained`` ones as it is itself.

        A nearer one would change less in a retraining than the real structure does. If there is no
        such match, the farthest candidate is taken.
        """
        from scipy.spatial.distance import cdist

        points, costs, ratios = self._columns()
        rows = np.setdiff1d(np.flatnonzero(ratios <= self._settings.max_uncertain_ratio), trained)
        if not len(rows):
            return []
        distances = cdist(points[rows], points[trained]).min(axis=1)
        chosen = []
        for target, gap in enumerate(cdist(self._targets, points[trained]).min(axis=1)):
            far_rows = rows[distances >= min(gap, distances.max())]
            chosen.append(int(far_rows[costs[far_rows, target].argmin()]))
        return chosen

    def _columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the points (C, D), costs (C, T) and error ratios (C,) of the C candidates."""
        return (
            np.array([candidate.point for candidate in self.candidates]),
            np.array([candidate.costs for candidate in self.candidates]),
            np.array([candidate.error_ratio for candidate in self.candidates]),
        )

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


def _spacings(points: np.ndarray) -> np.ndarray:
    """Return the distance (T,) from each of the points (T, D) to the nearest different one."""
    gaps = np.linalg.norm(points[:, None] - points, axis=2)
    return gaps.min(axis=1, where=gaps > 0, initial=gaps.max() or 1.0)
