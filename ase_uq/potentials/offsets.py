"""Per-element energies that move a potential onto the energy zero of some labels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from ase_uq.data.composition import energies_by_element, representative
from ase_uq.data.example import Example, loss_weights
from ase_uq.data.labels import as_example, is_prediction, naming
from ase_uq.potentials.base import Potential
from ase_uq.potentials.chunks import finite, shown

OFFSET_SAMPLE = 300


def labelled_sample(frames: Sequence[Atoms]) -> list[Example]:
    """Return some of the frames that carry a stored reference energy."""
    rows = []
    for index, atoms in enumerate(frames):
        stored = isinstance(atoms.calc, SinglePointCalculator)
        energy = atoms.calc.results.get("energy") if stored else None
        if energy is not None and not is_prediction(atoms, energy) and loss_weights(atoms)[0]:
            rows.append(index)
    numbers = [frames[row].numbers for row in rows]
    examples = []
    for place in representative(numbers, OFFSET_SAMPLE, np.random.default_rng(0)):
        with naming(f"reference frame {rows[place]}"):
            examples.append(as_example(frames[rows[place]]))
    return examples


def fitted_offsets(potential: Potential, examples: Sequence[Example]) -> np.ndarray:
    """Return the energies (119,) in eV, by atomic number, that the potential's lack."""
    left = [
        example.energy - finite(potential.predict(example.atoms).energy, "energy")
        for example in shown(examples, "offsets")
    ]
    return energies_by_element([example.atoms.numbers for example in examples], np.array(left))
