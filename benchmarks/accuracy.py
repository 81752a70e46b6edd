"""The test errors of the built-in potential on public data sets, each with its target in brackets.

    python accuracy.py [NAME ...]

A name is a key of `TARGETS`, "large" for the large model on aspirin, or "qm9-SEED" for QM9. With
"-messages" after a key, the model has a layer of messages.
"""

import sys

import numpy as np
from ase import Atoms
from common import DATA, force_errors, load, trained
from learn_fluorine import TEST, first_model, shuffled_molecules

from ase_uq import GMPPotential, read_dataset

TARGETS = {
    "aspirin": (7, 18),
    "acetylacetone": (9, 8.5),
    "li3ps4": (None, 95),
    "water": (None, 80),
    "silicon": (5, 100),
    "molybdenum": (None, 170),
}
"""The target errors of the energy in meV and of the forces in meV/Å, or None for no target.

For molecules they are mean absolute errors. For periodic systems they are RMSEs, with the energy
per atom.
"""
LARGE_MODEL_TARGETS = (None, 12)
"""The same for the large model on aspirin."""
MESSAGE_TARGETS = {"aspirin": (None, 12), "water": (None, 75)}
"""The same with a layer of messages."""


def energy_errors(potential: GMPPotential, frames: list[Atoms]) -> np.ndarray:
    """Return the predicted minus the reference energy of each frame, in eV."""
    return np.array(
        [potential.predict(atoms).energy - atoms.get_potential_energy() for atoms in frames]
    )


def described(name: str, potential: GMPPotential, test: list[Atoms], targets: tuple = ()) -> str:
    """Return the energy and force errors as text. The default targets are those of ``name``."""
    energies = energy_errors(potential, test)
    forces = force_errors(potential, test)
    if test[0].pbc.any():
        energies /= [len(atoms) for atoms in test]
        kind = "RMSE, per atom"
        energy_error = np.sqrt(np.mean(energies**2))
        force_error = np.sqrt(np.mean(forces**2))
    else:
        kind = "MAE"
        energy_error = np.mean(abs(energies))
        force_error = np.mean(abs(forces))
    energy_target, force_target = targets or TARGETS[name]
    return (
        f"{1e3 * energy_error:.1f} meV ({energy_target}), "
        f"{1e3 * force_error:.1f} meV/Å ({force_target}) [{kind}]"
    )


def beyond_300_kelvin(potential: GMPPotential) -> None:
    """Test a model of acetylacetone at 300 K on hotter frames, and on two scans of its energy."""
    hot = read_dataset(DATA / "molecules/acac_test_600K.extxyz.gz")
    print(f"  at 600 K: {described('acetylacetone', potential, hot, (None, 21))}")
    for scan, target in (("dihedral", 0.5), ("H_transfer", None)):
        frames = read_dataset(DATA / f"molecules/acac_test_{scan}.extxyz.gz")
        largest_error = abs(energy_errors(potential, frames)).max()
        print(f"  {scan}: at most {largest_error:.3f} eV off ({target})")


def fluorine(seed: int) -> None:
    """Train on 20,000 QM9 molecules without fluorine, and flag the others by latent distance."""
    plain, fluorinated = shuffled_molecules(seed)
    calculator, seconds = first_model(seed)
    test = plain[TEST]
    calculator.set(unseen_elements="distance")

    def flagged(frames: list[Atoms]) -> float:
        return np.mean([result.out_of_distribution for result in calculator.predict(frames)])

    with_fluorine = flagged(fluorinated)
    without = flagged(test)
    error = abs(energy_errors(calculator.potential, test)).mean()
    print(
        f"QM9, split {seed}: {1e3 * error:.1f} meV (31); "
        f"flagged with fluorine {with_fluorine:.1%} (99%), without {without:.1%}; {seconds:.0f} s"
    )


def main(names: list[str]) -> None:
    """Train on each of these data sets, and print the test errors and the training time."""
    for name in names:
        if name.startswith("qm9-"):
            fluorine(int(name.removeprefix("qm9-")))
            continue
        data = "aspirin" if name == "large" else name.removesuffix("-messages")
        training, test = load(data)
        options: dict = {}
        targets = TARGETS[data]
        if name == "large":
            options = {"size": "large"}
            targets = LARGE_MODEL_TARGETS
        elif name != data:
            options = {"message_layers": 1}
            targets = MESSAGE_TARGETS.get(data, (None, None))
        potential, seconds = trained(name, GMPPotential(**options), training)
        print(f"{name}: {described(name, potential, test, targets)}, {seconds:.0f} s")
        if name == "acetylacetone":
            beyond_300_kelvin(potential)
        sys.stdout.flush()


if __name__ == "__main__":
    main(
        sys.argv[1:]
        or [*TARGETS, *(f"{name}-messages" for name in TARGETS), "large", "qm9-0", "qm9-1", "qm9-2"]
    )
