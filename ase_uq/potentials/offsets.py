"""Per-element energy offsets that move a potential onto the energy zero of some labels.

A pretrained model and the user's DFT code seldom agree on the zero of energy. The difference is
close to a constant for each element, which is fitted here by least squares.
"""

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
"""The number of structures that offsets are fitted to. It bounds the cost, and was set by hand."""


def labelled_sample(frames: Sequence[Atoms]) -> list[Example]:
    """Return a fixed random sample, with every element, of the frames that store an energy."""
    rows = [index for index, atoms in enumerate(frames) if _has_reference_energy(atoms)]
    numbers = [frames[row].numbers for row in rows]
    examples = []
    for chosen in representative(numbers, OFFSET_SAMPLE, np.random.default_rng(0)):
        with naming(f"reference frame {rows[chosen]}"):
            examples.append(as_example(frames[rows[chosen]]))
    return examples


def _has_reference_energy(atoms: Atoms) -> bool:
    """Tell whether the frame stores an energy that is neither a prediction nor of zero weight."""
    if not isinstance(atoms.calc, SinglePointCalculator):
        return False
    energy = atoms.calc.results.get("energy")
    if energy is None or is_prediction(atoms, energy):
        return False
    # The weights are those of the energy, the forces and the stress.
    return bool(loss_weights(atoms)[0])


def fitted_offsets(potential: Potential, examples: Sequence[Example]) -> np.ndarray:
    """Return the offsets (119,) in eV per atom, by atomic number, to add to the potential."""
    missing = [
        example.energy - finite(potential.predict(example.atoms).energy, "energy")
        for example in shown(examples, "offsets")
    ]
    return energies_by_element([example.atoms.numbers for example in examples], np.array(missing))
