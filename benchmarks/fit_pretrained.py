"""Make the calibrations that ship in ase_uq/uncertainty/calibrations/.

A quarter of the chemical systems, and all of wbm, are left to benchmarks/no_labels.py to judge on.
Of the rest, a part gives the latents that distances are measured from, a part fits the powers of
the scale, and the others set the quantiles. No structure of the data goes into the files.
"""

import sys
import warnings
from dataclasses import replace

import numpy as np
from ase import Atoms
from ase.build import bulk
from universal_data import FITTED, crystals, is_held_out, remembering

from ase_uq import AseUqWarning, UncertainCalculator
from ase_uq.guard.tolerance import FORCE_TOLERANCE, TAIL, force_errors
from ase_uq.potentials.base import Potential
from ase_uq.potentials.probes import Probes
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.calibrating import calibrate
from ase_uq.uncertainty.file import write_model
from ase_uq.uncertainty.model import CalibratedModel
from ase_uq.uncertainty.shipped import FOLDER, SHIPPED
from ase_uq.uncertainty.signals.cells import Cells
from ase_uq.uncertainty.signals.composition import Compositions
from ase_uq.uncertainty.training_set import TrainingLatents

LEVEL = "PBE with the Materials Project's settings"
REFERENCE_ATOMS = 4000
"""Their latents take 2 MB."""
STOPPED_SHARE = 0.95
"""Of the structures with a force error over the default tolerance, which the guard must stop."""


def divided(frames: list[Atoms]) -> tuple[list[Atoms], list[Atoms]]:
    """Return a random reference, which holds every element, and the other structures."""
    reference = []
    others = []
    elements = set()
    count = 0
    _, distinct = np.unique(structure_keys(frames), return_index=True)
    for index in np.random.default_rng(0).permutation(distinct):
        atoms = frames[index]
        if count < REFERENCE_ATOMS or not elements.issuperset(atoms.numbers):
            reference.append(atoms)
            elements.update(atoms.numbers)
            count += len(atoms)
        else:
            others.append(atoms)
    return reference, others


def embedded(potential: Potential, frames: list[Atoms]) -> TrainingLatents:
    """The model's own training set had large cells too, and fixed the energy of each element."""
    latents = TrainingLatents.of(potential, frames, None)
    references = {
        "cells": replace(Cells.of(potential, frames), narrowness=np.array(0.0)),
        "compositions": Compositions.spanning(np.eye(ELEMENTS)[sorted(latents.space.elements)], ()),
    }
    return replace(latents, references=references)


def probes(potential: Potential) -> Probes:
    frames = [
        bulk("Si", cubic=True),
        bulk("Fe", cubic=True).repeat((2, 1, 1)),
        bulk("MgO", "rocksalt", a=4.25, cubic=True),
    ]
    for atoms in frames:
        atoms.rattle(0.1, seed=0)
    return Probes.of(potential, frames)


def guard_factor(model: CalibratedModel, frames: list[Atoms]) -> float:
    """Return the factor on the guard's values, from the structures that it should stop."""
    expected = []
    for atoms, prediction in zip(frames, model.potential.complete_all(frames), strict=True):
        errors = np.linalg.norm(prediction.forces - atoms.get_forces(), axis=1)
        if errors.max() > FORCE_TOLERANCE:
            expected.append(force_errors(model.results([atoms], [prediction]).bars).max())
    needed = FORCE_TOLERANCE / float(np.quantile(expected, 1 - STOPPED_SHARE))
    return max(needed, 1 / TAIL)  # the guard never expects less than the conformal bar


def fitted(name: str) -> CalibratedModel:
    potential = remembering(name)
    frames = [atoms for own in FITTED for atoms in crystals(own) if not is_held_out(atoms)]
    reference, others = divided(frames)
    settings = UncertainCalculator(potential).settings
    power_law = replace(settings, scale="power-law")
    made = calibrate(potential, power_law, others, None, embedded(potential, reference), None)
    made = replace(made, settings=settings, probes=probes(potential), shipped_for=LEVEL)
    factor = guard_factor(CalibratedModel(potential, settings, made), others)
    print(f"{name}: {made.scale}, guard factor {factor:.2f}")
    return CalibratedModel(potential, settings, replace(made, guard_factor=factor))


if __name__ == "__main__":
    warnings.simplefilter("ignore", AseUqWarning)
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or SHIPPED:
        write_model(FOLDER / f"{name}.uq", fitted(name))
