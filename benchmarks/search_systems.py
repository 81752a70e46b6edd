"""The test cases of `searches.py`: structures to relax, and reaction paths for NEB.

Metals use EMT as their reference method, and molecules GFN2-xTB. Lengths are in Å. A seed rattles
the starting structures, so that each case can be repeated.
"""

from collections.abc import Callable
from functools import partial

import ase.io
import numpy as np
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc100, fcc111, fcc211, molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms
from ase.mep import NEB
from ase.optimize import BFGS
from common import DATA
from systems import trifluoropropanol

from ase_uq.reference.oracles import NamedOracle

xtb = NamedOracle("xtb")
Start = tuple[Atoms, Callable]
"""A starting structure, and the function that makes its reference calculator."""


def slab(
    build: Callable, metal: str, size: tuple, adsorbate: Atoms | str, height: float, site: str
) -> Atoms:
    """Return a metal slab with an adsorbate. All but its upper two layers are fixed."""
    atoms = build(metal, size, vacuum=7)
    add_adsorbate(atoms, adsorbate, height, site)
    atoms.constraints = [FixAtoms(mask=atoms.get_tags() > 2)]
    atoms.info = {}
    return atoms


def relaxations(seed: int) -> dict[str, Start]:
    """Return ten rattled structures to relax, by name."""
    rng = np.random.default_rng(seed)
    cluster = Icosahedron("Cu", 2, 3.85)
    cluster.symbols[rng.permutation(13)[:6]] = "Au"
    alloy = bulk("Ni", a=3.7, cubic=True).repeat(2)
    alloy.symbols[rng.permutation(32)[:14]] = "Pt"
    # Each case is a structure, its reference, and the standard deviation of its rattle.
    cases = {
        "O/Pt(111)": (slab(fcc111, "Pt", (3, 3, 3), "O", 1.8, "bridge"), EMT, 0.05),
        "CO/Cu(111)": (_carbon_monoxide_on_copper(), EMT, 0.05),
        "Cu7Au6": (Atoms(cluster), EMT, 0.15),
        "vacancy in NiPt": (alloy[1:], EMT, 0.1),
        "Pd in Ag(211)": (_palladium_in_stepped_silver(), EMT, 0.1),
        "ethanol": (molecule("CH3CH2OH"), xtb, 0.1),
        "acetamide": (molecule("CH3CONH2"), xtb, 0.1),
        "trifluoropropanol": (trifluoropropanol(), xtb, 0.1),
        "thiophene": (molecule("C4H4S"), xtb, 0.1),
        "acetate": (_acetate(), xtb, 0.1),
    }
    starts = {}
    for name, (atoms, reference, rattle) in cases.items():
        atoms.rattle(rattle, rng=rng)
        starts[name] = atoms, reference
    return starts


def _carbon_monoxide_on_copper() -> Atoms:
    atoms = slab(fcc111, "Cu", (3, 3, 3), molecule("CO")[::-1], 1.9, "ontop")
    atoms.positions[-1] = atoms.positions[-2] + (0, 0, 1.15)  # upright, with oxygen on top
    return atoms


def _palladium_in_stepped_silver() -> Atoms:
    atoms = fcc211("Ag", (3, 3, 3), vacuum=7)
    atoms.symbols[[0, 4]] = "Pd"
    atoms.constraints = [FixAtoms(range(18, 27))]
    return atoms


def _acetate() -> Atoms:
    atoms = molecule("CH3COOH")
    del atoms[3]  # the acidic hydrogen
    atoms.set_initial_charges(-np.eye(7)[2])  # one electron more, on the oxygen that held it
    return atoms


def malonaldehyde() -> tuple[Atoms, Atoms]:
    """Return the two ends of the proton transfer in malonaldehyde, which are mirror images."""
    plane = [(0, 1.1), (1.23, 0.39), (-1.17, 0.42), (1.3, -0.85), (-1.27, -0.9), (0, 2.18)]
    plane += [(2.17, 0.98), (-2.13, 0.93), (-0.32, -1.24)]
    first = Atoms("C3O2H4", np.pad(plane, ((0, 0), (0, 1))))
    last = first[[0, 2, 1, 4, 3, 5, 7, 6, 8]]
    last.positions[:, 0] *= -1
    return first, last


def substitution() -> tuple[Atoms, Atoms]:
    """Return the two ends of the SN2 reaction Cl⁻ + CH₃Cl."""
    hydrogens = [
        (1.03 * np.cos(angle), 1.03 * np.sin(angle), 0.33) for angle in np.radians([0, 120, 240])
    ]
    first = Atoms(
        "CH3Cl2", [(0, 0, 0), *hydrogens, (0, 0, -1.82), (0, 0, 3.1)], charges=[0] * 5 + [-1]
    )
    last = first.copy()
    last.positions = first.positions[[0, 1, 2, 3, 5, 4]] * (1, 1, -1) + (0, 0, 1.1)
    return first, last


def ammonia() -> tuple[Atoms, Atoms]:
    """Return the two ends of ammonia's umbrella inversion."""
    first = molecule("NH3")
    last = molecule("NH3")
    last.positions[:, 2] *= -1
    return first, last


def adatom() -> tuple[Atoms, Atoms]:
    """Return the two ends of a gold adatom's hop between hollow sites of Cu(100)."""
    first = slab(fcc100, "Cu", (3, 3, 3), "Au", 1.8, "hollow")
    last = first.copy()
    last.positions[-1] += first.cell[0] / 3
    return first, last


def vacancy() -> tuple[Atoms, Atoms]:
    """Return the two ends of a vacancy's hop in nickel with some platinum."""
    whole = bulk("Ni", a=3.55, cubic=True).repeat(2)
    whole.symbols[[2, 7, 13, 22]] = "Pt"
    first = whole[1:]
    last = whole[1:]
    last.positions[0] = whole.positions[0]
    return first, last


def cyanide() -> tuple[Atoms, Atoms]:
    """Return the two ends of the isomerisation of HCN to HNC."""
    first = Atoms("CNH", [(0, 0, 0), (1.15, 0, 0), (-1.06, 0.05, 0)])
    last = Atoms("CNH", [(0, 0, 0), (1.16, 0, 0), (2.15, 0.05, 0)])
    return first, last


def from_files(*names: str) -> tuple[Atoms, ...]:
    """Return the ends of a path that are stored among the public data."""
    return tuple(ase.io.read(DATA / "cases" / name) for name in names)


PATHS = {
    "malonaldehyde": (malonaldehyde, xtb),
    "Cl- + CH3Cl": (substitution, xtb),
    "ammonia": (ammonia, xtb),
    "Au on Cu(100)": (adatom, EMT),
    "vacancy in NiPt": (vacancy, EMT),
    "Au on Al(100)": (partial(from_files, "hop-first.extxyz", "hop-last.extxyz"), EMT),
    "its diagonal": (partial(from_files, "hop-first.extxyz", "hop-diagonal.extxyz"), EMT),
    "HCN to HNC": (cyanide, xtb),
    "Claisen, syn": (partial(from_files, "claisen-ether-syn.xyz", "claisen-aldehyde.xyz"), xtb),
    "Claisen": (partial(from_files, "claisen-ether.xyz", "claisen-aldehyde.xyz"), xtb),
}
"""For each reaction path, the function that makes its two ends, and its reference method."""


def first_band(name: str, seed: int) -> list[Atoms]:
    """Return the starting band of one of the `PATHS`: seven images with relaxed ends."""
    build, reference = PATHS[name]
    first, last = build()
    for atoms in (first, last):
        atoms.calc = reference()
        BFGS(atoms, logfile=None).run(fmax=0.01, steps=300)
    images = [first.copy() for _ in range(6)] + [last.copy()]
    method = "idpp" if "Claisen" in name else "linear"
    NEB(images, method="improvedtangent").interpolate(method, apply_constraint=False)
    if "HCN" in name:  # the hydrogen must pass around the C-N bond, and not through it
        for index, atoms in enumerate(images):
            atoms.positions[2, 1] += 1.2 * np.sin(np.pi * index / 6)
    rng = np.random.default_rng(seed)
    for atoms in images[1:-1]:
        atoms.rattle(0.02, rng=rng)
    return images
