"""Barriers, melting points and diffusion coefficients, computed directly with the reference.

    python direct_sampling.py NAME ...

`published_sampling.py` holds the product's results against these. Nothing here uses the package.
Barriers come from umbrella sampling with xTB and WHAM. Melting points come from coexistence at
constant enthalpy, and diffusion from runs at constant energy, both with asap3, which is a fast EMT.
Each result is kept in the cache folder.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.md import Langevin, VelocityVerlet
from ase.md.velocitydistribution import Stationary, thermalize_momenta
from ase.optimize import BFGS
from scipy.special import logsumexp
from tblite.ase import TBLite
from tblite.interface import Calculator

CACHE = Path(__file__).parent / "cache" / "direct_sampling"
TEMPERATURE = 300.0
KT = units.kB * TEMPERATURE
BLOCKS = 8


class Barrier(NamedTuple):
    """A torsion (four indices) or a proton transfer (donor, proton and acceptor)."""

    atoms: Atoms
    indices: tuple[int, ...]
    basin: float
    top: float


def nitrous_acid():
    """Return HONO in its trans form."""
    return Atoms("HONO", [(-0.2, 0.95, 0), (0, 0, 0), (1.42, 0, 0), (1.83, -1.1, 0)])


def malonaldehyde(symbols="C3O2H4"):
    """Return the enol, with the proton 5 on the oxygen 3."""
    places = [(0, 1.1), (1.2, 0.42), (-1.24, 0.36), (1.29, -0.9), (-1.29, -0.88), (0.35, -1.25)]
    places += [(0, 2.18), (2.17, 0.92), (-2.18, 0.94)]
    return Atoms(symbols, [(x, y, 0) for x, y in places])


def barriers():
    """Return the barriers by their names."""
    return {
        "formic acid": Barrier(molecule("HCOOH"), (2, 1, 0, 3), 0, 95),
        "peroxide": Barrier(molecule("H2O2"), (2, 0, 1, 3), 130, 0),
        "glyoxal": Barrier(molecule("OCHCHO"), (2, 0, 1, 4), 180, 90),
        "malonaldehyde": Barrier(malonaldehyde(), (3, 5, 4), -0.65, 0),
        "nitrous acid": Barrier(nitrous_acid(), (0, 1, 2, 3), 180, 90),
        "thiomalonaldehyde": Barrier(malonaldehyde("C3OSH4"), (3, 5, 4), -0.9, -0.2),
        "methanethiol": Barrier(molecule("CH3SH"), (2, 1, 0, 3), 180, 120),
    }


def relaxed(atoms):
    """Return xTB's minimum next to a structure."""
    atoms = atoms.copy()
    atoms.calc = TBLite(method="GFN2-xTB", verbosity=0)
    BFGS(atoms, logfile=None).run(0.01)
    return atoms.copy()


def coordinate_of(positions, indices):
    """Return the dihedral in degrees, or the difference of distances in Å, of (..., N, 3)."""
    bonds = np.moveaxis(np.diff(positions[..., indices, :], axis=-2), -2, 0)
    lengths = np.linalg.norm(bonds, axis=-1)
    if len(indices) == 3:
        return lengths[0] - lengths[1]
    first, second = np.cross(bonds[:-1], bonds[1:])
    sine = lengths[1] * (bonds[0] * second).sum(axis=-1)
    return np.degrees(np.arctan2(sine, (first * second).sum(axis=-1)))


def umbrella_series(barrier, centres, width, steps, rng):
    """Return the coordinate (windows, steps) of one xTB run that visits the centres in turn."""
    atoms = relaxed(barrier.atoms)
    positions = atoms.get_positions()
    xtb = Calculator("GFN2-xTB", atoms.numbers, positions / units.Bohr)
    xtb.set("verbosity", 0)
    result = None
    masses = np.where(atoms.numbers == 1, 5.0, 12.0)[:, None]
    thermal = np.sqrt(KT / masses)
    velocities = thermal * rng.normal(size=positions.shape)
    moves = 1e-6 * np.eye(positions.size).reshape(-1, *positions.shape)
    moves = np.concatenate([0 * moves[:1], moves])
    timestep = 2 * units.fs
    warm_up = 400
    series = np.zeros((len(centres), warm_up + steps))
    before = coordinate_of(positions, barrier.indices)
    for window, centre in enumerate(centres):
        for step in range(warm_up + steps):
            moving = centre + wrapped(before - centre) * max(1 - 2 * step / warm_up, 0)
            xtb.update(positions / units.Bohr)
            result = xtb.singlepoint(result)
            values = coordinate_of(positions + moves, barrier.indices)
            gradient = wrapped(values[1:] - values[0]).reshape(-1, 3) / 1e-6
            forces = -result.get("gradient") * units.Hartree / units.Bohr
            forces -= KT / width**2 * wrapped(values[0] - moving) * gradient
            series[window, step] = centre + wrapped(values[0] - centre)
            velocities += timestep * forces / masses
            positions += timestep / 2 * velocities
            decay = 0.95 if step < warm_up else 0.99
            kicks = thermal * rng.normal(size=positions.shape)
            velocities = decay * velocities + np.sqrt(1 - decay**2) * kicks
            positions += timestep / 2 * velocities
        before = centre
    return series[:, warm_up:]


def wrapped(change):
    """Return a change of a dihedral within ±180°. A change of a distance stays as it is."""
    return (change + 180) % 360 - 180


def wham(series, centres, width, points):
    """Return the free energy in eV at some points, from a parabola through the bins near each."""
    edges = np.arange(series.min(), series.max() + width / 8, width / 8)
    middles = (edges[1:] + edges[:-1]) / 2
    counts = np.histogram(series, edges)[0]
    biases = (middles - centres[:, None]) ** 2 / (2 * width**2)
    offsets = np.zeros(len(centres))
    for _ in range(3000):
        logarithms = np.log(counts + 1e-300) - logsumexp(offsets[:, None] - biases, axis=0)
        offsets = -logsumexp(logarithms - biases, axis=1)
    values = []
    for point in points:
        near = (abs(middles - point) < 1.5 * width) & (counts > 0)
        parabola = np.polyfit(middles[near] - point, logarithms[near], 2, w=np.sqrt(counts[near]))
        values.append(-KT * parabola[-1])
    return np.array(values)


def direct_barrier(barrier, total_steps=160_000):
    """Return the barrier in eV, and its standard error from a jackknife over time."""
    width = 5.0 if len(barrier.indices) == 4 else 0.04
    count = round(abs(barrier.top - barrier.basin) / (2 * width)) + 1
    centres = np.linspace(barrier.basin, barrier.top, count)
    steps = total_steps // count // BLOCKS * BLOCKS
    series = umbrella_series(barrier, centres, width, steps, np.random.default_rng(0))
    blocks = series.reshape(count, BLOCKS, -1)
    samples = [series, *(np.delete(blocks, block, axis=1) for block in range(BLOCKS))]
    ends = barrier.basin, barrier.top
    value, *others = (np.diff(wham(sample, centres, width, ends))[0] for sample in samples)
    return value, np.std(others) * np.sqrt(BLOCKS - 1)


def attach_fast_emt(atoms):
    """Attach asap3's EMT, with the cutoff of ASE's.

    asap3 takes its cutoff from the largest element that it has seen, and ASE from silver. For
    nickel, that changes the energy of a hot crystal by over 10 meV for each atom.
    """
    from asap3 import EMT

    numbers = atoms.get_atomic_numbers()
    atoms.symbols[0] = "Ag"
    atoms.calc = EMT()
    atoms.get_potential_energy()
    atoms.numbers = numbers


def direct_melting_point(symbol, repeats=(6, 6, 14), steps=16_000):
    """Return the melting point in K at zero pressure, and its standard error.

    At constant enthalpy, the latent heat draws the temperature of two phases to the melting point.
    The pressure is kept by weak coupling. A first run finds the temperature to begin at.
    """
    rng = np.random.default_rng(0)

    def run(atoms, steps, axes, temperature=None, is_free=True):
        """Return the temperatures of a run, whose cell moves along these ``axes``."""
        masses = atoms.get_masses()[:, None]
        timestep = 0.9 * np.sqrt(masses[0, 0]) * units.fs
        temperatures = []
        enthalpy = atoms.get_total_energy()
        for step in range(steps):
            forces = atoms.get_forces() * is_free
            momenta = atoms.get_momenta() * is_free + timestep / 2 * forces
            atoms.positions += timestep * momenta / masses
            atoms.set_momenta(momenta + timestep / 2 * atoms.get_forces() * is_free)
            temperatures.append(atoms.get_temperature() / np.mean(is_free))
            if step % 10:
                continue
            if temperature:
                ratio = np.clip(temperature / temperatures[-1], 0.5, 2)
                atoms.set_momenta(atoms.get_momenta() * ratio**0.15)
            else:  # weak coupling drains some energy, which is given back
                ratio = 1 + 0.2 * (enthalpy - atoms.get_total_energy()) / atoms.get_kinetic_energy()
                atoms.set_momenta(atoms.get_momenta() * np.sqrt(ratio))
            stress = atoms.get_stress(include_ideal_gas=True)[:3]
            atoms.set_cell(atoms.cell * (1 - 0.03 * stress * axes), scale_atoms=True)
        return np.array(temperatures)

    def coexist(repeats, temperature, steps):
        """Return the temperatures at constant enthalpy, and the share of atoms that flow."""
        atoms = bulk(symbol, cubic=True).repeat(repeats)
        attach_fast_emt(atoms)
        spread = np.sqrt(2 * units.kB * temperature * atoms.get_masses())[:, None]
        atoms.set_momenta(spread * rng.normal(size=(len(atoms), 3)))
        atoms.set_momenta(atoms.get_momenta() - atoms.get_momenta().mean(axis=0))
        run(atoms, 800, np.ones(3), temperature)
        is_free = atoms.get_scaled_positions()[:, 2:] > 0.4
        run(atoms, 600, np.zeros(3), 3.5 * temperature, is_free)
        run(atoms, 100, np.zeros(3), temperature, is_free)
        atoms.set_momenta(atoms.get_momenta() - atoms.get_momenta().mean(axis=0))
        run(atoms, 500, np.array([0, 0, 1]), temperature)
        temperatures = run(atoms, steps, np.array([0, 0, 1]))
        before = atoms.get_positions()
        run(atoms, 600, np.array([0, 0, 1]))
        moves = atoms.positions - before
        moves = np.linalg.norm(moves - np.median(moves, axis=0), axis=1)
        return temperatures[steps // 6 :], np.mean(moves > 1.5)

    guess = coexist((5, 5, 12), MELTING_GUESSES[symbol], 3000)[0][-1500:].mean()
    temperatures, flowing = coexist(repeats, guess, steps)
    assert 0.15 < flowing < 0.8, f"one phase has gone, since {flowing:.0%} of the atoms flow"
    means = [block.mean() for block in np.array_split(temperatures, BLOCKS)]
    print(f"{symbol}: began at {guess:.0f} K, and {flowing:.0%} flow", np.round(means))
    return temperatures.mean(), np.std(means, ddof=1) / np.sqrt(BLOCKS)


MELTING_GUESSES = {"Cu": 1300, "Al": 870, "Ni": 1950, "Pd": 1210, "Pt": 1350}
"""K. Where the search for each metal's melting point begins."""


LIQUIDS = {
    "liquid Cu": ("Cu", 3.8, 1800),
    "liquid Al": ("Al", 4.3, 1300),
    "liquid Pd": ("Pd", 4.1, 1900),
    "liquid Au": ("Au", 4.25, 1400),
}
"""Each liquid's element, the lattice constant of its cell in Å, and its temperature in K."""


def liquid(name):
    """Return 100 molten atoms, with asap3 attached."""
    symbol, constant, temperature = LIQUIDS[name]
    atoms = bulk(symbol, a=constant, cubic=True).repeat(3)[:-8]
    attach_fast_emt(atoms)
    rng = np.random.default_rng(0)
    for heat in (2, 1):
        settings = {"temperature_K": heat * temperature, "friction": 0.1, "fixcm": False}
        Langevin(atoms, 4 * units.fs, rng=rng, **settings).run(1000)
    return atoms


def direct_diffusion(name, runs=200):
    """Return the coefficient in cm²/s, as the MSD's slope from 1 to 3 ps, and its error."""
    atoms = liquid(name)
    rng = np.random.default_rng(1)
    slopes = []
    for _ in range(runs):
        thermalize_momenta(atoms, LIQUIDS[name][2], rng=rng)
        Stationary(atoms, preserve_temperature=False)
        dynamics = VelocityVerlet(atoms, 5 * units.fs)
        positions = np.array([atoms.get_positions() for _ in dynamics.irun(1000)])[::20]
        early, late = (np.mean((positions[lag:] - positions[:-lag]) ** 2) for lag in (10, 30))
        slopes.append(0.1 * (late - early) / (2 * 2000))
    return np.mean(slopes), np.std(slopes) / np.sqrt(runs)


def direct(name):
    """Return a system's barrier, melting point or diffusion coefficient, and its standard error."""
    path = CACHE / f"{name}.json"
    if not path.exists():
        if name in barriers():
            found = direct_barrier(barriers()[name])
        else:
            found = direct_diffusion(name) if name in LIQUIDS else direct_melting_point(name)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, *direct(name), flush=True)
