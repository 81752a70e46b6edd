"""The part of ``ase-uq learn`` that finds a minimum or a barrier."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ase_uq.cli import options
from ase_uq.storage.files import free_name, is_among

if TYPE_CHECKING:
    from ase import Atoms

    from ase_uq import ActiveLearner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --relax or --neb")
    group.add_argument(
        "--fmax", type=options.positive, default=0.05, help="the reference's force in eV/Å (0.05)"
    )
    group.add_argument("--cell", action="store_true", help="relax the cell too; see --pressure")
    group.add_argument(
        "--images", type=options.count, default=5, help="to put between two bare ends (5)"
    )


def starts(arguments: argparse.Namespace) -> list[Atoms]:
    """Return the structure or the band. Of several files, each gives its last frame."""
    from ase.mep import NEB

    from ase_uq.data.reading import read_structures
    from ase_uq.errors import InputError

    files = [
        read_structures(path, arguments.elements) for path in arguments.neb or [arguments.relax]
    ]
    frames = files[0] if arguments.neb and len(files) == 1 else [own[-1] for own in files]
    if len(frames) != 2:
        options.refuse(arguments, ["--images"], "is for two bare ends, and this is a whole band")
    else:
        if list(frames[0].numbers) != list(frames[1].numbers):
            raise InputError("the two ends must have the same atoms, in the same order")
        frames = [*(frames[0].copy() for _ in range(arguments.images + 1)), frames[1]]
        band = NEB(frames, method="improvedtangent")
        band.interpolate("idpp", mic=bool(frames[0].pbc.any()), apply_constraint=False)
    return frames


def work(learner: ActiveLearner, arguments: argparse.Namespace, frames: list[Atoms]) -> None:
    from ase import units
    from ase.filters import FrechetCellFilter

    from ase_uq.data.writing import write_structures
    from ase_uq.learning.run import digest

    limits: dict[str, Any] = {"fmax": arguments.fmax, "max_labels": arguments.max_labels or 100}
    found: Any
    if arguments.neb:
        found = learner.neb(frames, **limits, batch_size=arguments.workers)
        name = "band"
        frames = found.images
        results = {"barrier": found.barrier}
        results["frequency"] = found.frequency
    else:
        start: Any = frames[0]
        if arguments.pressure is not None:
            start = FrechetCellFilter(start, scalar_pressure=arguments.pressure * units.GPa)
        found = learner.relax(start, **limits, cell=arguments.cell)
        name = "relaxed"
        frames = [found.atoms]
        energy = found.atoms.calc and found.atoms.get_potential_energy()
        results = {"energy": energy, "fmax": found.fmax}
    results |= {key: getattr(found, key) for key in ("converged", "labels", "reason")}
    text = f"{'Done' if found.converged else 'Not finished'}; {found}."
    results["file"] = None
    if frames[0].calc is not None:
        path = learner.directory / f"{name}-{digest(frames)[1:7]}.extxyz"
        if not found.converged:  # each call replaces it, so that none passes for a result
            path = learner.directory / f"unfinished-{name}.extxyz"
        if is_among(path, arguments.neb or [arguments.relax]):
            path = free_name(path.with_suffix(""), path.suffix)
        write_structures(path, frames)
        results["file"] = str(path)
        text += f"\nSaved {path}"
    options.report(arguments, results, text)
