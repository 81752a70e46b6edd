"""The labels of a structure: its reference energy, forces and stress.

Labels travel with an `Atoms` object as the results of its calculator. This module attaches them,
reads them back, checks them, and turns them into the `Example` objects that training and
calibration use. A ``role``, such as "training", names a set of frames in error messages.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import FileIOCalculator, PropertyNotImplementedError, all_properties
from ase.calculators.genericfileio import GenericFileIOCalculator
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.data.example import ACCEPTED, Example, is_left_out, loss_weights
from ase_uq.data.suspects import screened
from ase_uq.errors import InputError
from ase_uq.structures.geometry import changes_between, check_geometry, has_stress
from ase_uq.structures.neighbors import check_separation, find_pairs

LABELS = ("energy", "free_energy", "forces", "stress")
"""The results that count as labels, under ASE's names."""
TEACHER = "labelled_by_model"
"""The key of ``info`` that names the model, where one stood in for the reference."""
MIN_SEPARATION = 0.25
"""Å. Closer atoms in reference data are a mistake, such as one atom listed twice."""
_SAME_ENERGY = 1e-10
"""eV. An energy that is this near to a stored prediction is that prediction."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put ``place`` in front of the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


def with_results(atoms: Atoms, results: Mapping[str, Any]) -> Atoms:
    """Return a copy of ``atoms`` that carries these results."""
    copy = atoms.copy()
    copy.calc = SinglePointCalculator(copy, **results) if results else None
    return copy


def attached_results(atoms: Atoms) -> dict[str, Any]:
    """Return what the atoms' calculator holds, with the raw forces on constrained atoms.

    A live calculator is asked anew. Frames may share one, so the results that it has stored may
    be those of another frame.
    """
    calculator = atoms.calc
    if calculator is None:
        return {}
    if not isinstance(calculator, SinglePointCalculator):
        return _ask_calculator(atoms)
    # The exact comparison is quick; ASE's, with its tolerance, decides the rest.
    changes = set(changes_between(calculator.atoms, atoms, geometry_only=True))
    if changes:
        changes = changes.intersection(calculator.check_state(atoms))
    if changes:
        check_geometry(atoms)
        raise InputError(f"its {' and '.join(sorted(changes))} changed after it was labelled")
    return {name: value for name, value in calculator.results.items() if name in all_properties}


def _ask_calculator(atoms: Atoms) -> dict[str, Any]:
    """Return the labels that a live calculator can give, with at most one run of a program."""
    calculator = atoms.calc
    # The costliest first, since a code that is asked for it gives the others in the same run.
    wanted = ["stress", "forces", "energy"] if has_stress(atoms) else ["forces", "energy"]
    results = {}
    runs_a_program = isinstance(calculator, FileIOCalculator | GenericFileIOCalculator)
    has_run = False
    for name in wanted:
        if runs_a_program and has_run and name not in calculator.results:
            continue  # its input does not ask for this, and a second run would not either
        has_run |= name in getattr(calculator, "implemented_properties", ())
        unavailable: list[type[Exception]] = [PropertyNotImplementedError]
        if name == "stress":
            # GPAW raises AttributeError where its mode has no stress.
            unavailable += [NotImplementedError, AttributeError]
        with suppress(*unavailable):
            results[name] = calculator.get_property(name, atoms)
    if "free_energy" in getattr(calculator, "results", {}):
        results["free_energy"] = calculator.results["free_energy"]
    return results


def checked_labels(results: Mapping[str, Any], atom_count: int) -> dict[str, Any]:
    """Return the labels among ``results`` as finite float64 of the usual shapes."""
    labels: dict[str, Any] = {}
    for name in LABELS:
        if results.get(name) is None:
            continue
        try:
            value = np.array(results[name], dtype=float)
        except (TypeError, ValueError):
            raise InputError(f"the {name} label is not a number: {results[name]!r:.60}") from None
        if not np.isfinite(value).all():
            raise InputError(f"the {name} label is NaN or infinite")
        if name == "forces" and value.shape == (atom_count, 3):
            labels[name] = value
        elif name == "stress" and value.size == 6:
            labels[name] = value.ravel()
        elif name == "stress" and value.size == 9:
            labels[name] = full_3x3_to_voigt_6_stress(value.reshape(3, 3))
        elif name.endswith("energy") and value.size == 1:
            labels[name] = value.item()
        else:
            raise InputError(f"the {name} label has the wrong shape, {value.shape}")
    return labels


def check_structure(atoms: Atoms) -> None:
    """Raise `GeometryError` unless this geometry is fit to be reference data."""
    check_separation(find_pairs(atoms, MIN_SEPARATION), MIN_SEPARATION)


def as_example(atoms: Atoms) -> Example:
    """Check one labelled structure, and return it with the labels that count."""
    check_structure(atoms)
    labels = checked_labels(attached_results(atoms), len(atoms))
    energy = labels.get("free_energy", labels.get("energy"))
    if energy is None:
        raise InputError(
            "the energy label is missing (Atoms.copy() drops labels, and labels under other "
            "keys need read_dataset)"
        )
    if is_prediction(atoms, energy):
        raise InputError(
            "its energy is a model's own prediction; label it with the reference method"
        )
    # A label without weight is only a placeholder.
    _, force_weight, stress_weight = loss_weights(atoms)
    forces = labels.get("forces") if force_weight else None
    stress = labels.get("stress") if stress_weight and has_stress(atoms) else None
    return Example(atoms, energy, forces, stress)


def accepted(frames: Iterable[Atoms]) -> list[Atoms]:
    """Return copies of labelled frames that no check will question again."""
    copies = [with_results(atoms, attached_results(atoms)) for atoms in frames]
    for atoms in copies:
        atoms.info[ACCEPTED] = True
    return copies


def rows_with_energy(examples: list[Example], role: str) -> np.ndarray:
    """Return the indices of the structures whose energy is no placeholder. There must be one."""
    # The first weight is that of the energy.
    rows = np.flatnonzero([loss_weights(example.atoms)[0] for example in examples])
    if not len(rows):
        raise InputError(
            f"every {role} structure gives its energy a weight of zero, or did not converge"
        )
    return rows


def is_prediction(atoms: Atoms, energy: float | None) -> bool:
    """Tell whether this energy is the one that ase-uq predicted when it wrote the frame."""
    predicted = atoms.info.get("predicted_energy")
    if energy is None or not isinstance(predicted, float):
        return False
    return abs(predicted - energy) < _SAME_ENERGY


def as_frames(frames: Iterable[Atoms], role: str) -> list[Atoms]:
    """Return the frames as a list that is not empty; ``role`` names them in errors."""
    listed = list(frames) if isinstance(frames, Iterable) else [frames]
    if not all(isinstance(atoms, Atoms) for atoms in listed):
        raise InputError(f"the {role} data must be a list of Atoms; read files with read_dataset")
    if not listed:
        raise InputError(f"there are no {role} structures")
    return listed


def as_examples(frames: Iterable[Atoms], role: str) -> list[Example]:
    """Check labelled structures, each alone and all together; an error names the bad frames.

    There is one example for each frame. One that did not converge has `loss_weights` of zero.
    """
    examples = []
    for index, atoms in enumerate(as_frames(frames, role)):
        with naming(f"{role} frame {index}"):
            examples.append(as_example(atoms))
    return screened(examples, role)


def training_examples(frames: Iterable[Atoms]) -> dict[int, Example]:
    """Return the examples that a fit may use, by their place among the frames."""
    examples = as_examples(frames, "training")
    rows_with_energy(examples, "training")
    return {
        index: example for index, example in enumerate(examples) if not is_left_out(example.atoms)
    }


def rows_among(usable: Iterable[int], places: Iterable[int]) -> list[int]:
    """Convert indices of frames (``places``) to indices into the list of `training_examples`.

    ``usable`` holds the keys of those examples. A frame that is not among them is skipped.
    """
    wanted = set(places)
    return [row for row, place in enumerate(usable) if place in wanted]
