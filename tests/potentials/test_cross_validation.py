"""The folds and residuals that corrections, tuned networks and students share."""

import numpy as np
import pytest

from ase_uq import Prediction
from ase_uq.potentials.adapted.cross_validation import (
    Residual,
    as_held_out,
    assign_folds,
    mean_error,
    residuals_of,
)


def test_copies_share_a_fold_and_the_rest_is_always_trained_on():
    folds = assign_folds(np.array([7, 3, 7, 5]), np.array([5, 7]), np.array([0, 1]))
    assert folds.tolist() == [1, -1, 1, 0]


def test_what_either_side_lacks_is_unknown():
    prediction = Prediction(3.0, None, np.ones((2, 3)))
    reference = Prediction(1.0, None, np.full((2, 3), 0.25), stress=np.ones(6))
    residual = Residual.between(prediction, reference, 2)
    assert residual.energy == 2
    np.testing.assert_array_equal(residual.forces, np.full((2, 3), 0.75))
    assert np.isnan(residual.stress).all()


def test_the_mean_error_counts_only_known_forces():
    energy_only = Residual.unknown(4)._replace(energy=4.0)
    one_atom_fixed = Residual(6.0, np.array([[4.0] * 3, [np.nan] * 3]), np.zeros(6))
    assert mean_error([energy_only]) == pytest.approx(1)
    assert mean_error([one_atom_fixed]) == pytest.approx(np.hypot(3, 4))
    assert mean_error([energy_only, one_atom_fixed]) == pytest.approx(3)


def test_a_record_gives_back_the_residuals_of_structures_of_different_sizes():
    residuals = [Residual(1.0, np.arange(9.0).reshape(3, 3), np.ones(6)), Residual.unknown(2)]
    held_out = as_held_out(np.array([7, 3]), np.array([0, -1]), residuals)
    assert held_out.sizes.tolist() == [3, 2]
    np.testing.assert_equal(residuals_of(held_out), residuals)
