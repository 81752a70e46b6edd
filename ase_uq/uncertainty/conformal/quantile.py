"""The conformal quantile of a set of scores, which a new score stays under with chance 1 - α.

A score is an error divided by its error scale. The quantile is an order statistic, and is never
interpolated or clipped, since that would lose the guarantee.
"""

from __future__ import annotations

import math

import numpy as np

from ase_uq.errors import InputError

_SLACK = 1e-9
"""Keeps (n + 1)(1 - α) from being rounded up past a whole number by binary fractions."""


def scores_needed(alpha: float) -> int:
    """Return the fewest scores that give a finite 1 - α quantile.

    >>> scores_needed(0.1)
    9
    """
    return max(1, math.ceil(1 / alpha - 1 - _SLACK / alpha))


def require_scores(count: int, alpha: float, what: str = "calibration structures") -> None:
    """Raise `InputError` if ``count`` scores are too few for this α."""
    if count < scores_needed(alpha):
        raise InputError(
            f"too few {what}: alpha={alpha:g} needs at least {scores_needed(alpha)}, "
            f"and there are {count}"
        )


def conformal_quantile(scores: np.ndarray, alpha: float) -> float:
    """Return the ⌈(n + 1)(1 - α)⌉-th smallest of n scores.

    >>> conformal_quantile(np.arange(1.0, 20.0), alpha=0.1)
    18.0
    """
    require_scores(len(scores), alpha, "calibration scores")
    rank = min(max(math.ceil((len(scores) + 1) * (1 - alpha) - _SLACK), 1), len(scores))
    return float(np.partition(scores, rank - 1)[rank - 1])


def hierarchical_quantile(scores: np.ndarray, owners: np.ndarray, alpha: float) -> float:
    """Return the 1 - α quantile of scores that come in exchangeable groups.

    ``owners`` gives the group of each score, such as the structure of each atom. The quantile holds
    however alike the scores of a group are, and in two senses. It covers 1 - α of a group's scores
    on average over groups, and it covers 1 - α of all scores. For the second, the new group is
    taken to be as large as the largest.

    With one score in each group, this is `conformal_quantile`. With too few groups, it is the
    largest score.

    >>> hierarchical_quantile(np.arange(1.0, 39.0), np.arange(38) // 2, alpha=0.1)
    36.0
    """
    _, groups, sizes = np.unique(owners, return_inverse=True, return_counts=True)
    order = np.argsort(scores)
    groups_covered = np.cumsum(1 / sizes[groups[order]])
    groups_needed = (len(sizes) + 1) * (1 - alpha) - _SLACK * len(sizes)
    rank_by_groups = int(np.searchsorted(groups_covered, groups_needed))
    scores_to_cover = (len(scores) + sizes.max()) * (1 - alpha) - _SLACK * len(scores)
    rank_by_scores = math.ceil(scores_to_cover) - 1
    rank = min(max(rank_by_groups, rank_by_scores), len(order) - 1)
    return float(scores[order[rank]])
