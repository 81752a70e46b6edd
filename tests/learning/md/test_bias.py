"""The bias that pulls walkers away from the training data."""

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_forces
from helpers import SEED

from ase_uq import Guard
from ase_uq.dynamics import Thermostat
from ase_uq.learning.md.bias import BiasedCalculator, UncertaintyBiasChoices


def test_the_bias_climbs_the_distance_and_its_frames_never_calibrate(learner, calc, copper):
    weights = np.random.default_rng(SEED).normal(size=(8, 64))

    class Along(EMT):
        def calculate(self, atoms, *_):
            self.atoms = atoms.copy()
            self.results = {"energy": (weights * calc.potential.latents(atoms)).sum()}

    probe = copper.copy()
    probe.calc = Along()
    forces = calc.potential.along_latents(probe, weights).forces
    np.testing.assert_allclose(forces, calculate_numerical_forces(probe, 1e-4), atol=1e-4)

    def reached(bias):
        run = learner(f"run-{bias}", oracle=EMT)
        options = {"guard": Guard(max_novelty=1e9), "bias": bias, "audit_rate": 0.01}
        run.learn_from_md(Thermostat(100, 5), copper, steps=300, max_labels=3, **options)
        frames = ase.io.read(run.directory / "walker-0.extxyz", ":")
        np.testing.assert_allclose(frames[2].get_forces(), calc.get_forces(frames[2]), atol=1e-5)
        spread = np.mean([calc.results_of(a).bars.signals.atom_mahalanobis for a in frames[5:]])
        return spread, {atoms.info["role"] for atoms in run.labelled}

    plain = reached(0)
    biased = reached(0.6)
    assert biased[0] > plain[0]  # the two runs share their noise
    assert (plain[1], biased[1]) == ({"calibration"}, {"training"})


def test_the_bias_has_its_share_of_the_force_and_points_away_from_the_data(calc, copper):
    forces = copper.get_forces()
    pull = BiasedCalculator.around(calc, 0.6, UncertaintyBiasChoices()).get_forces(copper) - forces
    usual_pull, usual_force = np.linalg.norm([pull, forces], axis=2).mean(axis=1)
    assert usual_pull == pytest.approx(0.6 * usual_force, rel=0.1)
    pulled = copper.copy()
    pulled.positions += 1e-3 * pull
    before, after = (calc.results_of(a).bars.signals.atom_mahalanobis for a in (copper, pulled))
    assert after.sum() > before.sum()
