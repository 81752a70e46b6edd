"""The predictions of a calibrated model for some structures, with their error bars.

`Results` holds a batch, and computes each property when it is first read. `Result` is the plain
record of one structure that users get from batch prediction.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.keys import without_labels
from ase_uq.data.labels import with_results
from ase_uq.data.properties import (
    ADDED_PROPERTIES,
    ASE_RESULTS,
    BARS,
    CAUSE,
    DEVIATIONS,
    PER_ATOM,
    STRESS_BAR,
)
from ase_uq.errors import NotCalibratedError
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.potentials.chunks import atom_rows
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.signals.deviation import deviations_of


@dataclass(slots=True)
class Result:
    """One structure's properties, under the calculator's names and in ASE's units.

    `UncertainCalculator` explains each name. A property that the model does not give is None.
    """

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
    stress_uncertainty: float | None = None
    uncertainty_cause: str | None = None

    def snapshot(self) -> Atoms:
        """Return a copy of the atoms with the results attached, and bars in info and arrays."""
        values = {name: getattr(self, name) for name in (*ASE_RESULTS, *ADDED_PROPERTIES)}
        values = {name: value for name, value in values.items() if value is not None}
        standard = {name: values.pop(name) for name in ASE_RESULTS if name in values}
        copy = with_results(without_labels(self.atoms), standard)
        copy.info["predicted_energy"] = self.energy  # so that it is never taken for a label
        for name, value in values.items():
            if name in PER_ATOM:
                copy.arrays[name] = value.copy()
            else:
                copy.info[name] = value
        return copy


class Results:
    """The predictions for a batch of structures, which must not change while this is in use.

    Bars and further properties are computed when they are read. ``offsets`` (119,) in eV, by atomic
    number, are added to each atom's energy. If ``bars`` is None, ``refusal`` says why.
    """

    def __init__(
        self,
        potential: Potential,
        frames: Sequence[Atoms],
        predictions: Sequence[Prediction],
        offsets: np.ndarray | None,
        bars: Bars | None,
        refusal: str | None,
    ) -> None:
        self.potential = potential
        self.frames = frames
        self.predictions = predictions
        self._offsets = offsets
        self._bars = bars
        self._refusal = refusal
        self.values = list(map(self._under_ase_names, frames, predictions))
        """For each structure, ASE's ``results``."""

    @property
    def bars(self) -> Bars:
        """The error bars. Reading them raises `NotCalibratedError` if there are none."""
        if self._bars is None:
            raise NotCalibratedError(f"no error bars: {self._refusal}; call calibrate()")
        return self._bars

    def get(self, name: str, row: int = 0) -> Any:
        """Return one property of one structure, or None if it has none. Arrays are not copied."""
        if name == CAUSE:
            # This is the text that says why the energy bar is infinite.
            return self.bars.cause(row)
        if name == STRESS_BAR:
            bar = self.bars.stress_uncertainty[row].item()
            return None if np.isnan(bar) else bar
        if name in BARS or name in DEVIATIONS:
            values = getattr(self.bars, name) if name in BARS else self._deviations[name]
            if name not in PER_ATOM:
                return values[row].item()
            return values if len(self.frames) == 1 else values[self._atom_rows[row]]
        known = self.values[row]
        atoms = self.frames[row]
        if name not in known:
            value = self.potential.extra_property(name, atoms)
            if value is not None:
                if name == "energies" and self._offsets is not None:
                    value = value + self._offsets[atoms.numbers]
                known[name] = value
        return known.get(name)

    def records(self) -> list[Result]:
        """Return every bar of each structure, with the predictions that are at hand."""
        names = [name for name in BARS if name != "force_uncertainty" or self.bars.has_forces]
        arrays = {name: getattr(self.bars, name) for name in names}
        arrays |= {name: self._deviations[name] for name in self.potential.deviation_properties}
        columns = {
            name: [values[rows] for rows in self._atom_rows]
            if name in PER_ATOM
            else values.tolist()
            for name, values in arrays.items()
        }
        columns[CAUSE] = [self.bars.cause(row) or None for row in range(len(self.frames))]
        # ``pooled`` holds the quantiles of all calibration structures together.
        if self.bars.pooled.has_stress:
            columns[STRESS_BAR] = [self.get(STRESS_BAR, row) for row in range(len(self.frames))]
        return [
            Result(
                atoms,
                **{name: known[name] for name in ASE_RESULTS if name in known},
                **{name: values[row] for name, values in columns.items()},
            )
            for row, (atoms, known) in enumerate(zip(self.frames, self.values, strict=True))
        ]

    @cached_property
    def _atom_rows(self) -> list[slice]:
        """The rows of each structure in an array over all atoms."""
        return atom_rows(self.frames)

    @cached_property
    def _deviations(self) -> dict[str, Any]:
        """The standard deviations that the potential itself predicts, by property name."""
        if self._bars is None:
            deviations = deviations_of(self.potential, self.frames, self.predictions)
        else:
            deviations = self._bars.signals.deviations
        return dict(zip(DEVIATIONS, deviations, strict=True))

    def _under_ase_names(self, atoms: Atoms, prediction: Prediction) -> dict[str, Any]:
        """Return a prediction as ASE's ``results``, with the energy offsets added."""
        energy = prediction.energy
        energies = prediction.energies
        if self._offsets is not None:
            offsets = self._offsets[atoms.numbers]
            energy += float(offsets.sum())
            energies = None if energies is None else energies + offsets
        values = (energy, energy, energies, prediction.forces, prediction.stress)
        return {
            name: value
            for name, value in zip(ASE_RESULTS, values, strict=True)
            if value is not None
        }
