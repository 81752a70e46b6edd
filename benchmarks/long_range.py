"""The built-in potential with and without its long range.

    python long_range.py pairs | solids

Target: trained on the ion pairs at some distances, the energy error at the others beyond the cutoff
is at most a third of the local model's.
"""

import sys
import warnings

import numpy as np
from ase import Atoms
from common import DATA, force_errors, load, trained
from corpus import case_of

from ase_uq import GMPPotential, read_dataset
from ase_uq.structures.neighbors import find_pairs
from ase_uq.uncertainty.signals.neighborhood import label_fragments

SPLITS = {
    "every second distance": lambda place: place % 2 == 0,
    "the six shortest distances": lambda place: place < 6,
    "the nine shortest distances": lambda place: place < 9,
}
"""Which of a pair's 13 distances are trained on."""


def is_far(atoms: Atoms) -> bool:
    """Tell whether the centres of the two ions lie beyond the default cutoff."""
    return bool(atoms.info["distance"] > 5.5)


def pairs() -> None:
    """Print the errors of the ion pairs that were not trained on and lie beyond the cutoff."""
    frames = read_dataset(DATA / "molecules/ion_pairs.extxyz.gz")
    for name, is_trained in SPLITS.items():
        training = [atoms for row, atoms in enumerate(frames) if is_trained(row % 13)]
        far = [
            atoms for row, atoms in enumerate(frames) if not is_trained(row % 13) and is_far(atoms)
        ]
        print(f"{name}: {len(training)} frames train, and {len(far)} test")
        for kind, charges in (("local", {}), ("default", None)):
            potential, _ = trained(f"pairs-{name}-{kind}", GMPPotential(charges=charges), training)
            errors = [potential.predict(a).energy - a.get_potential_energy() for a in far]
            alone = [potential.predict(parted(a)).energy - a.info["separated_energy"] for a in far]
            print(
                f"  {kind}: MAE {1e3 * np.mean(np.abs(errors)):.1f} meV, and "
                f"{1e3 * np.mean(np.abs(alone)):.0f} for ions far apart; {potential.long_range}"
            )


def parted(atoms: Atoms) -> Atoms:
    """Return a copy whose ions are so far apart that they no longer interact."""
    copy = atoms.copy()
    copy.positions[label_fragments(find_pairs(atoms, 2.0).ends, len(atoms)) > 0] += (1e5, 0, 0)
    return copy


def solids() -> None:
    """Print which periodic data call for formal charges, and what the force errors then are."""
    sets = {name: load(name) for name in ("li3ps4", "water")}
    sets |= {name: case_of(name)[:2] for name in sys.argv[2:]}
    for name, (training, test) in sets.items():
        potential, seconds = trained(name, GMPPotential(), training)
        error = 1e3 * np.sqrt(np.mean(force_errors(potential, test) ** 2))
        print(f"{name}: {error:.0f} meV/Å in {seconds:.0f} s; {potential.long_range or 'local'}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"pairs": pairs, "solids": solids}[sys.argv[1]]()
