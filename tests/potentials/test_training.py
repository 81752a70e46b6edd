"""The hand-written gradients, and the fits that could go wrong in silence."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces
from helpers import SEED, energy_mae, labelled
from samples import rattled

from ase_uq import AseUqWarning, GMPDescriptor, GMPPotential, InputError, UncertainCalculator
from ase_uq.data.labels import accepted, as_example
from ase_uq.potentials.gmp_snn.gradients import ModelInTraining
from ase_uq.potentials.training.batches import TrainingBatch
from ase_uq.runtime import threads


@pytest.mark.parametrize("with_forces", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"fixed_features": True}, {"descriptor": GMPDescriptor(form="norm")}]
)
def test_gradients_by_the_weights_match_finite_differences(alloy_sets, options, with_forces):
    """Training runs in float32; the differences are of the float64 model that predicts."""
    frames = alloy_sets[0][:3]
    rng = np.random.default_rng(SEED)
    potential = GMPPotential(**options, seed=SEED).fit(
        alloy_sets[0][:20], max_steps=60, validation_fraction=0
    )
    batch = TrainingBatch.join(
        [TrainingBatch.of(as_example(a), potential.descriptor.cutoff) for a in frames]
    )
    by = [rng.normal(size=shape) for shape in (24, (24, 3), (3, 3, 3))]
    network = ModelInTraining(potential.model, 0.0, "cpu", 0)
    network.outputs(batch, with_forces, training=True)
    gradients = network.gradients(by if with_forces else (by[0], None, None))

    def loss():
        model = network.weights()
        energies, _, forces, virials = model.evaluate(batch.numbers, batch.pairs)
        terms = zip(by, (energies, forces, batch.totals(virials)), strict=True)
        return sum([np.vdot(*own) for own in terms][: 3 if with_forces else 1]) / network.unit

    for parameter, gradient in zip(network.parameters, gradients, strict=True):
        start = parameter.values.copy()
        values = []
        direction = rng.normal(size=start.shape) + gradient / gradient.std()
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
