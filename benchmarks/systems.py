"""The systems of the MD benchmarks, and training data sampled with their reference methods."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from ase import Atom, Atoms
from ase.build import bulk, molecule
from ase.calculators.calculator import BaseCalculator
from ase.calculators.emt import EMT
from ase.md.langevin import Langevin
from ase.optimize import BFGS
from common import cached, trained

from ase_uq import GMPPotential, UncertainCalculator, read_dataset
from ase_uq.dynamics import langevin


def xtb() -> BaseCalculator:
    from tblite.ase import TBLite

    return TBLite(method="GFN2-xTB", verbosity=0)


def fluoroethanol() -> Atoms:
    atoms = molecule("CH3CH2OH")
    atoms[7].symbol = "F"
    atoms.set_distance(0, 7, 1.39, fix=0)
    return atoms


def trifluoropropanol() -> Atoms:
    atoms = molecule("C3H8")
    ends = [
        [a.index for a in atoms[:] if a.symbol == "H" and atoms.get_distance(c, a.index) < 1.2]
        for c in (1, 2)
    ]
    for carbon, atom, symbol in (*((1, own, "F") for own in ends[0]), (2, ends[1][0], "O")):
        atoms[atom].symbol = symbol
        atoms.set_distance(carbon, atom, 1.38, fix=0)
    atoms.append(Atom("H", atoms.positions[ends[1][0]] + (0.9, 0, 0.35)))
    atoms.calc = xtb()
    BFGS(atoms, logfile=None).run(fmax=0.05, steps=200)
    return atoms.copy()


def copper(size: int = 2) -> Atoms:
    return bulk("Cu", cubic=True).repeat(size)


def copper_gold(size: int = 2) -> Atoms:
    atoms = bulk("Cu", a=3.86, cubic=True).repeat(size)
    atoms.symbols = np.random.default_rng(size).permutation(["Cu", "Au"] * (len(atoms) // 2))
    return atoms


def sampled(
    atoms: Atoms, reference: Callable[[], BaseCalculator], kelvin: float, count: int, seed: int
) -> list[Atoms]:
    """Return labelled frames of a run with the reference, 40 fs apart or 15 with hydrogen."""
    light = atoms.get_masses().min() < 4
    atoms.calc = reference()
    timestep = 1.0 if light else 5.0
    atoms.set_momenta(np.zeros((len(atoms), 3)))
    dynamics = langevin(atoms, kelvin, timestep, 0.02, np.random.default_rng(seed))
    dynamics.run(100 if light else 30)
    return read_dataset(atoms for _ in range(count) if dynamics.run(15 if light else 8))


@dataclass(frozen=True)
class System:
    """Temperatures are in K and the time step in fs."""

    name: str
    build: Callable[..., Atoms]
    reference: Callable[[], BaseCalculator]
    timestep: float
    training_temperature: float
    training_frames: int
    run_temperature: float

    def langevin(self, atoms: Atoms, temperature: float, seed: int) -> Langevin:
        atoms.set_momenta(np.zeros((len(atoms), 3)))
        return langevin(atoms, temperature, self.timestep, 0.01, np.random.default_rng(seed))

    def sample(self, count: int, seed: int) -> list[Atoms]:
        """Return labelled frames, 20 steps apart, of one run with the reference method."""

        def run() -> list[Atoms]:
            atoms = self.build()
            atoms.calc = self.reference()
            atoms.set_masses(atoms.get_masses())  # the dynamics keep them when sites are dealt anew
            dynamics = self.langevin(atoms, self.training_temperature, seed)
            dynamics.run(500)
            frames = []
            rng = np.random.default_rng(seed)
            for index in range(count):
                if atoms.pbc.any() and index % 10 == 9:  # an alloy's sites are dealt anew
                    atoms.numbers = rng.permutation(atoms.numbers)
                dynamics.run(20)
                frames += read_dataset([atoms])
                del frames[-1].arrays["masses"]
            return frames

        return cached(f"frames-{self.name}-{count}-{seed}", run)

    def calculator(self, seed: int, stress: bool = True) -> UncertainCalculator:
        """Train for 2,000 steps on one run, and calibrate on a second, a fifth as long."""
        training = self.sample(self.training_frames, 100 + 2 * seed)
        calibration = self.sample(self.training_frames // 5, 101 + 2 * seed)
        for atoms in () if stress else (*training, *calibration):
            del atoms.calc.results["stress"]
        name = self.name + "-no-stress" * (not stress)
        potential, _ = trained(name, GMPPotential(seed=seed), training, max_steps=2000)
        return UncertainCalculator(potential).calibrate(calibration, training=training)


MOLECULE = System("fluoroethanol", fluoroethanol, xtb, 0.5, 500, 300, 300)
FLEXIBLE = System("trifluoropropanol", trifluoropropanol, xtb, 0.5, 500, 100, 300)
COPPER = System("copper", copper, EMT, 5.0, 900, 200, 600)
ALLOY = System("copper-gold", copper_gold, EMT, 5.0, 900, 200, 600)


def gfn1() -> BaseCalculator:
    from tblite.ase import TBLite

    return TBLite(method="GFN1-xTB", verbosity=0)
