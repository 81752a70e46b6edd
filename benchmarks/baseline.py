"""Whether a rough physical model inside the own potential makes its errors smaller.

The network is trained on what the rough model leaves of the labels. EMT has nearly the form of the
rough model, so systems with its labels would flatter it, and are left out.
"""

import numpy as np
from ase import Atoms
from common import trained
from corpus import EFFORTS, case_of, potential_of
from corpus.rough import RoughModel

from ase_uq import GMPPotential, Potential
from ase_uq.data.labels import as_example, with_results

SYSTEMS = (
    "Na",
    "Nb",
    "Mo",
    "Si",
    "SiC",
    "GaAs",
    "NaCl",
    "MgO",
    "Li3PS4",
    "ethanol",
    "acetylacetone",
    "water",
)


def left_over(atoms: Atoms, rough: RoughModel) -> Atoms:
    label = as_example(atoms)
    prediction = rough.predict(atoms)
    names = [name for name in ("energy", "forces", "stress") if getattr(label, name) is not None]
    return with_results(atoms, {n: getattr(label, n) - getattr(prediction, n) for n in names})


def errors(parts: list[Potential], frames: list[Atoms]) -> np.ndarray:
    """Return the mean absolute error of the parts' sum, in eV for each atom and in eV/Å."""
    rows = []
    for label in map(as_example, frames):
        predictions = [part.predict(label.atoms) for part in parts]
        energy = sum(p.energy for p in predictions) - label.energy
        forces = (
            np.nan if label.forces is None else sum(p.forces for p in predictions) - label.forces
        )
        rows.append([abs(energy) / len(label.atoms), np.mean(abs(forces))])
    return np.mean(rows, axis=0)


def ratios(name: str) -> np.ndarray:
    """Return the energy and force errors over those without a baseline: inside, and outside."""
    case = case_of(name)
    rough = RoughModel(case.training)
    frames = [left_over(atoms, rough) for atoms in case.training]
    network = trained(f"baseline-{name}", GMPPotential(), frames, max_steps=EFFORTS["good"][1])[0]
    sets = [case.held_out[:60], *case.shifted.values()]
    rows = [
        errors([rough, network], own) / errors([potential_of(name, "good")], own) for own in sets
    ]
    return np.r_[rows[0], np.exp(np.nanmean(np.log(rows[1:]), axis=0))]


if __name__ == "__main__":
    print("error with a baseline over that without; energies and forces inside, and outside")
    table = []
    for system in SYSTEMS:
        table.append(ratios(system))
        print(f"{system}:", table[-1].round(2), flush=True)
    print("geometric mean:", np.exp(np.log(table).mean(axis=0)).round(2))
