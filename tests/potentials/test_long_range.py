"""Long-range electrostatics in the built-in potential: when it is used, and what it gives."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.md.verlet import VelocityVerlet
from helpers import SEED, energy_mae, force_mae, with_labels
from ions import COULOMB, ion_pairs, salt_label, salts

from ase_uq import (
    GMPPotential,
    IBUQPotential,
    InputError,
    UncertainCalculator,
    check_potential,
    energy_difference,
    read_dataset,
)
from ase_uq.data.labels import as_example
from ase_uq.potentials.gmp_snn.parting import whole_charge_slopes
from ase_uq.potentials.training.batches import TrainingBatch
from ase_uq.structures.ions import formal_charges

UNIT_CHARGES = {"Na": 1, "Cl": -1}
DISTANCES = np.linspace(2.2, 10, 40)


@pytest.fixture(scope="module")
def salt():
    return GMPPotential(charges=UNIT_CHARGES, seed=SEED).fit(salts(20, 0), max_steps=250)


@pytest.fixture(scope="module")
def pair():
    potential = GMPPotential(seed=SEED, reference_energies={"Na": -0.7, "Cl": -0.8})
    return potential.fit(ion_pairs(DISTANCES), max_steps=600, batch_size=8)


def test_given_charges_carry_the_field_that_a_local_model_misses(salt):
    local = GMPPotential(charges={}, seed=SEED).fit(salts(20, 0), max_steps=250)
    test = salts(8, 1)
    assert force_mae(salt, test) < 0.6 * force_mae(local, test)
    assert local.geometry_only
    assert not local.long_range


@pytest.mark.slow
def test_formal_charges_are_found_with_their_screening():
    training = salts(40, 0, screening=0.6)
    potential = GMPPotential(seed=SEED).fit(training, max_steps=800)
    assert "Na +1, Cl -1" in potential.long_range
    assert potential.model.charges.screening == pytest.approx(0.6, abs=0.06)

    # A wave four times as long as any in the data has a field that only the screening sets.
    calc = UncertainCalculator(potential).calibrate(salts(20, 1, screening=0.6), training)
    flat = bulk("NaCl", "rocksalt", a=5.6, cubic=True).repeat((16, 1, 1))
    flat.rattle(0.1, seed=SEED)
    waved = flat.copy()
    wave = np.sin(2 * np.pi * flat.get_scaled_positions()[:, 0])
    waved.positions[:, 0] += 0.1 * wave * np.where(flat.numbers == 11, 1, -1)
    found = energy_difference(calc, waved, flat)
    true = np.subtract(*(salt_label(atoms, 0.6).get_potential_energy() for atoms in (waved, flat)))
    assert abs(found.value - true) < found.uncertainty < 0.3 * abs(true)


@pytest.mark.slow
def test_a_salt_without_a_far_field_stays_as_it_would_be():
    frames = salts(20, 0, screening=0.0)
    potentials = [GMPPotential(seed=SEED, charges=charges) for charges in (None, {})]
    by_default, local = (potential.fit(frames, max_steps=300) for potential in potentials)
    assert by_default.fingerprint == local.fingerprint


def test_a_model_with_charges_conforms_and_is_saved(salt, pair, tmp_path):
    for potential, frames in ((salt, salts(2, 1)), (pair, ion_pairs([2.5, 7.0]))):
        assert check_potential(potential, frames[1].copy()) == []
        UncertainCalculator(potential).save(tmp_path / "model.uq")
        loaded = UncertainCalculator.load(tmp_path / "model.uq").potential
        assert loaded.long_range == potential.long_range
        assert loaded.predict(frames[1]).energy == potential.predict(frames[1]).energy


def test_a_repeated_cell_has_the_repeated_energy(salt):
    atoms = salts(1, 2)[0].copy()
    del atoms[0]  # the rest no longer balance
    expected = 6 * salt.predict(atoms).energy
    assert salt.predict(atoms.repeat((1, 2, 3))).energy == pytest.approx(expected, abs=1e-8)


def test_dynamics_conserves_the_energy(salt):
    atoms = salts(1, 3)[0].copy()
    atoms.calc = UncertainCalculator(salt)
    steps = VelocityVerlet(atoms, 2 * units.fs).irun(150)
    total, kinetic = np.transpose(
        [(atoms.get_total_energy(), atoms.get_kinetic_energy()) for _ in steps]
    )
    assert np.ptp(total) < 0.01 * kinetic.max()


def test_ions_that_part_follow_coulombs_law_beyond_the_data(pair):
    assert "learned" in pair.long_range
    assert energy_mae(pair, ion_pairs([6.3, 8.1, 15, 40])) < 0.1 * COULOMB / 10


@pytest.mark.parametrize("on_halide", [-0.2, -0.4, -0.9])
def test_the_charge_of_a_closed_shell_is_drawn_to_the_ion_and_not_to_the_molecule(on_halide):
    atoms = molecule("CH3Cl") + Atoms("Br", [(0, 0, -8)])
    atoms.info["charge"] = -1
    batch = TrainingBatch.of(as_example(with_labels(atoms, energy=0.0)), 5.0)
    slopes = whole_charge_slopes(batch, np.r_[np.full(5, (-1 - on_halide) / 5), on_halide])
    assert slopes[:5].max() < 0 < slopes[5]


def test_only_a_free_neutral_atom_gets_the_reference_energy(pair):
    assert pair.predict(Atoms("Na")).energy == pytest.approx(-0.7)


@pytest.mark.filterwarnings("ignore::ase_uq.errors.NearCopiesWarning")  # all far pairs look alike
def test_parted_ions_get_a_finite_bar_only_where_the_model_accounts_for_them(pair):
    training = ion_pairs(DISTANCES)
    calibration = ion_pairs(np.linspace(2.31, 9.93, 25))
    far = ion_pairs([30])[0]
    local = GMPPotential(charges={}, seed=SEED).fit(training, max_steps=50)
    result, of_local = (
        next(UncertainCalculator(potential).calibrate(calibration, training).predict([far]))
        for potential in (pair, local)
    )
    assert abs(result.energy - far.get_potential_energy()) < result.uncertainty < 0.5
    assert of_local.uncertainty == np.inf


def test_fragments_that_do_not_pull_call_for_no_charges():
    frames = [
        with_labels(atoms, energy=-1.0, forces=np.zeros((2, 3))) if r > 4.4 else atoms
        for r, atoms in zip(DISTANCES, ion_pairs(DISTANCES), strict=True)
    ]
    assert not GMPPotential().fit(frames, max_steps=2).long_range


def test_learned_charges_refuse_a_periodic_structure(pair):
    with pytest.raises(InputError, match="takes no periodic"):
        pair.predict(bulk("NaCl", "rocksalt", a=5.6))


def test_a_warm_start_keeps_the_charges_and_the_energy_zero(salt, pair):
    for trained, frames in ((salt, salts(20, 0)), (pair, ion_pairs(DISTANCES))):
        potential = GMPPotential.from_state(*trained.state(), None)
        potential.fit(frames, max_steps=1, learning_rate=1e-9, warm_start=True)
        assert potential.long_range == trained.long_range
        assert energy_mae(potential, frames) < energy_mae(trained, frames) + 0.01


@pytest.mark.parametrize(
    ("charges", "cause"),
    [
        ({"Na": 1}, "no value for Cl"),
        ({"Na": 1, "Cl": 1}, r"make \+2, and not 0"),
        ({"Nx": 1}, "maps a symbol"),
        ([1, -1], "maps a symbol"),
    ],
)
def test_bad_charges_are_named(charges, cause):
    with pytest.raises(InputError, match=cause):
        GMPPotential(charges=charges).fit([salt_label(bulk("NaCl", "rocksalt", a=5.6))])


def test_ibuq_refuses_a_long_range(salt):
    with pytest.raises(InputError, match="long"):
        IBUQPotential(charges=UNIT_CHARGES)
    with pytest.raises(InputError, match="long"):
        IBUQPotential.from_gmp(salt, salts(2, 0))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("NaCl", [1, -1]),
        ("H2O", [1, -2]),
        ("LiH", [1, -1]),
        ("SrTiO3", [2, 4, -2]),
        ("Na2SO4", [1, 6, -2]),
        ("Cu2O", [1, -2]),
        ("Fe3O4", None),
        ("CuAu", None),
        ("AlNi", None),
        ("Si", None),
    ],
)
def test_formal_charges(formula, expected):
    numbers = Atoms(formula).numbers
    found = formal_charges([numbers], np.zeros(1))
    assert (found and [found[number] for number in dict.fromkeys(numbers)]) == expected


@pytest.mark.slow
def test_molecular_ions_are_followed_beyond_the_widest_gap_of_the_data(data):
    """No atom of these pairs is ever out of the network's sight."""
    frames = read_dataset(data / "molecules" / "ion_pairs.extxyz.gz")[13:52]
    training = [atoms for row, atoms in enumerate(frames) if row % 13 < 7]
    widest = frames[12::13]
    local, default = (
        GMPPotential(charges=charges, seed=SEED).fit(training, max_steps=1000)
        for charges in ({}, None)
    )
    assert energy_mae(default, widest) < 0.6 * energy_mae(local, widest)
