"""Metals, alloys, and covalent and ionic solids."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.cluster import Octahedron
from ase.geometry import get_distances
from systems import sampled

from corpus.sampling import Case, Reference, labelled, rattled, runs, sevennet, shuffled, strained

Builder = Callable[[int], Atoms]
SHEAR = np.array([[0.04, 0.05, 0], [0.05, -0.04, 0], [0, 0, 0]])


def with_vacancy(atoms: Atoms) -> Atoms:
    """Take out one atom of each element, so that a compound keeps its composition."""
    firsts = np.unique(atoms.numbers, return_index=True)[1]
    return atoms[~np.isin(np.arange(len(atoms)), firsts)]


def with_interstitial(atoms: Atoms) -> Atoms:
    """Put one more atom of each element into the widest hole."""
    atoms, points = atoms.copy(), np.random.default_rng(0).random((2000, 3)) @ atoms.cell
    for number in np.unique(atoms.numbers):
        room = get_distances(points, atoms.positions, atoms.cell, True)[1].min(axis=1)
        atoms += Atoms([number], [points[room.argmax()]])
    return atoms


def as_slab(atoms: Atoms) -> Atoms:
    slab = atoms.copy()
    slab.center(vacuum=6, axis=int(atoms.cell.lengths().argmax()))
    return slab


def swapped(atoms: Atoms) -> Atoms:
    """Exchange the first atom with one of another element."""
    copy = atoms.copy()
    other = int(np.flatnonzero(atoms.numbers != atoms.numbers[0])[-1])
    copy.numbers[[0, other]] = atoms.numbers[[other, 0]]
    return copy


def changes(cell: Builder, larger: Builder) -> dict[str, Builder]:
    """Return the shifts that suit every crystal."""
    strains = {
        f"strain {strain:+.0%}": lambda seed, strain=strain: strained(cell(seed), strain)
        for strain in (-0.06, -0.02, 0.02, 0.08)
    }
    return strains | {
        "shear": lambda seed: strained(cell(seed), SHEAR),
        "larger cell": larger,
        "vacancy": lambda seed: with_vacancy(cell(seed)),
        "interstitial": lambda seed: with_interstitial(cell(seed)),
        "slab": lambda seed: as_slab(cell(seed)),
    }


def at_rest(cell: Atoms, reference: Reference) -> dict[str, list[Atoms]]:
    """Return ideal lattices, as in an equation of state and before a defect is relaxed."""
    scan = [strained(cell, strain) for strain in (-0.04, -0.02, 0.0, 0.02, 0.04)]
    defects = [change(cell.repeat((1, 1, n))) for change in (with_vacancy, as_slab) for n in (1, 3)]
    return {
        "lattice scan": labelled(scan, reference),
        "ideal defects": labelled(defects, reference),
    }


def by_dynamics(cell: Builder, kelvin: float, melting: float, shifts: dict[str, Builder]) -> Case:
    """All frames come from runs with EMT, each of which starts from a cell of its own."""
    shifted = {name: runs(build, EMT, kelvin, range(50, 52), 5) for name, build in shifts.items()}
    shifted["twice as hot"] = runs(cell, EMT, 2 * kelvin, range(50, 52), 5)
    shifted["melt"] = runs(cell, EMT, melting, range(50, 51), 30)[20:]
    shifted |= at_rest(cell(50), EMT)
    training, held_out = (runs(cell, EMT, kelvin, range(k, k + 20), 6) for k in (0, 100))
    return Case(shuffled(training), shuffled(held_out), shifted, EMT, kelvin)


def metal(symbol: str, a: float, kelvin: float, melting: float, spread: float) -> Case:
    """32 fcc atoms, whose lattice constant scatters by this share."""

    def cell(seed: int, size: int = 2) -> Atoms:
        strain = np.random.default_rng(seed).uniform(-spread, spread)
        return strained(bulk(symbol, "fcc", a, cubic=True).repeat(size), strain)

    shifts = changes(cell, partial(cell, size=3))
    shifts["cluster"] = lambda seed: Atoms(Octahedron(symbol, 4, cutoff=1, latticeconstant=a))
    shifts["hcp"] = lambda seed: bulk(symbol, "hcp", a / 2**0.5, covera=1.633).repeat((3, 3, 2))
    return by_dynamics(cell, kelvin, melting, shifts)


def alloy(pair: tuple[str, str], a: float, slope: float, shares: tuple[float, float]) -> Case:
    """A random alloy, with a share of the second metal. Across all, a changes by ``slope`` in Å."""

    def cell(seed: int, share: float | None = None, size: int = 2) -> Atoms:
        rng = np.random.default_rng(seed)
        share = rng.uniform(*shares) if share is None else share
        atoms = bulk(pair[0], "fcc", a + slope * (share - 0.5), cubic=True).repeat(size)
        atoms.symbols[rng.permutation(len(atoms))[: round(share * len(atoms))]] = pair[1]
        return atoms

    def ordered(seed: int, period: int) -> Atoms:
        atoms = cell(seed, 0.5)
        layers = np.round(4 * atoms.get_scaled_positions()[:, 2]).astype(int)
        atoms.symbols = [pair[layer // period % 2] for layer in layers]
        return atoms

    shifts = changes(cell, partial(cell, size=3))
    shifts |= {"ordered": partial(ordered, period=1), "segregated": partial(ordered, period=2)}
    shifts |= {f"{share:.0%} {pair[1]}": partial(cell, share=share) for share in (0, 0.8)}
    return by_dynamics(cell, 600, 3500, shifts)


def crystal(unit: Atoms, repeat: tuple, size: float, spread: float, other: Atoms) -> Case:
    """Rattled by ``size`` Å, strained by ``spread``, and labelled by SevenNet."""

    def cell(seed: int, repeat: tuple = repeat) -> Atoms:
        strain = np.random.default_rng(seed).normal(0, spread, (3, 3))
        return strained(unit.repeat(repeat), (strain + strain.T) / 2)

    shifts = changes(cell, partial(cell, repeat=(repeat[0], repeat[1] + 1, repeat[2] + 1)))
    shifts["polymorph"] = lambda seed: other.copy()
    if len(set(unit.numbers)) > 1:
        shifts["swap"] = lambda seed: swapped(cell(seed))
    seeds = range(500, 505)
    shifted = {
        name: labelled(rattled(build, size, seeds), sevennet) for name, build in shifts.items()
    }
    shifted["twice the moves"] = labelled(rattled(cell, 2 * size, seeds), sevennet)
    melting = (
        2500 * (0.25 / size) ** 0.5 * (0.4 if len(set(unit.numbers)) == 1 and size > 0.15 else 1)
    )
    shifted["very hot"] = sampled(cell(500), sevennet, melting, 5, 0)
    shifted |= at_rest(unit.repeat(repeat), sevennet)
    training, held_out = (
        labelled(rattled(cell, size, range(k, k + 60)), sevennet) for k in (0, 100)
    )
    return Case(training, held_out, shifted)


def broad(symbols: tuple[str, ...], a: float, repeat: tuple, size: float, spread: float) -> Case:
    """A small fcc cell with a few atoms of other metals, under wide strains and moves (EMT)."""
    host = cubic(symbols[0], "fcc", a)

    def cell(seed: int, repeat: tuple = repeat) -> Atoms:
        rng = np.random.default_rng(seed)
        atoms = host.repeat(repeat)
        for guest in symbols[1:]:
            atoms.symbols[rng.permutation(len(atoms))[: rng.integers(len(atoms) // 3)]] = guest
        return strained(atoms, rng.normal(0, spread, (3, 3)))

    seeds = range(500, 510)
    shifts = changes(cell, partial(cell, repeat=(3, 3, 2)))
    shifted = {name: labelled(rattled(build, size, seeds), EMT) for name, build in shifts.items()}
    shifted["twice the moves"] = labelled(rattled(cell, 2 * size, seeds), EMT)
    shifted |= at_rest(host.repeat(2), EMT)
    training, held_out = (labelled(rattled(cell, size, range(k, k + 150)), EMT) for k in (0, 200))
    return Case(training, held_out, shifted)


def cubic(formula: str, structure: str, a: float, repeat: tuple | int = 1) -> Atoms:
    return bulk(formula, structure, a, cubic=True).repeat(repeat)


def compound(
    formula: str, first: tuple[str, float], second: tuple[str, float], *rest: float
) -> Case:
    """16 atoms of the first structure; the second is its polymorph."""
    return crystal(cubic(formula, *first), (2, 1, 1), *rest, cubic(formula, *second, (2, 1, 1)))


def bcc(symbol: str, a: float, *rest: float) -> Case:
    return crystal(
        cubic(symbol, "bcc", a), (3, 2, 2), *rest, cubic(symbol, "fcc", 1.26 * a, (2, 2, 1))
    )


METALS = {
    "Cu": partial(metal, "Cu", 3.61, 600, 2500, 0.0),
    "Al": partial(metal, "Al", 4.02, 400, 2000, 0.015),
    "Pt": partial(metal, "Pt", 3.93, 900, 3500, 0.005),
    "Ni": partial(broad, ("Ni",), 3.5, (2, 2, 1), 0.16, 0.025),
    "Au": partial(broad, ("Au",), 4.07, (2, 1, 1), 0.15, 0.02),
    "Na": partial(bcc, "Na", 4.2, 0.25, 0.01),
    "Nb": partial(bcc, "Nb", 3.32, 0.12, 0.0),
}
ALLOYS = {
    "CuAu": partial(alloy, ("Cu", "Au"), 3.86, 0.47, (0.5, 0.5)),
    "NiPt": partial(alloy, ("Ni", "Pt"), 3.73, 0.43, (0.3, 0.6)),
    "AgPd": partial(alloy, ("Ag", "Pd"), 3.98, -0.19, (0.2, 0.5)),
    "PdCu": partial(broad, ("Pd", "Cu"), 3.85, (2, 1, 1), 0.14, 0.02),
    "PtNiAu": partial(broad, ("Pt", "Ni", "Au"), 3.92, (2, 2, 1), 0.12, 0.015),
    "CuNi": partial(alloy, ("Cu", "Ni"), 3.55, -0.1, (0.45, 0.55)),
}
COVALENT = {
    "C": partial(compound, "C", ("diamond", 3.57), ("bcc", 2.37), 0.07, 0.01),
    "SiC": partial(compound, "SiC", ("zincblende", 4.38), ("rocksalt", 4.06), 0.08, 0.0),
    "GaAs": partial(compound, "GaAs", ("zincblende", 5.75), ("rocksalt", 5.35), 0.13, 0.015),
}
IONIC = {
    "NaCl": partial(compound, "NaCl", ("rocksalt", 5.69), ("zincblende", 6.3), 0.2, 0.01),
    "MgO": partial(compound, "MgO", ("rocksalt", 4.25), ("zincblende", 4.6), 0.1, 0.0),
    "LiF": partial(compound, "LiF", ("rocksalt", 4.07), ("zincblende", 4.4), 0.13, 0.015),
}
UNSEEN = {
    "Ag": partial(metal, "Ag", 4.1, 500, 2200, 0.01),
    "AlNi": partial(alloy, ("Al", "Ni"), 3.8, -0.5, (0.3, 0.55)),
    "Ge": partial(compound, "Ge", ("diamond", 5.76), ("fcc", 4.3), 0.13, 0.005),
    "CaO": partial(compound, "CaO", ("rocksalt", 4.84), ("zincblende", 5.25), 0.11, 0.01),
}
