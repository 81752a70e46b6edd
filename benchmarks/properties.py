"""How often the bars on derived quantities, such as a vacancy's energy, hold the reference's value.

    python properties.py [SEED ...]

Each seed gives a small model of copper (EMT) and one of ethanol (xTB), trained on separate data.
The default seeds are 0 to 9. The bars were designed on seeds from 100 up.
"""

import sys
from collections import defaultdict
from functools import cache, partial

import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.optimize import BFGS
from common import cached, trained
from corpus.sampling import labelled
from systems import sampled, xtb

from ase_uq import GMPPotential, UncertainCalculator, energy_difference, propagate

LATTICE_CONSTANT = 3.59
"""Å. That of copper with EMT."""
TRAINING_STEPS = 500
CALIBRATION_FRAMES = 40
"""So many of a model's 120 frames calibrate it, and the others train it."""
HESSIAN_STEP = 0.005
"""Å. The displacement of an atom for central differences of the forces."""


def crystal(size: int = 2, scale: float = 1.0) -> Atoms:
    """Return fcc copper with 4·size³ atoms, with its lattice constant multiplied by ``scale``."""
    return bulk("Cu", a=LATTICE_CONSTANT * scale, cubic=True).repeat(size)


def slab() -> Atoms:
    """Return a Cu(111) slab of six layers."""
    return fcc111("Cu", (2, 2, 6), LATTICE_CONSTANT, vacuum=7, periodic=True)


def hop(share: float, size: int = 2) -> Atoms:
    """Return a vacancy, with a neighbour that has come this share of the way into it."""
    whole = crystal(size)
    atoms = crystal(size)[1:]
    atoms.positions[0] += share * (whole.positions[0] - whole.positions[1])
    return atoms


def copper_frames(seed: int) -> list[Atoms]:
    """Return 120 labelled frames: rattled crystals of several volumes, vacancies, hops, slabs."""
    rng = np.random.default_rng(seed)
    frames = []
    for index in range(120):
        scale = rng.uniform(0.97, 1.03)
        share = rng.uniform(0, 0.5)
        if index % 8 != 2:  # every second vacancy has no hopping atom
            share = 0.0
        atoms = [crystal(scale=scale), crystal(scale=scale), hop(share), slab()][index % 4]
        atoms.rattle(rng.uniform(0.02, 0.1), rng=rng)
        frames.append(atoms)
    return labelled(frames, EMT)


def ethanol(angle: float) -> Atoms:
    """Return ethanol with its hydroxyl group turned to this dihedral angle in degrees."""
    atoms = molecule("CH3CH2OH")
    atoms.set_dihedral(0, 1, 2, 3, angle, indices=[3])
    return atoms


def ethanol_frames(seed: int) -> list[Atoms]:
    """Return 120 labelled frames of MD at 500 K, a third starting from each conformer."""
    runs = [
        sampled(ethanol(angle), xtb, 500, 40, 3 * seed + i)
        for i, angle in enumerate((60, 180, 300))
    ]
    return [atoms for run in runs for atoms in run]


@cache
def model(name: str, seed: int) -> UncertainCalculator:
    """Return the calibrated model of "copper" or "ethanol" for this seed."""
    make_frames = {"copper": copper_frames, "ethanol": ethanol_frames}[name]
    frames = cached(f"properties-{name}-{seed}", partial(make_frames, seed))
    frames = [frames[index] for index in np.random.default_rng(seed).permutation(len(frames))]
    calibration = frames[:CALIBRATION_FRAMES]
    training = frames[CALIBRATION_FRAMES:]
    potential = GMPPotential(seed=seed)
    potential, _ = trained(f"properties-{name}", potential, training, max_steps=TRAINING_STEPS)
    return UncertainCalculator(potential).calibrate(calibration, training)


def relaxed(atoms: Atoms, calculator: object) -> Atoms:
    """Return a relaxed copy. A start on a symmetric saddle point stays on it."""
    atoms = atoms.copy()
    atoms.calc = calculator
    BFGS(atoms, logfile=None).run(fmax=0.005, steps=100)
    return atoms


def lattice(calculator: object) -> list[float]:
    """Return the lattice constant in Å and the bulk modulus in GPa."""
    cells = [bulk("Cu", a=LATTICE_CONSTANT * scale) for scale in np.linspace(0.985, 1.015, 5)]
    volumes = [atoms.get_volume() for atoms in cells]
    energies = [calculator.get_potential_energy(atoms) for atoms in cells]
    curve = np.polynomial.Polynomial.fit(volumes, energies, 3)
    middle_volume = volumes[2]
    volume = min(curve.deriv().roots().real, key=lambda root: abs(root - middle_volume))
    return [(4 * volume) ** (1 / 3), volume * curve.deriv(2)(volume) / units.GPa]


def highest_frequency(start: Atoms, calculator: object) -> float:
    """Relax a molecule, and return its highest harmonic frequency in cm⁻¹."""
    atoms = relaxed(start, calculator)
    rows = []
    for step in HESSIAN_STEP * np.eye(3 * len(atoms)).reshape(-1, len(atoms), 3):
        backward = calculator.get_forces(Atoms(atoms.numbers, atoms.positions - step))
        forward = calculator.get_forces(Atoms(atoms.numbers, atoms.positions + step))
        rows.append((backward - forward).ravel() / (2 * HESSIAN_STEP))
    hessian = (rows + np.transpose(rows)) / 2
    root_masses = np.repeat(atoms.get_masses(), 3) ** 0.5
    largest = np.linalg.eigvalsh(hessian / np.outer(root_masses, root_masses))[-1]
    to_electronvolts = units._hbar * 1e10 / (units._e * units._amu) ** 0.5
    return to_electronvolts * largest**0.5 / units.invcm


def differences(name: str, calculator: object, size: int = 2) -> dict[str, tuple]:
    """Return the final and the initial side of each energy difference, relaxed by the calculator.

    A side is a structure, or a list of (factor, structure), as `energy_difference` takes them.
    """
    if name == "ethanol":
        return {"conformers": tuple(relaxed(ethanol(angle), calculator) for angle in (60, 180))}
    vacancy = relaxed(hop(0, size), calculator)
    whole = crystal(size)
    return {
        "vacancy": (vacancy, [(len(vacancy) / len(whole), whole)]),
        "barrier": (relaxed(hop(0.5, size), calculator), vacancy),
        "surface": (relaxed(slab(), calculator), [(len(slab()) / len(whole), whole)]),
    }


@cache
def exact(name: str) -> dict[str, float]:
    """Return the reference method's value of each quantity."""
    reference = xtb() if name == "ethanol" else EMT()

    def total(side: object) -> float:
        terms = [(1, side)] if isinstance(side, Atoms) else side
        return sum(factor * reference.get_potential_energy(atoms) for factor, atoms in terms)

    values = {
        quantity: total(final) - total(initial)
        for quantity, (final, initial) in differences(name, reference).items()
    }
    if name == "ethanol":
        values["highest frequency"] = highest_frequency(ethanol(180), reference)
    else:
        values["lattice constant"], values["bulk modulus"] = lattice(reference)
    return values


def measure(name: str, seed: int) -> dict[str, tuple[float, float]]:
    """Return the true error and the bar of each quantity, for one model."""
    calculator = model(name, seed)
    estimates = {}
    for quantity, sides in differences(name, calculator).items():
        result = energy_difference(calculator, *sides)
        estimates[quantity] = result.value, result.uncertainty
    if name == "ethanol":
        frequency = partial(highest_frequency, relaxed(ethanol(180), calculator))
        result = propagate(calculator, frequency, members=16)
        estimates["highest frequency"] = result.value, result.uncertainty
    else:
        result = propagate(calculator, lattice)
        estimates["lattice constant"] = result.value[0], result.uncertainty[0]
        estimates["bulk modulus"] = result.value[1], result.uncertainty[1]
    return {
        quantity: (abs(value - exact(name)[quantity]), bar)
        for quantity, (value, bar) in estimates.items()
    }


def main(seeds: list[int]) -> None:
    """Print for each quantity how many of the models' bars hold, and how wide they are."""
    rows = defaultdict(list)
    for name in ("copper", "ethanol"):
        for seed in seeds:
            for quantity, error_and_bar in measure(name, seed).items():
                rows[quantity].append(error_and_bar)
    for quantity, errors_and_bars in rows.items():
        errors, bars = np.transpose(errors_and_bars)
        print(
            f"{quantity}: {np.sum(errors <= bars)} of {len(errors)} covered (target 80%); "
            f"median error {np.median(errors):.3g}, "
            f"median bar {np.median(bars) / np.median(errors):.1f} times that (6)"
        )


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or list(range(10)))
