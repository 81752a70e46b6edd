"""Self-diffusion from the mean square displacement (MSD) of a run, with its sampling error.

T counts the frames of a run, and N the atoms of one element. The coefficient is the MSD's slope
between a lag and twice that lag. Each time origin gives one value of it, and those values form a
time series whose correlation sets the error. A line through the MSD would hide that correlation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from scipy import stats

from ase_uq.structures.neighbors import find_pairs
from ase_uq.uncertainty.conformal.series import sampling_error

CM2_PER_S = 0.1
"""1 Å²/fs in cm²/s."""


@dataclass(frozen=True)
class TransportSettings:
    """Where the MSD is read, and when it cannot be. The values were set by hand."""

    left_the_cage: float = 0.5
    """The first lag is where the MSD reaches this share of the squared distance between atoms."""
    lags_per_run: int = 20
    """It is no longer than the run divided by this, so that there are independent origins."""
    fewest_hops: float = 20.0
    """With fewer hops of that distance among all atoms, there is only an upper bound."""
    curved_share: float = 0.1
    """The MSD is not yet a line if its next slope is clearly different, by over this share."""
    neighbor_range: float = 5.0
    """Å within which an atom's nearest neighbour is looked for."""
    bragg_range: float = 3.6
    """1/Å. Bragg peaks are looked for up to this wave number, which holds any crystal's first."""
    bragg_share: float = 0.1
    """A crystal has a peak with this share of the intensity that perfect order would give."""
    liquid_peak: float = 15.0
    """A peak must also be higher than this structure factor, which a liquid reaches by chance."""


TRANSPORT = TransportSettings()


class Slope(NamedTuple):
    """One element's self-diffusion in one run. Coefficients are in cm²/s."""

    value: float
    error: float
    """The half-width of the interval from sampling."""
    lag: int
    """The first lag, in frames."""
    upper_bound: float
    """A value that the coefficient is very likely under, also where there are too few hops."""
    problem: str = ""
    """Why the run cannot support the value, if it cannot."""


def without_drift(positions: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Return unwrapped positions (T, atoms, 3) as seen from their centre of mass."""
    return positions - np.average(positions, axis=1, weights=masses)[:, None]


def squared_displacements(
    positions: np.ndarray, lag: int, origins: int | None = None
) -> np.ndarray:
    """Return the MSD in Å² of (T, N, 3) over a lag, from each of the first ``origins`` frames."""
    count = len(positions) - lag if origins is None else origins
    moves = positions[lag : lag + count] - positions[:count]
    return np.einsum("tnk,tnk->t", moves, moves) / positions.shape[1]


def slopes_by_origin(positions: np.ndarray, lag: int, time: float, origins: int) -> np.ndarray:
    """Return the coefficient in cm²/s from each origin. Frames are ``time`` fs apart."""
    first = squared_displacements(positions, lag, origins)
    second = squared_displacements(positions, 2 * lag, origins)
    return CM2_PER_S * (second - first) / (6 * lag * time)


def self_diffusion(positions: np.ndarray, time: float, spacing: float, alpha: float) -> Slope:
    """Return the coefficient of unwrapped positions (T, N, 3), whose frames are ``time`` fs apart.

    ``spacing`` is the distance between neighbouring atoms in Å, and stands for the length of a hop.
    """
    frames, count, _ = positions.shape
    longest = max(frames // TRANSPORT.lags_per_run, 1)
    lags = np.unique(np.geomspace(1, longest, 30).round().astype(int)).tolist()
    threshold = TRANSPORT.left_the_cage * spacing**2
    reached = (lag for lag in lags if squared_displacements(positions, lag).mean() > threshold)
    lag = next(reached, longest)
    series = slopes_by_origin(positions, lag, time, frames - 2 * lag)
    value = float(series.mean())
    error = float(sampling_error(series[:, None], alpha)[0])

    per_hop = CM2_PER_S * spacing**2 / (6 * count * frames * time)
    hops = max(value, 0) / per_hop
    upper_bound = max(value + error, per_hop * stats.gamma.ppf(1 - alpha, hops + 1))
    if hops < TRANSPORT.fewest_hops:
        problem = (
            f"there were too few hops, which show only that it is under {upper_bound:.2g} cm²/s"
        )
        return Slope(value, error, lag, upper_bound, problem)
    origins = frames - 4 * lag
    changes = slopes_by_origin(positions, 2 * lag, time, origins) - series[:origins]
    least_change = max(
        2 * sampling_error(changes[:, None], alpha)[0], TRANSPORT.curved_share * value
    )
    problem = "the MSD is not yet a line" if abs(changes.mean()) > least_change else ""
    return Slope(value, error, lag, upper_bound, problem)


def spacing_of(atoms: Atoms) -> float:
    """Return the length of a hop in Å: the distance at which the atoms would be evenly spread.

    It is never under the median distance to the nearest neighbour.
    """
    pairs = find_pairs(atoms, TRANSPORT.neighbor_range)
    nearest = np.full(len(atoms), TRANSPORT.neighbor_range)
    np.minimum.at(nearest, pairs.ends, pairs.distances()[:, None])
    even = min((atoms.get_volume() / len(atoms)) ** (1 / 3), TRANSPORT.neighbor_range)
    return max(float(np.median(nearest)), even)


def is_crystal(*frames: Atoms, margin: float = 1.0) -> bool:
    """Tell whether any element gives a Bragg peak, on average over these frames of one cell.

    A single frame of a liquid now and then has such a peak by chance. A ``margin`` asks for one
    that is so many times as high.
    """
    atoms = frames[0]
    reach = np.ceil(TRANSPORT.bragg_range * atoms.cell.lengths() / (2 * np.pi)).astype(int)
    orders = [np.arange(-most, most + 1) for most in reach]
    indices = np.array(list(product(*orders)))
    lengths = 2 * np.pi * np.linalg.norm(indices @ atoms.cell.reciprocal(), axis=1)
    is_in_range = (lengths > 0) & (lengths < TRANSPORT.bragg_range)
    for number in set(atoms.numbers):
        members = atoms.numbers == number
        by_frame = [
            _structure_factors(one.get_scaled_positions()[members], orders) for one in frames
        ]
        factors = np.mean(by_frame, axis=0)
        limit = max(TRANSPORT.bragg_share * members.sum(), TRANSPORT.liquid_peak)
        if factors[is_in_range].max(initial=0) > margin * limit:
            return True
    return False


def _structure_factors(fractions: np.ndarray, orders: Sequence[np.ndarray]) -> np.ndarray:
    """Return S(k) of fractional positions (N, 3), for all combinations of the Miller ``orders``."""
    waves = [np.exp(2j * np.pi * np.outer(h, x)) for h, x in zip(orders, fractions.T, strict=True)]
    amplitudes = [(first * waves[1]) @ waves[2].T for first in waves[0]]
    return abs(np.ravel(amplitudes)) ** 2 / len(fractions)


def activation_energy(
    temperatures: Sequence[float], values: np.ndarray, bars: np.ndarray, alpha: float
) -> tuple[float, float]:
    """Return the slope of Arrhenius's law in eV, and its bar, from coefficients with their bars.

    The bar grows if the points lie further from a line than their own bars allow.
    """
    inverse = 1 / (units.kB * np.array(temperatures))
    is_known = np.isfinite(bars).all()
    weights = (values / bars) ** 2 if is_known else np.ones(len(values))
    offsets = inverse - np.average(inverse, weights=weights)
    logarithms = np.log(values) - np.average(np.log(values), weights=weights)
    slope = (weights * offsets) @ logarithms / (weights @ offsets**2)
    if not is_known:
        return float(-slope), math.inf
    misfit = stats.norm.ppf(1 - alpha / 2) ** 2 * weights @ (logarithms - slope * offsets) ** 2
    widening = math.sqrt(max(misfit / max(len(values) - 2, 1), 1))
    return float(-slope), widening / math.sqrt(weights @ offsets**2)
