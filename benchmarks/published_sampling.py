"""`diffusion`, `free_energy_profile` and `melting_point`, against `direct_sampling.py`.

    python published_sampling.py NAME ...

A name is one of that script's barriers, liquids or metals. Each first runs with an oracle, from a
model that knows only rattled copies of its start. Then it runs with a model alone, which has had a
short training on a few of those labels. `published.py summary` pools the results.

Targets, with an oracle
- Diffusion is within twice its bar, which is under 15%, from at most 80 labels.
- A barrier is within twice its bar, which is under 0.5 kcal/mol, from at most 200 labels.
- A melting point is within twice its bar, which is under 3%, from at most 120 labels.
"""

import sys
import tempfile
import time
from pathlib import Path

import ase.io
import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from direct_sampling import LIQUIDS, barriers, direct, liquid, relaxed
from published import keep, rough_model, xtb

from ase_uq import GMPPotential, UncertainCalculator, diffusion, free_energy_profile, melting_point
from ase_uq.dynamics.coordinates import Transfer


def model_from_labels(folder, count, rng):
    """Train briefly on a few labels of a run folder, and calibrate on twenty others."""
    frames = ase.io.read(folder / "labels.db", ":")
    frames = [frames[index] for index in rng.permutation(len(frames))]
    potential = GMPPotential(seed=0).fit(frames[:count], max_steps=300)
    return UncertainCalculator(potential).calibrate(frames[-20:], frames[:count])


def barrier_of(name, model, **settings):
    """Return a barrier and the whole result."""
    barrier = barriers()[name]
    atoms = relaxed(barrier.atoms)
    is_transfer = len(barrier.indices) == 3
    coordinate = Transfer(atoms, barrier.indices) if is_transfer else barrier.indices
    grid = np.linspace(barrier.basin, barrier.top, 11)
    found = free_energy_profile(model, atoms, coordinate, grid, **settings)
    return found.difference(barrier.top, barrier.basin), found


def diffusion_of(name, model, **settings):
    """Return a diffusion coefficient and the whole result."""
    symbol, _, temperature = LIQUIDS[name]
    atoms = liquid(name).copy()
    found = diffusion(model, atoms, temperature=temperature, steps=8000, timestep=5, **settings)
    return found.coefficients[symbol], found


def melting_point_of(name, model, **settings):
    """Return a melting point and the whole result."""
    found = melting_point(model, bulk(name), **settings)
    return found.temperature, found


def run(name):
    """Run one system with an oracle, and then with a model alone."""
    rng = np.random.default_rng(0)
    true, true_error = direct(name)
    system = name
    if name in barriers():
        kind = "barrier"
        compute = barrier_of
        model = rough_model(relaxed(barriers()[name].atoms), xtb, rng, 40, 0.06, 150)
    else:
        kind = "diffusion" if name in LIQUIDS else "melting point"
        compute = diffusion_of if name in LIQUIDS else melting_point_of
        system = name if name in LIQUIDS else f"melting {name}"
        model = rough_model(bulk(name.split()[-1]).repeat(3), EMT, rng, 8, 0.15, 60)
    print(f"{name}, direct: {true:.4g} ± {true_error:.1g} (standard error)")
    for oracle in ("xtb" if kind == "barrier" else "emt", None):
        folder = Path(tempfile.mkdtemp())
        began = time.monotonic()
        estimate, found = compute(name, model, oracle=oracle, directory=folder)
        source = "oracle" if oracle else "model"
        keep(kind, system, source, estimate, true)
        cost = f"{found.labels} labels, {time.monotonic() - began:.0f} s"
        print(f"  {source}: {estimate}; {cost}; {estimate.reason}", flush=True)
        if oracle:
            model = model_from_labels(folder, 30 if kind == "barrier" else 20, rng)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run(name)
