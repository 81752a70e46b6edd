"""Coverage over random calibration/test splits of held-out frames, beside the constant bar."""

from dataclasses import replace

import numpy as np
from common import load, trained

from ase_uq import GMPPotential, UncertainCalculator
from ase_uq.conformal.scores import Quantiles
from ase_uq.evaluation.coverage import energy_quality, force_quality

SPLITS, CALIBRATION_SIZE = 200, 200


def main() -> None:
    print(
        f"{SPLITS} splits, {CALIBRATION_SIZE} calibration structures: "
        "coverage (mean bar, meV or meV/Å)"
    )
    for name in ("acetylacetone", "aspirin"):
        training, held_out = load(name)
        potential, _ = trained(name, GMPPotential(), training)
        calculator = UncertainCalculator(potential).calibrate(held_out, training=training)
        latent, trusted = calculator.calibration.scores, calculator.quantiles.trusted
        for scale, scores in (("latent", latent), ("constant", latent.unscaled())):
            for alpha in (0.32, 0.1, 0.05):
                by_atom = replace(calculator.settings, alpha=alpha)
                by_structure = replace(by_atom, force_coverage="structure")
                rng, rows = np.random.default_rng(0), []
                for _ in range(SPLITS):
                    chosen = rng.permutation(len(scores)) < CALIBRATION_SIZE
                    own, test = scores.select(chosen), scores.select(~chosen)
                    qualities = (
                        energy_quality([(Quantiles(own, by_atom, trusted), test)]),
                        force_quality([(Quantiles(own, by_atom, trusted), test)]),
                        force_quality([(Quantiles(own, by_structure, trusted), test)]),
                    )
                    rows.append([(100 * q.coverage, 1e3 * q.mean_width) for q in qualities])
                cells = [
                    f"{what} {coverage:.1f} ({width:.1f})"
                    for what, (coverage, width) in zip(
                        ("energy", "force", "all atoms"), np.mean(rows, 0), strict=True
                    )
                ]
                print(f"{name}, {scale}, {1 - alpha:.0%}:", ", ".join(cells))


if __name__ == "__main__":
    main()
