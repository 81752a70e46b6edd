"""Diffusion constants under each thermostat, over those at constant energy.

Every run starts from a frame of one Langevin chain, so all are at the same temperature on average.

usage: python benchmarks/diffusion.py [RUNS [LIQUID ...]]
"""

import sys
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import BaseCalculator
from ase.calculators.emt import EMT
from common import cached, trained
from systems import sampled

from ase_uq import GMPPotential, UncertainCalculator
from ase_uq.dynamics import Thermostat

STEPS = 600
EVERY = 10
LAGS = (6, 18)
"""In frames. The slope between them leaves out the free flight at the start."""


class Argon(BaseCalculator):
    """Lennard-Jones forces between nearest images in a cubic cell, many times faster than ASE's."""

    implemented_properties = ("forces",)
    SIGMA = 3.405
    EPSILON = 119.8 * units.kB

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        same = self.atoms is not None and np.array_equal(self.atoms.positions, atoms.positions)
        return [] if same else ["positions"]

    def calculate(self, atoms: Atoms, *_: Any) -> None:
        side = atoms.cell[0, 0]
        along = atoms.positions.T.copy()
        vectors = along[:, :, None] - along[:, None]
        vectors -= side * np.rint(vectors / side)
        squares = np.einsum("kij,kij->ij", vectors, vectors)
        np.fill_diagonal(squares, np.inf)
        second = self.SIGMA**2 / squares * (squares < side**2 / 4)
        sixth = second * second * second
        strengths = 24 * self.EPSILON * sixth * (2 * sixth - 1) / squares
        self.results = {"forces": np.einsum("ij,kij->ik", strengths, vectors)}


def copper() -> Atoms:
    atoms = bulk("Cu", a=3.8, cubic=True).repeat(2)
    frames = cached("liquid-copper", lambda: sampled(atoms.copy(), EMT, 3000, 80, 0))
    potential, _ = trained("liquid-copper", GMPPotential(), frames, max_steps=300)
    # A cube of 32 atoms freezes in a long run. No crystal fits one of 41.
    liquid = bulk("Cu", "bcc", a=7.6 * (41 / 32) ** (1 / 3) / 3, cubic=True).repeat(3)
    liquid = liquid[np.random.default_rng(0).permutation(54)[:41]]
    liquid.calc = UncertainCalculator(potential)
    return liquid


def argon() -> Atoms:
    atoms = bulk("Ar", a=5.78, cubic=True).repeat(3)
    atoms.calc = Argon()
    Thermostat(300, 10, kind="langevin")(atoms).run(500)
    return atoms


class Run(NamedTuple):
    diffusion: float
    """10⁻⁵ cm²/s."""
    kelvin: float


def diffusion(atoms: Atoms, thermostat: Thermostat, rng: np.random.Generator) -> Run:
    """Move the atoms on, and return their diffusion constant and mean temperature."""
    dynamics = thermostat(atoms, rng)
    positions = []
    kelvins = []
    motions = 3 * len(atoms) - 3 * (thermostat.kind != "langevin")
    for _ in dynamics.irun(STEPS):
        if dynamics.nsteps % EVERY == 0:
            positions.append(atoms.positions - atoms.get_center_of_mass())
            kelvins.append(2 * atoms.get_kinetic_energy() / motions / units.kB)
    path = np.array(positions)
    early, late = (((path[lag:] - path[:-lag]) ** 2).sum(axis=2).mean() for lag in LAGS)
    femtoseconds = (LAGS[1] - LAGS[0]) * EVERY * dynamics.dt / units.fs
    return Run(1e4 * (late - early) / (6 * femtoseconds), np.mean(kelvins))


def at_temperature(runs: list[Run], kelvin: float) -> tuple[float, float]:
    """Return the diffusion constant and its standard error, from a line through the runs.

    Each run at constant energy has a temperature of its own, which explains much of their scatter.
    """
    constants, kelvins = np.transpose(runs)
    line, covariance = np.polyfit(kelvins - kelvin, constants, 1, cov=True)
    return line[1], np.sqrt(covariance[1, 1])


def compare(name: str, chain: Atoms, kelvin: float, timestep: float, runs: int) -> None:
    rng = np.random.default_rng(0)
    langevin = Thermostat(kelvin, timestep, kind="langevin")
    langevin(chain, rng).run(STEPS)
    found: dict[str, list[Run]] = {"nve": [], "default": [], "langevin": []}
    for _ in range(runs):
        for label, kind in (("nve", "nve"), ("default", None)):
            atoms = chain.copy()
            atoms.calc = chain.calc
            found[label].append(diffusion(atoms, Thermostat(kelvin, timestep, kind=kind), rng))
        found["langevin"].append(diffusion(chain, langevin, rng))
    nve, nve_error = at_temperature(found["nve"], kelvin)
    for label, own in found.items():
        value, error = at_temperature(own, kelvin)
        ratio_error = value / nve * np.hypot(error / value, nve_error / nve) * (label != "nve")
        plain = np.mean(own, axis=0)
        print(
            f"{name}, {label}: {value:.2f} ± {error:.2f} × 10⁻⁵ cm²/s, "
            f"{value / nve:.3f} ± {ratio_error:.3f} of nve "
            f"(plain mean {plain[0]:.2f}, at {plain[1]:.1f} K)",
            flush=True,
        )


if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 30
    print("The target for the default is 0.9 to 1.1 of nve. Errors are standard errors.")
    liquids = {"copper": (copper, 1800, 5), "argon": (argon, 94.4, 10)}
    for name in sys.argv[2:] or liquids:
        build, kelvin, timestep = liquids[name]
        compare(f"{name} at {kelvin} K", build(), kelvin, timestep, runs)
