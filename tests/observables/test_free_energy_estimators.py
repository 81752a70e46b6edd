"""The estimators of free energies, on samples of distributions that are known exactly."""

import numpy as np
import pytest
from ase import Atoms
from helpers import SEED
from scipy import stats
from scipy.signal import lfilter

from ase_uq.dynamics.coordinates import as_coordinate
from ase_uq.observables.energy_gaps import ShiftAlongCoordinate, shift_of_state
from ase_uq.observables.umbrella_profile import (
    UmbrellaProfile,
    hysteresis,
    jackknife_error,
)

ATOMS = Atoms("H4", np.eye(4, 3))
DISTANCE = as_coordinate(ATOMS, (0, 1))
DIHEDRAL = as_coordinate(ATOMS, (0, 1, 2, 3))
KT = 0.026


def double_well(x):
    """A barrier of 12 kT, with one well 4 kT over the other."""
    return 12 * (x**2 - 1) ** 2 + 2 * x


def torsion(angle):
    return 4 * np.cos(np.radians(3 * angle)) + 2 * np.sin(np.radians(angle))


def samples_of(free_energy, centres, width, rng, count=480, memory=0.8):
    """Each window's exact distribution, in a time series that forgets slowly."""
    noise = rng.normal(size=(count + 50, len(centres)))
    ranks = stats.norm.cdf(lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=0)[50:])
    columns = []
    for centre, column in zip(centres, ranks.T, strict=True):
        points = centre + width * np.linspace(-15, 15, 3001)
        weights = np.exp(-free_energy(points) - ((points - centre) / width) ** 2 / 2)
        columns.append(np.interp(column, (weights.cumsum() - weights / 2) / weights.sum(), points))
    return np.transpose(columns)


def test_the_sampling_error_covers_an_exact_barrier_nine_times_in_ten():
    rng = np.random.default_rng(SEED)
    centres = np.linspace(-1.1, 0.1, 11)
    points = np.array([-1.0, 0.0])
    errors = []
    bars = []
    for _ in range(60):
        values = samples_of(double_well, centres, 0.08, rng)
        profile = UmbrellaProfile(DISTANCE, values, centres, np.full(len(centres), 0.08))
        barriers = np.diff(profile.free_energies(points))
        errors.append(abs(barriers[0] - np.diff(double_well(points))))
        bars.append(jackknife_error(barriers, 0.1))
    assert np.mean(np.less(errors, bars)) > 0.74
    assert np.median(bars) < 4.5 * np.median(errors)


@pytest.mark.parametrize(
    ("coordinate", "free_energy", "centres", "width", "points"),
    [
        (DISTANCE, double_well, np.linspace(-1.9, 1.9, 31), 0.08, np.linspace(-1.4, 1.4, 15)),
        (DIHEDRAL, torsion, np.arange(-180, 180, 12.0), 7, np.linspace(-180, 180, 13)),
    ],
)
def test_many_samples_give_the_exact_profile(coordinate, free_energy, centres, width, points):
    ranks = (np.arange(2400) + 0.5) / 2400
    columns = []
    for centre in centres:
        fine = centre + width * np.linspace(-15, 15, 3001)
        weights = np.exp(-free_energy(fine) - ((fine - centre) / width) ** 2 / 2)
        columns.append(np.interp(ranks, (weights.cumsum() - weights / 2) / weights.sum(), fine))
    values = np.random.default_rng(SEED).permuted(np.transpose(columns), axis=0)
    if coordinate.is_periodic:
        values %= 360
    profile = UmbrellaProfile(coordinate, values, centres, np.full(len(centres), width))
    assert np.ptp(profile.free_energies(points)[0] - free_energy(points)) < 0.03


def test_runs_of_one_potential_agree_and_those_of_two_valleys_do_not():
    rng = np.random.default_rng(SEED)
    centres = np.linspace(-1.1, 0.1, 11)

    def run(free_energy):
        values = samples_of(free_energy, centres, 0.08, rng)
        return UmbrellaProfile(DISTANCE, values, centres, np.full(len(centres), 0.08))

    assert not any(hysteresis(run(double_well), run(double_well)) for _ in range(10))
    size, _ = hysteresis(run(double_well), run(lambda x: double_well(x) + 10 * np.maximum(x, -0.8)))
    assert size == pytest.approx(9, abs=3)


def test_the_shift_of_a_state_covers_the_exact_one_of_two_springs():
    """The reference is 20% stiffer along each of 30 modes, so ΔF = 15 kT ln 1.2."""
    rng = np.random.default_rng(SEED)
    shifts = [shift_of_state(0.1 * KT * rng.chisquare(30, 25), KT, 0.1) for _ in range(400)]
    errors = np.array([shift.value - 15 * KT * np.log(1.2) for shift in shifts])
    assert 0.8 < np.mean(abs(errors) < [shift.error for shift in shifts]) < 0.97
    assert np.isinf(shift_of_state(rng.normal(0, 5 * KT, 25), KT, 0.1).error)


@pytest.mark.parametrize("amplitude", [0, 0.005, 0.05])
def test_the_shift_along_a_coordinate_covers_the_exact_one(amplitude):
    """The gaps are normal, and scatter three times as much on the barrier as in the basin."""
    rng = np.random.default_rng(SEED)
    errors = []
    bars = []
    for _ in range(80):
        angles = rng.uniform(-10, 190, 50)
        phase = rng.uniform(0, 2 * np.pi)
        points = np.append(angles, [90, 0])
        means = amplitude * np.cos(np.radians(2 * points) + phase)
        scatters = 0.004 + 0.008 * np.sin(np.radians(points)) ** 2
        gaps = 1234.5 + rng.normal(means, scatters)[:-2]
        shift = ShiftAlongCoordinate(DIHEDRAL, angles, gaps, KT).difference(points[-2:-1], 0, 0.1)
        exact = means - scatters**2 / (2 * KT)
        errors.append(abs(shift.value - (exact[-2] - exact[-1])))
        bars.append(shift.error)
    assert np.mean(np.less(errors, bars)) > 0.7
    assert np.median(bars) < 0.01
