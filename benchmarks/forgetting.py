"""What a model keeps of its old data when `run_md` learns on without them.

    python forgetting.py [CASE ...] [data] [shifted]

Each case has a model, fresh structures like its data, and a run that leaves them. With ``data``
the run is given the training set, which is the best that it could do. With ``shifted`` the
oracle's energies are 3 eV lower for each atom. Targets: errors on the old structures near those
with the data, finite bars that cover 90% of them, and about as many labels.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from common import CACHE, cached
from systems import copper, copper_gold, fluoroethanol, sampled, xtb

from ase_uq import GMPPotential, UncertainCalculator, run_md

SHIFT = -3.0


class Case(NamedTuple):
    old: list[tuple[Callable[[], Atoms], float]]
    """What the model learned from: structures, each with a temperature in K."""
    start: Callable[[], Atoms]
    temperature: float
    reference: Callable[[], Calculator] = EMT
    tolerance: float = 0.5


def cluster(symbol: str = "Cu") -> Atoms:
    return Icosahedron(symbol, 2)


def nickel_surface() -> Atoms:
    return fcc111("Ni", (2, 2, 4), vacuum=6, periodic=True)


def nickel() -> Atoms:
    return bulk("Ni", cubic=True).repeat(2)


CASES = {
    "cluster": Case([(copper, 300)], cluster, 900),
    "melt": Case([(copper, 300)], copper, 2500),
    "gold": Case([(copper_gold, 600)], copper, 1200),
    "surface": Case([(nickel, 600), (nickel_surface, 600)], partial(cluster, "Ni"), 900),
    "molecule": Case([(fluoroethanol, 300)], partial(molecule, "CH3CH2OH"), 400, xtb, 1.0),
}


class Shifted(Calculator):
    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, reference: Callable[[], Calculator]) -> None:
        super().__init__()
        self.reference = reference()

    def calculate(self, atoms: Atoms, properties: list[str], changes: list[str]) -> None:
        super().calculate(atoms, properties, changes)
        self.results["forces"] = self.reference.get_forces(atoms)
        self.results["energy"] = self.reference.get_potential_energy(atoms) + SHIFT * len(atoms)
        if atoms.pbc.all():
            self.results["stress"] = self.reference.get_stress(atoms)


def prepared(name: str) -> tuple[UncertainCalculator, list[Atoms], list[Atoms]]:
    """Return the case's model, its training set, and a test set like that."""
    case = CASES[name]
    name = "cluster" if name == "melt" else name
    count = 100 // len(case.old)

    def sample() -> list[Atoms]:
        runs = [sampled(build(), case.reference, kelvin, count, 0) for build, kelvin in case.old]
        frames = [atoms for run in runs for atoms in run]
        return [frames[row] for row in np.random.default_rng(0).permutation(len(frames))]

    frames = cached(f"forgetting-{name}", sample)
    training = frames[:50]
    path = CACHE / f"forgetting-{name}.uq"
    if not path.exists():
        potential = GMPPotential().fit(training, max_steps=600)
        UncertainCalculator(potential).calibrate(frames[50:70], training).save(path)
    return UncertainCalculator.load(path), training, frames[70:]


def scores(calc: UncertainCalculator, test: list[Atoms], shift: float = 0.0) -> str:
    results = list(calc.predict(test))
    sizes = np.array([len(atoms) for atoms in test])
    true = np.array([atoms.get_potential_energy() for atoms in test]) + shift * sizes
    energies = abs([result.energy for result in results] - true) / sizes
    energy_bars = [result.uncertainty for result in results] / sizes
    errors = [r.forces - atoms.get_forces() for r, atoms in zip(results, test, strict=True)]
    forces = np.linalg.norm(np.concatenate(errors), axis=1)
    force_bars = np.concatenate([result.force_uncertainty for result in results])
    return (
        f"{1e3 * energies.mean():.2f} meV/atom (bar {1e3 * np.median(energy_bars):.2f}, "
        f"covers {np.mean(energies <= energy_bars):.0%}), {1e3 * forces.mean():.1f} meV/Å "
        f"(bar {1e3 * np.median(force_bars):.1f}, covers {np.mean(forces <= force_bars):.0%})"
    )


def measure(name: str, with_data: bool, shifted: bool) -> None:
    case = CASES[name]
    calc, training, test = prepared(name)
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_md(
            calc,
            case.start(),
            temperature=case.temperature,
            tolerance=case.tolerance,
            steps=500,
            output=Path(folder) / "md.extxyz",
            oracle=partial(Shifted, case.reference) if shifted else case.reference,
            training=training if with_data else None,
        )
    print(f"{name}: {outcome.labels} labels to step {outcome.step}", end="")
    print(f", {time.process_time() - began:.0f} s\n  before: {scores(calc, test)}")
    print(f"  after:  {scores(outcome.calculator, test, SHIFT * shifted)}")
    print("".join(f"  Note that {note}.\n" for note in outcome.notes), end="", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in [word for word in sys.argv[1:] if word in CASES] or CASES:
        measure(name, "data" in sys.argv, "shifted" in sys.argv)
