"""Test errors of the default potential, and the effect of the project's own density table."""

import sys

import numpy as np
from ase import Atoms
from common import DATA, force_errors, load, trained

from ase_uq import GMPDescriptor, GMPPotential

TARGETS = {"acetylacetone": (9, 35), "aspirin": (28, 68), "silicon": (5, 130)}


def described(name: str, potential: GMPPotential, test: list[Atoms]) -> str:
    """Return the energy and force errors, each with its target."""
    energies = np.array([potential.predict(a).energy - a.get_potential_energy() for a in test])
    forces, targets = force_errors(potential, test), TARGETS[name]
    if name == "silicon":
        energies /= [len(atoms) for atoms in test]
        kind, errors = "RMSE, per atom", [np.sqrt(np.mean(e**2)) for e in (energies, forces)]
    else:
        kind, errors = "MAE", [np.mean(abs(e)) for e in (energies, forces)]
    return (
        f"{1e3 * errors[0]:.1f} meV ({targets[0]}), {1e3 * errors[1]:.1f} meV/Å ({targets[1]}) "
        f"[{kind}]"
    )


def main(seeds: list[int]) -> None:
    for seed in seeds:
        for name in TARGETS:
            training, test = load(name)
            potential, seconds = trained(name, GMPPotential(seed=seed), training)
            print(
                f"{name}, {seed}: {described(name, potential, test)}, {seconds:.0f} s", flush=True
            )
        training, test = load("acetylacetone")
        other = GMPDescriptor(densities=DATA / "gmp/valence_gaussians.json")
        potential, _ = trained("acetylacetone-nc-sr", GMPPotential(other, seed=seed), training)
        error = 1e3 * abs(force_errors(potential, test)).mean()
        print(f"acetylacetone with the NC-SR table, {seed}: {error:.1f} meV/Å", flush=True)


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [0])
