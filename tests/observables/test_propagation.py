"""A difference or a function of a calculator claims no more than the model knows."""

import numpy as np
import pytest
from ase.build import bulk
from ase.optimize import BFGS
from samples import rattled

from ase_uq import InputError, energy_difference, members, propagate


def test_a_difference_between_unfamiliar_alloys_is_an_estimate_that_covers(calc):
    def with_silver(count):
        def build(rng):
            atoms = bulk("Cu", a=3.65, cubic=True).repeat((2, 1, 1))
            atoms.symbols[rng.permutation(8)[:count]] = "Ag"
            return atoms

        return rattled(build, 40, count, 0.1)

    held = []
    for final, initial in zip(with_silver(3), with_silver(1), strict=True):
        found = energy_difference(calc, final, initial)
        assert found.kind == "estimate"
        assert found.uncertainty < 2
        truth = final.get_potential_energy() - initial.get_potential_energy()
        held.append(abs(found.value - truth) <= found.uncertainty)
    assert np.mean(held) >= 0.65


def test_no_bar_is_zero(calc, copper):
    assert 0 < energy_difference(calc, copper, copper).uncertainty < 1e-9


def test_a_function_that_ignores_its_calculator_is_refused(calc, copper):
    with pytest.raises(InputError, match="never used the calculator"):
        propagate(calc, lambda calculator: copper.get_potential_energy())


def test_a_relaxation_that_the_members_cannot_move_is_unbounded(calc):
    vacancy = bulk("Cu", a=3.62, cubic=True).repeat(2)[1:]

    def distance(calculator, fmax):
        atoms = vacancy.copy()
        atoms.calc = calculator
        BFGS(atoms, logfile=None).run(fmax=fmax, steps=100)
        return atoms, atoms.get_distance(0, 1)

    vacancy = distance(calc, 1e-4)[0].copy()
    loose = propagate(calc, lambda own: distance(own, 0.5)[1], members=4)
    assert loose.uncertainty == np.inf
    assert "converge it more tightly" in loose.basis
    assert 1e-5 < propagate(calc, lambda own: distance(own, 1e-4)[1], members=4).uncertainty < 1


def test_too_many_members_are_refused_at_once(calc):
    with pytest.raises(InputError, match="at most 1,000"):
        members(calc, 10**8)
