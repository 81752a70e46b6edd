"""Results with their bars, apart from a calculator: as records, and as annotated structures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from ase_uq.data.keys import without_labels
from ase_uq.data.labels import with_results
from ase_uq.errors import InputError
from ase_uq.model.bars import BARS, DEVIATIONS, PER_ATOM, AllBars
from ase_uq.model.calibration import groups_of
from ase_uq.model.survey import Survey
from ase_uq.potentials.base import Prediction
from ase_uq.potentials.chunks import in_chunks, naming_frames

if TYPE_CHECKING:
    from ase_uq.calculator import UncertainCalculator

ASE_RESULTS = ("energy", "free_energy", "energies", "forces", "stress")


@dataclass(slots=True)
class Result:
    """One structure's properties, under the calculator's names. What there is not is None."""

    atoms: Atoms
    energy: float
    free_energy: float
    uncertainty: float
    latent_distance: float
    out_of_distribution: bool
    novelty: np.ndarray
    force_uncertainty: np.ndarray | None = None
    energies: np.ndarray | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    energy_deviation: float | None = None
    force_deviation: np.ndarray | None = None
    confidence: np.ndarray | None = None

    def snapshot(self) -> Atoms:
        """Return a copy of the atoms with the results attached, and bars in info and arrays."""
        values = {name: getattr(self, name) for name in (*ASE_RESULTS, *BARS, *DEVIATIONS)}
        values = {name: value for name, value in values.items() if value is not None}
        usual = {name: values.pop(name) for name in ASE_RESULTS if name in values}
        copy = with_results(without_labels(self.atoms), usual)
        copy.info["predicted_energy"] = self.energy  # so that it is never taken for a label
        for name, value in values.items():
            if name in PER_ATOM:
                copy.arrays[name] = value.copy()
            else:
                copy.info[name] = value
        return copy


def ase_results(prediction: Prediction, offsets: np.ndarray | None) -> dict[str, Any]:
    """Return a prediction under ASE's names, with each atom's energy offset (N,) added."""
    energy, energies = prediction.energy, prediction.energies
    if offsets is not None:
        energy += float(offsets.sum())
        energies = None if energies is None else energies + offsets
    values = energy, energy, energies, prediction.forces, prediction.stress
    return {name: v for name, v in zip(ASE_RESULTS, values, strict=True) if v is not None}


def bar_columns(bars: AllBars, deviations: Sequence[str]) -> dict[str, list[Any]]:
    """Return every bar there is, and these deviations, each as one value for each structure."""
    names = [name for name in BARS if name != "force_uncertainty" or bars.quantiles.has_forces]
    arrays: dict[str, Any] = {name: getattr(bars, name) for name in names}
    arrays |= {name: bars.evidence.deviations[DEVIATIONS.index(name)] for name in deviations}
    stops = np.cumsum(bars.evidence.sizes).tolist()
    spans = list(map(slice, [0, *stops], stops))
    return {
        name: [values[span] for span in spans] if name in PER_ATOM else values.tolist()
        for name, values in arrays.items()
    }


def predicted(
    calculator: UncertainCalculator, frames: Iterable[Atoms], device: str
) -> Iterator[Result]:
    """Yield the result of each frame, holding only a few thousand atoms at a time."""
    for start, chunk in in_chunks(_steady(frames)):
        yield from naming_frames(
            lambda own: _results(calculator, own, device), chunk, "", count(start)
        )


def _steady(frames: Iterable[Atoms]) -> Iterator[Atoms]:
    listed = isinstance(frames, Sequence)
    for atoms in frames:
        if not isinstance(atoms, Atoms):
            raise InputError("predict takes a list or an iterator of Atoms, such as ase.io.iread")
        if listed:
            yield atoms
        else:  # an iterator may yield one moving Atoms object again and again
            copy = atoms.copy()
            copy.calc = atoms.calc if isinstance(atoms.calc, SinglePointCalculator) else None
            yield copy


def _results(calculator: UncertainCalculator, frames: Sequence[Atoms], device: str) -> list[Result]:
    calibration, potential = calculator.calibration, calculator.potential
    survey = Survey(potential, frames, potential.predict_all(frames, device))
    evidence = calibration.reference.evidence(survey, calculator.settings, device)
    groups = groups_of(frames, calibration.grouping).tolist()
    columns = {
        group: bar_columns(
            AllBars(evidence, calibration.scale, calculator.group_quantiles(group)),
            potential.deviation_properties,
        )
        for group in set(groups)
    }
    offsets = calibration.reference.offsets
    shifted = offsets.any()
    return [
        Result(
            atoms,
            **ase_results(prediction, offsets[atoms.numbers] if shifted else None),
            **{name: values[row] for name, values in columns[groups[row]].items()},
        )
        for row, (atoms, prediction) in enumerate(zip(frames, survey.predictions, strict=True))
    ]
