"""Small cells, held against ASE's own neighbour lists and against EMT."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.neighborlist import neighbor_list
from ase.spacegroup import crystal
from helpers import SEED

from ase_uq import InputError
from ase_uq.structures.cutting.cutter import Cutter


def shaken(atoms, size=0.08):
    atoms.rattle(size, seed=SEED)
    return atoms


def packed(parts, length, closest):
    """A liquid: each part turned and put at random, no nearer to the others than ``closest``."""
    rng = np.random.default_rng(SEED)
    atoms = Atoms(cell=[length] * 3, pbc=True)
    for part in parts:
        while True:
            own = part.copy()
            own.rotate(rng.uniform(0, 360), rng.normal(size=3))
            own.translate(rng.uniform(0, length, 3))
            gaps = (atoms.positions[:, None] - own.positions + length / 2) % length - length / 2
            if np.linalg.norm(gaps, axis=2).min(initial=9) > closest:
                break
        atoms += own
    atoms.wrap()
    return atoms


def cells(atoms, most, count=4):
    cutter = Cutter(atoms, most)
    for atom in np.random.default_rng(SEED).permutation(len(atoms))[:count]:
        cell = cutter.around(atom).atoms
        assert len(cell) <= most
        assert cell.numbers[0] == atoms.numbers[atom]
        yield atom, cell


def shell(atoms, atom, reach):
    first, lengths = neighbor_list("id", atoms, reach)
    return np.sort(lengths[first == atom])


@pytest.mark.parametrize(
    "atoms",
    [
        bulk("Cu", cubic=True).repeat(5),
        bulk("Cu").repeat(8),
        bulk("Cu", cubic=True).repeat((2, 2, 16)),
        bulk("Ni", "hcp", a=2.5).repeat((8, 8, 5)),
        bulk("Si", cubic=True).repeat(4),
    ],
    ids=["cubic", "skewed", "thin", "hexagonal", "network"],
)
def test_a_crystal_has_no_seam(atoms):
    neighbors = len(shell(atoms, 0, 3.05))
    for atom, cell in cells(atoms := shaken(atoms.copy(), 0.06), 128):
        assert len(cell) >= 90
        assert cell.get_volume() / len(cell) == pytest.approx(atoms.get_volume() / len(atoms), 0.02)
        assert set(np.bincount(neighbor_list("i", cell, 3.05))) == {neighbors}
        assert shell(cell, 0, 3.3) == pytest.approx(shell(atoms, atom, 3.3))


def test_a_vacancy_and_the_force_beside_it_are_kept():
    atoms = shaken(bulk("Cu", cubic=True).repeat(5))
    del atoms[0]
    cell = Cutter(atoms, 128).around(0).atoms
    assert len(shell(cell, 0, 3.05)) == 11
    assert EMT().get_forces(cell)[0] == pytest.approx(EMT().get_forces(atoms)[0], abs=0.02)


def test_a_melt_keeps_its_core_its_density_and_its_contacts():
    atoms = packed([Atoms("Cu")] * 300 + [Atoms("Au")] * 100, 19.5, 2.15)
    for atom, cell in cells(atoms, 128):
        assert shell(cell, 0, 4.5) == pytest.approx(shell(atoms, atom, 4.5))
        assert len(cell) / cell.get_volume() == pytest.approx(400 / 19.5**3, rel=0.15)
        assert neighbor_list("d", cell, 3).min() > 1.9
        assert Cutter(atoms, 128).around(atom).core_atoms > 15


def test_molecules_stay_whole():
    atoms = packed([molecule("CH3OH")] * 20 + [molecule("H2O")] * 80, 16.5, 1.9)
    for _, cell in cells(atoms, 100):
        first, lengths = neighbor_list("id", cell, 1.7)
        bonds = np.bincount(first[lengths < 1.47], minlength=len(cell))
        assert (bonds == [{1: 1, 6: 4, 8: 2}[number] for number in cell.numbers]).all()
        assert len(cell) > 70


def perovskite():
    sites = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0)]
    return crystal("SrTiO", sites, spacegroup=221, cellpar=3.9).repeat(4)


def sulfate():
    ion = molecule("SiH4")
    ion.symbols = "SO4"
    return packed([ion] * 40 + [Atoms("Na")] * 80, 19.0, 2.1)


@pytest.mark.parametrize(
    ("build", "charges"),
    [
        (lambda: packed([Atoms("Mg")] * 100 + [Atoms("Cl")] * 200, 24, 2.6), {12: 2, 17: -1}),
        (lambda: shaken(perovskite()), {38: 2, 22: 4, 8: -2}),
        (lambda: shaken(bulk("CaF2", "fluorite", a=5.5).repeat(5))[3:], {20: 2, 9: -1}),
        (sulfate, {11: 1, 16: 6, 8: -2}),
    ],
)
def test_ions_add_up_to_no_charge(build, charges):
    for _, cell in cells(build(), 90):
        assert sum(charges[number] for number in cell.numbers) == 0
        assert len(cell) > 50


@pytest.mark.parametrize("periodic", [True, False])
def test_a_surface_has_its_vacuum(periodic):
    slab = fcc111("Pt", (8, 8, 8), vacuum=7, periodic=periodic)
    add_adsorbate(slab, molecule("CO"), 3.0, "ontop")
    slab.positions[:, 2] += 12 * periodic  # across the face of the cell
    slab.wrap()
    cell = Cutter(shaken(slab, 0.03), 100).around(len(slab) - 1).atoms
    assert (cell.pbc == slab.pbc).all()
    assert cell.get_chemical_formula().startswith("COPt")
    assert cell.cell[2, 2] - np.ptp(cell.positions[:, 2]) == pytest.approx(12)
    assert shell(cell, 0, 4.5) == pytest.approx(shell(slab, len(slab) - 1, 4.5))
    assert neighbor_list("d", cell[2:], 3).min() > 2.5


def test_a_particle_gives_a_cluster():
    for atom, cell in cells(particle := shaken(Icosahedron("Cu", 5)), 80):
        assert not cell.pbc.any()
        assert shell(cell, 0, 5.0) == pytest.approx(shell(particle, atom, 5.0))


def test_what_a_cut_would_spoil_is_refused():
    ion = bulk("Cu", cubic=True).repeat(4)
    ion.info["charge"] = 1
    with pytest.raises(InputError, match=r"holds the charge.*--max-atoms"):
        Cutter(ion, 100)
    with pytest.raises(InputError, match="would break its bonds"):
        Cutter(molecule("trans-butane"), 10)
