"""The time of one Langevin step in ASE, with and without bars, beside other codes."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from common import load, trained
from systems import COPPER

from ase_uq import GMPPotential, Guard, UncertainCalculator
from ase_uq.data.properties import BARS
from ase_uq.dynamics import langevin
from ase_uq.potentials.pretrained.presets import packaged_calculator
from timed import model_file, seconds

STEPS = 100
"""The MD steps that are timed in one round."""
ROUNDS = 15
"""Cases take turns, and the quickest round counts, since a shared machine only adds time."""


def step_time(start: Atoms, calculator: UncertainCalculator, bars: bool) -> float:
    """Return the ms of a step. With ``bars``, each step is guarded and reads every bar."""
    atoms = start.copy()
    atoms.calc = calculator
    dynamics = langevin(atoms, 300, rng=np.random.default_rng(0))
    run = partial(dynamics.run, STEPS)
    if bars:
        dynamics.attach(lambda: [calculator.get_property(name) for name in BARS])
        run = partial(Guard(tolerance=1e3).run, dynamics, STEPS)
    return 1e3 * seconds(run) / dynamics.nsteps


def call_time(path: list[Atoms], evaluate: Callable[[Atoms], object]) -> float:
    """Return the mean ms along a trajectory, so that neighbour lists are reused as in MD."""
    return 1e3 * seconds(lambda: list(map(evaluate, path))) / len(path)


def trajectory(start: Atoms, calculator: UncertainCalculator) -> tuple[Atoms, list[Atoms]]:
    """Run 200 steps at 300 K, and return the last frame and the frames of the second half."""
    atoms = start.copy()
    atoms.calc = calculator
    path = [atoms.copy() for _ in langevin(atoms, 300, rng=np.random.default_rng(1)).irun(200)]
    return path[-1], path[100:]


def compare(name: str, start: Atoms, with_peers: bool = True) -> None:
    """Print the times of one system's model beside EMT's and, ``with_peers``, other codes'."""
    calculator = UncertainCalculator.load(model_file(name))
    start, path = trajectory(start, calculator)
    tasks = {
        "EMT": partial(call_time, path[:20], EMT().get_forces),
        "energy and forces": partial(call_time, path, calculator.get_forces),
        "step": partial(step_time, start, calculator, bars=False),
        "step with bars": partial(step_time, start, calculator, bars=True),
    }
    if with_peers:
        with_messages = UncertainCalculator(network_with_messages(name))
        tasks["step with messages"] = partial(step_time, start, with_messages, bars=False)
    rounds = [[task() for task in tasks.values()] for _ in range(ROUNDS)]
    times = dict(zip(tasks, np.min(rounds, axis=0), strict=True))
    if with_peers:
        times |= peers(path)
    print(f"{name}, {len(start)} atoms; ms, and the ratio to EMT (target 0.5 with bars)")
    print("  targets over a plain step: 1.25 with bars (1.5 for a molecule), 2.5 with messages")
    for what, value in times.items():
        print(f"  {what}: {value:.3g}, {value / times['EMT']:.3g}")
    print(f"  with bars over without: {times['step with bars'] / times['step']:.2f}")


def network_with_messages(name: str) -> GMPPotential:
    """Return a model with messages for "copper", or for a data set of `common.load`."""
    training = COPPER.sample(200, seed=100) if name == "copper" else load(name)[0]
    return trained(f"{name}-messages", GMPPotential(message_layers=1), training)[0]


def peers(path: list[Atoms]) -> dict[str, float]:
    """Return the ms of one call of DScribe's SOAP descriptor, and of CHGNet, on these frames."""
    from dscribe.descriptors import SOAP

    start = path[0]
    soap = SOAP(species=list(start.symbols.species()), r_cut=5.5, n_max=8, l_max=3)
    soap.periodic = bool(start.pbc.any())
    boxed = [atoms.copy() for atoms in path[:2]]
    if not soap.periodic:  # CHGNet needs a periodic cell
        for atoms in boxed:
            atoms.center(vacuum=8.0)
            atoms.pbc = True
    tasks = {
        "DScribe SOAP with derivatives": partial(call_time, path[:1], soap.derivatives),
        "CHGNet": partial(call_time, boxed, packaged_calculator("chgnet").get_forces),
    }
    return {peer: min(task(), task()) for peer, task in tasks.items()}


def backends(name: str, kinds: tuple[str, ...]) -> None:
    """Print each kind of model's time without and with bars, over the GMP model's without."""
    calculators = {kind: UncertainCalculator.load(model_file(name, kind)) for kind in kinds}
    start = next(atoms for atoms in load(name)[1] if name != "silicon" or len(atoms) == 64)
    _, path = trajectory(start, calculators["gmp"])
    path = path[:30]

    def without_and_with_bars(calculator: UncertainCalculator) -> list[float]:
        def everything(atoms: Atoms) -> list:
            return [calculator.get_property(key, atoms) for key in ("forces", *BARS)]

        return [call_time(path, calculator.get_forces), call_time(path, everything)]

    times = np.min(
        [list(map(without_and_with_bars, calculators.values())) for _ in range(ROUNDS)], axis=0
    )
    for kind, (plain, bars) in zip(kinds, times / times[0, 0], strict=True):
        print(f"{name}, {kind}: {plain:.2f}, with bars {bars:.2f} (IB-UQ's targets: 1.5 and 3)")


def main() -> None:
    """Time a molecule and a metal, and then compare the kinds of model."""
    with warnings.catch_warnings(action="ignore"):
        compare("aspirin", load("aspirin")[1][0])
        compare("copper", bulk("Cu", cubic=True).repeat(3))
    backends("aspirin", ("gmp", "ensemble"))
    backends("acetylacetone", ("gmp", "ibuq", "ensemble"))
    backends("silicon", ("gmp", "ibuq"))
