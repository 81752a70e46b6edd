"""The fast paths give the results of the plain ones: batches, threads, torch and the searches."""

import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import SEED, each_backend
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_info, threadpool_limits
from wrappers import lennard_jones, wrapped

import ase_uq
from ase_uq import (
    CalculatorPotential,
    EnsemblePotential,
    GMPPotential,
    InputError,
    UncertainCalculator,
)
from ase_uq.data.properties import BARS
from ase_uq.runtime import threads
from ase_uq.uncertainty.latent.search import NeighborSearch

# "cpu:0" takes the torch path without a GPU.
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu:0", pytest.param("cuda", marks=CUDA)]


@each_backend
@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_batches_agree_with_single_calls(calc, alloy_sets, gold_pool, device):
    frames = [*alloy_sets[2][:6], gold_pool[0], bulk("Cu"), alloy_sets[2][6] * (4, 4, 4)]
    for atoms, result in zip(frames, calc.predict(frames, device=device), strict=True):
        for name in calc.implemented_properties:
            expected = calc.get_property(name, atoms)
            np.testing.assert_allclose(getattr(result, name), expected, rtol=1e-7, atol=1e-9)


def test_an_endless_iterator_is_streamed_and_a_bad_frame_is_named(calc, copper):
    def moving():
        for step in itertools.count():
            copper.positions[0, 0] = 1e-4 * step
            yield copper

    results = list(itertools.islice(calc.predict(moving()), 3))
    assert [result.atoms.positions[0, 0] for result in results] == [0, 1e-4, 2e-4]
    with pytest.raises(InputError, match=r"frame 600: .*overlap"):
        list(calc.predict([copper] * 600 + [copper + copper]))


@pytest.mark.parametrize("count", [2, 3])
def test_threads_change_no_result(model_path, alloy_sets, monkeypatch, count):
    atoms = alloy_sets[2][0] * (4, 6, 6)
    atoms.rattle(0.02, seed=SEED)
    found = []
    for own in (1, count):
        monkeypatch.setattr(threads, "thread_count", lambda own=own: own)
        calc = UncertainCalculator.load(model_path)
        found.append([calc.get_property(n, atoms) for n in ("energies", "forces", "stress", *BARS)])
        found[-1].append([result.uncertainty for result in calc.predict(alloy_sets[2] * 4)])
    for one, many in zip(*found, strict=True):
        np.testing.assert_allclose(many, one, rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("device", DEVICES)
def test_training_on_a_device_follows_the_cpu(alloy_sets, device):
    energies = [
        GMPPotential().fit(alloy_sets[0], max_steps=5, device=own).predict(alloy_sets[2][0]).energy
        for own in ("cpu", device)
    ]
    assert energies[1] == pytest.approx(energies[0], abs=0.02)


@pytest.mark.parametrize("width", [3, 20, 256])
@pytest.mark.parametrize("kind", ["low rank", "full rank", "duplicates"])
def test_the_search_is_exact(kind, width):
    rng = np.random.default_rng(SEED + width)
    values = rng.normal(size=(5040, width)) * (0.6 if kind == "low rank" else 1) ** np.arange(width)
    values = values[rng.integers(30, size=5040)] if kind == "duplicates" else values
    points, queries = np.split(values.astype(np.float32), [5000])
    queries = queries * np.repeat([1, 1, 30, 1e6], 10)[:, None]
    for neighbors in (1, 10, 300):
        expected = np.sort(cdist(queries, points), axis=1)[:, :neighbors].mean(axis=1)
        found = NeighborSearch(points).mean_distance(queries, neighbors)
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("home", ["writable", "blocked"])
@pytest.mark.slow
def test_it_runs_where_the_install_cannot_be_written(tmp_path, home):
    """Files stand where the cache folders would go, which stops root too."""
    source = Path(ase_uq.__file__).parent
    skipped = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(source, tmp_path / "ase_uq", ignore=skipped)
    for place in (package / "structures/__pycache__", tmp_path / "blocked"):
        place.touch()
    script = (
        "from ase import Atoms; from ase_uq.structures import neighbors as n;"
        "print(n.__file__, n.find_pairs(Atoms('H2', [[0, 0, 0], [0, 0, 1]]), 2).distances())"
    )
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / home))
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert output.decode().strip() == f"{package / 'structures/neighbors.py'} [1.]"


@pytest.mark.slow
def test_absurd_input_is_refused_under_caps_on_memory_and_time(model_path):
    script = f"""
import resource
import numpy as np
from ase import Atoms
from ase.build import bulk
from ase_uq import GMPDescriptor, InputError, UncertainCalculator
calc = UncertainCalculator.load({str(model_path)!r})
calc.get_forces(bulk("Cu"))
used = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
resource.setrlimit(resource.RLIMIT_CPU, (int(used) + 20,) * 2)
resource.setrlimit(resource.RLIMIT_DATA, (2**31,) * 2)
in_nanometres = bulk("Cu", a=0.36, cubic=True).repeat(4)
in_a_speck = Atoms("Cu30000", np.random.default_rng(0).random((30000, 3)))
crammed = Atoms("Cu3000", in_a_speck.positions[:3000], cell=[0.3] * 3, pbc=True)
far = Atoms("Cu2", [[0, 0, 0], [1e300, 0, 0]])
for atoms in (bulk("Cu", a=1e-4), in_nanometres, in_a_speck, crammed, far, None):
    try:
        calc.get_forces(atoms) if atoms else GMPDescriptor(np.linspace(1, 2, 64), range(13))
    except InputError:
        print("refused")
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment).count(b"\n") == 6
    )


@pytest.mark.skipif(sys.platform == "darwin", reason="Accelerate's threads cannot be set")
def test_the_blas_library_is_found_and_held_to_one_thread():
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"), threads.one_blas_thread:
        assert 1 in counts()


@pytest.mark.parametrize("kind", ["gmp", "ibuq", "wrapped", "ensemble"])
def test_threads_that_share_a_calculator_get_their_own_results(model_paths, alloy_sets, kind):
    calc = UncertainCalculator.load(model_paths("ibuq" if kind == "ibuq" else "gmp"))
    if kind == "wrapped":
        calc = wrapped(lennard_jones(), alloy_sets)
    elif kind == "ensemble":
        calc = UncertainCalculator(EnsemblePotential([calc.potential, CalculatorPotential(EMT())]))
        calc.calibrate(alloy_sets[1][:12], training=alloy_sets[0][:12])
    frames = [own.repeat((1 + i % 2, 1, 1)) for i, own in enumerate(alloy_sets[2][:40])]

    def ask(atoms):
        names = ("energy", "stress", "uncertainty", "force_uncertainty")
        return np.hstack([calc.get_property(name, atoms) for name in names])

    expected = list(map(ask, frames))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(ask, frames))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), 1e-7, 1e-10)
