"""Fit the weights of ase_uq/uncertainty/error_mix.json, and judge them on unseen systems.

    python fit_derived.py [CRYSTALS [HEAT_CAPACITIES]] [--write]

The data are those of `derived_data.py`. Crystals are judged in five folds of chemical systems, and
differences with each system left out in turn. The weights that are written are fitted on all.

Targets, at 90%, beside the best constant bar of the same coverage
- Bulk and shear moduli of at least 600 crystals: 85 to 95% covered, and at least 80% in each third
  by the predicted value. The pinball loss is 20% and 30% under the constant bar's.
- The heat capacity: 85 to 95% covered.
- Differences: at least 80% covered on Si and on Mo, with a median bar under five median errors.
"""

import json
import sys
import zlib
from itertools import product

import numpy as np
from derived_data import rows_by_kind

from ase_uq.uncertainty.conformal.quantile import conformal_quantile
from ase_uq.uncertainty.error_mix import DIFFERENCE, FITTED_ALPHA, WEIGHTS_FILE

FOLDS = 5
RATIOS = np.geomspace(0.1, 100, 31)
"""The weights of the gap and of the angles that are tried, over that of the pairs."""


GROUP_ALPHA = 0.15
"""No system of differences may have a larger share of its errors outside the bars."""
LARGEST_GAP_WEIGHT = 2.0
"""For differences. With this weight the gap covers the error that the partner lacks. A larger one
would stand in for errors that both models share, and fail wherever they happen to agree."""


def pinball(errors, bars):
    """Return the loss whose minimum is the quantile 1 − α."""
    return np.mean(np.maximum((1 - FITTED_ALPHA) * (errors - bars), FITTED_ALPHA * (bars - errors)))


def bars_of(table, weights):
    """Return the product's bars for the columns of a table."""
    _, of_pairs, gaps, _, largest, added, of_angles = table
    parts = np.array([of_pairs, of_angles, gaps]) * np.c_[list(weights)]
    return np.minimum(np.linalg.norm([*parts, added], axis=0), largest)


def fitted(table, groups, gap_ratios):
    """Return the three weights with the least loss, among those that cover enough errors."""
    errors, of_pairs, gaps, _, _, added, of_angles = table
    unexplained = np.sqrt(np.maximum(errors**2 - added**2, 0))
    members = [groups == group for group in set(groups)]
    candidates = []
    for angle_ratio, gap_ratio in product(RATIOS if of_angles.any() else [0.0], gap_ratios):
        scores = unexplained / np.linalg.norm(
            [of_pairs, angle_ratio * of_angles, gap_ratio * gaps], axis=0
        )
        of_groups = [
            np.quantile(scores[rows], 1 - GROUP_ALPHA, method="higher") for rows in members
        ]
        factor = max(conformal_quantile(scores, FITTED_ALPHA), *of_groups)
        if len(members) == 1 or factor * gap_ratio <= LARGEST_GAP_WEIGHT:
            candidates.append((factor, factor * angle_ratio, factor * gap_ratio))

    def loss(weights):
        # A nearly unstable crystal has a huge bar, which must not decide the weights alone.
        bars = np.minimum(bars_of(table, weights), errors.max())
        return sum(pinball(errors[rows], bars[rows]) / errors[rows].mean() for rows in members)

    return min(candidates, key=loss)


def report(name, table, bars):
    """Print how the bars fare, beside the constant bar that covers as many errors."""
    errors, _, _, values, *_ = table
    covered = errors <= bars
    constant = np.quantile(errors, covered.mean())
    thirds = [f"{covered[rows].mean():.0%}" for rows in np.array_split(np.argsort(values), 3)]
    print(
        f"  {name}: {covered.mean():.1%} of {len(errors)} covered (thirds {', '.join(thirds)}); "
        f"median error {np.median(errors):.2g}, bar {np.median(bars):.2g} (constant "
        f"{constant:.2g}); pinball {pinball(errors, bars):.3g} ({pinball(errors, constant):.3g})"
    )


def judged(kind, rows, ratios):
    """Print the figures of one kind on unseen systems, and return the weights from all of them."""
    systems = np.array([row.system for row in rows])
    table = np.array([row[1:] for row in rows], dtype=float).T
    # Differences come from a few systems with many rows each, so each of those must be covered.
    groups = systems if kind == DIFFERENCE else np.full(len(rows), "")
    folds = np.array([zlib.crc32(name.encode()) % FOLDS for name in systems])
    folds = systems if kind == DIFFERENCE else folds
    bars = np.zeros(len(rows))
    for fold in set(folds):
        rest = folds != fold
        bars[~rest] = bars_of(table[:, ~rest], fitted(table[:, rest], groups[rest], ratios))
    for group in dict.fromkeys(groups):
        report(f"{kind} {group}".strip(), table[:, groups == group], bars[groups == group])
    return [round(float(weight), 3) for weight in fitted(table, groups, ratios)]


if __name__ == "__main__":
    counts = [int(word) for word in sys.argv[1:] if word.isdigit()]
    by_kind = rows_by_kind(*counts, *(700, 330)[len(counts) :])
    weights = {}
    for name, ratios in (("with partner", RATIOS), ("alone", [0.0])):
        print(name)
        weights[name] = {kind: judged(kind, by_kind[kind], ratios) for kind in sorted(by_kind)}
    print(weights)
    if "--write" in sys.argv:
        WEIGHTS_FILE.write_text(json.dumps(weights, indent=1) + "\n")
