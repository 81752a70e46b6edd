"""How well an audit of 40 labels restores the coverage of a run that has left the training data.

A model of the corpus runs MD under conditions that it was not trained for. An audit labels random
frames of the run and recalibrates the bars, which are then judged on the other frames.
"""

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

AUDITS = 20
"""How many audits of each run, with different seeds, the coverage is averaged over."""
FRAMES = 200
"""The frames of each run."""
STEPS_BETWEEN_FRAMES = 10
RUNS = {
    "Cu": ("108 atoms at 1000 K", lambda: copper(3), EMT, 1000),
    "CuAu": ("1200 K", copper_gold, EMT, 1200),
    "water": ("a trimer", lambda: ring("H2O", 3), xtb, 200),
}
"""For each model: what is new to it, the start, the reference, and the temperature in K."""


def coverage(calculator: UncertainCalculator, frames: list[Atoms]) -> list[float]:
    """Return the shares of the energies and of the forces that lie within their bars."""
    covered = []
    for result in calculator.predict(frames):
        energy_error = abs(result.energy - as_example(result.atoms).energy)
        force_errors = np.linalg.norm(result.forces - result.atoms.get_forces(), axis=1)
        forces_covered = np.mean(force_errors <= result.force_uncertainty)
        covered.append([energy_error <= result.uncertainty, forces_covered])
    return np.mean(covered, axis=0)


def main() -> None:
    """Print each run's coverage before and after an audit."""
    for name, (what, build, reference, kelvin) in RUNS.items():
        calculator = calculator_of(name, "good")
        atoms = build()
        atoms.calc = calculator
        dynamics = langevin(atoms, kelvin, rng=np.random.default_rng(0))
        frames = []
        for _ in range(FRAMES):
            dynamics.run(STEPS_BETWEEN_FRAMES)
            frames.append(atoms.copy())
        truth = labelled([frame.copy() for frame in frames], reference)
        coverages = []
        for seed in range(AUDITS):
            with tempfile.TemporaryDirectory() as folder:
                audited = audit(calculator, frames, reference, seed=seed, directory=folder)
            drawn = {frame.info["frame"] for frame in audited.labelled}
            rest = [frame for index, frame in enumerate(truth) if index not in drawn]
            coverages.append(coverage(audited.calculator, rest))
        before = 100 * coverage(calculator, truth)
        after = 100 * np.mean(coverages, axis=0)
        print(
            f"{name}, {what}: energies and forces covered {before.round(1)} before, and "
            f"{after.round(1)} after (target 90 ± 4)",
            flush=True,
        )


if __name__ == "__main__":
    main()
