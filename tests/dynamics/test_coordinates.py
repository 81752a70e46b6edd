"""Reaction coordinates, against ASE's values and against finite differences."""

import numpy as np
import pytest
from ase import Atoms
from helpers import SEED

from ase_uq import InputError
from ase_uq.dynamics.coordinates import FULL_GRADIENT_INTERVAL, Transfer, as_coordinate


def transfer(atoms):
    return atoms.get_distance(0, 3, mic=True) - atoms.get_distance(3, 1, mic=True)


KINDS = {
    "distance": (lambda atoms: (4, 1), lambda atoms: atoms.get_distance(4, 1, mic=True)),
    "angle": (lambda atoms: (2, 0, 3), lambda atoms: atoms.get_angle(2, 0, 3, mic=True)),
    "dihedral": (lambda atoms: (1, 4, 0, 2), lambda atoms: atoms.get_dihedral(1, 4, 0, 2, True)),
    "transfer": (lambda atoms: Transfer(atoms, (0, 3, 1)), transfer),
    "function": (lambda atoms: transfer, transfer),
}


@pytest.mark.parametrize("pbc", [False, True, (True, False, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_hold_across_the_boundary_of_a_skewed_cell(kind, pbc):
    given, expected = KINDS[kind]
    rng = np.random.default_rng(SEED)
    cell = [(11, 0, 0), (25, 12, 0), (3, -4, 13)]
    frames = [Atoms("C5", rng.uniform(-1.4, 1.4, (5, 3)), cell=cell, pbc=pbc) for _ in range(3)]
    for atoms in frames:
        atoms.wrap()
    coordinate = as_coordinate(frames[0], given(frames[0]))
    values, gradients = coordinate.measure(frames)
    assert values == pytest.approx([expected(atoms) for atoms in frames])
    for atoms, gradient in zip(frames, gradients, strict=True):
        direction = rng.normal(size=(5, 3))
        ahead, behind = (atoms.copy() for _ in range(2))
        ahead.positions += 1e-6 * direction
        behind.positions -= 1e-6 * direction
        slope = coordinate.gap(expected(ahead), expected(behind)) / 2e-6
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-3, abs=1e-3)


def test_an_atom_that_comes_to_matter_for_a_function_is_noticed():
    atoms = Atoms("H3", [(0, 0, 0), (1, 0, 0), (0, 2, 0)])
    coordinate = as_coordinate(atoms, lambda atoms: atoms.get_distances(0, [1, 2]).min())
    assert not coordinate.measure([atoms])[1][0, 2].any()
    atoms.positions[2, 1] = 0.5
    gradients = [coordinate.measure([atoms])[1] for _ in range(FULL_GRADIENT_INTERVAL + 1)]
    assert gradients[-1][0, 2] == pytest.approx([0, 1, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ((0,), "2, 3 or 4"),
        ((0, 0), "twice"),
        ((1, 3), "count from 0 to 2"),
        ((0.5, 1), "atom indices"),
        ("0 1", "atom indices"),
        (lambda atoms: atoms.positions[0], "one finite number"),
    ],
)
def test_what_is_no_coordinate_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        as_coordinate(Atoms("H3", np.eye(3)), given)
