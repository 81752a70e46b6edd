"""Results that a person hands in give the labels that orderly ones give, however they come."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.stress import voigt_6_to_full_3x3_strain
from helpers import SEED, labelled, with_labels
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from unkind import hand_in

from ase_uq import AseUqWarning, InputError
from ase_uq.reference.jobs import Job
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.store import LabelStore


def symmetric_strains(rng):
    """Strains of either sign, many of which have the same distances."""
    crystal = bulk("Cu", rng.choice(["fcc", "bcc", "hcp"]), a=rng.uniform(2.6, 3.6))
    frames = []
    for strain in 0.005 * np.vstack([np.eye(6), -np.eye(6)]):
        atoms = crystal.copy()
        atoms.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True)
        frames.append(atoms)
    return frames


def alloys(rng):
    """Unrelaxed orderings of one composition, which differ only in who is next to whom."""
    frames = [bulk("Cu", a=3.7, cubic=True).repeat((3, 2, 2)) for _ in range(5)]
    count = rng.integers(2, 6)
    for atoms in frames:
        atoms.symbols[rng.permutation(len(atoms))[:count]] = "Au"
    return frames


def slabs(rng):
    frames = [fcc111("Pt", (2, 2, 2), vacuum=6) for _ in range(3)]
    for atoms in frames:
        atoms.symbols[rng.integers(8)] = "Ni"
        atoms.rattle(0.02, rng=rng)
    return frames


def molecules(rng):
    """A symmetric molecule, and displacements of it as for a Hessian."""
    still = molecule(rng.choice(["CH4", "NH3", "C2H4", "CO2", "H2CO", "CH3OH"]))
    frames = [still]
    for place in rng.permutation(still.positions.size)[:3]:
        for step in (0.01, -0.01):
            frames.append(still.copy())
            frames[-1].positions.flat[place] += step
    return frames


def charge_states(rng):
    """One geometry, neutral and as two ions."""
    frames = [molecule("H2CO") for _ in range(3)]
    shift = rng.normal(0, 0.03, (4, 3))
    for charge, atoms in zip((0, 1, -1), frames, strict=True):
        atoms.positions += shift
        atoms.info["charge"] = charge
    return frames


def computed(atoms):
    """EMT, with an energy and forces that depend on the charge."""
    result = labelled(atoms, EMT())
    charge = atoms.info.get("charge", 0)
    result.calc.results["energy"] += 10 * charge
    result.calc.results["forces"] *= 1 + 0.3 * charge
    return result


def store_of(frames, folder):
    store = LabelStore(Path(folder), Labelling())
    return store, store.register([Job(atoms) for atoms in frames])


@seed(SEED)
@settings(max_examples=40, deadline=None, database=None)
@given(
    family=st.sampled_from([symmetric_strains, alloys, slabs, molecules, charge_states]),
    number=st.integers(0, 2**31),
    habits=st.fixed_dictionaries(
        {name: st.booleans() for name in ("shuffle", "sort", "wrap", "turn")}
        | {"digits": st.sampled_from([None, 4, 6])}
        | {name: st.sampled_from([0, 0.4]) for name in ("late", "repeated")}
    ),
)
def test_unruly_results_give_the_labels_of_orderly_ones(family, number, habits):
    frames = family(np.random.default_rng(number))
    results = [computed(atoms) for atoms in frames]
    # Rounded positions leave the rotation a little open. That moves a force by no more than the
    # stiffest bond would over the same distance.
    rounding = 10.0 ** -(habits["digits"] or 9)
    slack = {"energy": rounding, "forces": 100 * rounding, "stress": rounding}
    with tempfile.TemporaryDirectory() as folder:
        store, jobs = store_of(frames, folder)
        for batch in hand_in(results, number, **habits):
            store.hand_in(batch, {})
        for job, truth in zip(jobs, results, strict=True):
            stored = store.labels[job.number]
            np.testing.assert_allclose(stored.atoms.positions, truth.positions, atol=1e-12)
            for name, value in truth.calc.results.items():
                np.testing.assert_allclose(stored.results[name], value, atol=slack[name])


@seed(SEED)
@settings(max_examples=20, deadline=None, database=None)
@given(
    family=st.sampled_from([symmetric_strains, alloys, slabs, molecules, charge_states]),
    number=st.integers(0, 2**31),
)
def test_a_structure_that_was_never_asked_for_is_refused(family, number):
    rng = np.random.default_rng(number)
    frames = family(rng)
    stranger = frames[0].copy()
    stranger.set_cell(1.012 * stranger.cell.array)
    stranger.positions *= 1.012
    results = [computed(atoms) for atoms in (*frames, stranger)]
    with tempfile.TemporaryDirectory() as folder:
        store, _ = store_of(frames, folder)
        with pytest.raises(InputError, match="none of the proposed structures"):
            store.hand_in(hand_in(results, number, late=0)[0], {})
        assert not store.labels


def test_a_mirror_image_is_another_molecule(tmp_path):
    atoms = molecule("CH4")
    atoms.symbols = ["C", "H", "N", "O", "Cu"]
    mirrored = atoms.copy()
    mirrored.positions[:, 0] *= -1
    store, _ = store_of([atoms], tmp_path)
    with pytest.raises(InputError, match="none of the proposed structures"):
        store.hand_in([computed(mirrored)], {})


def test_a_result_in_another_charge_state_is_refused(tmp_path):
    atoms = molecule("H2CO")
    atoms.info["charge"] = -2
    store, _ = store_of([atoms], tmp_path)
    neutral = atoms.copy()
    neutral.info["charge"] = 0
    with pytest.raises(InputError, match="states charge 0, but its job 1 has charge -2"):
        store.hand_in([computed(neutral)], {})
    assert not store.labels


def test_a_result_that_fits_two_ions_and_states_neither_is_left_out(tmp_path):
    ions = charge_states(np.random.default_rng(SEED))[1:]
    store, _ = store_of(ions, tmp_path)
    result = computed(ions[0])
    del result.info["charge"]
    with pytest.warns(AseUqWarning, match=r"fits jobs \[1, 2\]"):
        store.hand_in([result], {})
    assert not store.labels
    (tmp_path / "job-000001").mkdir()
    result.write(tmp_path / "job-000001/out.extxyz")
    store.hand_in(tmp_path / "job-000001", {})
    assert list(store.labels) == [1]


def test_two_results_that_contradict_each_other_give_no_label(tmp_path):
    atoms = bulk("Cu")
    store, _ = store_of([atoms], tmp_path)
    with pytest.warns(AseUqWarning, match="differ by 1 eV"):
        store.hand_in([with_labels(atoms, energy=0.0), with_labels(atoms, energy=1.0)], {})
    assert not store.labels


def test_a_deliberate_repeat_is_a_job_of_its_own(tmp_path):
    job = Job(bulk("Cu"))
    store = LabelStore(tmp_path, Labelling())
    jobs = [job, job, replace(job, repeat=1), replace(job, settings={"kpts": (4, 4, 4)})]
    assert [job.number for job in store.register(jobs)] == [1, 1, 2, 3]
    again = LabelStore(tmp_path, Labelling()).register(jobs[::-1])
    assert [job.number for job in again] == [3, 2, 1, 1]
