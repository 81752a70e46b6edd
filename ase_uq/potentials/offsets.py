"""Per-element energies that move a potential onto the energy zero of some labels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from ase_uq.data.composition import energies_by_element, representative
from ase_uq.data.labels import Example, as_examples, is_prediction
from ase_uq.potentials.base import Potential
from ase_uq.potentials.chunks import finite, shown

OFFSET_SAMPLE = 300


def labelled_sample(frames: Sequence[Atoms]) -> list[Example]:
    """Return some of the frames that carry a stored reference energy."""
    labelled = []
    for atoms in frames:
        stored = isinstance(atoms.calc, SinglePointCalculator)
        energy = atoms.calc.results.get("energy") if stored else None
        if energy is not None and not is_prediction(atoms, energy):
            labelled.append(atoms)
    chosen = representative([a.numbers for a in labelled], OFFSET_SAMPLE, np.random.default_rng(0))
    return as_examples([labelled[index] for index in chosen], "reference") if labelled else []


def fitted_offsets(potential: Potential, examples: Sequence[Example]) -> np.ndarray:
    """Return the energies (119,) in eV, by atomic number, that the potential's lack."""
    left = [
        example.energy - finite(potential.predict(example.atoms).energy, "energy")
        for example in shown(examples, "offsets")
    ]
    return energies_by_element([example.atoms.numbers for example in examples], np.array(left))
