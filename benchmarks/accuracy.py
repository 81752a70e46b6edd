"""Test errors of the default potential. Name data sets to run only those; "large" is one too."""

import sys

import numpy as np
from ase import Atoms
from common import DATA, force_errors, load, trained
from learn_fluorine import first_model, shuffled_molecules

from ase_uq import GMPPotential, read_dataset

TARGETS = {
    "aspirin": (7, 18),
    "acetylacetone": (9, 8.5),
    "li3ps4": (None, 95),
    "water": (None, 80),
    "silicon": (5, 100),
    "molybdenum": (None, 170),
}
"""Energy in meV and forces in meV/Å. For solids they are RMSEs, with the energy for each atom."""


def energy_errors(potential: GMPPotential, frames: list[Atoms]) -> np.ndarray:
    return np.array([potential.predict(a).energy - a.get_potential_energy() for a in frames])


def described(name: str, potential: GMPPotential, test: list[Atoms], targets: tuple = ()) -> str:
    """Return the energy and force errors, each with its target."""
    energies = energy_errors(potential, test)
    forces = force_errors(potential, test)
    if test[0].pbc.any():
        energies /= [len(atoms) for atoms in test]
        kind = "RMSE, per atom"
        errors = [np.sqrt(np.mean(e**2)) for e in (energies, forces)]
    else:
        kind = "MAE"
        errors = [np.mean(abs(e)) for e in (energies, forces)]
    targets = targets or TARGETS[name]
    return (
        f"{1e3 * errors[0]:.1f} meV ({targets[0]}), {1e3 * errors[1]:.1f} meV/Å ({targets[1]}) "
        f"[{kind}]"
    )


def beyond_300_kelvin(potential: GMPPotential) -> None:
    hot = read_dataset(DATA / "molecules/acac_test_600K.extxyz.gz")
    print(f"  at 600 K: {described('acetylacetone', potential, hot, (None, 21))}")
    for scan, target in (("dihedral", 0.5), ("H_transfer", None)):
        frames = read_dataset(DATA / f"molecules/acac_test_{scan}.extxyz.gz")
        print(
            f"  {scan}: at most {abs(energy_errors(potential, frames)).max():.3f} eV off ({target})"
        )


def fluorine(seed: int) -> None:
    """Train on 20,000 QM9 molecules without fluorine, and look for the others by distance alone."""
    minus, fluorinated = shuffled_molecules(seed)
    (calculator, seconds) = first_model(seed)
    test = minus[21_000:24_000]
    calculator.set(unseen_elements="distance")
    shares = [
        np.mean([own.out_of_distribution for own in calculator.predict(frames)])
        for frames in (fluorinated, test)
    ]
    print(
        f"QM9, split {seed}: {1e3 * abs(energy_errors(calculator.potential, test)).mean():.1f} meV "
        f"(31); flagged with fluorine {shares[0]:.1%} (99%), without {shares[1]:.1%}; "
        f"{seconds:.0f} s"
    )


def main(names: list[str]) -> None:
    for name in names:
        if name.startswith("qm9-"):
            fluorine(int(name[4:]))
            continue
        large = name == "large"
        training, test = load("aspirin" if large else name)
        potential, seconds = trained(
            name, GMPPotential(size="large" if large else "standard"), training
        )
        print(f"{name}: {described(name, potential, test, (None, 12) * large)}, {seconds:.0f} s")
        if name == "acetylacetone":
            beyond_300_kelvin(potential)
        sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1:] or [*TARGETS, "large", "qm9-0", "qm9-1", "qm9-2"])
