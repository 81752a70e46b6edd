"""Coverage of the rest of a shifted run, before and after an audit of 40 labels."""

import tempfile

import numpy as np
from ase import Atoms
from ase.calculators.emt import EMT
from corpus import calculator_of
from corpus.molecules import ring
from corpus.sampling import labelled
from systems import copper, copper_gold, xtb

from ase_uq import UncertainCalculator, audit
from ase_uq.data.labels import as_example
from ase_uq.dynamics import langevin

DRAWS = 20
FRAMES = 200
RUNS = {
    "Cu": ("108 atoms at 1000 K", lambda: copper(3), EMT, 1000),
    "CuAu": ("1200 K", copper_gold, EMT, 1200),
    "water": ("a trimer", lambda: ring("H2O", 3), xtb, 200),
}


def coverage(calculator: UncertainCalculator, frames: list[Atoms]) -> list[float]:
    held = []
    for own in calculator.predict(frames):
        errors = np.linalg.norm(own.forces - own.atoms.get_forces(), axis=1)
        energy = as_example(own.atoms).energy
        held.append(
            [abs(own.energy - energy) <= own.uncertainty, np.mean(errors <= own.force_uncertainty)]
        )
    return np.mean(held, axis=0)


def main() -> None:
    for name, (what, build, reference, kelvin) in RUNS.items():
        atoms = build()
        atoms.calc = calculator = calculator_of(name, "good")
        dynamics = langevin(atoms, kelvin, rng=np.random.default_rng(0))
        frames = [atoms.copy() for _ in range(FRAMES) if dynamics.run(10)]
        truth = labelled([own.copy() for own in frames], reference)
        after = []
        for seed in range(DRAWS):
            with tempfile.TemporaryDirectory() as folder:
                found = audit(calculator, frames, reference, seed=seed, directory=folder)
            drawn = {own.info["frame"] for own in found.labelled}
            rest = [own for index, own in enumerate(truth) if index not in drawn]
            after.append(coverage(found.calculator, rest))
        before = 100 * coverage(calculator, truth)
        after = 100 * np.mean(after, axis=0)
        print(
            f"{name}, {what}: energies and forces covered {before.round(1)} before, and "
            f"{after.round(1)} after (target 90 ± 4)",
            flush=True,
        )


if __name__ == "__main__":
    main()
