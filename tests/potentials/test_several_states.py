"""One model for several charges and spins: its energies, its bars, and learning a new state."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from helpers import SEED, energy_mae, force_mae, labelled, with_labels
from ions import STATES, Springs, waters

from ase_uq import (
    ActiveLearner,
    CalculatorPotential,
    CorrectedPotential,
    EnsemblePotential,
    GMPPotential,
    Guard,
    IBUQPotential,
    InputError,
    UncertainCalculator,
    check_potential,
    energy_difference,
    run_md,
    train,
)

NEUTRAL, CATION, TRIPLET = STATES


@pytest.fixture(scope="module")
def potential():
    return GMPPotential(seed=SEED).fit(waters(40, 0), max_steps=500)


@pytest.fixture
def calc(potential):
    return UncertainCalculator(potential).calibrate(waters(15, 1), waters(40, 0))


def in_state(atoms, **info):
    copy = atoms.copy()
    copy.info = info
    return copy


def test_each_state_gets_its_own_energy_and_forces(potential):
    # The states differ by 7 to 12 eV, and their forces by about 0.5 eV/Å.
    test = waters(10, 2)
    assert energy_mae(potential, test) < 0.02
    assert force_mae(potential, test) < 0.05


def test_it_conforms_and_is_saved(calc, tmp_path):
    test = waters(1, 2)
    assert check_potential(calc.potential, test[1]) == []
    calc.save(tmp_path / "model.uq")
    loaded = UncertainCalculator.load(tmp_path / "model.uq")
    for own, other in zip(calc.predict(test), loaded.predict(test), strict=True):
        assert (own.energy, own.uncertainty) == (other.energy, other.uncertainty)


def test_a_change_of_state_alone_is_seen(calc):
    atoms = molecule("H2O")
    atoms.calc = calc
    neutral = atoms.get_potential_energy()
    atoms.info["charge"] = 1
    assert atoms.get_potential_energy() > neutral + 11


@pytest.mark.parametrize(
    "info", [{"charge": 1}, {"total_charge": 1.0, "spin": 2}, {"Charge": 1, "spin": 0.5}]
)
def test_every_spelling_is_the_same_state(potential, info):
    atoms = molecule("H2O")
    expected = potential.predict(in_state(atoms, **CATION)).energy
    assert potential.predict(in_state(atoms, **info)).energy == expected


def test_the_ionisation_energy_lies_in_a_small_bar(calc):
    ratios = []
    for _ in range(10):
        neutral, cation, _ = waters(1, 10 + len(ratios))
        found = energy_difference(calc, cation, neutral)
        true = cation.get_potential_energy() - neutral.get_potential_energy()
        assert found.uncertainty < 0.2
        ratios.append(abs(found.value - true) / found.uncertainty)
    assert np.median(ratios) < 1


@pytest.mark.parametrize("info", [{"charge": -1}, {"charge": 2}, {"charge": 1, "multiplicity": 4}])
def test_a_state_never_trained_on_has_infinite_bars_and_stops_the_guard(calc, info):
    atoms = in_state(molecule("H2O"), **info)
    result = next(calc.predict([atoms]))
    assert result.uncertainty == result.force_uncertainty.min() == np.inf
    atoms.calc = calc
    assert "never trained on charge" in Guard().objection(atoms).cause


def test_a_state_is_not_carried_over_to_another_molecule():
    rng = np.random.default_rng(SEED)
    others = [molecule("CH4") for _ in range(10)]
    for atoms in others:
        atoms.rattle(0.03, rng=rng)
    frames = waters(10, 0) + [labelled(atoms, EMT()) for atoms in others]
    potential = GMPPotential().fit(frames, max_steps=2)
    methane = molecule("CH4")
    two_waters = molecule("H2O") + molecule("H2O")
    assert potential.foreign_state(methane) is None
    assert potential.foreign_state(two_waters) is None
    carbon_monoxide = molecule("CO")  # no combination of the others
    assert potential.foreign_state(carbon_monoxide) is None
    for atoms in (methane, two_waters, carbon_monoxide):
        assert "only for other compositions" in potential.foreign_state(in_state(atoms, charge=1))


def test_errors_far_from_the_data_do_not_cancel_between_states(calc):
    neutral = molecule("H2O")
    neutral.positions *= 1.5
    cation = in_state(neutral, **CATION)
    own_bars = [result.uncertainty for result in calc.predict([neutral, cation])]
    assert energy_difference(calc, cation, neutral).uncertainty > 0.5 * max(own_bars)


def test_a_state_that_was_trained_on_still_needs_calibration_data(potential):
    calc = UncertainCalculator(potential).calibrate(waters(15, 1, [NEUTRAL]), waters(40, 0))
    atoms = in_state(molecule("H2O"), **CATION)
    atoms.calc = calc
    assert "in the calibration data" in Guard().objection(atoms).cause


def test_learning_without_the_training_data_is_refused(calc, tmp_path):
    with pytest.raises(InputError, match="would forget its other charges"):
        run_md(
            calc,
            molecule("H2O"),
            temperature=300,
            steps=5,
            oracle=Springs,
            output=tmp_path / "md.extxyz",
        )


def test_a_cell_repeated_with_its_charge_has_the_repeated_energy():
    rng = np.random.default_rng(SEED)
    frames = []
    for charge in (0, 1, -1) * 4:
        atoms = in_state(bulk("Cu", cubic=True), charge=charge)
        atoms.rattle(0.05, rng=rng)
        frames.append(labelled(atoms, EMT(), energy=EMT().get_potential_energy(atoms) + charge))
    potential = GMPPotential(seed=SEED).fit(frames, max_steps=30)
    tripled = in_state(frames[1].repeat((3, 1, 1)), charge=3)
    assert potential.predict(tripled).energy == pytest.approx(
        3 * potential.predict(frames[1]).energy
    )


def test_data_of_one_state_give_a_model_that_reads_only_the_geometry():
    potential = GMPPotential().fit(waters(5, 0, [CATION]), max_steps=2)
    assert potential.geometry_only
    assert potential.model.states is None


def test_a_spin_that_only_some_frames_state_is_another_state():
    frames = waters(5, 0, [NEUTRAL, TRIPLET])
    for atoms in frames:
        if atoms.info.pop("multiplicity", None):
            atoms.info["spin"] = 2
    assert GMPPotential().fit(frames, max_steps=2).model.states is not None


@pytest.mark.parametrize(
    ("states", "cause"),
    [
        ([{"spin": 0}, {"spin": 1}], "State the 'multiplicity'"),
        ([{}, {"mult": "t"}], "not a number"),
    ],
)
def test_states_that_cannot_be_told_are_refused(states, cause):
    with pytest.raises(InputError, match=cause):
        GMPPotential().fit(waters(5, 0, states), max_steps=2)


def test_ibuq_refuses_several_states():
    with pytest.raises(InputError, match="holds for one charge and spin"):
        IBUQPotential().fit(waters(5, 0), max_steps=2)


def test_an_ensemble_sees_the_state():
    ensemble = EnsemblePotential(GMPPotential(seed=seed) for seed in range(2))
    ensemble.fit(waters(10, 0), max_steps=30)
    assert not ensemble.geometry_only
    assert energy_mae(ensemble, waters(3, 1)) < 1
    assert ensemble.foreign_state(in_state(molecule("H2O"), charge=-1))


def test_a_warm_start_adds_a_state():
    potential = GMPPotential(seed=SEED).fit(waters(30, 0, [NEUTRAL]), max_steps=200)
    potential.fit(waters(30, 0), max_steps=400, warm_start=True)
    assert energy_mae(potential, waters(5, 2)) < 0.03


def test_a_free_ion_trains_and_is_no_reference_energy():
    atom = with_labels(Atoms("H"), energy=-0.5, forces=np.zeros((1, 3)))
    ion = with_labels(Atoms("H", info={"charge": -1}), energy=-1.3, forces=np.zeros((1, 3)))
    result = train([*waters(20, 0), atom, ion], max_steps=5)
    assert result.calculator.potential.predict(atom).energy == pytest.approx(-0.5)
    assert any(len(atoms) == 1 for part in result.structures.values() for atoms in part)


@pytest.mark.slow
def test_a_correction_takes_several_states():
    base = CalculatorPotential(Springs(stiffness=6.5, ionisation=15.0))
    frames = waters(12, 0)
    corrected = CorrectedPotential(base, seed=SEED).fit(frames, max_steps=300)
    test = waters(10, 2)
    assert energy_mae(corrected, test) < 0.03
    assert force_mae(corrected, test) < 0.5 * force_mae(base, test)
    calc = UncertainCalculator(corrected).calibrate(frames)
    assert len(calc.calibration.errors) == len(frames)
    assert all(np.isfinite(result.uncertainty) for result in calc.predict(test))
    assert next(calc.predict([in_state(test[0], charge=-1)])).uncertainty == np.inf
    # Far from its labels the correction fades, but the offset between the states stays.
    squeezed = molecule("H2O")
    squeezed.positions *= 0.6
    shifts = [
        corrected.predict(atoms).energy - base.predict(atoms).energy
        for atoms in (in_state(squeezed, **CATION), squeezed)
    ]
    assert shifts[0] - shifts[1] == pytest.approx(-3.0, abs=0.5)


@pytest.mark.slow
def test_learning_from_a_pool_adds_a_state(tmp_path):
    training, calibration = (waters(20, seed, [NEUTRAL]) for seed in (0, 1))
    first = UncertainCalculator(GMPPotential(seed=SEED).fit(training, max_steps=200))
    first.calibrate(calibration, training)
    learner = ActiveLearner(
        first,
        oracle=Springs,
        directory=tmp_path,
        training=training,
        calibration=calibration,
        seed=SEED,
    )
    pool = [atoms.copy() for atoms in waters(150, 2, [NEUTRAL, CATION])]
    learner.learn_from_pool(pool, rounds=3, batch_size=30)
    test = waters(10, 3, [CATION])
    assert energy_mae(learner.calculator.potential, test) < 0.1
    assert all(np.isfinite(result.uncertainty) for result in learner.calculator.predict(test))
