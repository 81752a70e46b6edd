"""Coverage over many calibration/test splits of one set of scores."""

from dataclasses import replace

import numpy as np
from ase_uq.evaluation.coverage import energy_quality, force_quality

from ase_uq import UncertainCalculator
from ase_uq.conformal.scores import Quantiles

SPLITS = 200


def over_splits(
    calculator: UncertainCalculator, size: int, groups: np.ndarray | None = None, **changes: object
) -> str:
    """Calibrate on ``size`` structures (or groups) and test on the rest; describe the means."""
    settings, trusted = replace(calculator.settings, **changes), calculator.quantiles.trusted
    latent, lines = calculator.calibration.scores, []
    groups = np.arange(len(latent)) if groups is None else groups
    for name, scores in (("latent", latent), ("constant", latent.unscaled())):
        rng, rows = np.random.default_rng(0), []
        for _ in range(SPLITS):
            chosen = np.isin(groups, rng.permutation(np.unique(groups))[:size])
            pair = [(Quantiles(scores.select(chosen), settings, trusted), scores.select(~chosen))]
            rows.append(
                [
                    (100 * q.coverage, 1e3 * q.mean_width, 1e3 * q.median_width)
                    for q in (energy_quality(pair), force_quality(pair))
                ]
            )
        energy, force = np.mean(rows, axis=0)
        lines.append(
            f"  {name} bar: "
            f"energy {energy[0]:.1f}% (mean {energy[1]:.1f}, median {energy[2]:.1f} meV), "
            f"force {force[0]:.1f}% ({force[1]:.1f}, {force[2]:.1f} meV/Å)"
        )
    return "\n".join(lines)
