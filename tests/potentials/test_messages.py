"""The built-in potential with a layer of messages."""

import gc

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from helpers import SEED, force_mae, with_labels

from ase_uq import GMPDescriptor, GMPPotential, InputError, UncertainCalculator, check_potential
from ase_uq.gmp import expansion
from ase_uq.gmp.messages import MessageExpansion
from ase_uq.runtime import threads


@pytest.fixture(scope="module")
def potential(alloy_sets):
    return GMPPotential(message_layers=1, seed=SEED).fit(alloy_sets[0][:60], max_steps=150)


def test_it_conforms(potential, alloy_sets):
    """That includes rotations, and forces and stress against finite differences."""
    assert check_potential(potential, alloy_sets[2][0]) == []


def test_a_mirror_image_has_the_same_energy(potential, alloy_sets):
    atoms = alloy_sets[2][0].copy()
    energy = potential.predict(atoms).energy
    atoms.positions *= -1
    assert potential.predict(atoms).energy == pytest.approx(energy, abs=1e-10)


def test_blocks_and_threads_change_nothing(potential, alloy_sets, monkeypatch):
    small = alloy_sets[2][0]
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    large = small.repeat((4, 6, 8))
    assert len(large) > 4 * expansion.ATOMS_PER_BLOCK
    expected = np.tile(potential.predict(small).forces, (192, 1))
    np.testing.assert_allclose(potential.predict(large).forces, expected, atol=1e-9)


def test_it_is_saved_with_its_bars(potential, alloy_sets, tmp_path):
    calc = UncertainCalculator(potential).calibrate(alloy_sets[1][:30], alloy_sets[0][:60])
    calc.save(tmp_path / "model.uq")
    own, loaded = (
        next(one.predict(alloy_sets[2][:1]))
        for one in (calc, UncertainCalculator.load(tmp_path / "model.uq"))
    )
    assert (loaded.energy, loaded.uncertainty) == (own.energy, own.uncertainty)


def chains(count, seed):
    """Four atoms in a row, whose first bond is stiffer the longer the last one is."""
    rng = np.random.default_rng(SEED + seed)
    frames = []
    for first, last in rng.uniform(-0.3, 0.3, (count, 2)):
        places = [-2.5 - first, 0, 3, 5.5 + last]
        atoms = Atoms("Cu4", [(place, 0, 0) for place in places])
        forces = np.outer([last, -last, first, -first], [5, 0, 0])
        frames.append(with_labels(atoms, energy=5 * first * last, forces=forces))
    return frames


def test_messages_reach_beyond_the_cutoff():
    errors = []
    for layers in (0, 1):
        descriptor = GMPDescriptor(cutoff=4.0, orders=range(5))
        potential = GMPPotential(descriptor, message_layers=layers, seed=SEED)
        errors.append(force_mae(potential.fit(chains(150, 0), max_steps=300), chains(30, 1)))
    assert errors[1] < 0.3 * errors[0]


def test_a_call_frees_its_arrays_without_the_garbage_collector(potential, alloy_sets):
    gc.collect()
    gc.disable()
    try:
        potential.predict(alloy_sets[2][0])
        assert not any(type(thing) is MessageExpansion for thing in gc.get_objects())
    finally:
        gc.enable()


def test_an_atom_without_neighbours_works(potential):
    crystal = bulk("Cu", a=20)
    assert potential.predict(crystal).energy == potential.predict(Atoms("Cu")).energy


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"message_layers": 2}, "0 or 1"),
        ({"message_layers": 1, "fixed_features": True}, "learned features"),
        ({"message_layers": 1, "descriptor": GMPDescriptor(orders=range(3))}, "orders up to 3"),
    ],
)
def test_what_cannot_be_had_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        GMPPotential(**options)
