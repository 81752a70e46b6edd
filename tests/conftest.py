import os
from pathlib import Path

import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from helpers import labelled

from ase_uq import GMPPotential, UncertainCalculator


@pytest.fixture(scope="session")
def data():
    """The folder of public reference data."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("ASE_UQ_DATA", default))
    if not folder.is_dir():
        reason = f"no reference data in {folder}; point ASE_UQ_DATA at them"
        (pytest.fail if os.environ.get("ASE_UQ_REQUIRE_DATA") else pytest.skip)(reason)
    return folder


def rattled(build, count, seed, size):
    rng, frames = np.random.default_rng(seed), []
    for _ in range(count):
        atoms = build(rng)
        atoms.rattle(size * rng.uniform(0.3, 1), rng=rng)
        frames.append(labelled(atoms, EMT()))
    return frames


def strained_alloy(rng):
    atoms = bulk("Cu", a=3.65, cubic=True).repeat((2, 1, 1))
    atoms.symbols[rng.permutation(8)[: rng.integers(3)]] = "Ag"
    atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True)
    return atoms


@pytest.fixture(scope="session")
def alloy_sets():
    """Independent draws of copper with some silver: training, calibration and test."""
    return [rattled(strained_alloy, n, seed, 0.15) for seed, n in enumerate((150, 150, 300))]


@pytest.fixture(scope="session")
def water_frames():
    return rattled(lambda rng: molecule("H2O"), 60, 5, 0.08)


@pytest.fixture(scope="session")
def model_path(alloy_sets, tmp_path_factory):
    training, calibration, _ = alloy_sets
    potential = GMPPotential(seed=0).fit(training, max_steps=700)
    path = tmp_path_factory.mktemp("model") / "alloy.uq"
    UncertainCalculator(potential).calibrate(calibration, training=training).save(path)
    return path


@pytest.fixture
def calc(model_path):
    return UncertainCalculator.load(model_path)


@pytest.fixture
def copper(calc):
    atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
    atoms.rattle(0.04, seed=1)
    atoms.calc = calc
    return atoms
