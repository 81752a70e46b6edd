"""The checks on every label (reference result), whether a calculator or a person brings it.

A result that is not finite or did not converge never becomes a label; see `jobs.result_of`. The
checks here find labels that cannot be right, as after a jump to another electronic state. A false
alarm stops a user's work, so each check lets an extreme label pass if it could be true.

Labels are keyed by the number of their job, the calculation that gave them. `LEAST_OUTLIER_GAP`
(2 eV) is the least error of an outlier. `FEWEST_PEERS` and `FEWEST_ALIKE` are the fewest values,
and the fewest structures of one formula, that a label is judged against.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import units

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.composition import element_counts
from ase_uq.data.example import Example, without_fixed_zeros
from ase_uq.data.label_outliers import (
    FEWEST_ALIKE,
    LEAST_FORCE,
    REVERSED_FORCE_TOLERANCE,
    explained_energy_error,
    mirrored,
)
from ase_uq.data.labels import as_example
from ase_uq.data.suspects import FEWEST_PEERS, LEAST_OUTLIER_GAP, REVERSED, faults
from ase_uq.errors import InputError
from ase_uq.reference.job_list import settings_text
from ase_uq.reference.jobs import Job
from ase_uq.reference.segments import has_right_sign
from ase_uq.reference.smoothness import energy_jumps, placeholders, stress_jumps
from ase_uq.structures.electronic_state import is_free_atom
from ase_uq.structures.geometry import charge_and_spin


@dataclass(frozen=True)
class LabelCheckLimits:
    """How far a label may be from what is expected of it. The values were set by hand.

    Whatever the first five say, an energy may always be 2 eV off.
    """

    bars: float = 10.0
    """The allowed error, in energy bars of a model that was trained on this reference."""
    bars_without_forces: float = 30.0
    """The same for a label without forces, where nothing shows whether the model is far off."""
    bars_after_shift: float = 2.0
    """The allowed error in energy bars of any other model, after its energy zero is fitted. Such
    bars also hold the shift that the fit took out."""
    per_atom: float = 0.3
    """The allowed error in eV per atom, if the model has no bars and too few labels show its
    errors."""
    scatters: float = 30.0
    """The allowed error in median errors of the model on the other labels, whose tail is long."""
    fit_iterations: int = 30
    """The iterations of reweighted least squares in the fit of the energy zero."""
    fit_smoothing: float = 1e-4
    """This many eV per atom are added to each residual in that fit, to keep its weight finite."""
    repeat_energy: float = 1e-3
    """Two calculations of one structure, as on two machines, may differ by this many eV."""
    repeat_energy_per_atom: float = 1e-4
    """They may also differ by this many eV per atom, if that is more."""
    repeat_force: float = 0.01
    """A component of their forces may differ by this many eV/Å."""
    repeat_stress: float = 0.1
    """A component of their stresses may differ by this many GPa."""


LIMITS = LabelCheckLimits()


class _ModelError(NamedTuple):
    """A model's error on one label of N atoms. NaN stands for what the label or model lacks."""

    energy: float
    """The label's energy minus the model's, in eV."""
    forces: np.ndarray
    """(N, 3) in eV/Å: the model's forces minus the label's."""
    stress: np.ndarray
    """(6,) in eV/Å³: the model's stress minus the label's."""
    explained: float
    """The energy error in eV that the errors of the forces and the stress could account for."""
    bar: float | None
    """The model's energy bar in eV, if it is calibrated."""


class Judge:
    """Finds wrong labels, by comparing them with each other and with a model if there is one.

    With ``same_reference``, the model was trained on this reference and has its energy zero.
    Otherwise the zero of each element is fitted to the labels.
    """

    def __init__(self, model: UncertainCalculator | None, same_reference: bool = False) -> None:
        self._model = model
        self.same_reference = same_reference
        self._seen: dict[int, Job] = {}
        self._examples: dict[int, Example] = {}
        self._errors: dict[int, _ModelError | None] = {}

    def has_seen(self, job: Job) -> bool:
        """Tell whether it has examined this very label."""
        return self._seen.get(job.number) is job

    def doubts(self, jobs: Mapping[int, Job]) -> dict[int, str]:
        """Return the cause for each of these labelled jobs whose label cannot be right."""
        for number, job in jobs.items():
            if not self.has_seen(job):
                self._examples[number] = without_fixed_zeros(as_example(job.atoms))
                self._errors[number] = self._error_on(self._examples[number])
                self._seen[number] = job
        by_settings = defaultdict(list)
        for number, job in jobs.items():
            by_settings[settings_text(job)].append(number)
        causes: dict[int, str] = {}
        for numbers in by_settings.values():  # another k-mesh, say, gives other energies
            causes |= self._doubts_among(numbers)
        return causes

    def _doubts_among(self, numbers: Sequence[int]) -> dict[int, str]:
        """Return the `doubts` among the labels of jobs that were computed in the same way."""
        labels = {number: self._examples[number] for number in numbers}
        all_errors = {number: self._errors[number] for number in numbers}
        errors = {number: error for number, error in all_errors.items() if error is not None}
        causes = self._wrong_energies(labels, errors)
        causes |= stress_jumps(labels, {number: error.stress for number, error in errors.items()})
        causes |= placeholders(labels)
        causes |= {number: fault.cause for fault in faults(labels) for number in fault.rows}
        causes |= _wrong_forces(labels, errors)
        # The tests of the forces' sign rest on a model or on usual bonds. The energies of near
        # structures are better evidence, and may clear a label.
        reversed_ones = [number for number, cause in causes.items() if cause.startswith(REVERSED)]
        cleared = {number for number in reversed_ones if has_right_sign(number, labels)}
        if cleared:  # they may have been most of the evidence against the others
            still_doubted = self._doubts_among([n for n in numbers if n not in cleared])
            for number in set(reversed_ones) - still_doubted.keys():
                del causes[number]
        return causes

    def _wrong_energies(
        self, labels: Mapping[int, Example], errors: Mapping[int, _ModelError]
    ) -> dict[int, str]:
        """Return the cause for each energy that is far from the model's, or from a near label's."""
        if self.same_reference:
            causes = _far_from_the_model(labels, errors)
        else:
            causes = _far_from_the_shifted_model(labels, errors)
        # Where two labels contradict each other, the one that agrees with the model is kept.
        model_gaps = {number: abs(error.energy) for number, error in errors.items()}
        causes = {
            number: cause
            for number, cause in causes.items()
            if model_gaps[number] > LEAST_OUTLIER_GAP / 2
        }
        for number, jump in energy_jumps(labels):
            if model_gaps.get(number, np.inf) > abs(jump) / 2:
                cause = f"the energy is {jump:+.3g} eV from that of nearly the same structure"
                causes.setdefault(number, cause)
        return causes

    def _error_on(self, label: Example) -> _ModelError | None:
        """Return the model's errors on a label, or None if no model can predict it."""
        model = self._model
        if model is None or not model.potential.trained:
            return None
        known = model.potential.elements
        if known is not None and not known.issuperset(label.atoms.numbers.tolist()):
            return None
        atoms = label.atoms.copy()
        predicted: Any
        try:
            if model.calibrated:
                predicted = next(model.predict([atoms]))
            else:
                predicted = model.potential.predict_with_stress(atoms)
        except InputError:  # the model cannot take this structure, which says nothing of its label
            return None
        forces = _difference_or_nan(predicted.forces, label.forces, (len(atoms), 3))
        stress = _difference_or_nan(predicted.stress, label.stress, (6,))
        explained = explained_energy_error(label, forces, stress)
        bar = predicted.uncertainty if model.calibrated else None
        return _ModelError(label.energy - predicted.energy, forces, stress, explained, bar)


def difference(stored: Mapping[str, Any], new: Mapping[str, Any], atom_count: int) -> str | None:
    """Describe how two labels of one structure differ, or return None if it is only noise."""
    energy_limit = max(LIMITS.repeat_energy, LIMITS.repeat_energy_per_atom * atom_count)
    limits = {
        "energy": (energy_limit, 1.0, "eV"),
        "forces": (LIMITS.repeat_force, 1.0, "eV/Å"),
        "stress": (LIMITS.repeat_stress, units.GPa, "GPa"),
    }
    for name, (limit, unit, symbol) in limits.items():
        if name in stored and name in new:
            gap = np.abs(np.subtract(stored[name], new[name])).max() / unit
            if gap > limit:
                return f"{gap:.3g} {symbol} in the {name}"
    return None


def _difference_or_nan(first: Any, second: Any, shape: tuple[int, ...]) -> np.ndarray:
    if first is None or second is None:
        return np.full(shape, np.nan)
    return first - second


def _far_from_the_model(
    labels: Mapping[int, Example], errors: Mapping[int, _ModelError]
) -> dict[int, str]:
    """Return the cause for each energy that is far outside the bar of a model with its zero."""
    causes = {}
    for number, error in errors.items():
        if error.bar is None:
            continue
        bars = LIMITS.bars_without_forces if labels[number].forces is None else LIMITS.bars
        if abs(error.energy) > max(bars * error.bar, LEAST_OUTLIER_GAP, error.explained):
            causes[number] = (
                f"the energy is {error.energy:+.3g} eV from the model's, "
                f"under a bar of {error.bar:.2g} eV"
            )
    return causes


def _far_from_the_shifted_model(
    labels: Mapping[int, Example], errors: Mapping[int, _ModelError]
) -> dict[int, str]:
    """Fit the energy zero for each charge and spin, and return the labels that stay far off."""
    by_state = defaultdict(list)
    for number in errors:
        atoms = labels[number].atoms
        if is_free_atom(atoms):  # few models know lone atoms, and no force shows their error
            continue
        stated = str(sorted(charge_and_spin(atoms).items()))
        moment_per_atom = abs(atoms.get_initial_magnetic_moments().sum()) / len(atoms)
        by_state[stated, round(moment_per_atom, 1)].append(number)
    causes: dict[int, str] = {}
    for numbers in by_state.values():
        causes |= _outliers_of_one_state(numbers, labels, errors)
    return causes


def _outliers_of_one_state(
    numbers: list[int], labels: Mapping[int, Example], errors: Mapping[int, _ModelError]
) -> dict[int, str]:
    """Fit one energy per element to the model's errors on these jobs, and return the outliers.

    Up to the last comparison, all energies are in eV per atom.
    """
    counts = element_counts([labels[number].atoms.numbers for number in numbers])
    sizes = counts.sum(axis=1)
    shares = counts[:, counts.any(axis=0)] / sizes[:, None]
    energy_errors = np.array([errors[number].energy for number in numbers]) / sizes
    residuals = _robust_residuals(shares, energy_errors)
    explained = np.array([errors[number].explained for number in numbers]) / sizes
    degrees_of_freedom = len(numbers) - np.linalg.matrix_rank(shares)
    has_scatter = degrees_of_freedom >= FEWEST_PEERS
    scatter_limit = LIMITS.scatters * np.median(abs(residuals)) if has_scatter else 0.0
    causes = {}
    for row, number in enumerate(numbers):
        bar = errors[number].bar
        formula_count = np.sum((counts == counts[row]).all(axis=1))
        if bar is not None:
            allowed = LIMITS.bars_after_shift * bar / sizes[row]
        elif has_scatter and formula_count >= FEWEST_ALIKE:
            allowed = 0.0  # the scatter of the other labels sets the limit
        else:
            allowed = LIMITS.per_atom
        allowed = max(allowed, scatter_limit, explained[row] + np.median(explained))
        gap = residuals[row] * sizes[row]
        if abs(gap) > max(allowed * sizes[row], LEAST_OUTLIER_GAP):
            causes[number] = (
                f"the energy is {gap:+.3g} eV from what the model and the other labels give"
            )
    return causes


def _robust_residuals(design: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the residuals (S,) of a fit of least absolute deviations, which ignores a few strays.

    Where two rows contradict each other and no third decides, each keeps half of the gap.
    """
    weights = np.ones(len(values))
    for _ in range(LIMITS.fit_iterations):
        fitted = np.linalg.lstsq(design * weights[:, None], values * weights, rcond=None)[0]
        residuals = values - design @ fitted
        weights = 1 / np.sqrt(abs(residuals) + LIMITS.fit_smoothing)
    return residuals


def _wrong_forces(
    labels: Mapping[int, Example], errors: Mapping[int, _ModelError]
) -> dict[int, str]:
    """Return the cause for each label whose forces have the wrong sign or order of atoms."""
    numbers = list(errors)
    opposite = mirrored([labels[n] for n in numbers], [errors[n].forces for n in numbers])
    causes = {
        numbers[place]: f"{REVERSED}, since they are the opposite of the model's"
        for place in opposite
    }
    for number, error in errors.items():
        if _fits_only_when_unsorted(labels[number], error.forces):
            causes[number] = "the forces seem to be those of the atoms sorted by element"
    return causes


def _fits_only_when_unsorted(label: Example, force_errors: np.ndarray) -> bool:
    """Tell whether an oracle has sorted the atoms by element, and left no trace of that."""
    forces = label.forces
    # Forces under `LEAST_FORCE` are too small to judge.
    if forces is None or np.isnan(force_errors).any() or abs(forces).max() < LEAST_FORCE:
        return False
    if len(forces) < FEWEST_PEERS:  # a poor model would fit a few forces by chance
        return False
    numbers = label.atoms.numbers
    first_places = [list(numbers).index(number) for number in numbers]
    predicted = forces + force_errors
    # Codes sort by symbol, by rising or falling atomic number, or by first appearance.
    for key in (label.atoms.get_chemical_symbols(), numbers, -numbers, first_places):
        miss = np.linalg.norm(predicted[np.argsort(key, kind="stable")] - forces)
        if miss < REVERSED_FORCE_TOLERANCE * min(
            np.linalg.norm(force_errors), np.linalg.norm(forces)
        ):
            return True
    return False
