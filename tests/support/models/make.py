"""Makes the potentials of this folder again: ``cd tests && python -m models.make``.

They serve the tests that need only some model. They hold no calibration, and are of no release.
"""

from pathlib import Path

from helpers import SEED
from samples import alloy_training

from ase_uq import GMPPotential, IBUQPotential, UncertainCalculator

STORED = Path(__file__).parent
NAMES = ("gmp", "ibuq")


def trained(name, folder):
    if name == "gmp":
        return GMPPotential(seed=SEED).fit(alloy_training(), max_steps=700)
    return IBUQPotential.from_gmp(potential_in(folder, "gmp"), alloy_training())


def potential_in(folder, name):
    """Load a potential, which is trained first if the folder lacks it."""
    path = folder / f"{name}.uq"
    if not path.exists():
        UncertainCalculator(trained(name, folder)).save(path)
    return UncertainCalculator.load(path).potential


if __name__ == "__main__":
    if SEED:
        raise SystemExit("the stored potentials are those of seed 0; unset ASE_UQ_TEST_SEED")
    for name in NAMES:
        UncertainCalculator(trained(name, STORED)).save(STORED / f"{name}.uq")
