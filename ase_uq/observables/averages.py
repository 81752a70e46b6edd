"""`thermal_average`: the mean over one canonical MD run, with the model's and the sampling error.

To first order, a change Δ of the energy moves the mean of an observable a by ⟨δa⟩ − β Cov(a, Δ),
where δa is the change of the observable itself. Reweighting by exp(−βΔ) would be exact, but its
noise grows exponentially with the size of the system.

Without labels, Δ comes from the model's members, which are plausible variants of it, and the spread
of the shifts is the model's error. With labels, Δ is the reference's energy less the model's, and
the shift corrects the mean.

A label is the result of the reference (the oracle) for one frame. β is 1 / kT, and α is the share
of errors that a bar may miss. In shapes, T counts the frames and K the observable's values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from scipy import stats

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import as_example, as_frames, with_results
from ase_uq.data.reading import Source, read_structures
from ase_uq.errors import InputError
from ase_uq.learning.auditing import audit
from ase_uq.observables.differences import model_of
from ase_uq.observables.pair_members import PairMembers
from ase_uq.observables.sampling import Members, depends_on_undetermined_energy, members_of
from ase_uq.potentials.chunks import in_chunks
from ase_uq.reference.oracles import Oracle
from ase_uq.uncertainty.conformal.series import independent_count, sampling_error
from ase_uq.uncertainty.estimate import Estimate, as_numbers

Observable = Callable[[Atoms], Any]
"""Returns a number or an array for a frame that has a calculator attached."""


@dataclass(frozen=True)
class ThermalAverageSettings:
    """The limits and sample sizes of a thermal average. The values were set by hand."""

    fewest_frames: int = 20
    """A shorter run is refused."""
    members: int = 32
    """The number of members that show the model's error."""
    frames_per_member: int = 16
    """Each member evaluates the observable on about this many frames, which bounds the cost."""
    max_energy_variance: float = 1.0
    """Above this variance of βΔ the expansion does not hold, and the bar is infinite."""
    temperature_tolerance: float = 1e-3
    """The share by which the temperature that a frame states may differ from the one given."""


AVERAGING = ThermalAverageSettings()


class _Run(NamedTuple):
    """An MD run, with the model's values along it."""

    frames: Sequence[Atoms]
    observable: Observable
    series: np.ndarray
    """(T, K): the observable by the model."""
    energies: np.ndarray
    """(T,): the model's energies in eV."""
    beta: float
    """1 / kT in 1/eV."""


class _FirstOrderMean(NamedTuple):
    """A mean (K,), and the bar (K,) on it from the model's error to first order."""

    value: np.ndarray
    error: np.ndarray
    energy_variance: float
    """The variance of βΔ over the run."""
    reason: str


def thermal_average(
    calc: UncertainCalculator,
    frames: Source,
    observable: Observable,
    *,
    temperature: float,
    oracle: Oracle | str | None = None,
    labels: int = 0,
    seed: int = 0,
    unit: str = "",
    **auditing: Any,
) -> Estimate:
    """Return the mean of ``observable(atoms)`` over a run of this model at ``temperature`` (K).

    ``frames`` are in the order of time, without the equilibration. They reach ``observable`` with a
    calculator attached: the model, a member of its posterior, or the reference's results.

    With an ``oracle`` and a few dozen ``labels``, the mean is corrected towards the reference's,
    and the bar is on that. The labels are those of `audit`, which also takes ``auditing``, such as
    ``directory`` and ``executor``. No bar covers states that the run never visited.
    """
    model = model_of(calc)
    alpha = calc.settings.alpha
    if not 0 < temperature < np.inf:
        raise InputError(f"temperature must be above zero, not {temperature}")
    if (oracle is not None) != bool(labels):
        raise InputError("pass both an oracle and a number of labels, or neither")
    if auditing and not labels:
        raise InputError(f"thermal_average takes no {min(auditing)}, unless it buys labels")

    trusted = _read_run(frames, temperature)
    members = None if labels else members_of(calc, AVERAGING.members, seed, trusted)
    calculator = UncertainCalculator.of(model)
    observations = [_observe(observable, atoms, calculator) for atoms in trusted]
    values = np.array([value for value, _ in observations])
    energies = np.array([energy for _, energy in observations])
    shape = values.shape[1:]
    series = values.reshape(len(trusted), -1)
    run = _Run(trusted, observable, series, energies, 1 / (units.kB * temperature))

    if members:
        mean = _mean_with_members(run, members)
    else:
        audited = audit(calc, trusted, oracle, labels=labels, seed=seed, **auditing)
        if audited.missing:  # the jobs that fail are often those of the unusual frames
            raise InputError(
                f"{audited.missing} of the drawn frames have no label, which would bias the mean. "
                f"The same call retries them, and keeps the other labels in {audited.directory}"
            )
        mean = _mean_with_labels(run, audited.labelled, alpha)
    value, model_error, reason = _with_second_order(mean, series)
    sampling = np.maximum(sampling_error(series, alpha), _unseen_events(series, energies, alpha))
    model_error = model_error.reshape(shape)
    sampling = sampling.reshape(shape)
    bar = np.hypot(model_error, sampling)
    stated_alpha = members.alpha if members else alpha
    return Estimate(value.reshape(shape), bar, reason, stated_alpha, unit, model_error, sampling)


def _unseen_events(series: np.ndarray, energies: np.ndarray, alpha: float) -> np.ndarray:
    """Return the least bar (K,) on the values that are counts, and zero for the others.

    A count that never changed has no scatter. But n independent frames miss an event whose
    probability is −ln(α) / n with a probability of α.
    """
    is_count = (series == series.round()).all(axis=0)
    return is_count * -np.log(alpha) / independent_count(energies[:, None])


def _read_run(source: Source, temperature: float) -> list[Atoms]:
    """Return a run's frames without labels, leaving out those that the guard did not trust."""
    frames = as_frames(read_structures(source), "run's")
    frames = [without_labels(atoms) for atoms in frames if atoms.info.get("trusted", True)]
    fewest = AVERAGING.fewest_frames
    if len(frames) < fewest:
        raise InputError(f"an average needs at least {fewest} frames, and there are {len(frames)}")
    if any(list(atoms.numbers) != list(frames[0].numbers) for atoms in frames):
        raise InputError("the frames must be those of one run, with the same atoms")
    _check_temperature(frames, temperature)
    return frames


def _check_temperature(frames: Sequence[Atoms], temperature: float) -> None:
    """Refuse frames that say they were made at another temperature, or on a ramp."""
    tolerance = AVERAGING.temperature_tolerance
    for atoms in frames:
        stated = atoms.info.get("thermostat_K")
        if "final_thermostat_K" in atoms.info:
            if atoms.info.get("step", 0) < atoms.info.get("ramp_steps", np.inf):
                raise InputError("these frames lie on a ramp of temperature; pass those after it")
            stated = atoms.info["final_thermostat_K"]
        if stated is not None and not np.isclose(stated, temperature, rtol=tolerance):
            raise InputError(f"the frames were made at {stated:g} K, and not at {temperature:g} K")


def _observe(observable: Observable, frame: Atoms, calculator: Any) -> tuple[np.ndarray, float]:
    """Return a frame's observable and its energy in eV, by this calculator."""
    atoms = frame.copy()
    atoms.calc = calculator
    return as_numbers(observable(atoms), "observable"), calculator.get_potential_energy(frame)


def _observe_flat(observable: Observable, frame: Atoms, calculator: Any) -> np.ndarray:
    """Return only the observable, as a vector (K,)."""
    return _observe(observable, frame, calculator)[0].ravel()


def _with_second_order(
    mean: _FirstOrderMean, series: np.ndarray
) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the mean, a bar that includes the second order in βΔ, and the reason."""
    if mean.energy_variance > AVERAGING.max_energy_variance:
        reason = (
            f"the energy errors scatter by {np.sqrt(mean.energy_variance):.2g} kT, so the "
            "reference would visit other states. Improve the model, or use a smaller cell"
        )
        return series.mean(axis=0), np.full_like(mean.error, np.inf), reason
    # The second order, ½⟨δa δ(βΔ)²⟩, is at most this if the energy errors are Gaussian.
    second_order = series.std(axis=0) * mean.energy_variance / np.sqrt(2)
    return mean.value, mean.error + second_order, mean.reason


def _mean_with_members(run: _Run, members: Members | PairMembers) -> _FirstOrderMean:
    """Return the model's mean, with a bar from how far its members would move that."""
    value = run.series.mean(axis=0)
    reason = f"the scatter of the run, and {members.reason}"
    mean_latents, unfamiliar_errors, undetermined = _survey(members, run.frames)
    shifts = run.beta * members.energy_shifts(run.frames, mean_latents)
    # The members understate the errors of unfamiliar frames, so their spread is scaled up to those.
    # ``members.factor`` turns their root mean square spread into a calibrated bar.
    posterior_error = members.factor * np.sqrt(np.mean(shifts**2)) / run.beta
    widening = max(float(unfamiliar_errors.mean() / (posterior_error + 1e-12)), 1.0)
    variance = _variance_between_members(run, members, shifts)
    if np.isinf(widening):
        return _FirstOrderMean(value, np.full(len(variance), np.inf), 0.0, reason)
    if isinstance(members, PairMembers):  # these follow the bars of the frames themselves
        widening = 1.0
    error = widening * members.factor * np.sqrt(variance)
    if undetermined:
        last = undetermined[-1]
        observe = partial(_observe_flat, run.observable, run.frames[last])
        unbounded = depends_on_undetermined_energy(members.model, observe, run.series[last], error)
        error[unbounded] = np.inf
    return _FirstOrderMean(value, error, float(shifts.var(axis=0).mean()), reason)


def _survey(
    members: Members | PairMembers, frames: Sequence[Atoms]
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return what the model knows of each frame.

    That is its mean latent vector (T, D), the energy error (T,) in eV of its unfamiliar atoms, and
    the indices of the frames whose energies the data do not determine, as with a new composition.
    An atom is unfamiliar if it lies outside the calibration data.
    """
    mean_latents = []
    unfamiliar_errors = []
    undetermined = []
    for start, chunk in in_chunks(frames):
        bars = members.model.predict(chunk).bars
        mean_latents.append(bars.signals.means)
        undetermined += [start + row for row, part in bars.undetermined_parts.items() if part.cause]
        totals = bars.signals.totals(bars.extrapolation_shares)
        unfamiliar_errors.append(np.where(bars.unknown, np.inf, totals))
    return np.concatenate(mean_latents), np.concatenate(unfamiliar_errors), undetermined


def _variance_between_members(
    run: _Run, members: Members | PairMembers, shifts: np.ndarray
) -> np.ndarray:
    """Return the variance (K,) of the mean over the members, whose βΔ are ``shifts`` (T, members).

    The sampling noise of a covariance would add to its square. So each half of the run gives one
    estimate of how far a member moves the mean, and their product takes the place of the square.
    """
    halves = []
    for rows in np.array_split(np.arange(len(run.frames)), 2):
        # Each half of the run gets half of the frames that a member evaluates.
        stride = math.ceil(2 * len(rows) / AVERAGING.frames_per_member)
        direct = [_direct_change(run, rows[::stride], member) for member in members.calculators]
        centred = run.series[rows] - run.series[rows].mean(axis=0)
        covariance = shifts[rows].T @ centred / (len(rows) - 1)
        halves.append(direct - covariance)
    products = halves[0] * halves[1]
    # Members come in opposite pairs, so only half of the products are independent.
    standard_error = np.sqrt(np.mean(products**2, axis=0) / len(products) * 2)
    return np.maximum(products.mean(axis=0), standard_error)


def _direct_change(run: _Run, rows: np.ndarray, member: Any) -> np.ndarray:
    """Return ⟨δa⟩ (K,): a member's observable less the model's, averaged over some frames."""
    changes = [
        _observe_flat(run.observable, run.frames[row], member) - run.series[row] for row in rows
    ]
    return np.mean(changes, axis=0)


def _mean_with_labels(run: _Run, labelled: Sequence[Atoms], alpha: float) -> _FirstOrderMean:
    """Return the mean corrected towards the reference, from the labels of some random frames."""
    rows = [atoms.info["frame"] for atoms in labelled]
    reference_values = []
    for row, atoms in zip(rows, labelled, strict=True):
        frame = with_results(run.frames[row], atoms.calc.results)
        reference_values.append(as_numbers(run.observable(frame), "observable").ravel())
    reference_energies = np.array([as_example(atoms).energy for atoms in labelled])
    shifts = run.beta * (reference_energies - run.energies[rows])
    value, error = corrected_mean(run.series, rows, np.array(reference_values), shifts, alpha)
    reason = f"corrected towards the reference with {len(rows)} labels"
    return _FirstOrderMean(value, error, float(shifts.var(ddof=1)), reason)


def corrected_mean(
    series: np.ndarray,
    rows: Sequence[int],
    reference_values: np.ndarray,
    shifts: np.ndarray,
    alpha: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the reference's mean (K,), and a jackknife bar (K,) on it.

    ``series`` (T, K) is the observable by the model. On the L frames ``rows``, the reference has
    given ``reference_values`` (L, K), and βΔ is ``shifts`` (L,). Both are regressed on the model's
    values, whose mean and variance the whole run gives.
    """
    run_mean = series.mean(axis=0)
    run_variance = series.var(axis=0)
    model_values = series[rows]

    def estimate(kept: np.ndarray) -> np.ndarray:
        model_mean = model_values[kept].mean(axis=0)
        reference_mean = reference_values[kept].mean(axis=0)
        x = model_values[kept] - model_mean
        y = reference_values[kept] - reference_mean
        shift = shifts[kept] - shifts[kept].mean(axis=0)
        squares = (x * x).sum(axis=0)
        # The labels may all miss a rare event. Then a slope of 1 keeps the run's mean.
        varies = squares > 1e-12 * run_variance + 1e-300
        squares = np.where(varies, squares, np.inf)
        slope = np.where(varies, (x * y).sum(axis=0) / squares, 1.0)
        explained_covariance = slope * (shift @ x) / squares * run_variance
        residual_covariance = shift @ (y - slope * x) / (len(x) - 2)
        covariance = explained_covariance + residual_covariance
        return reference_mean + slope * (run_mean - model_mean) - covariance

    count = len(rows)
    leave_one_out = np.array([estimate(np.arange(count) != row) for row in range(count)])
    standard_error = np.sqrt((count - 1) * leave_one_out.var(axis=0))
    error = stats.t.ppf(1 - alpha / 2, count - 2) * standard_error
    return estimate(np.ones(count, dtype=bool)), error
