"""Recalled structures span a model's data, and those held out measure what a retraining loses."""

import re

import numpy as np
import pytest
from ase.cluster import Icosahedron
from helpers import SEED, force_mae
from samples import rattled

from ase_uq import UncertainCalculator
from ase_uq.learning.recall.loss import bar_notes, loss_notes
from ase_uq.learning.recall.memory import Memory
from ase_uq.learning.recall.search import HELD_OUT, USE, recalled
from ase_uq.learning.recall.settings import RecallSettings
from ase_uq.potentials.registry import rebuilt
from ase_uq.structures.identity import structure_keys

SHORT_SEARCH = RecallSettings(trials=250, md_atom_budget=40)


@pytest.fixture(scope="module")
def frames(model_paths):
    model = UncertainCalculator.load(model_paths("gmp")).model
    return recalled(model, [Icosahedron("Cu", 2)], SEED, SHORT_SEARCH)


def test_the_recalled_structures_reach_the_most_strained_of_the_data(calc, frames, alloy_sets):
    training = Memory(calc.model, frames, SHORT_SEARCH).training([], [])
    real = alloy_sets[0]
    formulas = {atoms.get_chemical_formula() for atoms in training}
    assert formulas >= {atoms.get_chemical_formula() for atoms in real}
    large_force = np.quantile([atoms.get_forces().std() for atoms in real], 0.9)
    assert max(atoms.get_forces().std() for atoms in training) > large_force


def test_the_result_states_a_loss_of_about_its_true_size(calc, frames, alloy_sets):
    memory = Memory(calc.model, frames, SHORT_SEARCH)
    held_out = [atoms for atoms in frames if atoms.info[USE] == HELD_OUT]
    assert not np.isin(structure_keys(held_out), structure_keys(memory.training([], []))).any()
    assert not loss_notes(calc.calibration, calc.potential, held_out, SHORT_SEARCH)

    forgetful = rebuilt(calc.potential)
    forgetful.retrain(rattled(lambda rng: Icosahedron("Cu", 2), 4, 0, 0.1), [], max_steps=30)
    fresh = alloy_sets[2][:40]
    assert force_mae(forgetful, fresh) > 3 * force_mae(calc.potential, fresh)
    errors = [forgetful.predict(atoms).forces - atoms.get_forces() for atoms in fresh]
    true_error = np.linalg.norm(np.concatenate(errors), axis=1).mean()
    note = memory.notes(UncertainCalculator(forgetful).model, [], [])[-1]
    stated = float(re.search(r"forces have changed by ([\d.]+) meV/Å", note)[1]) / 1e3
    assert true_error / 2 < stated < 2 * true_error


def test_the_result_says_when_the_bars_on_the_old_data_have_shrunk(known_errors, alloy_sets):
    wide = known_errors([0.1] * 12).model
    narrow = known_errors([0.04] * 12).model
    frames = alloy_sets[2][:5]
    assert "shrunk to 40%" in bar_notes(wide, narrow, frames, SHORT_SEARCH)[0]
    assert not bar_notes(narrow, wide, frames, SHORT_SEARCH)
