"""The crystals on which the shipped calibrations of pretrained models are fitted and judged.

A pretrained model is slow, so its predictions of these crystals are kept in benchmarks/cache.
"""

import zlib
from collections.abc import Sequence
from functools import cache

from ase import Atoms
from common import DATA, cached

from ase_uq import CalculatorPotential, Prediction, read_dataset
from ase_uq.structures.identity import structure_keys

FITTED = ("alexandria", "hot_and_pressed")
"""The data sets that the calibrations are fitted on. A third, "wbm", serves only to judge them."""


@cache
def crystals(name: str) -> list[Atoms]:
    """Return the labelled crystals of one data set."""
    return read_dataset(DATA / f"universal/{name}.extxyz.gz")


def system(atoms: Atoms) -> str:
    """Return the chemical system of a structure, such as "Fe-Li-O"."""
    return "-".join(sorted(set(atoms.symbols)))


def is_held_out(atoms: Atoms) -> bool:
    """Tell whether a structure's chemical system is among the quarter that nothing is fitted on."""
    return zlib.crc32(system(atoms).encode()) % 4 == 0


def remember(potential: CalculatorPotential, name: str, frames: Sequence[Atoms]) -> None:
    """Make the potential look up batches of these frames, which are cached under this name."""
    predictions = cached(
        f"{potential.packaged_name}-{name}", lambda: potential.complete_all(frames)
    )
    prediction_of = dict(zip(structure_keys(frames).tolist(), predictions, strict=True))
    predict_batch = potential._batched

    def from_cache(asked: Sequence[Atoms]) -> list[Prediction] | None:
        keys = structure_keys(asked).tolist()
        if set(keys) <= prediction_of.keys():
            return [prediction_of[key] for key in keys]
        return predict_batch(asked)

    potential._batched = from_cache


def remembering(model: str) -> CalculatorPotential:
    """Return the pretrained model of this name, with its predictions of `FITTED` cached."""
    potential = CalculatorPotential(model)
    remember(potential, "fitted", [atoms for name in FITTED for atoms in crystals(name)])
    return potential
