"""`learn_property`, against the same functions on the reference."""

from functools import partial

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator
from ase.md.verlet import VelocityVerlet
from copper_properties import lattice_and_stiffness, vacancy
from helpers import labelled
from oracles import Logged, calls

from ase_uq import ActiveLearner, CalculatorPotential, InputError, UncertainCalculator


def wrong():
    extra = LennardJones(sigma=2.3, epsilon=0.02, rc=4.5, smooth=True)
    mixed = LinearCombinationCalculator([EMT(), extra], [0.75, 1.0])
    return UncertainCalculator(CalculatorPotential(mixed))


def lower_of_two(calculator):
    """The model gives both the same energy, so only labels can tell."""
    pair = [Atoms("Cu2", [(0, 0, 0), (0, 0, d)]) for d in (2.0, 2.3, 2.6, 2.9)]
    return np.ptp([calculator.get_potential_energy(atoms) for atoms in pair])


@pytest.mark.parametrize(
    ("function", "tolerance"),
    [(vacancy, 0.01), (lattice_and_stiffness, (0.001, 1)), (lower_of_two, 0.01)],
)
@pytest.mark.parametrize("model", [wrong, lambda: None])
def test_the_result_is_the_references_and_resumes(function, tolerance, model, tmp_path):
    oracle = partial(Logged, tmp_path / "log")
    learner = partial(ActiveLearner, model(), oracle=oracle, directory=tmp_path / "run")
    found = learner().learn_property(function, tolerance=tolerance)
    assert found.converged
    assert (abs(found.value - np.array(function(EMT()))) < tolerance).all()
    assert found.labels == len(calls(tmp_path / "log")) <= 12
    again = learner().learn_property(function, tolerance=tolerance)
    assert (again.labels, str(again)) == (len(calls(tmp_path / "log")), str(found))


def test_a_spent_budget_is_no_convergence(tmp_path):
    learner = ActiveLearner(wrong(), oracle=EMT, directory=tmp_path)
    found = learner.learn_property(vacancy, tolerance=0.01, max_labels=1, unit="eV")
    assert (found.converged, found.uncertainty) == (False, np.inf)
    assert "eV, 1 labels; not converged: the label budget is spent" in str(found)


def by_md(calculator):
    atoms = bulk("Cu", cubic=True)
    atoms.calc = calculator
    VelocityVerlet(atoms, units.fs).run(3)
    return atoms.get_potential_energy()


@pytest.mark.parametrize(
    ("function", "tolerance", "cause"),
    [
        (by_md, 0.1, "thermal_average"),
        (lambda own: vacancy(own) + np.random.default_rng().normal(0, 1e6), 0.01, "call to call"),
        (lambda own: 1.0, 0.1, "never used"),
        (lambda own: str(vacancy(own)), 0.1, "real numbers"),
        (vacancy, 0, "above zero"),
        (vacancy, (0.1, 0.1), "one for each"),
    ],
)
def test_what_cannot_be_learned_costs_no_label(function, tolerance, cause, tmp_path):
    learner = ActiveLearner(wrong(), oracle=EMT, directory=tmp_path)
    with pytest.raises(InputError, match=cause):
        learner.learn_property(function, tolerance=tolerance)
    assert not (tmp_path / "jobs").exists()


def by_hand(folder):
    return [
        labelled(ase.io.read(path), EMT()) for path in sorted(folder.glob("rounds/*/proposed/*"))
    ]


def test_without_an_oracle_the_structures_are_written_out(tmp_path):
    learner = ActiveLearner(wrong(), directory=tmp_path)
    for _ in range(5):
        if (found := learner.learn_property(vacancy, tolerance=0.01)).converged:
            break
        assert "for a single point" in found.reason
        learner.add_labels(by_hand(tmp_path))
    assert found.value == pytest.approx(vacancy(EMT()), abs=0.01)
    assert found.labels == len(by_hand(tmp_path))
