"""Finding structures like those that a model was trained on, from its file alone.

The file holds the mean latent of each training structure. Guesses are varied at random, and those
whose latents come nearest to a stored one are varied further. Only what the model's bars trust is
kept in the end, with the model's predictions as its labels.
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
from ase_uq.learning.recall.guesses import along_a_run, first_guesses, rattled, varied
from ase_uq.learning.recall.settings import RECALL
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.structures.electronic_state import check_one_state
from ase_uq.structures.geometry import STATE_KEYS
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.model import CalibratedModel


class _Candidate(NamedTuple):
    atoms: Atoms
    point: np.ndarray
    """Its standardised mean latent."""
    costs: np.ndarray
    """(T,): how unlike each of the T targets it is."""
    trusted: bool


def recalled(model: CalibratedModel, examples: Sequence[Atoms], seed: int) -> list[Atoms]:
    """Return structures that the model knows well, labelled by itself. There may be none.

    ``examples`` are structures of the run, which serve as first guesses and are never returned.
    """
    rng = np.random.default_rng([seed, 2**28])
    search = _Search(model, examples[0], rng)
    trials = RECALL.tuned_trials if model.potential.tunable() else RECALL.trials
    is_cheap = isinstance(model.potential, GMPPotential)
    run_share = RECALL.run_share if is_cheap else RECALL.costly_run_share
    elements = sorted(model.calibration.training.space.elements)
    for atoms in first_guesses(model.calibration, examples, trials // 2, rng):
        search.offer(rattled(atoms, rng))
    for _ in range(trials if search.candidates else 0):
        parent = search.parent()
        if rng.random() < run_share:
            search.follow(along_a_run(parent, model.potential, rng), len(parent))
        elif rng.integers(2):
            search.offer(rattled(parent, rng))
        else:
            search.offer(varied(parent, elements, rng))
    return search.best()


class _Search:
    """Holds the candidates so far. Its targets are some of the stored mean latents."""

    def __init__(self, model: CalibratedModel, example: Atoms, rng: np.random.Generator) -> None:
        self._model = model
        self._example = example
        self._rng = rng
        self._space = model.calibration.training.space
        stored = self._space.arrays["structure_points"]
        self._targets = np.resize(rng.permutation(stored), (RECALL.structures, stored.shape[1]))
        self.candidates: list[_Candidate] = []

    def parent(self) -> Atoms:
        """Return one of the best matches of a random target."""
        target = self._rng.integers(len(self._targets))
        ranked = np.argsort([candidate.costs[target] for candidate in self.candidates])
        return self.candidates[self._rng.choice(ranked[: RECALL.parents])].atoms

    def follow(self, run: Iterator[Atoms], size: int) -> None:
        """Offer the first frames of a run of ``size`` atoms."""
        with suppress(InputError):  # atoms have met
            for atoms in islice(run, RECALL.run_atoms // size + 1):
                self.offer(atoms)

    def offer(self, atoms: Atoms) -> None:
        """Add a candidate, unless the model cannot take it."""
        if not self._space.elements.issuperset(atoms.numbers.tolist()):
            return
        with suppress(InputError, CalculatorError):
            check_structure(atoms)
            self._give_state(atoms)
            bars = self._model.predict([atoms]).bars
            point = self._space.standardised(bars.signals.means)
            gaps = np.linalg.norm(self._targets - point, axis=1) / bars.pooled.distance
            excess = self._excess(bars)
            # A mean latent can match while the atoms do not.
            costs = RECALL.match * gaps + bars.novelty.mean() + np.log(max(excess, 1.0))
            if np.isfinite(costs).all():
                self.candidates.append(_Candidate(atoms, point[0], costs, excess <= RECALL.trust))

    def best(self) -> list[Atoms]:
        """Return the best trusted match of each target that is no near copy of another's."""
        left = [candidate for candidate in self.candidates if candidate.trusted]
        least_gap = RECALL.apart * self._usual_gap()
        chosen = []
        for target in range(len(self._targets)):
            if not left:
                break
            match = left[np.argmin([candidate.costs[target] for candidate in left])]
            chosen.append(self._labelled(match.atoms))
            left = [
                other for other in left if np.linalg.norm(other.point - match.point) > least_gap
            ]
        return chosen

    def _usual_gap(self) -> float:
        """Return the median distance from a target to the nearest other one."""
        gaps = np.linalg.norm(self._targets[:, None] - self._targets, axis=2)
        return float(np.median(gaps.min(axis=1, where=gaps > 0, initial=gaps.max())))

    def _excess(self, bars: Bars) -> float:
        """Return the largest error to expect, of a force or the energy, in the usual ones."""
        if not bars.has_forces:
            return float(bars.novelty.max())
        calibration = bars.calibration
        usual_energies, usual_forces, _ = calibration.rule.usual[bars.signals.numbers].T
        # A rare element may have far larger errors than the rest, even in the data.
        usual_forces = np.maximum(usual_forces, bars.pooled.usual_force_error)
        of_forces = force_errors(bars) / (TAIL * calibration.guard_factor * usual_forces + 1e-12)
        allowed = RECALL.energy_room * usual_energies.sum() + 1e-12
        return float(max(of_forces.max(), bars.bounded_energy_bars()[0] / allowed))

    def _give_state(self, atoms: Atoms) -> None:
        """One model knows one charge and spin, so a candidate has those of the run."""
        example = self._example
        atoms.info = {key: own for key, own in example.info.items() if key.lower() in STATE_KEYS}
        if example.has("initial_charges"):
            total = example.get_initial_charges().sum()
            atoms.set_initial_charges(np.full(len(atoms), total / len(atoms)))
        if example.has("initial_magmoms"):
            total = np.linalg.norm(example.get_initial_magnetic_moments().sum(axis=0))
            atoms.set_initial_magnetic_moments(np.full(len(atoms), total / len(atoms)))
        check_one_state(recalled=[example, atoms])

    def _labelled(self, atoms: Atoms) -> Atoms:
        (result,) = self._model.stream([atoms])
        labels = {"energy": result.energy, "forces": result.forces, "stress": result.stress}
        frame = with_results(atoms, {name: own for name, own in labels.items() if own is not None})
        frame.info[TEACHER] = "the first model"
        if not np.isfinite(result.uncertainty):  # as for a composition that it never had
            frame.info["config_energy_weight"] = 0.0
        return frame
