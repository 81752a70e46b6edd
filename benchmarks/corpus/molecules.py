"""The molecules and molecular clusters of the corpus, labelled by GFN2-xTB.

Each system is a function that makes its `Case`: frames of MD to train and calibrate on, and sets of
structures that are unlike those. Lengths are in Å. Training runs have seeds from 0, shifted runs
from 50, and held-out runs from 100, so that the three are independent.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np
from ase import Atoms
from ase.build import molecule
from ase.data import covalent_radii
from ase.optimize import BFGS
from scipy.sparse.csgraph import connected_components
from systems import xtb

from corpus.sampling import Case, labelled, rattled, runs, shuffled

BOND_FACTOR = 1.25
"""Two atoms are bonded if they are closer than this times the sum of their covalent radii."""


def relaxed(atoms: Atoms) -> Atoms:
    """Relax the atoms with xTB, and return a copy without the calculator."""
    atoms.calc = xtb()
    BFGS(atoms, logfile=None).run(fmax=0.05, steps=300)
    return atoms.copy()


def bonds_of(atoms: Atoms) -> np.ndarray:
    """Return the boolean matrix (N, N) of the bonds."""
    radii = covalent_radii[atoms.numbers]
    close = atoms.get_all_distances() < BOND_FACTOR * (radii[:, None] + radii)
    return close & ~np.eye(len(atoms), dtype=bool)


def side_of(atoms: Atoms, bond: tuple[int, int]) -> np.ndarray:
    """Return a mask (N,) of the atoms that stay with the second atom of a bond when it is cut."""
    bonds = bonds_of(atoms)
    bonds[bond] = False
    bonds[bond[::-1]] = False
    _, groups = connected_components(bonds)
    return groups == groups[bond[1]]


def pulled(atoms: Atoms, bond: tuple[int, int], extensions: np.ndarray) -> list[Atoms]:
    """Return one copy for each extension, with the bond made so much longer."""
    frames = [atoms.copy() for _ in extensions]
    for frame, distance in zip(frames, extensions, strict=True):
        frame.set_distance(*bond, distance, fix=0, add=True, mask=side_of(atoms, bond).tolist())
    return frames


def turned(
    atoms: Atoms, bond: tuple[int, int], angles: Iterable[float] = range(15, 190, 15)
) -> list[Atoms]:
    """Return a torsion scan about a bond, by default in steps of 15° up to 180°."""
    frames = []
    side = side_of(atoms, bond)
    origin, tip = atoms.positions[list(bond)]
    for angle in angles:
        frame = atoms.copy()
        part = atoms[side]
        part.rotate(angle, tip - origin, center=tip)
        frame.positions[side] = part.positions
        frames.append(frame)
    return frames


def one_molecule(name: str, kelvin: float, axis: tuple[int, int]) -> Case:
    """Return the case of a molecule that is trained at ``kelvin``, named as in ASE's `molecule`.

    ``axis`` is the bond that the shifted sets twist, stretch and squeeze.
    """
    start = relaxed(molecule(name))
    hydrogen = int(np.flatnonzero(start.numbers == 1)[0])
    bond_to_hydrogen = int(bonds_of(start)[hydrogen].argmax()), hydrogen

    def copy(seed: int) -> Atoms:
        return start.copy()

    scans = {
        "torsion": turned(start, axis),
        "bond stretched": pulled(start, axis, np.linspace(0.15, 0.5, 8)),
        "bond pulled apart": pulled(start, axis, np.linspace(0.6, 1.6, 8)),
        "bond squeezed": pulled(start, axis, np.linspace(-0.15, -0.35, 6)),
        "hydrogen pulled off": pulled(start, bond_to_hydrogen, np.linspace(0.2, 1.2, 8)),
        "random moves": rattled(copy, 0.12, range(12)),
    }
    shifted = {label: labelled(frames, xtb) for label, frames in scans.items()}
    shifted["twice as hot"] = runs(copy, xtb, 2 * kelvin, seeds=range(50, 51), each=16)
    shifted["four times as hot"] = runs(copy, xtb, 4 * kelvin, seeds=range(50, 51), each=16)
    training = runs(copy, xtb, kelvin, seeds=range(4), each=25)
    held_out = runs(copy, xtb, kelvin, seeds=range(100, 104), each=25)
    return Case(shuffled(training), shuffled(held_out), shifted, xtb, kelvin)


def ring(name: str, count: int) -> Atoms:
    """Return a relaxed ring of ``count`` molecules."""
    atoms = Atoms()
    for index in range(count):
        member = molecule(name)
        member.rotate(50, (1, 1, 0.3))
        radius = (0.9 + len(member) / 6) / np.sin(np.pi / max(count, 2))
        member.translate([radius, 0, 0])
        angle = 360 * index / count
        if count == 2:  # so that a dimer does not start exactly symmetric
            angle += 15 * index
        member.rotate(angle, "z")
        atoms += member
    atoms.rattle(0.05, seed=1)
    return relaxed(atoms)


def spread_out(atoms: Atoms, size: int, distance: float) -> Atoms:
    """Return a copy with each molecule of ``size`` atoms moved so far away from the centre."""
    copy = atoms.copy()
    molecules = atoms.positions.reshape(-1, size, 3)
    outward = molecules.mean(axis=1, keepdims=True) - atoms.positions.mean(axis=0)
    outward /= np.linalg.norm(outward, axis=2, keepdims=True)
    copy.positions = (molecules + distance * outward).reshape(-1, 3)
    return copy


def clusters(name: str, kelvin: float, sizes: tuple[int, ...]) -> Case:
    """Return the case of bound clusters that are trained at ``kelvin``.

    ``sizes`` are the numbers of molecules in the training clusters. The other numbers from 1 to 5
    are among the shifted sets.
    """
    starts = {count: ring(name, count) for count in (1, 2, 3, 4, 5)}

    def frames(count: int, kelvin: float, seeds: range, each: int) -> list[Atoms]:
        return runs(lambda seed: starts[count].copy(), xtb, kelvin, seeds, each)

    def of_trained_sizes(seeds: range) -> list[Atoms]:
        each = 48 // len(sizes)
        return shuffled([atoms for count in sizes for atoms in frames(count, kelvin, seeds, each)])

    training = of_trained_sizes(range(2))
    held_out = of_trained_sizes(range(100, 102))
    shifted = {
        f"{count} molecules": frames(count, kelvin, range(50, 51), each=10)
        for count in starts
        if count not in sizes
    }
    shifted["twice as hot"] = frames(sizes[-1], 2 * kelvin, range(50, 51), each=16)
    molecule_size = len(starts[1])
    outward_moves = {"pressed": (-0.1, -0.3), "loosened": (0.2, 0.9), "pulled apart": (1, 5)}
    for label, (first, last) in outward_moves.items():
        moves = zip(held_out[-10:], np.linspace(first, last, 10), strict=True)
        moved = [spread_out(atoms, molecule_size, distance) for atoms, distance in moves]
        shifted[label] = labelled(moved, xtb)
    return Case(training, held_out, shifted, xtb, kelvin)


MOLECULES = {
    "ethanol": partial(one_molecule, "CH3CH2OH", kelvin=400, axis=(0, 1)),
    "acetamide": partial(one_molecule, "CH3CONH2", kelvin=300, axis=(1, 2)),
    "methanethiol": partial(one_molecule, "CH3SH", kelvin=500, axis=(0, 1)),
    "acrylonitrile": partial(one_molecule, "H2CCHCN", kelvin=300, axis=(0, 1)),
}
CLUSTERS = {
    "water": partial(clusters, "H2O", kelvin=200, sizes=(2, 4)),
    "methanol": partial(clusters, "CH3OH", kelvin=150, sizes=(3,)),
    "ammonia": partial(clusters, "NH3", kelvin=120, sizes=(3, 4)),
    "hydrogen fluoride": partial(clusters, "HF", kelvin=250, sizes=(2, 3)),
}
UNSEEN = {
    "chloroethane": partial(one_molecule, "CH3CH2Cl", kelvin=400, axis=(0, 1)),
    "formic acid": partial(clusters, "HCOOH", kelvin=250, sizes=(2,)),
}
"""The systems that take no part in fitting the rule, and serve only to judge it."""
