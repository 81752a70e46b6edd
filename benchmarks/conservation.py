"""Energy drift in NVE, as the least-squares slope over every step."""

import numpy as np
from ase import Atoms, units
from ase.md.velocitydistribution import thermalize_momenta
from ase.md.verlet import VelocityVerlet
from common import load, trained
from models import bottleneck
from systems import COPPER

from ase_uq import GMPPotential, UncertainCalculator

STEPS = 10_000


def drift(
    atoms: Atoms, calculator: UncertainCalculator, timestep: float, temperature: float
) -> float:
    """Return meV per atom and ps."""
    atoms = atoms.copy()
    atoms.calc = calculator
    thermalize_momenta(atoms, temperature, rng=np.random.default_rng(0))
    energies = [
        atoms.get_total_energy() for _ in VelocityVerlet(atoms, timestep * units.fs).irun(STEPS)
    ]
    return 1e3 * np.polyfit(np.arange(STEPS + 1) * timestep / 1000, energies, 1)[0] / len(atoms)


def main() -> None:
    training, test = load("aspirin")
    aspirin = UncertainCalculator(trained("aspirin", GMPPotential(), training)[0])
    print(f"aspirin, 0.5 fs: {drift(test[0], aspirin, 0.5, 500):.5f} meV/atom/ps (target 0.1)")
    for name, timestep in (("acetylacetone", 0.5), ("silicon", 1.0)):
        start = next(a for a in load(name)[1] if name != "silicon" or len(a) == 64)
        value = drift(start, UncertainCalculator(bottleneck(name)), timestep, 300)
        print(f"{name}, IB-UQ, {timestep} fs: {value:.5f} meV/atom/ps (target 0.1)")
    copper = COPPER.sample(40, 101)[0]
    print(
        f"copper, 2 fs: {drift(copper, COPPER.calculator(0), 2, 600):.5f} meV/atom/ps (target 0.1)"
    )


if __name__ == "__main__":
    main()
