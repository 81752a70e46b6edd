"""The hand-written gradients, and the fits that could go wrong in silence."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces
from ase.stress import voigt_6_to_full_3x3_stress
from helpers import SEED, energy_mae, labelled, with_labels
from ions import salts, waters
from samples import alloy_training, rattled

from ase_uq import AseUqWarning, GMPDescriptor, GMPPotential, InputError, UncertainCalculator
from ase_uq.data.labels import accepted, as_example
from ase_uq.potentials.gmp_snn.gradients import ModelInTraining
from ase_uq.potentials.gmp_snn.predicting import predictions
from ase_uq.potentials.training.batches import TrainingBatch
from ase_uq.runtime import threads


def trained_with(**arguments):
    return lambda frames, **options: (
        GMPPotential(**arguments, seed=SEED).fit(frames, **options).model
    )


def ion_and_molecule():
    """Water in three states with a chloride ion, near and far. Its labels are made up."""
    frames = []
    for index, water in enumerate(waters(7, 0)):
        atoms = water + Atoms("Cl", [(2.5 + 0.3 * index, 0.5, 0)])
        atoms.info = {"charge": index % 2 - 1}
        pull = np.array([[0.2, 0, 0]])
        forces = np.r_[water.get_forces() + pull / 3, -pull]
        frames.append(with_labels(atoms, energy=-0.06 * index, forces=forces))
    return frames[::-1]


MODELS = {
    "standard": (alloy_training, trained_with()),
    "fixed features": (alloy_training, trained_with(fixed_features=True)),
    "published": (alloy_training, trained_with(descriptor=GMPDescriptor(form="norm"))),
    "messages": (alloy_training, trained_with(message_layers=1)),
    "fixed charges": (partial(salts, 4, 0), trained_with(charges={"Na": 1, "Cl": -1})),
    "states and learned charges": (ion_and_molecule, trained_with()),
}


@pytest.mark.parametrize("with_forces", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_by_the_weights_match_finite_differences(name, with_forces):
    """Training runs in float32; the differences are of the float64 model that predicts."""
    make_frames, fit = MODELS[name]
    frames = make_frames()[:20]
    start = fit(frames, max_steps=60, validation_fraction=0)
    assert bool(start.charges) == ("charges" in name)
    assert bool(start.states) == ("states" in name)
    frames = frames[:3]
    parts = [
        TrainingBatch.of(as_example(atoms), start.inputs.descriptor.cutoff) for atoms in frames
    ]
    if name == "fixed charges":
        parts = [
            replace(part, coulomb=start.charges.coulomb([atoms], start.cloud_width))
            for part, atoms in zip(parts, frames, strict=True)
        ]
    batch = TrainingBatch.join(parts)
    rng = np.random.default_rng(SEED)
    by_energy = rng.normal(size=3)
    by_force = rng.normal(size=batch.forces.shape)
    by_virial = rng.normal(size=(3, 3, 3)) * frames[0].pbc.any()
    by_virial += by_virial.swapaxes(1, 2)
    network = ModelInTraining(start, 0.0, "cpu", 0)
    network.outputs(batch, with_forces, training=False)
    derivatives = (by_force, by_virial) if with_forces else (None, None)
    gradients = network.gradients((by_energy[batch.owners], *derivatives))

    def loss():
        results = predictions(network.weights(), frames, batch.pairs)
        total = by_energy @ [result.energy for result in results]
        if with_forces:
            total += np.vdot(by_force, np.concatenate([result.forces for result in results]))
        if with_forces and frames[0].pbc.any():
            stresses = voigt_6_to_full_3x3_stress([result.stress for result in results])
            total += np.vdot(by_virial.T * [atoms.cell.volume for atoms in frames], stresses.T)
        return total / network.unit

    for parameter, gradient in zip(network.parameters, gradients, strict=True):
        start = parameter.values.copy()
        values = []
        direction = rng.normal(size=start.shape) + gradient / np.sqrt(np.mean(gradient**2))
        direction /= np.linalg.norm(direction)
        for step in (1e-3, -1e-3):
            parameter.values[:] = start + step * direction
            values.append(loss())
        parameter.values[:] = start
        expected = (values[0] - values[1]) / 2e-3
        assert np.vdot(gradient, direction) == pytest.approx(expected, rel=5e-3)


def test_a_second_core_changes_no_weight(water_frames, monkeypatch):
    prints = []
    for count in (1, 2):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        prints.append(GMPPotential().fit(water_frames, max_steps=30).fingerprint)
    assert prints[0] == prints[1]


def test_the_weights_do_not_grow_with_the_elements():
    def weights(count):
        atoms = bulk("Cu", cubic=True).repeat((3, 2, 2))
        atoms.numbers = 20 + np.arange(48) % count
        atoms.rattle(0.05)
        frame = labelled(bulk("Cu", cubic=True).repeat((3, 2, 2)), EMT())
        frame.numbers = atoms.numbers
        frame.positions = atoms.positions
        frame.calc.atoms = frame.copy()
        arrays = GMPPotential().fit([frame], max_steps=1).state()[1]
        return sum(values.size for values in arrays.values())

    assert weights(40) - weights(4) == 36  # the list of the elements


@pytest.fixture(scope="module")
def strained():
    def build(rng):
        atoms = bulk("Ni", a=3.52 * rng.uniform(0.98, 1.02), cubic=True).repeat((2, 1, 1))
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.01, (3, 3))), scale_atoms=True)
        return atoms

    return rattled(build, 90, 0, 0.08)


def test_stress_with_the_other_sign_is_refused(strained):
    frames = [labelled(atoms, EMT(), stress=-atoms.get_stress()) for atoms in strained[:60]]
    with pytest.raises(InputError, match="the stress seems to have the wrong sign"):
        GMPPotential().fit(frames, max_steps=1)


@pytest.mark.parametrize("factor", [-1, pytest.param(1 / 29.4, marks=pytest.mark.slow)])
def test_stress_that_contradicts_the_energies_is_named_and_left_out(strained, tmp_path, factor):
    frames = [labelled(atoms, EMT(), stress=factor * atoms.get_stress()) for atoms in strained[:60]]
    frames = accepted(frames)
    with pytest.warns(AseUqWarning, match=r"stress labels disagree .* by about \d.* GPa"):
        potential = GMPPotential(seed=SEED).fit(frames, max_steps=400, batch_size=4)
    assert energy_mae(potential, strained[60:]) < 0.008
    assert not potential.pulay
    UncertainCalculator(potential).save(tmp_path / "model.uq")
    again = UncertainCalculator.load(tmp_path / "model.uq").potential
    again.retrain(frames, [0], max_steps=100, batch_size=4)
    assert energy_mae(again, strained[60:]) < 0.012


def test_stress_that_agrees_is_kept(strained):
    potential = GMPPotential(seed=SEED).fit(strained[:60], max_steps=400, batch_size=4)
    assert not potential.ignores_stress
    assert potential.pulay.stress == 0


def test_the_stress_of_a_few_structures_of_one_volume_is_kept():
    def build(rng):
        atoms = bulk("Ni", a=3.5, cubic=True).repeat((2, 2, 1))
        atoms.symbols = rng.permutation(["Ni", "Pt"] * 8)
        return atoms

    options = {"max_steps": 300, "validation_fraction": 0}
    assert not GMPPotential(seed=SEED).fit(rattled(build, 6, 1, 0.1), **options).ignores_stress


def test_a_lone_atom_gets_its_given_energy_and_the_way_there_is_conservative(water_frames):
    given = {"H": 3.21, "O": 4.6, "C": 3.5}
    calc = UncertainCalculator(
        GMPPotential(reference_energies=given, seed=SEED).fit(water_frames, max_steps=60)
    )
    for symbol, energy in given.items():
        assert calc.get_potential_energy(Atoms(symbol)) == pytest.approx(energy, abs=1e-9)
    apart = Atoms("HO", [[0, 0, 0], [0, 0, 9]])
    assert calc.get_potential_energy(apart) == pytest.approx(3.21 + 4.6)
    assert energy_mae(calc.potential, water_frames) < 0.1
    for distance in (1.5, 2.2, 3.0, 4.5):
        atoms = molecule("H2O")
        atoms.set_distance(0, 1, distance, fix=0)
        atoms.calc = calc
        expected = calculate_numerical_forces(atoms, 1e-5)
        np.testing.assert_allclose(atoms.get_forces(), expected, 1e-5, 1e-5)
