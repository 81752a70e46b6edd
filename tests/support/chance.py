"""What chance allows a right error bar, so that a test of coverage holds for any seed."""

import math

import numpy as np
from helpers import SEED
from scipy import stats

from ase_uq import UncertainCalculator, evaluate

RISK = 1e-4
"""The chance that right bars fall below a limit, or above one."""


def least_coverage(scores, tests, alpha=0.1):
    """Return the least share of ``tests`` structures that a quantile of ``scores`` others covers.

    The count is beta-binomial. A share of their atoms scatters less.
    """
    rank = math.ceil((scores + 1) * (1 - alpha) - 1e-9)
    return stats.betabinom.ppf(RISK, tests, rank, scores + 1 - rank) / tests


def assert_fits(bar, scores, tests, widest=4):
    """Judge the `BarQuality` of one split: it covers, and is under ``widest`` times the need."""
    assert bar.coverage >= least_coverage(scores, tests), bar
    assert bar.needed_factor > 1 / widest, bar


def assert_mean_coverage(shares, scores, tests, alpha=0.1):
    """Judge the coverages of many random splits, one in each row, from both sides."""
    variance = alpha * (1 - alpha) * (1 / scores + 1 / tests) / len(shares)
    margin = stats.norm.isf(RISK) * math.sqrt(variance)
    least = 1 - alpha - margin
    most = 1 - alpha + 1 / (scores + 1) + margin
    assert most < 1, "so few splits would let infinite bars pass"
    means = np.mean(shares, axis=0)
    assert np.all((least < means) & (means < most)), f"{means} not in ({least:.3f}, {most:.3f})"


def recalibrated(calc, frames, splits, size=150):
    """Yield a copy of the calculator that is calibrated on random frames, and as many others."""
    rng = np.random.default_rng(SEED)
    for _ in range(splits):
        drawn = [frames[index] for index in rng.permutation(len(frames))[: 2 * size]]
        yield UncertainCalculator.of(calc.model).calibrate(drawn[:size]), drawn[size:]


def assert_covers_over_splits(calc, frames, splits=5):
    """Judge the energy and force bars."""
    shares = []
    for copy, test in recalibrated(calc, frames, splits):
        found = evaluate(copy, test)
        shares.append([found.energy.bar.coverage, found.forces.bar.coverage])
    assert_mean_coverage(shares, copy.quantiles.count, len(test))
