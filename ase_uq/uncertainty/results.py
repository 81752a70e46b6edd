"""What a model says of some structures: their predictions, and their bars."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.properties import ASE_RESULTS, BARS, DEVIATIONS, PER_ATOM, STRESS_BAR
from ase_uq.errors import NotCalibratedError
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.electronic_state import foreign_state
from ase_uq.structures.geometry import charge_and_spin
from ase_uq.uncertainty.calibration import Calibration
from ase_uq.uncertainty.conformal.quantiles import Quantiles
from ase_uq.uncertainty.distances import Distances, deviations_of
from ase_uq.uncertainty.groups import FAMILIAR, groups_of
from ase_uq.uncertainty.record import Result
from ase_uq.uncertainty.shift import Estimates


class Bars:
    """An array (S,) or (A,) for each name in `BARS`. Each searches only as much as it needs.

    ``quantiles`` holds those of each calibration group.
    """

    def __init__(
        self, distances: Distances, calibration: Calibration, quantiles: Mapping[Any, Quantiles]
    ) -> None:
        self.distances, self._scale = distances, calibration.scale
        self._states, self.growth = calibration.states, calibration.growth
        self.caution = calibration.caution
        self._widened = calibration.widening is not None
        self.pooled = quantiles[None]
        self.quantiles, self._others = quantiles[FAMILIAR], []
        """Those of the first structure's group."""
        if calibration.grouping is not None:
            groups = groups_of(distances.frames, calibration.grouping)
            self.quantiles = quantiles[groups[0]]
            self._others = [(quantiles[own], groups == own) for own in set(groups) - {groups[0]}]

    @cached_property
    def unseen(self) -> np.ndarray:
        """The atoms (A,) that get an infinite bar because their element was never trained on."""
        return self._by_group(lambda own: ~own.trusted[self.distances.numbers])

    @cached_property
    def foreign(self) -> dict[int, str]:
        """The structures that state a charge or spin unlike the model's data, with the cause."""
        stating = {i: a for i, a in enumerate(self.distances.frames) if charge_and_spin(a)}
        causes = {i: foreign_state(atoms, self._states) for i, atoms in stating.items()}
        return {index: cause for index, cause in causes.items() if cause}

    @cached_property
    def unknown(self) -> np.ndarray:
        """The structures (S,) whose error nothing bounds."""
        unknown = np.zeros(len(self.distances.sizes), dtype=bool)
        if np.count_nonzero(self.unseen):
            unknown |= self.distances.averages(self.unseen) > 0
        for index in self.foreign:
            unknown[index] = True
        return unknown

    @cached_property
    def uncertainty(self) -> np.ndarray:
        scales, sizes = self._scale.energy(self.distances), self.distances.sizes
        bars = self._by_group(lambda own: own.energy_bars(scales, sizes))
        bars = self._widen(bars, "energies")
        bars[self.unknown] = np.inf
        return bars

    @cached_property
    def force_uncertainty(self) -> np.ndarray:
        scales, numbers = self.force_scales, self.distances.numbers
        bars = self._widen(self._by_group(lambda own: own.force_bars(scales, numbers)), "forces")
        if self.foreign:
            sizes = self.distances.sizes
            bars[np.repeat(np.isin(np.arange(len(sizes)), list(self.foreign)), sizes)] = np.inf
        return bars

    @cached_property
    def stress_uncertainty(self) -> np.ndarray:
        """NaN where no stress is defined."""
        volumes = self.distances.volumes
        virials = self._widen(self.pooled.stress * self.stress_scales * volumes, "virials")
        return np.where(self.unknown, np.inf, virials) / volumes

    @cached_property
    def force_scales(self) -> np.ndarray:
        return self._scale.forces(self.distances)

    @cached_property
    def stress_scales(self) -> np.ndarray:
        return self._scale.stress(self.distances, self.force_scales)

    @cached_property
    def estimates(self) -> Estimates | None:
        """The errors to be expected outside the calibration data, if the model can tell."""
        return None if self.growth is None else self.distances.estimates(self.growth)

    @property
    def latent_distance(self) -> np.ndarray:
        return self.distances.nearest

    @property
    def out_of_distribution(self) -> np.ndarray:
        return self._by_group(lambda own: ~(self.latent_distance <= own.distance)) | self.unknown

    @cached_property
    def novelty(self) -> np.ndarray:
        edges = self._by_group(lambda own: own.atom_distance[self.distances.numbers])
        return self.distances.atom_nearest / edges

    def of_judged(self, name: str) -> np.ndarray:
        """Return a bar, with zero on the fixed atoms of a model that never learned them."""
        values = getattr(self, name)
        if name not in PER_ATOM or not self.distances.potential.free_atoms_only:
            return values
        return np.where(self.distances.judged, values, 0)

    def _widen(self, bars: np.ndarray, name: str) -> np.ndarray:
        if not self._widened:
            return bars
        return np.maximum(bars, self.pooled.stretch * getattr(self.estimates, name))

    def _by_group(self, compute: Callable[[Quantiles], np.ndarray]) -> np.ndarray:
        """Return values (S,) or (A,), each from the quantiles of its structure's group."""
        values = compute(self.quantiles)
        for quantiles, members in self._others:
            if len(values) != len(members):
                members = np.repeat(members, self.distances.sizes)
            values = np.where(members, compute(quantiles), values)
        return values


class Results:
    """Predicted structures, which must not change any more. The rest is computed when it is read.

    ``offsets`` (119,) in eV are added to each atom's energy. ``judge`` holds the arguments of
    `Bars` besides the structures, or is the reason why there are no bars.
    """

    def __init__(
        self,
        potential: Potential,
        frames: Sequence[Atoms],
        predictions: Sequence[Prediction],
        offsets: np.ndarray | None,
        judge: tuple[Calibration, Mapping[Any, Quantiles]] | str,
        device: str = "cpu",
    ) -> None:
        self.potential, self.frames, self.predictions = potential, frames, predictions
        self._offsets, self._judge, self._device = offsets, judge, device
        self.values = list(map(self._under_ase_names, frames, predictions))
        """For each structure, ASE's ``results``."""

    @cached_property
    def bars(self) -> Bars:
        if isinstance(self._judge, str):
            raise NotCalibratedError(self._judge)
        calibration, quantiles = self._judge
        model = self.potential, calibration.training, calibration.settings.neighbors
        distances = Distances(*model, self.frames, self.predictions, self._device)
        return Bars(distances, calibration, quantiles)

    def get(self, name: str, row: int = 0) -> Any:
        """Return one property of one structure, or None if it has none. Arrays are not copied."""
        if name == STRESS_BAR:
            return None if np.isnan(bar := self.bars.stress_uncertainty[row].item()) else bar
        if name in BARS or name in DEVIATIONS:
            values = getattr(self.bars, name) if name in BARS else self._deviations[name]
            if name not in PER_ATOM:
                return values[row].item()
            return values if len(self.frames) == 1 else values[self._spans[row]]
        known, atoms = self.values[row], self.frames[row]
        if name not in known and (value := self.potential.further(name, atoms)) is not None:
            shifted = name == "energies" and self._offsets is not None
            known[name] = value + self._offsets[atoms.numbers] if shifted else value  # type: ignore[index]
        return known.get(name)

    def records(self) -> list[Result]:
        """Return every bar of each structure, with the predictions that are at hand."""
        names = [n for n in BARS if n != "force_uncertainty" or self.bars.quantiles.has_forces]
        arrays = {name: getattr(self.bars, name) for name in names}
        arrays |= {name: self._deviations[name] for name in self.potential.deviation_properties}
        columns = {
            name: [values[span] for span in self._spans] if name in PER_ATOM else values.tolist()
            for name, values in arrays.items()
        }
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
    def _spans(self) -> list[slice]:
        stops = np.cumsum([len(atoms) for atoms in self.frames]).tolist()
        return list(map(slice, [0, *stops], stops))

    @cached_property
    def _deviations(self) -> dict[str, Any]:
        if isinstance(self._judge, str):
            own = deviations_of(self.potential, self.frames, self.predictions)
        else:
            own = self.bars.distances.deviations
        return dict(zip(DEVIATIONS, own, strict=True))

    def _under_ase_names(self, atoms: Atoms, prediction: Prediction) -> dict[str, Any]:
        energy, energies = prediction.energy, prediction.energies
        if self._offsets is not None:
            offsets = self._offsets[atoms.numbers]
            energy += float(offsets.sum())
            energies = None if energies is None else energies + offsets
        values = energy, energy, energies, prediction.forces, prediction.stress
        return {name: v for name, v in zip(ASE_RESULTS, values, strict=True) if v is not None}
