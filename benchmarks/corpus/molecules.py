"""Molecules and their clusters, labelled by GFN2-xTB."""

from __future__ import annotations

from functools import partial

import numpy as np
from ase import Atoms
from ase.build import molecule
from ase.data import covalent_radii
from ase.optimize import BFGS
from scipy.sparse.csgraph import connected_components
from systems import xtb

from corpus.sampling import Case, labelled, rattled, runs, shuffled


def relaxed(atoms: Atoms) -> Atoms:
    atoms.calc = xtb()
    BFGS(atoms, logfile=None).run(fmax=0.05, steps=300)
    return atoms.copy()


def bonds_of(atoms: Atoms) -> np.ndarray:
    """Return which atoms (N, N) are bonded."""
    radii = covalent_radii[atoms.numbers]
    return (atoms.get_all_distances() < 1.25 * (radii[:, None] + radii)) & ~np.eye(
        len(atoms), dtype=bool
    )


def side_of(atoms: Atoms, bond: tuple[int, int]) -> np.ndarray:
    """Return the atoms (N,) that go with the second of a bond when it is cut."""
    bonds = bonds_of(atoms)
    bonds[bond] = False
    bonds[bond[::-1]] = False
    groups = connected_components(bonds)[1]
    return groups == groups[bond[1]]


def pulled(atoms: Atoms, bond: tuple[int, int], extras: np.ndarray) -> list[Atoms]:
    frames = [atoms.copy() for _ in extras]
    for frame, extra in zip(frames, extras, strict=True):
        frame.set_distance(*bond, extra, fix=0, add=True, mask=side_of(atoms, bond).tolist())
    return frames


def turned(atoms: Atoms, bond: tuple[int, int]) -> list[Atoms]:
    frames = []
    side = side_of(atoms, bond)
    origin, tip = atoms.positions[list(bond)]
    for angle in range(15, 190, 15):
        frame = atoms.copy()
        part = atoms[side]
        part.rotate(angle, tip - origin, center=tip)
        frame.positions[side] = part.positions
        frames.append(frame)
    return frames


def one_molecule(name: str, kelvin: float, axis: tuple[int, int]) -> Case:
    """``axis`` is the bond that is turned about and pulled apart."""
    start = relaxed(molecule(name))
    hydrogen = int(np.flatnonzero(start.numbers == 1)[0])
    to_hydrogen = int(bonds_of(start)[hydrogen].argmax()), hydrogen

    def copy(seed: int) -> Atoms:
        return start.copy()

    scans = {
        "torsion": turned(start, axis),
        "bond stretched": pulled(start, axis, np.linspace(0.15, 0.5, 8)),
        "bond pulled apart": pulled(start, axis, np.linspace(0.6, 1.6, 8)),
        "bond squeezed": pulled(start, axis, np.linspace(-0.15, -0.35, 6)),
        "hydrogen pulled off": pulled(start, to_hydrogen, np.linspace(0.2, 1.2, 8)),
        "random moves": rattled(copy, 0.12, range(12)),
    }
    shifted = {label: labelled(frames, xtb) for label, frames in scans.items()}
    shifted["twice as hot"] = runs(copy, xtb, 2 * kelvin, range(50, 51), 16)
    shifted["four times as hot"] = runs(copy, xtb, 4 * kelvin, range(50, 51), 16)
    training, held_out = (runs(copy, xtb, kelvin, range(k, k + 4), 25) for k in (0, 100))
    return Case(shuffled(training), shuffled(held_out), shifted, xtb, kelvin)


def ring(name: str, count: int) -> Atoms:
    """Return a relaxed ring of molecules."""
    atoms = Atoms()
    for index in range(count):
        member = molecule(name)
        member.rotate(50, (1, 1, 0.3))
        member.translate([(0.9 + len(member) / 6) / np.sin(np.pi / max(count, 2)), 0, 0])
        member.rotate(360 * index / count + 15 * (count == 2) * index, "z")
        atoms += member
    atoms.rattle(0.05, seed=1)
    return relaxed(atoms)


def spread_out(atoms: Atoms, size: int, extra: float) -> Atoms:
    """Move each molecule of ``size`` atoms this many Å away from the centre."""
    copy = atoms.copy()
    molecules = atoms.positions.reshape(-1, size, 3)
    outward = molecules.mean(axis=1, keepdims=True) - atoms.positions.mean(axis=0)
    outward /= np.linalg.norm(outward, axis=2, keepdims=True)
    copy.positions = (molecules + extra * outward).reshape(-1, 3)
    return copy


def clusters(name: str, kelvin: float, sizes: tuple[int, ...]) -> Case:
    """Bound clusters of these sizes."""
    starts = {count: ring(name, count) for count in (1, 2, 3, 4, 5)}

    def frames(count: int, kelvin: float, first: int, number: int, each: int) -> list[Atoms]:
        return runs(
            lambda seed: starts[count].copy(), xtb, kelvin, range(first, first + number), each
        )

    training, held_out = (
        shuffled(
            [atoms for count in sizes for atoms in frames(count, kelvin, k, 2, 48 // len(sizes))]
        )
        for k in (0, 100)
    )
    shifted = {f"{n} molecules": frames(n, kelvin, 50, 1, 10) for n in starts if n not in sizes}
    shifted["twice as hot"] = frames(sizes[-1], 2 * kelvin, 50, 1, 16)
    for label, ends in {
        "pressed": (-0.1, -0.3),
        "loosened": (0.2, 0.9),
        "pulled apart": (1, 5),
    }.items():
        moved = map(spread_out, held_out[-10:], [len(starts[1])] * 10, np.linspace(*ends, 10))
        shifted[label] = labelled(moved, xtb)
    return Case(training, held_out, shifted, xtb, kelvin)


MOLECULES = {
    "ethanol": partial(one_molecule, "CH3CH2OH", 400, (0, 1)),
    "acetamide": partial(one_molecule, "CH3CONH2", 300, (1, 2)),
    "methanethiol": partial(one_molecule, "CH3SH", 500, (0, 1)),
    "acrylonitrile": partial(one_molecule, "H2CCHCN", 300, (0, 1)),
}
CLUSTERS = {
    "water": partial(clusters, "H2O", 200, (2, 4)),
    "methanol": partial(clusters, "CH3OH", 150, (3,)),
    "ammonia": partial(clusters, "NH3", 120, (3, 4)),
    "hydrogen fluoride": partial(clusters, "HF", 250, (2, 3)),
}
UNSEEN = {
    "chloroethane": partial(one_molecule, "CH3CH2Cl", 400, (0, 1)),
    "formic acid": partial(clusters, "HCOOH", 250, (2,)),
}
