"""The crystals that the shipped bars are made from and judged on, and the models' results there."""

import zlib
from collections.abc import Sequence
from functools import cache

from ase import Atoms
from common import DATA, cached

from ase_uq import CalculatorPotential, Prediction, read_dataset
from ase_uq.structures.identity import structure_keys

FITTED = ("alexandria", "hot_and_pressed")
"""wbm is only judged on."""


@cache
def crystals(name: str) -> list[Atoms]:
    return read_dataset(DATA / f"universal/{name}.extxyz.gz")


def system(atoms: Atoms) -> str:
    return "-".join(sorted(set(atoms.symbols)))


def is_held_out(atoms: Atoms) -> bool:
    """Tell whether its chemical system is among the quarter that no constant is fitted on."""
    return zlib.crc32(system(atoms).encode()) % 4 == 0


def remember(potential: CalculatorPotential, name: str, frames: Sequence[Atoms]) -> None:
    """Make the potential answer batches of these frames from benchmarks/cache."""
    found = cached(f"{potential.preset}-{name}", lambda: potential.complete_all(frames))
    known = dict(zip(structure_keys(frames).tolist(), found, strict=True))
    batched = potential._batched

    def from_cache(asked: Sequence[Atoms]) -> list[Prediction] | None:
        keys = structure_keys(asked).tolist()
        return [known[key] for key in keys] if set(keys) <= known.keys() else batched(asked)

    potential._batched = from_cache


def remembering(model: str) -> CalculatorPotential:
    """Return the pretrained model, with its results on the fitted sets at hand."""
    potential = CalculatorPotential(model)
    remember(potential, "fitted", [atoms for name in FITTED for atoms in crystals(name)])
    return potential
