"""A charge or spin that the data never had gets infinite bars."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from helpers import SEED, labelled

from ase_uq import CalculatorPotential, GMPPotential, Guard, UncertainCalculator, evaluate
from ase_uq.dynamics import langevin
from ase_uq.structures.electronic_state import distinct_states, foreign_state


@pytest.fixture(scope="module", params=["own", "wrapped"])
def water_model(request, water_frames, tmp_path_factory):
    training = water_frames[:30]
    given = {}
    if request.param == "own":
        potential = GMPPotential().fit(training, max_steps=30)
    else:
        potential = CalculatorPotential(EMT())
        given = {"calculator": EMT()}
    path = tmp_path_factory.mktemp("water") / "water.uq"
    UncertainCalculator(potential).calibrate(water_frames[30:55], training).save(path)
    return UncertainCalculator.load(path, **given)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (lambda a: a.info.update(charge=1), "total charge 1.0, against 0.0"),
        (lambda a: a.info.update(Total_Charge="-1"), "total charge -1.0"),
        (lambda a: a.set_initial_charges([-1, 0, 0]), "total charge -1.0"),
        (lambda a: a.info.update(multiplicity=3), "multiplicity 3.0, against 1.0"),
        (lambda a: a.info.update(total_spin=3), "spin 3.0"),
        (lambda a: a.info.update(spin=2), "spin 2.0"),
        (lambda a: a.set_initial_magnetic_moments([2, 0, 0]), "magnetic moment 2.0"),
        (lambda a: a.info.update(charge=0, spin=1, mult=1), None),
        (lambda a: a.info.update(total_spin=0), None),
        (lambda a: a.set_initial_charges([-0.8, 0.4, 0.4]), None),
    ],
)
def test_another_charge_or_spin_gets_infinite_bars_and_a_stop(
    water_model, water_frames, state, cause
):
    atoms = water_frames[56].copy()
    atoms.calc = water_model
    assert np.isfinite(water_model.get_property("uncertainty", atoms))
    state(atoms)
    neutral, own = water_model.predict([water_frames[57], atoms])
    assert np.isfinite(neutral.force_uncertainty).all()
    for found in (own, next(water_model.predict([atoms]))):
        assert set(np.isinf([found.uncertainty, *found.force_uncertainty])) == {bool(cause)}
    outcome = Guard(max_novelty=np.inf).run(langevin(atoms, 100), 1)
    assert outcome.stopped == bool(cause)
    assert (cause or "finished") in outcome.reason
    test = [labelled(atoms, EMT()), *water_frames[57:]]
    assert evaluate(water_model, test).infinite_bars == bool(cause)


def test_a_model_of_ions_takes_its_own_state_however_it_is_stated(water_frames):
    ions = [labelled(atoms, EMT()) for atoms in water_frames]
    for atoms in ions:
        atoms.info.update(charge=1, spin=2)
    calc = UncertainCalculator(GMPPotential().fit(ions[:30], max_steps=5))
    calc.calibrate(ions[30:55], ions[:30])
    for info, known in (
        ({"charge": 1}, True),
        ({"charge": 1, "mult": 2}, True),
        ({"charge": 1, "mult": 1}, False),
        ({"charge": 0}, False),
        ({"mult": 2}, False),
        ({}, False),
    ):
        atoms = water_frames[56].copy()
        atoms.info = info
        assert np.isfinite(calc.get_property("uncertainty", atoms)) == known


def test_data_with_spin_1_are_singlets(water_frames):
    frames = [labelled(atoms, EMT()) for atoms in water_frames[:21]]
    for atoms in frames:
        atoms.info["spin"] = 1
    calc = UncertainCalculator(CalculatorPotential(EMT())).calibrate(frames[:10], frames[10:20])
    for multiplicity in (1, 2, 3):
        frames[20].info = {"multiplicity": multiplicity}
        assert np.isfinite(calc.get_property("uncertainty", frames[20])) == (multiplicity == 1)


def in_a_box(name):
    return Atoms(molecule(name, vacuum=4), pbc=True)


@pytest.mark.parametrize(
    ("structure", "of_the_data", "stated", "cause"),
    [
        (molecule("H2CO"), {"charge": 1, "mult": 2}, {}, "states no total charge, so that is 0.0"),
        (molecule("H2CO"), {"charge": 1, "mult": 2}, {"charge": 1}, None),
        (molecule("H2CO"), {"charge": 1, "mult": 4}, {"charge": 1}, "so that is 2.0, against 4.0"),
        (molecule("H2CO"), {"mult": 3}, {}, "states no multiplicity, so that is 1.0, against 3.0"),
        (molecule("H2CO"), {"spin": 2}, {"charge": 0}, "so that is 1.0, against spin 2.0"),
        (molecule("HCO"), {"mult": 2}, {}, None),
        (molecule("HCO"), {"spin": 1}, {}, None),
        (molecule("HCO"), {}, {}, None),
        (in_a_box("H2CO"), {"charge": 1}, {}, "states no total charge"),
        (in_a_box("H2CO"), {"mult": 3}, {}, "states no multiplicity"),
        (bulk("Ni", cubic=True), {"charge": -1}, {}, "states no total charge"),
        (bulk("Ni", cubic=True), {"mult": 3}, {}, None),
    ],
)
def test_what_states_nothing_is_neutral_and_a_molecule_has_its_lowest_spin(
    structure, of_the_data, stated, cause
):
    frames = [Atoms(structure.numbers, structure.positions, cell=structure.cell) for _ in range(21)]
    for index, atoms in enumerate(frames):
        atoms.pbc = structure.pbc
        atoms.info = dict(of_the_data)
        atoms.rattle(0.04, seed=100 * SEED + index)
    data = [labelled(atoms, EMT()) for atoms in frames[:20]]
    calc = UncertainCalculator(CalculatorPotential(EMT())).calibrate(data[:10], data[10:])
    atoms = frames[20]
    atoms.info = dict(stated)
    atoms.calc = calc
    assert atoms.get_potential_energy() == pytest.approx(EMT().get_potential_energy(atoms))
    bars = [calc.get_property("uncertainty", atoms), *calc.get_property("force_uncertainty", atoms)]
    assert set(np.isinf(bars)) == {bool(cause)}
    if cause:
        assert cause in Guard(max_novelty=np.inf).objection(atoms).cause


def test_a_neutral_free_atom_among_ions_admits_no_neutral_molecule():
    states = distinct_states([Atoms("H"), molecule("H2CO", info={"charge": 1})])
    assert foreign_state(Atoms("H"), states, "the data") is None
    assert "total charge" in foreign_state(molecule("H2CO"), states, "the data")
