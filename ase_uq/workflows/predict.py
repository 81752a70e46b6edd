"""Predicting every structure in a set of files. This is the work of ``ase-uq predict``.

Structures are read, predicted and written as a stream, so the files may be of any length.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from ase import Atoms
from tqdm import tqdm

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.output_keys import beside_labels
from ase_uq.data.reading import read_structures, stream_structures
from ase_uq.data.writing import frame_writer
from ase_uq.errors import InputError
from ase_uq.observables.differences import energy_difference
from ase_uq.storage.files import replacing
from ase_uq.uncertainty.results import Result


def predict_files(
    calculator: UncertainCalculator,
    paths: Sequence[Path],
    *,
    output: Path | None = None,
    relative_to: str | None = None,
    elements: Sequence[str] | None = None,
    device: str = "cpu",
) -> Iterator[dict[str, Any]]:
    """Yield a summary of each structure's prediction, in eV and eV/Å.

    The ``output`` appears once the last structure is done. ``relative_to`` is a frame number, or a
    file whose last frame is meant, and adds each energy's difference from that structure.
    """
    reference = _reference_structure(relative_to, paths, elements) if relative_to else None
    results = calculator.predict(stream_structures(paths, elements), device=device)
    with ExitStack() as stack:
        if output:
            scratch = stack.enter_context(replacing(output))
            write = stack.enter_context(frame_writer(scratch, append=True, live=False))
        for index, result in enumerate(tqdm(results, "predicting", disable=None, leave=False)):
            relative: dict[str, Any] = {}
            if reference is not None:
                difference = energy_difference(calculator, result.atoms, reference)
                relative = {
                    "difference": difference.value,
                    "difference_uncertainty": difference.uncertainty,
                    # This is "promise" if the bar's coverage is proved, and otherwise "estimate".
                    "difference_basis": difference.kind,
                }
            if output:
                frame = beside_labels(result.snapshot(), result.atoms)
                frame.info |= {f"predicted_{name}": value for name, value in relative.items()}
                write(frame)
            yield {"frame": index, **_summary_row(result), **relative}


def _summary_row(result: Result) -> dict[str, Any]:
    """Return a structure's energy and its bar, and the largest values among its atoms."""
    force_bars = result.force_uncertainty
    summary = {
        "formula": result.atoms.get_chemical_formula(),
        "energy": result.energy,
        "uncertainty": result.uncertainty,
        "latent_distance": result.latent_distance,
        "out_of_distribution": result.out_of_distribution,
        "max_force_uncertainty": None if force_bars is None else float(force_bars.max()),
        # Novelty is an atom's distance from the training data, scaled so that most calibration
        # atoms lie under 1.
        "max_novelty": float(result.novelty.max()),
    }
    if result.uncertainty_cause:
        summary["uncertainty_cause"] = result.uncertainty_cause
    return summary


def _reference_structure(name: str, paths: Sequence[Path], elements: Sequence[str] | None) -> Atoms:
    """Return the structure that differences are taken from."""
    if not name.isdigit():
        return read_structures(Path(name), elements)[-1]
    from_that_frame = islice(stream_structures(paths, elements), int(name), None)
    atoms = next(from_that_frame, None)
    if atoms is None:
        raise InputError(f"--relative-to {name}: there is no such frame; they count from 0")
    return atoms
