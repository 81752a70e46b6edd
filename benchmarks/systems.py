"""The systems of the MD benchmarks, and training data sampled with their reference methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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


@dataclass(frozen=True)
class SamplingSchedule:
    """The Langevin run from which `sampled` takes its frames. The values were set by hand."""

    timestep: float
    """fs."""
    equilibration_steps: int
    """The steps that are run before sampling begins."""
    steps_between_frames: int
    friction: float = 0.02
    """1/fs."""


WITH_HYDROGEN = SamplingSchedule(timestep=1.0, equilibration_steps=100, steps_between_frames=15)
HEAVY_ATOMS = SamplingSchedule(timestep=5.0, equilibration_steps=30, steps_between_frames=8)


def xtb() -> BaseCalculator:
    """Return a GFN2-xTB calculator, the reference method for molecules."""
    from tblite.ase import TBLite

    return TBLite(method="GFN2-xTB", verbosity=0)


def gfn1() -> BaseCalculator:
    """Return a GFN1-xTB calculator."""
    from tblite.ase import TBLite

    return TBLite(method="GFN1-xTB", verbosity=0)


def fluoroethanol() -> Atoms:
    """Return ethanol with one hydrogen of its methyl group replaced by fluorine."""
    atoms = molecule("CH3CH2OH")
    atoms[7].symbol = "F"
    atoms.set_distance(0, 7, 1.39, fix=0)
    return atoms


def trifluoropropanol() -> Atoms:
    """Return 3,3,3-trifluoropropanol, built from propane and relaxed with xTB."""
    atoms = molecule("C3H8")
    fluorine_sites = _hydrogens_on(atoms, carbon=1)
    oxygen_site = _hydrogens_on(atoms, carbon=2)[0]
    substitutions = [(1, site, "F") for site in fluorine_sites] + [(2, oxygen_site, "O")]
    for carbon, site, symbol in substitutions:
        atoms[site].symbol = symbol
        atoms.set_distance(carbon, site, 1.38, fix=0)
    atoms.append(Atom("H", atoms.positions[oxygen_site] + (0.9, 0, 0.35)))
    atoms.calc = xtb()
    BFGS(atoms, logfile=None).run(fmax=0.05, steps=200)
    return atoms.copy()


def _hydrogens_on(atoms: Atoms, carbon: int) -> list[int]:
    hydrogens = [atom.index for atom in atoms if atom.symbol == "H"]
    return [index for index in hydrogens if atoms.get_distance(carbon, index) < 1.2]


def copper(size: int = 2) -> Atoms:
    """Return fcc copper with ``size`` cubic cells along each axis, which is 4·size³ atoms."""
    return bulk("Cu", cubic=True).repeat(size)


def copper_gold(size: int = 2) -> Atoms:
    """Return a random fcc alloy of equal parts Cu and Au, with 4·size³ atoms."""
    atoms = bulk("Cu", a=3.86, cubic=True).repeat(size)
    atoms.symbols = np.random.default_rng(size).permutation(["Cu", "Au"] * (len(atoms) // 2))
    return atoms


def sampled(
    atoms: Atoms, reference: Callable[[], BaseCalculator], kelvin: float, count: int, seed: int
) -> list[Atoms]:
    """Run MD on these atoms with the reference method, and return ``count`` labelled frames.

    The frames are 40 fs apart, or 15 fs if there is hydrogen.
    """
    has_hydrogen = atoms.get_masses().min() < 4
    schedule = WITH_HYDROGEN if has_hydrogen else HEAVY_ATOMS
    atoms.calc = reference()
    atoms.set_momenta(np.zeros((len(atoms), 3)))
    rng = np.random.default_rng(seed)
    dynamics = langevin(atoms, kelvin, schedule.timestep, schedule.friction, rng)
    dynamics.run(schedule.equilibration_steps)

    def frames() -> Iterator[Atoms]:
        for _ in range(count):
            dynamics.run(schedule.steps_between_frames)
            yield atoms

    return read_dataset(frames())


@dataclass(frozen=True)
class System:
    """A molecule or a solid, with the recipe by which the MD benchmarks train a model of it."""

    name: str
    build: Callable[..., Atoms]
    """Makes the starting structure."""
    reference: Callable[[], BaseCalculator]
    """Makes the calculator that gives the labels."""
    timestep: float
    """fs."""
    training_temperature: float
    """K. The temperature of the runs that give the training and the calibration frames."""
    training_frames: int
    run_temperature: float
    """K. The temperature at which the benchmarks run the trained model."""

    def langevin(self, atoms: Atoms, temperature: float, seed: int) -> Langevin:
        """Return Langevin dynamics at a temperature in K. The atoms' momenta are discarded."""
        atoms.set_momenta(np.zeros((len(atoms), 3)))
        return langevin(atoms, temperature, self.timestep, 0.01, np.random.default_rng(seed))

    def sample(self, count: int, seed: int) -> list[Atoms]:
        """Return labelled frames, 20 steps apart, of one run with the reference method.

        In a solid, the elements are shuffled among the sites before every tenth frame.
        """

        def run() -> list[Atoms]:
            atoms = self.build()
            atoms.calc = self.reference()
            # Fix the masses, since the dynamics keep the first ones when elements are shuffled.
            atoms.set_masses(atoms.get_masses())
            dynamics = self.langevin(atoms, self.training_temperature, seed)
            dynamics.run(500)
            frames = []
            rng = np.random.default_rng(seed)
            for index in range(count):
                if atoms.pbc.any() and index % 10 == 9:
                    atoms.numbers = rng.permutation(atoms.numbers)
                dynamics.run(20)
                frames += read_dataset([atoms])
                del frames[-1].arrays["masses"]
            return frames

        return cached(f"frames-{self.name}-{count}-{seed}", run)

    def calculator(self, seed: int, stress: bool = True) -> UncertainCalculator:
        """Train for 2,000 steps on one run, and calibrate on a second that is a fifth as long.

        Without ``stress``, the model sees no stress labels.
        """
        training = self.sample(self.training_frames, 100 + 2 * seed)
        calibration = self.sample(self.training_frames // 5, 101 + 2 * seed)
        name = self.name
        if not stress:
            name += "-no-stress"
            for atoms in (*training, *calibration):
                del atoms.calc.results["stress"]
        potential, _ = trained(name, GMPPotential(seed=seed), training, max_steps=2000)
        return UncertainCalculator(potential).calibrate(calibration, training=training)


MOLECULE = System(
    "fluoroethanol",
    fluoroethanol,
    xtb,
    timestep=0.5,
    training_temperature=500,
    training_frames=300,
    run_temperature=300,
)
FLEXIBLE = System(
    "trifluoropropanol",
    trifluoropropanol,
    xtb,
    timestep=0.5,
    training_temperature=500,
    training_frames=100,
    run_temperature=300,
)
COPPER = System(
    "copper",
    copper,
    EMT,
    timestep=5.0,
    training_temperature=900,
    training_frames=200,
    run_temperature=600,
)
ALLOY = System(
    "copper-gold",
    copper_gold,
    EMT,
    timestep=5.0,
    training_temperature=900,
    training_frames=200,
    run_temperature=600,
)
