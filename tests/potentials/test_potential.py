import numpy as np
import plain
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.stress import full_3x3_to_voigt_6_stress
from helpers import SEED, energy_mae, force_mae, labelled, with_labels

from ase_uq import (
    AseUqError,
    GMPDescriptor,
    GMPPotential,
    IBUQPotential,
    InputError,
    UncertainCalculator,
)
from ase_uq.potentials.training.trainer import Trainer


@pytest.mark.parametrize("options", [None, {"fixed_features": True}, {"size": "large"}])
def test_kernels_match_the_plain_implementation(calc, alloy_sets, options):
    own = (
        GMPPotential(**options).fit(alloy_sets[0][:20], max_steps=12) if options else calc.potential
    )
    atoms = next(frame for frame in alloy_sets[2] if "Ag" in frame.symbols)
    energy, forces, virial, latents = plain.predict(own, atoms)
    prediction = own.predict(atoms)
    assert prediction.energy == pytest.approx(energy, abs=1e-6)
    np.testing.assert_allclose(prediction.forces, forces, atol=1e-5)
    np.testing.assert_allclose(prediction.latents, latents, atol=1e-6)
    stress = full_3x3_to_voigt_6_stress(virial) / atoms.get_volume()
    np.testing.assert_allclose(prediction.stress, stress, atol=1e-6)


@pytest.mark.parametrize("contact", [2.5, 1.6, 1.35, 1.1, 0.6])
def test_forces_and_stress_are_derivatives_inside_the_core_too(copper, contact):
    copper.set_distance(0, 1, contact)
    copper.set_distance(0, 2, 1.1 * contact, fix=0)
    expected = calculate_numerical_forces(copper, 1e-5)
    np.testing.assert_allclose(copper.get_forces(), expected, 1e-5, 1e-5)
    np.testing.assert_allclose(copper.get_stress(), calculate_numerical_stress(copper), 1e-5, 1e-6)
    assert copper.get_potential_energies().sum() == pytest.approx(copper.get_potential_energy())


def test_it_learns_energies_forces_and_stress(calc, alloy_sets):
    test = alloy_sets[2][:50]
    assert energy_mae(calc.potential, test) < 0.01
    assert force_mae(calc.potential, test) < 0.05 * np.abs([a.get_forces() for a in test]).mean()
    errors = [calc.get_stress(atoms) - atoms.get_stress() for atoms in test]
    assert np.abs(errors).mean() < 0.03 * np.abs([atoms.get_stress() for atoms in test]).mean()


def test_close_atoms_repel_and_reach_the_zbl_energy(calc):
    def dimer(distance):
        return calc.potential.predict(Atoms("Cu2", [[0, 0, 0], [0, 0, distance]]))

    assert all(dimer(distance).forces[1, 2] > 0 for distance in np.linspace(0.1, 1.4, 40))
    # For two copper atoms 1 Å is 9.26 screening lengths, where the ZBL function is 0.01115.
    assert dimer(1.0).energy == pytest.approx(14.3996 * 29**2 * 0.01115, rel=0.03)


@pytest.mark.parametrize("distance", [3.0, 1e3, 1e9])
def test_an_atom_that_has_flown_off_gets_finite_results(calc, distance):
    for atoms in (Atoms("Cu"), Atoms("Cu3", [[0, 0, 0], [2.3, 0, 0], [0, distance, distance]])):
        for name in ("energy", "forces", "force_uncertainty", "novelty"):
            assert np.isfinite(calc.get_property(name, atoms)).all()
    assert np.isfinite(calc.get_property("uncertainty", atoms)) == (distance < 4)


def test_energies_alone_in_float64_with_mixed_sizes(water_frames):
    shift = {"H": -13.6, "O": -2041.3}
    dimers = [
        labelled(Atoms("H2", [[0, 0, 0], [0, 0, r]]), EMT()) for r in np.linspace(0.7, 0.9, 9)
    ]
    frames = [
        with_labels(a, energy=a.get_potential_energy() + 100 * sum(shift[s] for s in a.symbols))
        for a in dimers + water_frames
    ]
    potential = GMPPotential(hidden=[24, 8], seed=SEED).fit(frames[:-15], max_steps=400)
    spread = np.std([atoms.get_potential_energy() for atoms in frames[-15:]])
    assert energy_mae(potential, frames[-15:]) < 0.1 * spread
    assert potential.reference_energies["O"] == pytest.approx(-204130, abs=5)
    assert potential.predict(frames[0]).latents.shape == (2, 8)


def test_given_reference_energies_are_kept(water_frames):
    potential = GMPPotential(reference_energies={"H": 3.21, "O": 4.6, "C": 3.5}, seed=SEED)
    potential.fit(water_frames[:45], max_steps=200)
    assert potential.reference_energies == {"H": 3.21, "O": 4.6, "C": 3.5}
    assert np.median([energy_mae(potential, [a]) for a in water_frames[45:]]) < 0.01


@pytest.mark.parametrize("form", ["norm", "squared"])
def test_the_published_forms_train_too(form, water_frames):
    potential = GMPPotential(GMPDescriptor(form=form), seed=SEED).fit(
        water_frames[:45], max_steps=300
    )
    typical = np.abs([atoms.get_forces() for atoms in water_frames]).mean()
    assert np.median([force_mae(potential, [a]) for a in water_frames[45:]]) < 0.03 * typical
    atoms = water_frames[-1].copy()
    atoms.calc = UncertainCalculator(potential)
    np.testing.assert_allclose(
        atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-4
    )


def test_stress_labels_are_learned_from():
    def frame(a, stress_sign):
        atoms = labelled(bulk("Cu", a=a), EMT())
        return with_labels(atoms, energy=0.0, stress=stress_sign * np.r_[0.05, 0.05, 0.05, 0, 0, 0])

    for sign in (1, -1):
        potential = GMPPotential(seed=SEED).fit([frame(3.6, sign)], max_steps=300)
        stress = potential.predict(bulk("Cu", a=3.6)).stress
        np.testing.assert_allclose(stress[:3], 0.05 * sign, rtol=0.05)


@pytest.mark.slow
def test_labels_may_be_missing_on_some_frames(alloy_sets):
    frames = [*alloy_sets[0][:40], labelled(fcc111("Cu", (1, 1, 3), vacuum=5), EMT())]
    frames += [
        with_labels(atoms, energy=atoms.get_potential_energy()) for atoms in alloy_sets[1][:40]
    ]
    assert force_mae(GMPPotential(seed=SEED).fit(frames, max_steps=300), alloy_sets[2][:20]) < 0.05


def test_free_energy_is_the_label_where_there_is_one(water_frames):
    frames = [
        with_labels(a, energy=99.0, free_energy=a.get_potential_energy()) for a in water_frames
    ]
    assert energy_mae(GMPPotential(seed=SEED).fit(frames, max_steps=100), water_frames) < 0.1


def test_a_seed_repeats_exactly_and_leaves_global_state_alone(water_frames, capsys):
    threads = torch.get_num_threads()
    state = torch.get_rng_state()
    prints = [GMPPotential(seed=s).fit(water_frames, max_steps=20).fingerprint for s in (1, 1, 2)]
    assert prints[0] == prints[1] != prints[2]
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)
    assert capsys.readouterr() == ("", "")


def test_a_time_budget_ends_training_and_progress_can_be_shown(water_frames, capsys):
    GMPPotential().fit(water_frames, max_steps=1)  # so that compiling takes none of the budget
    potential = GMPPotential().fit(water_frames, max_steps=10**9, max_seconds=0.5, progress=True)
    assert 0 < potential.history[-1]["step"] < 10**5
    assert "validation loss" in capsys.readouterr().err


def test_the_best_weights_are_kept(water_frames, monkeypatch):
    checkpoint = Trainer._checkpoint
    seen = []

    def spoil_the_end(trainer, step, *rest):
        if step == 100:
            seen.append(trainer.best)
            trainer.network.parameters[3].values += 1
        checkpoint(trainer, step, *rest)

    monkeypatch.setattr(Trainer, "_checkpoint", spoil_the_end)
    assert GMPPotential(seed=SEED).fit(water_frames, max_steps=100).model.weights is seen[0].weights


def test_interrupted_training_keeps_its_best_weights(water_frames, monkeypatch):
    checkpoint = Trainer._checkpoint

    def interrupt(*arguments):
        checkpoint(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_checkpoint", interrupt)
    potential = GMPPotential()
    with pytest.raises(KeyboardInterrupt):
        potential.fit(water_frames, max_steps=2000)
    assert energy_mae(potential, water_frames) < 0.1


@pytest.mark.slow
def test_a_warm_start_learns_a_new_element_and_keeps_the_old(calc, alloy_sets):
    rng = np.random.default_rng(SEED)
    gold = []
    for atoms in alloy_sets[1][:40]:
        atoms = atoms.copy()
        atoms.symbols[rng.integers(8)] = "Au"
        gold.append(labelled(atoms, EMT(), energy=EMT().get_potential_energy(atoms) - 3000))
    frames = gold[:30] + alloy_sets[0]
    potential = calc.potential.fit(frames, max_steps=400, warm_start=True, emphasis=range(30))
    spread = np.std([atoms.get_potential_energy() for atoms in gold])
    assert energy_mae(potential, gold[30:]) < 0.3 * spread
    assert force_mae(potential, alloy_sets[2][:30]) < 0.03


def spoiled(name):
    water = molecule("H2O")
    good = {"energy": 1.0, "forces": np.zeros((3, 3))}
    if name == "overlap":
        water.positions[2] = water.positions[1]
    water.pbc = name == "no cell"
    water.info = {"charge": {"charge": 1}, "spin": {"multiplicity": 3}}.get(name, {})
    labels = {"nan energy": {"energy": np.nan}, "nan forces": {"forces": np.full((3, 3), np.nan)}}
    return water if name == "missing" else with_labels(water, **good | labels.get(name, {}))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "energy label is missing"),
        ("nan energy", "energy label is NaN"),
        ("nan forces", "forces label is NaN"),
        ("overlap", "atoms 1 and 2 overlap"),
        ("no cell", "periodic .* no cell"),
    ],
)
def test_bad_training_data_name_the_cause_and_the_frame(water_frames, name, message):
    with pytest.raises(InputError, match=f"frame 7.*{message}"):
        GMPPotential().fit([*water_frames[:7], spoiled(name), *water_frames[7:]], max_steps=1)


@pytest.mark.parametrize(
    ("name", "message"),
    [("charge", "total charge 1.0, against 0.0 in training frame 0"), ("spin", "multiplicity 3")],
)
def test_a_model_of_one_state_names_the_frame_of_another(water_frames, name, message):
    with pytest.raises(InputError, match=f"frame 7.*{message}"):
        IBUQPotential().fit([*water_frames[:7], spoiled(name), *water_frames[7:]], max_steps=1)


def test_misuse_is_explained(water_frames):
    with pytest.raises(AseUqError, match="not trained yet"):
        GMPPotential().predict(water_frames[0])
    with pytest.raises(InputError, match="no training structures"):
        GMPPotential().fit([])
    with pytest.raises(InputError, match="read_dataset"):
        GMPPotential().fit("data.extxyz")
    with pytest.raises(InputError, match="max_steps"):
        GMPPotential().fit(water_frames, max_steps=0)
    with pytest.raises(InputError, match="symbol"):
        GMPPotential(reference_energies={"Xx": 1.0})
