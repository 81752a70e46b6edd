"""One model of several charges and spins, beside a separate model for each state.

    python states.py [SET ...]

The labels are those of GFN2-xTB, on frames of MD in each state. Test frames come from other runs.
The last set was chosen after the method was fixed.

Targets
- One model has at most 1.25 times the force error of separate models.
- Ionisation energies and proton affinities of held-out geometries are within 30 meV.
"""

import sys
import warnings
from functools import partial

import numpy as np
from ase import Atoms
from ase.build import molecule
from common import cached, force_errors, trained
from corpus.molecules import relaxed
from corpus.sampling import labelled, runs
from systems import xtb

from ase_uq import GMPPotential, UncertainCalculator, energy_difference

KELVIN = 500
STEPS_FOR_A_STATE = 1500
"""The common model gets as many steps as the separate ones together."""


def in_state(atoms: Atoms, charge: int, unpaired: int) -> Atoms:
    """Return a copy that states its charge and spin in the way that xTB reads."""
    copy = atoms.copy()
    copy.set_initial_charges(np.eye(len(atoms))[0] * charge)
    copy.set_initial_magnetic_moments(np.eye(len(atoms))[0] * unpaired)
    return copy


def protonated(name: str, site: int) -> Atoms:
    """Return the molecule with a proton on one atom, away from that atom's nearest neighbours."""
    atoms = molecule(name)
    vectors = atoms.positions[site] - atoms.positions
    away = vectors[np.linalg.norm(vectors, axis=1) < 1.6].sum(axis=0)
    atoms.append("H")
    atoms.positions[-1] = atoms.positions[site] + away / np.linalg.norm(away)
    return in_state(atoms, 1, 0)


def states_of(name: str, *states: tuple[int, int]) -> list[Atoms]:
    """Return a molecule with each of these charges and numbers of unpaired electrons."""
    return [in_state(molecule(name), *state) for state in states]


SETS = {
    "acetone and its cation": lambda: states_of("CH3COCH3", (0, 0), (1, 1)),
    "methylamine, protonated": lambda: [molecule("H3CNH2"), protonated("H3CNH2", 1)],
    "thiophene: cation, anion, triplet": lambda: states_of(
        "C4H4S", (0, 0), (1, 1), (-1, 1), (0, 2)
    ),
}
"""Each set's starting structures. The first is the neutral ground state."""


def frames_of(name: str) -> list[tuple[list[Atoms], ...]]:
    """Return each state's training, calibration and test frames."""
    found = []
    for start in SETS[name]():
        build = partial(lambda atoms, seed: atoms.copy(), relaxed(start))
        draws = ((range(5), 40), (range(50, 53), 10), (range(100, 103), 15))
        found.append(tuple(runs(build, xtb, KELVIN, seeds, each) for seeds, each in draws))
    return found


def report(name: str) -> None:
    """Print the errors of one set."""
    states = cached(f"states-{name}", partial(frames_of, name))
    training, calibration, _ = (
        [a for part in parts for a in part] for parts in zip(*states, strict=True)
    )
    steps = STEPS_FOR_A_STATE * len(states)
    common, _ = trained(f"states-{name}", GMPPotential(), training, max_steps=steps)
    calc = UncertainCalculator(common).calibrate(calibration, training=training)
    print(name)
    errors = []
    for index, (own_training, _, test) in enumerate(states):
        key = f"states-{name}-{index}"
        alone, _ = trained(key, GMPPotential(), own_training, max_steps=STEPS_FOR_A_STATE)
        together, apart = (1e3 * abs(force_errors(one, test)).mean() for one in (common, alone))
        errors.append((together, apart))
        bars = np.concatenate([result.force_uncertainty for result in calc.predict(test)])
        covered = np.mean(np.linalg.norm(force_errors(common, test), axis=1) <= bars)
        print(
            f"  state {index}: {together:.1f} against {apart:.1f} meV/Å, {together / apart:.2f} "
            f"times (1.25); {covered:.0%} of the forces covered"
        )
        if index:
            report_gaps(calc, states[0][2], test)
    print(f"  all states: {np.divide(*np.sum(errors, axis=0)):.2f} times (1.25)")


def report_gaps(calc: UncertainCalculator, neutral: list[Atoms], other: list[Atoms]) -> None:
    """Print the error of the energy between two states, which is vertical if the atoms allow."""
    if len(other[0]) == len(neutral[0]):
        arrays = other[0].arrays
        state = arrays["initial_charges"].sum(), arrays["initial_magmoms"].sum()
        other = labelled([in_state(atoms, *state) for atoms in neutral], xtb)
    errors = []
    bars = []
    for final, initial in zip(other, neutral, strict=True):
        found = energy_difference(calc, final, initial)
        errors.append(
            abs(found.value - final.get_potential_energy() + initial.get_potential_energy())
        )
        bars.append(found.uncertainty)
    print(
        f"    energy over the ground state: MAE {1e3 * np.mean(errors):.1f} meV (30), at most "
        f"{1e3 * max(errors):.0f}; {np.mean(np.less_equal(errors, bars)):.0%} covered, by a median "
        f"bar of {1e3 * np.median(bars):.0f}"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for chosen in SETS:
        if not sys.argv[1:] or any(word in chosen for word in sys.argv[1:]):
            report(chosen)
