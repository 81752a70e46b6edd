"""The speed of training: the accuracy that one minute gives, and the time for all of QM9."""

from functools import partial

import numpy as np
from accuracy import described
from common import load
from models import SECONDS, network

from ase_uq import GMPPotential
from timed import seconds


def main() -> None:
    """Print the test errors and the training time of each data set."""
    for name in ("acetylacetone", "aspirin", "silicon"):
        training, test = load(name)
        potential = GMPPotential()
        spent = seconds(partial(potential.fit, training, max_seconds=55))
        print(f"{name}, {spent:.0f} s (target 60): {described(name, potential, test)}", flush=True)
    potential = network("qm9-120000")
    _, test = load("qm9-120000")
    errors = [potential.predict(atoms).energy - atoms.get_potential_energy() for atoms in test]
    print(
        f"QM9, 120,000 molecules: {1e3 * np.mean(np.abs(errors)):.1f} meV (target 25) "
        f"in {SECONDS[potential.fingerprint]:.0f} s (target 900), as timed when it was cached"
    )
