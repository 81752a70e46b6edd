"""Coverage over random calibration/test splits of held-out frames, beside the constant bar."""

from common import load, trained
from splits import Study

from ase_uq import GMPPotential, UncertainCalculator

CALIBRATION_SIZE = 200


def main() -> None:
    for name in ("acetylacetone", "aspirin"):
        training, held_out = load(name)
        potential, _ = trained(name, GMPPotential(), training)
        study = Study(UncertainCalculator(potential), training, held_out)
        for alpha in (0.32, 0.1, 0.05):
            for unit in ("atom", "structure"):
                print(f"{name}, {1 - alpha:.0%}, forces by {unit}")
                changes = {"alpha": alpha, "force_coverage": unit}
                study.show(("learned", "latent", "constant"), CALIBRATION_SIZE, 200, **changes)


if __name__ == "__main__":
    main()
