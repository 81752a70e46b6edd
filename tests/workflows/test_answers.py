"""`learn_property` and the table of properties, against the same functions on the reference."""

import json
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from helpers import labelled
from oracles import Logged, calls
from scipy.optimize import brentq

from ase_uq import ActiveLearner, CalculatorPotential, InputError, UncertainCalculator
from ase_uq.cli import main
from ase_uq.observables.crystal import Crystal, total


def wrong():
    extra = LennardJones(sigma=2.3, epsilon=0.02, rc=4.5, smooth=True)
    mixed = LinearCombinationCalculator([EMT(), extra], [0.75, 1.0])
    return UncertainCalculator(CalculatorPotential(mixed))


def vacancy(calculator):
    crystal = bulk("Cu", a=3.59, cubic=True)
    atoms = crystal.repeat(2)[1:]
    atoms.calc = calculator
    BFGS(atoms, logfile=None).run(0.005)
    return atoms.get_potential_energy() - 31 / 4 * calculator.get_potential_energy(crystal)


def lattice_and_stiffness(calculator):
    a = brentq(lambda a: calculator.get_stress(bulk("Cu", a=a))[0], 3.4, 3.8, xtol=1e-6)
    low, high = (calculator.get_stress(bulk("Cu", a=a * own))[0] for own in (0.995, 1.005))
    return a, (high - low) / 0.03 / units.GPa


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


@pytest.fixture(scope="module")
def copper_by_emt():
    """From ASE's own builders."""
    a, modulus = lattice_and_stiffness(EMT())
    slab, one = fcc111("Cu", (1, 1, 7), a=a, vacuum=6), EMT().get_potential_energy(bulk("Cu", a=a))
    slab.calc = EMT()
    BFGS(slab, logfile=None).run(0.005)
    surface = (slab.get_potential_energy() - 7 * one) / (2 * slab.cell.area(2)) * 16.02177
    return {"a": a, "modulus": modulus, "surface (111)": surface, "vacancy": vacancy(EMT())}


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


@pytest.mark.slow
def test_the_command_with_and_without_an_oracle(
    model_path, copper_by_emt, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    bulk("Cu", a=3.7).write("Cu.cif")

    def table(options=""):
        assert main(f"properties {model_path} Cu.cif --json {options}".split()) == 0
        printed = capsys.readouterr()
        assert ("round 1: " in printed.err and "vacancy: " in printed.err) == bool(options)
        return json.loads(printed.out)["properties"]

    own, learned = table(), table("--oracle emt --max-atoms 40")
    assert list(own) == list(learned)
    assert abs(own["a"]["value"] - copper_by_emt["a"]) < 3 * own["a"]["uncertainty"]
    assert all(row["converged"] for row in learned.values())
    for name, tolerance in (("a", 0.002), ("vacancy", 0.02), ("surface (111)", 0.02)):
        assert learned[name]["value"] == pytest.approx(copper_by_emt[name], abs=tolerance)
    assert sum(row["labels"] for row in learned.values()) == len(list(Path().glob("*/jobs/*")))
