"""`thermal_average`: the mean over one canonical run, with the model's and the sampling error.

A change Δ of the energy moves a mean by ⟨∂a⟩ − β Cov(a, Δ), to first order. Weights exp(−βΔ) would
be exact, but their noise grows exponentially with the size of the system.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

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
from ase_uq.observables.sampling import Members, rests_on_open_energy
from ase_uq.potentials.chunks import in_chunks
from ase_uq.reference.oracles import Oracle
from ase_uq.uncertainty.conformal.series import independent_count
from ase_uq.uncertainty.estimate import Estimate, as_numbers

FEWEST_FRAMES = 20
MEMBERS = 32
MEMBER_FRAMES = 16
OVERLAP = 1.0
"""The variance of βΔ from which the expansion does not hold, and the bar is infinite."""
Observable = Callable[[Atoms], Any]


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
    """The mean of ``observable(atoms)`` over a run of this model at ``temperature`` (K).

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
    if (oracle is None) != (not labels):
        raise InputError("pass both an oracle and a number of labels, or neither")
    if auditing and not labels:
        raise InputError(f"thermal_average takes no {min(auditing)}, unless it buys labels")
    drawn = None if labels else Members(calc, MEMBERS, seed)
    run = as_frames(read_structures(frames), "run's")
    run = [without_labels(atoms) for atoms in run if atoms.info.get("trusted", True)]
    if len(run) < FEWEST_FRAMES:
        raise InputError(
            f"an average needs at least {FEWEST_FRAMES} frames, and there are {len(run)}"
        )
    if any(list(atoms.numbers) != list(run[0].numbers) for atoms in run):
        raise InputError("the frames must be those of one run, with the same atoms")
    _check_temperature(run, temperature)
    own = UncertainCalculator.of(model)
    series, energies = map(
        np.array, zip(*(_observed(observable, a, own) for a in run), strict=True)
    )
    shape = series.shape[1:]
    series = series.reshape(len(run), -1)
    beta = 1 / (units.kB * temperature)
    value = series.mean(axis=0)
    if drawn:
        error, overlap = _model_error(drawn, run, observable, series, beta)
        reason = "the posterior's spread, and the scatter of the run"
    else:
        audited = audit(calc, run, oracle, labels=labels, seed=seed, **auditing)
        if audited.missing:  # the jobs that fail are often those of the odd frames
            raise InputError(
                f"{audited.missing} of the drawn frames have no label, which would bias the mean. "
                f"The same call retries them, and keeps the other labels in {audited.directory}"
            )
        labelled = audited.labelled
        rows = [atoms.info["frame"] for atoms in labelled]
        truth = [with_results(run[i], a.calc.results) for i, a in zip(rows, labelled, strict=True)]
        exact = np.array([as_numbers(observable(atoms), "observable").ravel() for atoms in truth])
        gaps = beta * (np.array([as_example(atoms).energy for atoms in labelled]) - energies[rows])
        value, error = _corrected(series, rows, exact, gaps, alpha)
        overlap = float(gaps.var(ddof=1))
        reason = f"corrected towards the reference with {len(rows)} labels"
    # The second order, ½⟨δa δ(βΔ)²⟩, is at most this if the energy errors are Gaussian.
    error = error + series.std(axis=0) * overlap / np.sqrt(2)
    if overlap > OVERLAP:
        value = series.mean(axis=0)
        error = np.full_like(error, np.inf)
        reason = (
            f"the energy errors scatter by {np.sqrt(overlap):.2g} kT, so the reference would visit "
            "other states. Improve the model, or use a smaller cell"
        )
    sampling = np.maximum(sampling_error(series, alpha), _unseen_events(series, energies, alpha))
    error = error.reshape(shape)
    sampling = sampling.reshape(shape)
    return Estimate(
        value.reshape(shape), np.hypot(error, sampling), reason, alpha, unit, error, sampling
    )


def sampling_error(series: np.ndarray, alpha: float) -> np.ndarray:
    """Return the half-width (K,) on the means of a time series (T, K)."""
    independent = independent_count(series)
    factor = stats.t.ppf(1 - alpha / 2, np.maximum(independent / 3, 1))
    return factor * series.std(axis=0) / np.sqrt(independent)


def _unseen_events(series: np.ndarray, energies: np.ndarray, alpha: float) -> np.ndarray:
    """Return how often (K,) a count may take a step that a run of this length has missed."""
    counted = (series == series.round()).all(axis=0)
    return counted * -np.log(alpha) / independent_count(energies[:, None])


def _check_temperature(run: Sequence[Atoms], temperature: float) -> None:
    """Refuse frames that say they were made at another temperature, or on a ramp."""
    for atoms in run:
        stated = atoms.info.get("thermostat_K")
        if "final_thermostat_K" in atoms.info:
            if atoms.info.get("step", 0) < atoms.info.get("ramp_steps", np.inf):
                raise InputError("these frames lie on a ramp of temperature; pass those after it")
            stated = atoms.info["final_thermostat_K"]
        if stated is not None and not np.isclose(stated, temperature, rtol=1e-3):
            raise InputError(f"the frames were made at {stated:g} K, and not at {temperature:g} K")


def _observed(observable: Observable, frame: Atoms, calculator: Any) -> tuple[np.ndarray, float]:
    atoms = frame.copy()
    atoms.calc = calculator
    return as_numbers(observable(atoms), "observable"), calculator.get_potential_energy(frame)


def _observed_alone(observable: Observable, frame: Atoms, calculator: Any) -> np.ndarray:
    return _observed(observable, frame, calculator)[0].ravel()


def _model_error(
    drawn: Members, run: Sequence[Atoms], observable: Observable, series: np.ndarray, beta: float
) -> tuple[np.ndarray, float]:
    """Return the bar (K,), and the members' variance of βΔ."""
    means = []
    unfamiliar = []
    undetermined = []
    for start, chunk in in_chunks(run):
        bars = drawn.model.predict(chunk).bars
        means.append(bars.signals.means)
        undetermined += [start + row for row, part in bars.open_parts.items() if part.cause]
        unfamiliar.append(
            np.where(bars.unknown, np.inf, bars.signals.totals(bars.unfamiliar_shares))
        )
    shifts = beta * drawn.energy_shifts(run, np.concatenate(means))
    typical = drawn.factor * np.sqrt(np.mean(shifts**2)) / beta
    growth = max(float(np.concatenate(unfamiliar).mean() / (typical + 1e-12)), 1.0)
    halves = []
    for rows in np.array_split(np.arange(len(run)), 2):
        few = rows[:: -(-2 * len(rows) // MEMBER_FRAMES)]
        direct = [
            np.mean([_observed(observable, run[i], member)[0].ravel() - series[i] for i in few], 0)
            for member in drawn.calculators
        ]
        centred = series[rows] - series[rows].mean(axis=0)
        halves.append(direct - shifts[rows].T @ centred / (len(rows) - 1))
    # The noise of a covariance would add to its square, but not to the product of two halves.
    products = halves[0] * halves[1]
    noise = np.sqrt(np.mean(products**2, axis=0) / len(products) * 2)  # members come in pairs
    variance = np.maximum(products.mean(axis=0), noise)
    if np.isinf(growth):
        return np.full(len(variance), np.inf), 0.0
    error = growth * drawn.factor * np.sqrt(variance)
    for row in undetermined[-1:]:
        observe = partial(_observed_alone, observable, run[row])
        error[rests_on_open_energy(drawn.model, observe, series[row], error)] = np.inf
    return error, float(shifts.var(axis=0).mean())


def _corrected(
    series: np.ndarray, rows: Sequence[int], exact: np.ndarray, gaps: np.ndarray, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the reference's mean (K,) and its bar, from its values and βΔ on some rows.

    Both are regressed on the model's values, whose mean and variance the whole run gives.
    """
    mean = series.mean(axis=0)
    variance = series.var(axis=0)
    own = series[rows]

    def estimate(kept: np.ndarray) -> np.ndarray:
        x, y, gap = (values[kept] - values[kept].mean(axis=0) for values in (own, exact, gaps))
        squares = (x * x).sum(axis=0)
        # The labels may all miss a rare event. Then the run's own mean is the best guess.
        varies = squares > 1e-12 * variance + 1e-300
        squares = np.where(varies, squares, np.inf)
        slope = np.where(varies, (x * y).sum(axis=0) / squares, 1.0)
        covariance = slope * (gap @ x) / squares * variance + gap @ (y - slope * x) / (len(x) - 2)
        return exact[kept].mean(axis=0) + slope * (mean - own[kept].mean(axis=0)) - covariance

    count = len(rows)
    left_out = np.array([estimate(np.arange(count) != row) for row in range(count)])
    error = stats.t.ppf(1 - alpha / 2, count - 2) * np.sqrt((count - 1) * left_out.var(axis=0))
    return estimate(np.ones(count, dtype=bool)), error
