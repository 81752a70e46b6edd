"""A user's subclass of a potential is saved and checked as itself."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import SEED

from ase_uq import (
    ActiveLearner,
    GMPPotential,
    InputError,
    ModelFileError,
    UncertainCalculator,
    check_potential,
)
from ase_uq.potentials import base


class Softening:
    factor = 0.5

    def predict(self, atoms):
        plain = super().predict(atoms)
        return replace(plain, forces=self.factor * plain.forces)


class Softened(Softening, GMPPotential):
    pass


def test_a_subclass_is_calibrated_saved_and_learned_as_itself(water_frames, tmp_path, monkeypatch):
    training = water_frames[:25]
    calibration = water_frames[25:45]
    atoms = water_frames[45]
    calc = UncertainCalculator(Softened(seed=SEED).fit(training, max_steps=100))
    calc.calibrate(calibration, training).save(path := tmp_path / "soft.uq")
    lengths = np.linalg.norm([own.get_forces() for own in calibration], axis=2)
    assert calc.calibration.errors.force_errors.mean() > 0.4 * lengths.mean()
    np.testing.assert_array_equal(
        UncertainCalculator.load(path).get_forces(atoms), calc.get_forces(atoms)
    )
    data = {"training": training, "calibration": calibration, "fit_options": {"max_steps": 3}}
    learner = ActiveLearner(calc, **data, directory=tmp_path / "run")
    learner.learn_from_pool(water_frames[45:], 1, 4)
    assert type(learner.calculator.potential) is Softened

    calc.potential.factor = 0.7
    for own in (
        fresh := UncertainCalculator(calc.potential),
        calc.calibrate(calibration, training),
    ):
        with pytest.raises(InputError, match="loaded again, it would be another potential"):
            own.save(path)
    with pytest.raises(InputError, match="loaded again"):
        ActiveLearner(fresh, **data, directory=tmp_path / "other")
    monkeypatch.delitem(base.USER_BACKENDS, "Softened")
    with pytest.raises(ModelFileError, match=r"backend 'Softened'\. Import"):
        UncertainCalculator.load(path)

    (listing := tmp_path / "soft-1.dist-info").mkdir()
    (listing / "METADATA").write_text("Name: soft\nVersion: 1\n")
    (listing / "entry_points.txt").write_text(f"[ase_uq.backends]\nSoftened = {__name__}:Softened")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(UncertainCalculator.load(path).potential) is Softened


def test_a_subclass_whose_arguments_would_be_lost_is_not_saved(tmp_path):
    class Scaled(GMPPotential):
        def __init__(self, factor=1.0, **options):
            super().__init__(**options)
            self.factor = factor

    with pytest.raises(InputError, match="own state and from_state"):
        UncertainCalculator(Scaled(2.0)).save(tmp_path / "model.uq")


def test_check_potential_tries_batches_and_saving(water_frames):
    class Careless(Softened):
        conservative = False

        def predict_all(self, frames, device="cpu"):
            return GMPPotential.predict_all(self, frames)

    potential = Careless().fit(water_frames, max_steps=20)
    potential.factor = 0.7
    assert check_potential(potential, water_frames[0].copy()) == [
        "a batch gives other forces than a single call",
        "after saving and loading, it gives other forces",
    ]
