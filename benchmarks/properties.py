"""Bars on derived quantities, counted over ten small models of copper (EMT) and of ethanol (xTB).

Each model has data of its own. Name seeds to use only those; the design was tried on 100 and up.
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

A = 3.59
STEPS = 500


def crystal(size: int = 2, scale: float = 1.0) -> Atoms:
    return bulk("Cu", a=A * scale, cubic=True).repeat(size)


def slab() -> Atoms:
    return fcc111("Cu", (2, 2, 6), A, vacuum=7, periodic=True)


def hop(share: float, size: int = 2) -> Atoms:
    """Return a vacancy, with a neighbour that has come this share of the way into it."""
    whole = crystal(size)
    atoms = crystal(size)[1:]
    atoms.positions[0] += share * (whole.positions[0] - whole.positions[1])
    return atoms


def copper_frames(seed: int) -> list[Atoms]:
    """Rattled crystals at several volumes, vacancies, hops and slabs."""
    rng = np.random.default_rng(seed)
    frames = []
    for index in range(120):
        scale = rng.uniform(0.97, 1.03)
        share = rng.uniform(0, 0.5) * (index % 8 == 2)
        atoms = [crystal(scale=scale), crystal(scale=scale), hop(share), slab()][index % 4]
        atoms.rattle(rng.uniform(0.02, 0.1), rng=rng)
        frames.append(atoms)
    return labelled(frames, EMT)


def ethanol(angle: float) -> Atoms:
    atoms = molecule("CH3CH2OH")
    atoms.set_dihedral(0, 1, 2, 3, angle, indices=[3])
    return atoms


def ethanol_frames(seed: int) -> list[Atoms]:
    runs = [
        sampled(ethanol(angle), xtb, 500, 40, 3 * seed + i)
        for i, angle in enumerate((60, 180, 300))
    ]
    return [atoms for own in runs for atoms in own]


@cache
def model(name: str, seed: int) -> UncertainCalculator:
    frames = cached(f"properties-{name}-{seed}", partial(globals()[f"{name}_frames"], seed))
    frames = [frames[index] for index in np.random.default_rng(seed).permutation(len(frames))]
    potential = trained(
        f"properties-{name}", GMPPotential(seed=seed), frames[40:], max_steps=STEPS
    )[0]
    return UncertainCalculator(potential).calibrate(frames[:40], frames[40:])


def relaxed(atoms: Atoms, calculator: object) -> Atoms:
    """Symmetry keeps a saddle where it is."""
    atoms = atoms.copy()
    atoms.calc = calculator
    BFGS(atoms, logfile=None).run(fmax=0.005, steps=100)
    return atoms


def lattice(calculator: object) -> list[float]:
    """Return the lattice constant in Å and the bulk modulus in GPa."""
    cells = [bulk("Cu", a=A * scale) for scale in np.linspace(0.985, 1.015, 5)]
    volumes = [atoms.get_volume() for atoms in cells]
    curve = np.polynomial.Polynomial.fit(
        volumes, list(map(calculator.get_potential_energy, cells)), 3
    )
    volume = min(curve.deriv().roots().real, key=lambda own: abs(own - volumes[2]))
    return [(4 * volume) ** (1 / 3), volume * curve.deriv(2)(volume) / units.GPa]


def highest_frequency(start: Atoms, calculator: object) -> float:
    """In 1/cm."""
    atoms = relaxed(start, calculator)
    rows = []
    for step in 0.005 * np.eye(3 * len(atoms)).reshape(-1, len(atoms), 3):
        moved = [Atoms(atoms.numbers, atoms.positions + sign * step) for sign in (-1, 1)]
        rows.append(np.subtract(*map(calculator.get_forces, moved)).ravel() / 0.01)
    roots = np.repeat(atoms.get_masses(), 3) ** 0.5
    largest = np.linalg.eigvalsh((rows + np.transpose(rows)) / 2 / np.outer(roots, roots))[-1]
    return units._hbar * 1e10 / (units._e * units._amu) ** 0.5 * largest**0.5 / units.invcm


def differences(name: str, calculator: object, size: int = 2) -> dict[str, tuple]:
    if name == "ethanol":
        return {"conformers": tuple(relaxed(ethanol(own), calculator) for own in (60, 180))}
    vacancy = relaxed(hop(0, size), calculator)
    whole = crystal(size)
    return {
        "vacancy": (vacancy, [(len(vacancy) / len(whole), whole)]),
        "barrier": (relaxed(hop(0.5, size), calculator), vacancy),
        "surface": (relaxed(slab(), calculator), [(24 / len(whole), whole)]),
    }


@cache
def exact(name: str) -> dict[str, float]:
    reference = xtb() if name == "ethanol" else EMT()

    def total(side: object) -> float:
        terms = [(1, side)] if isinstance(side, Atoms) else side
        return sum(c * reference.get_potential_energy(atoms) for c, atoms in terms)

    found = {kind: total(a) - total(b) for kind, (a, b) in differences(name, reference).items()}
    if name == "ethanol":
        return found | {"highest frequency": highest_frequency(ethanol(180), reference)}
    return found | dict(zip(("lattice constant", "bulk modulus"), lattice(reference), strict=True))


def measure(name: str, seed: int) -> dict[str, tuple[float, float]]:
    """Return each quantity's error and bar."""
    calculator = model(name, seed)
    found = {}
    for kind, sides in differences(name, calculator).items():
        own = energy_difference(calculator, *sides)
        found[kind] = own.value, own.uncertainty
    if name == "ethanol":
        own = propagate(
            calculator, partial(highest_frequency, relaxed(ethanol(180), calculator)), members=16
        )
        found["highest frequency"] = own.value, own.uncertainty
    else:
        own = propagate(calculator, lattice)
        found["lattice constant"], found["bulk modulus"] = zip(
            own.value, own.uncertainty, strict=True
        )
    return {kind: (abs(value - exact(name)[kind]), bar) for kind, (value, bar) in found.items()}


def main(seeds: list[int]) -> None:
    rows = defaultdict(list)
    for name in ("copper", "ethanol"):
        for seed in seeds:
            for kind, row in measure(name, seed).items():
                rows[kind].append(row)
    for kind, own in rows.items():
        errors, bars = np.transpose(own)
        print(
            f"{kind}: {np.sum(errors <= bars)} of {len(own)} covered (target 80%); median error "
            f"{np.median(errors):.3g}, "
            f"median bar {np.median(bars) / np.median(errors):.1f} times that (6)"
        )


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or list(range(10)))
