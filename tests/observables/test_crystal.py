"""A crystal's lattice, elastic constants and surfaces."""

import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator

from ase_uq.observables.crystal import Crystal, total


@pytest.mark.parametrize(
    ("atoms", "lattice", "elastic"),
    [
        (bulk("Cu").repeat((2, 1, 1)), "a", "C11 C12 C44"),
        (bulk("Ni", "hcp", a=2.5), "a c", "C11 C12 C13 C33 C44"),
        (
            Atoms("CuAu", [(0, 0, 0), (1.4, 1.4, 1.8)], cell=[2.8, 2.8, 3.6], pbc=True),
            "a c",
            "C11 C12 C13 C33 C44 C66",
        ),
    ],
)
def test_symmetry_names_the_constants(atoms, lattice, elastic):
    crystal = Crystal.of(atoms)
    assert (crystal.lattice_names, crystal.elastic_names) == (lattice.split(), elastic.split())


def test_the_functions_give_the_known_values(copper_by_emt):
    crystal = Crystal.of(bulk("Cu", a=3.7))
    crystal = crystal.at(crystal.relaxed(EMT()))
    c11, c12, c44 = crystal.elastic(EMT())
    assert (c11 + 2 * c12) / 3 == pytest.approx(copper_by_emt["modulus"], rel=0.005)
    assert c44 == pytest.approx(90, abs=2)  # in ASE's tutorial on EMT
    surface = total(crystal.surface(EMT(), (1, 1, 1)), EMT())
    assert surface == pytest.approx(copper_by_emt["surface (111)"], abs=0.002)


def test_the_lattice_follows_a_change_of_the_model_however_small():
    def nudged(weight):
        extra = LennardJones(sigma=2.5, epsilon=0.01, rc=4.0, smooth=True)
        return LinearCombinationCalculator([EMT(), extra], [1.0, weight])

    crystal = Crystal.of(bulk("Cu", a=3.7))
    for _ in range(3):
        crystal = crystal.at(crystal.relaxed(EMT()))
    small, large = (crystal.lattice(nudged(w))[0] - crystal.atoms.cell[0, 0] for w in (2e-4, 0.02))
    assert 100 * small == pytest.approx(large, rel=0.2)
