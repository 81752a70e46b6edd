"""The metals, alloys, and covalent and ionic solids of the corpus, labelled by EMT or SevenNet.

Each system is a function that makes its `Case`: frames to train and calibrate on, and "shifted"
sets of structures that are unlike those, such as defects, surfaces and melts. The three use
separate ranges of seeds, so that they are independent. Lengths are in Å and temperatures in K, and
``a`` is a cubic lattice constant.
"""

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
"""A function from a seed to a structure."""
SHEAR = np.array([[0.04, 0.05, 0], [0.05, -0.04, 0], [0, 0, 0]])
"""The strain of the shifted set "shear"."""


def with_vacancy(atoms: Atoms) -> Atoms:
    """Take out one atom of each element, so that a compound keeps its composition."""
    firsts = np.unique(atoms.numbers, return_index=True)[1]
    return atoms[~np.isin(np.arange(len(atoms)), firsts)]


def with_interstitial(atoms: Atoms) -> Atoms:
    """Put one more atom of each element into the widest hole."""
    atoms = atoms.copy()
    points = np.random.default_rng(0).random((2000, 3)) @ atoms.cell
    for number in np.unique(atoms.numbers):
        _, distances = get_distances(points, atoms.positions, atoms.cell, pbc=True)
        room = distances.min(axis=1)
        atoms += Atoms([number], [points[room.argmax()]])
    return atoms


def as_slab(atoms: Atoms) -> Atoms:
    """Return a copy that is cut open along its longest axis, with 6 Å of vacuum on each side."""
    slab = atoms.copy()
    slab.center(vacuum=6, axis=int(atoms.cell.lengths().argmax()))
    return slab


def swapped(atoms: Atoms) -> Atoms:
    """Exchange the first atom with one of another element."""
    copy = atoms.copy()
    other = int(np.flatnonzero(atoms.numbers != atoms.numbers[0])[-1])
    copy.numbers[[0, other]] = atoms.numbers[[other, 0]]
    return copy


def common_shifts(cell: Builder, larger: Builder) -> dict[str, Builder]:
    """Return the shifted structures that suit every crystal, given its usual and a larger cell."""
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


def by_dynamics(
    cell: Builder, kelvin: float, melt_kelvin: float, shifts: dict[str, Builder]
) -> Case:
    """Return a case whose frames come from MD with EMT. Each run starts from ``cell(seed)``."""
    shifted = {
        name: runs(build, EMT, kelvin, range(50, 52), each=5) for name, build in shifts.items()
    }
    shifted["twice as hot"] = runs(cell, EMT, 2 * kelvin, range(50, 52), each=5)
    shifted["melt"] = runs(cell, EMT, melt_kelvin, range(50, 51), each=30)[
        20:
    ]  # the first may not have melted
    shifted |= at_rest(cell(50), EMT)
    training = runs(cell, EMT, kelvin, range(20), each=6)
    held_out = runs(cell, EMT, kelvin, range(100, 120), each=6)
    return Case(shuffled(training), shuffled(held_out), shifted, EMT, kelvin)


def metal(symbol: str, a: float, kelvin: float, melt_kelvin: float, strain_spread: float) -> Case:
    """Return the case of 32 atoms of an fcc metal, strained within ±``strain_spread``."""

    def cell(seed: int, size: int = 2) -> Atoms:
        strain = np.random.default_rng(seed).uniform(-strain_spread, strain_spread)
        return strained(bulk(symbol, "fcc", a, cubic=True).repeat(size), strain)

    shifts = common_shifts(cell, partial(cell, size=3))
    shifts["cluster"] = lambda seed: Atoms(Octahedron(symbol, 4, cutoff=1, latticeconstant=a))
    shifts["hcp"] = lambda seed: bulk(symbol, "hcp", a / 2**0.5, covera=1.633).repeat((3, 3, 2))
    return by_dynamics(cell, kelvin, melt_kelvin, shifts)


def alloy(pair: tuple[str, str], a: float, slope: float, shares: tuple[float, float]) -> Case:
    """Return the case of 32 atoms of a random fcc alloy.

    In training, the share of the second metal lies between the two ``shares``. The lattice constant
    is ``a`` at equal parts, and changes by ``slope`` from the pure first metal to the pure second.
    """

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

    shifts = common_shifts(cell, partial(cell, size=3))
    shifts |= {"ordered": partial(ordered, period=1), "segregated": partial(ordered, period=2)}
    shifts |= {f"{share:.0%} {pair[1]}": partial(cell, share=share) for share in (0, 0.8)}
    return by_dynamics(cell, kelvin=600, melt_kelvin=3500, shifts=shifts)


def crystal(
    unit: Atoms, repeat: tuple, rattle: float, strain_spread: float, polymorph: Atoms
) -> Case:
    """Return the case of a repeated unit cell that is rattled and strained, labelled by SevenNet.

    Atoms move by up to ``rattle``, and each component of the strain is drawn with the standard
    deviation ``strain_spread``. The ``polymorph`` is one of the shifted sets.
    """

    def cell(seed: int, repeat: tuple = repeat) -> Atoms:
        strain = np.random.default_rng(seed).normal(0, strain_spread, (3, 3))
        return strained(unit.repeat(repeat), (strain + strain.T) / 2)

    shifts = common_shifts(cell, partial(cell, repeat=(repeat[0], repeat[1] + 1, repeat[2] + 1)))
    shifts["polymorph"] = lambda seed: polymorph.copy()
    is_compound = len(set(unit.numbers)) > 1
    if is_compound:
        shifts["swap"] = lambda seed: swapped(cell(seed))
    seeds = range(500, 505)
    shifted = {
        name: labelled(rattled(build, rattle, seeds), sevennet) for name, build in shifts.items()
    }
    shifted["twice the moves"] = labelled(rattled(cell, 2 * rattle, seeds), sevennet)
    # Stiff crystals are given small rattles, so the rattle is a rough guide to what is very hot.
    hot_kelvin = 2500 * (0.25 / rattle) ** 0.5
    if not is_compound and rattle > 0.15:  # a soft metal, such as sodium
        hot_kelvin *= 0.4
    shifted["very hot"] = sampled(cell(500), sevennet, hot_kelvin, count=5, seed=0)
    shifted |= at_rest(unit.repeat(repeat), sevennet)
    training = labelled(rattled(cell, rattle, range(60)), sevennet)
    held_out = labelled(rattled(cell, rattle, range(100, 160)), sevennet)
    return Case(training, held_out, shifted)


def widely_strained(
    symbols: tuple[str, ...], a: float, repeat: tuple, rattle: float, strain_spread: float
) -> Case:
    """Return the case of a small fcc cell under wide strains and rattles, labelled by EMT.

    The first symbol is the host, and each other one takes up to a third of the sites. ``rattle``
    and ``strain_spread`` are as in `crystal`.
    """
    host = cubic(symbols[0], "fcc", a)

    def cell(seed: int, repeat: tuple = repeat) -> Atoms:
        rng = np.random.default_rng(seed)
        atoms = host.repeat(repeat)
        for guest in symbols[1:]:
            sites = rng.permutation(len(atoms))
            count = rng.integers(len(atoms) // 3)
            atoms.symbols[sites[:count]] = guest
        return strained(atoms, rng.normal(0, strain_spread, (3, 3)))

    seeds = range(500, 510)
    shifts = common_shifts(cell, partial(cell, repeat=(3, 3, 2)))
    shifted = {name: labelled(rattled(build, rattle, seeds), EMT) for name, build in shifts.items()}
    shifted["twice the moves"] = labelled(rattled(cell, 2 * rattle, seeds), EMT)
    shifted |= at_rest(host.repeat(2), EMT)
    training = labelled(rattled(cell, rattle, range(150)), EMT)
    held_out = labelled(rattled(cell, rattle, range(200, 350)), EMT)
    return Case(training, held_out, shifted)


def cubic(formula: str, structure: str, a: float, repeat: tuple | int = 1) -> Atoms:
    """Return the conventional cubic cell of a crystal, repeated."""
    return bulk(formula, structure, a, cubic=True).repeat(repeat)


def compound(
    formula: str,
    stable: tuple[str, float],
    polymorph: tuple[str, float],
    rattle: float,
    strain_spread: float,
) -> Case:
    """Return the `crystal` case of 16 atoms. Each of the two phases is a structure's name and a."""
    repeat = (2, 1, 1)
    other_phase = cubic(formula, *polymorph, repeat)
    return crystal(cubic(formula, *stable), repeat, rattle, strain_spread, other_phase)


def bcc(symbol: str, a: float, rattle: float, strain_spread: float) -> Case:
    """Return the `crystal` case of 24 atoms of a bcc metal, with fcc as its polymorph."""
    fcc = cubic(symbol, "fcc", 1.26 * a, (2, 2, 1))  # ∛2 keeps the volume per atom
    return crystal(cubic(symbol, "bcc", a), (3, 2, 2), rattle, strain_spread, fcc)


METALS = {
    "Cu": partial(metal, "Cu", a=3.61, kelvin=600, melt_kelvin=2500, strain_spread=0.0),
    "Al": partial(metal, "Al", a=4.02, kelvin=400, melt_kelvin=2000, strain_spread=0.015),
    "Pt": partial(metal, "Pt", a=3.93, kelvin=900, melt_kelvin=3500, strain_spread=0.005),
    "Ni": partial(widely_strained, ("Ni",), 3.5, (2, 2, 1), rattle=0.16, strain_spread=0.025),
    "Au": partial(widely_strained, ("Au",), 4.07, (2, 1, 1), rattle=0.15, strain_spread=0.02),
    "Na": partial(bcc, "Na", 4.2, rattle=0.25, strain_spread=0.01),
    "Nb": partial(bcc, "Nb", 3.32, rattle=0.12, strain_spread=0.0),
}
ALLOYS = {
    "CuAu": partial(alloy, ("Cu", "Au"), a=3.86, slope=0.47, shares=(0.5, 0.5)),
    "NiPt": partial(alloy, ("Ni", "Pt"), a=3.73, slope=0.43, shares=(0.3, 0.6)),
    "AgPd": partial(alloy, ("Ag", "Pd"), a=3.98, slope=-0.19, shares=(0.2, 0.5)),
    "PdCu": partial(
        widely_strained, ("Pd", "Cu"), 3.85, (2, 1, 1), rattle=0.14, strain_spread=0.02
    ),
    "PtNiAu": partial(
        widely_strained, ("Pt", "Ni", "Au"), 3.92, (2, 2, 1), rattle=0.12, strain_spread=0.015
    ),
    "CuNi": partial(alloy, ("Cu", "Ni"), a=3.55, slope=-0.1, shares=(0.45, 0.55)),
}
COVALENT = {
    "C": partial(compound, "C", ("diamond", 3.57), ("bcc", 2.37), rattle=0.07, strain_spread=0.01),
    "SiC": partial(
        compound, "SiC", ("zincblende", 4.38), ("rocksalt", 4.06), rattle=0.08, strain_spread=0.0
    ),
    "GaAs": partial(
        compound, "GaAs", ("zincblende", 5.75), ("rocksalt", 5.35), rattle=0.13, strain_spread=0.015
    ),
}
IONIC = {
    "NaCl": partial(
        compound, "NaCl", ("rocksalt", 5.69), ("zincblende", 6.3), rattle=0.2, strain_spread=0.01
    ),
    "MgO": partial(
        compound, "MgO", ("rocksalt", 4.25), ("zincblende", 4.6), rattle=0.1, strain_spread=0.0
    ),
    "LiF": partial(
        compound, "LiF", ("rocksalt", 4.07), ("zincblende", 4.4), rattle=0.13, strain_spread=0.015
    ),
}
UNSEEN = {
    "Ag": partial(metal, "Ag", a=4.1, kelvin=500, melt_kelvin=2200, strain_spread=0.01),
    "AlNi": partial(alloy, ("Al", "Ni"), a=3.8, slope=-0.5, shares=(0.3, 0.55)),
    "Ge": partial(
        compound, "Ge", ("diamond", 5.76), ("fcc", 4.3), rattle=0.13, strain_spread=0.005
    ),
    "CaO": partial(
        compound, "CaO", ("rocksalt", 4.84), ("zincblende", 5.25), rattle=0.11, strain_spread=0.01
    ),
}
"""The systems that take no part in fitting the rule, and serve only to judge it."""
