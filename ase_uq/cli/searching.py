"""The tasks ``--relax`` and ``--neb`` of ``ase-uq learn``, which find a minimum or a barrier.

This module adds their flags, reads the starting structures, calls `ActiveLearner.relax` or
`ActiveLearner.neb`, and saves the result in the run folder.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import options
from ase_uq.errors import InputError
from ase_uq.storage.files import free_name, is_among

if TYPE_CHECKING:
    from ase import Atoms

    from ase_uq import ActiveLearner

DEFAULT_MAX_LABELS = 100
"""How many reference calculations a search may run without a ``--max-labels``."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that only ``--relax`` and ``--neb`` use."""
    group = parser.add_argument_group("with --relax or --neb")
    group.add_argument(
        "--fmax",
        type=options.positive,
        default=0.05,
        help="converge the reference's forces to this, in eV/Å (0.05)",
    )
    group.add_argument("--cell", action="store_true", help="relax the cell too; see --pressure")
    group.add_argument(
        "--images",
        type=options.count,
        default=5,
        help="how many to interpolate, if only the two ends are given (5)",
    )


def read_start(arguments: argparse.Namespace) -> list[Atoms]:
    """Return the one structure to relax, or the images of the band.

    A single ``--neb`` file gives all of its frames. Otherwise, each file gives its last frame.
    """
    from ase_uq.data.reading import read_structures

    frames_by_file = [read_structures(path, arguments.elements) for path in _input_files(arguments)]
    if arguments.neb and len(frames_by_file) == 1:
        frames = frames_by_file[0]
    else:
        frames = [file_frames[-1] for file_frames in frames_by_file]
    if len(frames) == 2:
        return _interpolated_band(frames[0], frames[1], arguments.images)
    options.refuse(arguments, ["--images"], "is for two bare ends, and this is a whole band")
    return frames


def _input_files(arguments: argparse.Namespace) -> list[Path]:
    return arguments.neb or [arguments.relax]


def _interpolated_band(first: Atoms, last: Atoms, inner_images: int) -> list[Atoms]:
    """Return a band between two ends, from ASE's image-dependent pair potential (IDPP)."""
    from ase.mep import NEB

    if list(first.numbers) != list(last.numbers):
        raise InputError("the two ends must have the same atoms, in the same order")
    images = [first.copy() for _ in range(inner_images + 1)]
    images.append(last)
    band = NEB(images, method="improvedtangent")
    band.interpolate("idpp", mic=bool(first.pbc.any()), apply_constraint=False)
    return images


def search_and_report(
    learner: ActiveLearner, arguments: argparse.Namespace, start: list[Atoms]
) -> None:
    """Search from the structures of `read_start`, save what was found, and print the result."""
    from ase_uq.data.writing import write_structures

    limits: dict[str, Any] = {
        "fmax": arguments.fmax,
        "max_labels": arguments.max_labels or DEFAULT_MAX_LABELS,
    }
    found: Any
    if arguments.neb:
        found = learner.neb(start, **limits, batch_size=arguments.workers)
        name = "band"
        frames = found.images
        results = {"barrier": found.barrier, "frequency": found.frequency}
    else:
        relaxable = _under_pressure(start[0], arguments.pressure)
        found = learner.relax(relaxable, **limits, cell=arguments.cell)
        name = "relaxed"
        frames = [found.atoms]
        energy = None if found.atoms.calc is None else found.atoms.get_potential_energy()
        results = {"energy": energy, "fmax": found.fmax}
    results |= {key: getattr(found, key) for key in ("converged", "labels", "reason")}
    text = f"{'Done' if found.converged else 'Not finished'}; {found}."
    results["file"] = None
    if frames[0].calc is not None:
        path = _result_path(learner.directory, name, frames, found.converged)
        if is_among(path, _input_files(arguments)):
            path = free_name(path.with_suffix(""), path.suffix)
        write_structures(path, frames)
        results["file"] = str(path)
        text += f"\nSaved {path}"
    options.report(arguments, results, text)


def _under_pressure(atoms: Atoms, pressure: float | None) -> Any:
    """Return the atoms within a cell filter at this pressure in GPa, or unchanged for None."""
    from ase import units
    from ase.filters import FrechetCellFilter

    if pressure is None:
        return atoms
    return FrechetCellFilter(atoms, scalar_pressure=pressure * units.GPa)


def _result_path(folder: Path, name: str, frames: list[Atoms], converged: bool) -> Path:
    """Return the file for a search's structures. A converged result is named by their hash."""
    from ase_uq.learning.run import digest

    if not converged:
        # Each call replaces this file, so that none of them is mistaken for a result.
        return folder / f"unfinished-{name}.extxyz"
    short_hash = digest(frames)[1:7]  # the digest begins with "#"
    return folder / f"{name}-{short_hash}.extxyz"
