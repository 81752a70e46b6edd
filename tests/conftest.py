import os
import runpy
from functools import partial
from pathlib import Path

import ase.io
import ase.parallel
import numpy as np
import pytest
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.optimize import BFGS
from copper_properties import lattice_and_stiffness, vacancy
from helpers import SEED
from models.make import STORED, potential_in
from samples import alloy_training, alloys, off_by, rattled, strained_alloy

from ase_uq import ActiveLearner, CalculatorPotential, UncertainCalculator

ase.parallel.world.comm = ase.parallel.DummyMPI()  # also once LAMMPS has imported mpi4py


@pytest.fixture(scope="session")
def data():
    """The folder of public reference data."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("ASE_UQ_DATA", default))
    if not folder.is_dir():
        reason = f"no reference data in {folder}; point ASE_UQ_DATA at them"
        (pytest.fail if os.environ.get("ASE_UQ_REQUIRE_DATA") else pytest.skip)(reason)
    return folder


@pytest.fixture(scope="session")
def alloy_sets():
    """Independent draws of copper with some silver: training, calibration and test."""
    return [alloy_training(), alloys(150, 1), alloys(300, 2)]


@pytest.fixture(scope="session")
def water_frames():
    return rattled(lambda rng: molecule("H2O"), 60, 5, 0.08)


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """One folder for all workers of this run, so that none repeats what another has made."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def potentials(common_folder):
    """Gives a potential of support/models by its name. With another seed, it is trained anew."""
    return partial(potential_in, common_folder if SEED else STORED)


@pytest.fixture(scope="session")
def model_paths(alloy_sets, potentials, common_folder):
    """Gives the file of a calibrated alloy model, for the name of a backend."""
    training, calibration, _ = alloy_sets

    def saved(backend):
        if not (path := common_folder / backend / "alloy.uq").exists():
            path.parent.mkdir(exist_ok=True)
            calc = UncertainCalculator(potentials(backend))
            calc.calibrate(calibration, training=training).save(path)
        return path

    return saved


@pytest.fixture
def backend():
    """A test that is marked `each_backend` runs with each in turn."""
    return "gmp"


@pytest.fixture
def model_path(model_paths, backend):
    return model_paths(backend)


@pytest.fixture
def calc(model_path):
    return UncertainCalculator.load(model_path)


@pytest.fixture
def known_errors(alloy_sets):
    """Makes EMT with constant bars, from one structure for each error that it is to have made."""

    def make(errors):
        calc = UncertainCalculator(CalculatorPotential(EMT()), scale="constant")
        return calc.calibrate(off_by(alloy_sets[1][: len(errors)], errors), alloy_sets[0][:20])

    return make


@pytest.fixture
def copper(calc):
    atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
    atoms.rattle(0.04, seed=SEED + 1)
    atoms.calc = calc
    return atoms


@pytest.fixture(scope="session")
def gold_pool():
    """Labelled structures, of which every second holds gold, which the model has never seen."""

    def build(rng):
        atoms = strained_alloy(rng)
        atoms.symbols[rng.integers(8)] = "Au"
        return atoms

    pairs = zip(rattled(build, 150, 10, 0.15), alloys(150, 11), strict=True)
    return [atoms for pair in pairs for atoms in pair]


@pytest.fixture
def learner(calc, alloy_sets, tmp_path):
    """Makes a learner that starts from the alloy model."""

    def make(directory="run", steps=10, **options):
        start = {"training": alloy_sets[0], "calibration": alloy_sets[1]}
        options = start | {"fit_options": {"max_steps": steps}, "seed": SEED} | options
        return ActiveLearner(calc, directory=tmp_path / directory, **options)

    return make


@pytest.fixture(scope="session", autouse=True)
def own_cache(common_folder):
    """Keeps the tests out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(common_folder / "cache"))
        yield


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs a script of examples/ in an empty folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        return runpy.run_path(
            str(Path(__file__).parents[1] / "examples" / name), run_name="__main__"
        )

    return run


@pytest.fixture
def pool(gold_pool):
    return [atoms.copy() for atoms in gold_pool[1:40:2]]


@pytest.fixture
def frames(copper, tmp_path, monkeypatch):
    """Rattled copper, also saved as md.extxyz in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(SEED)
    run = [copper.copy() for _ in range(30)]
    for atoms in run:
        atoms.rattle(0.05, rng=rng)
    ase.io.write("md.extxyz", run)
    return run


@pytest.fixture(scope="module")
def copper_by_emt():
    """From ASE's own builders."""
    a, modulus = lattice_and_stiffness(EMT())
    slab = fcc111("Cu", (1, 1, 7), a=a, vacuum=6)
    one = EMT().get_potential_energy(bulk("Cu", a=a))
    slab.calc = EMT()
    BFGS(slab, logfile=None).run(0.005)
    surface = (slab.get_potential_energy() - 7 * one) / (2 * slab.cell.area(2)) * 16.02177
    return {"a": a, "modulus": modulus, "surface (111)": surface, "vacancy": vacancy(EMT())}


@pytest.fixture
def cases(data):
    return data / "cases"
