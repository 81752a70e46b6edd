"""The error bars of predicted structures, computed from their signals and a calibration.

This is the last of the three steps prediction, signals, bars. All bars are made here:

    bar = max(conformal quantile · error scale, factor for α · extrapolation estimate)

A signal is a quantity that hints at the error and needs no label, such as the distance from the
training data. The error scale guesses an error's size from the signals. The first term holds for
structures like the calibration set. The second, from ``rule.py``, takes over outside it. A bar is
infinite where nothing bounds the error, as for a new element. In shapes, S counts the structures
and A all their atoms.

After active learning there are two calibration groups with separate quantiles: structures like the
first model's data (`FAMILIAR`), and all others. Otherwise all structures are familiar.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from ase_uq.data.properties import PER_ATOM
from ase_uq.structures.electronic_state import foreign_state
from ase_uq.uncertainty.calibration import Calibration, GroupQuantiles
from ase_uq.uncertainty.conformal.quantiles import Quantiles
from ase_uq.uncertainty.groups import FAMILIAR
from ase_uq.uncertainty.rule import Estimates
from ase_uq.uncertainty.settings import Settings
from ase_uq.uncertainty.signals import Signals
from ase_uq.uncertainty.undetermined import Undetermined, UndeterminedEnergy


class Bars:
    """The error bars of S structures with A atoms in all, at the miscoverage rate α.

    Each name in `ase_uq.data.properties.BARS` is an attribute with an array (S,) or (A,). It is
    computed when it is read, and measures only the signals that it needs. ``pooled`` holds the
    quantiles of all calibration groups together.
    """

    def __init__(
        self,
        signals: Signals,
        calibration: Calibration,
        settings: Settings,
        quantiles: GroupQuantiles,
    ) -> None:
        self.signals = signals
        self.calibration = calibration
        self._settings = settings
        self._quantiles = quantiles
        self.pooled = quantiles[None]

    # The bars, under the names that the calculator gives them

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """The bars (S,) on the total energies, in eV."""
        return self.energy_bars(self._quantiles)

    @cached_property
    def force_uncertainty(self) -> np.ndarray:
        """The bars (A,) on the length of each atom's force error, in eV/Å."""
        return self.force_bars(self._quantiles)

    @cached_property
    def stress_uncertainty(self) -> np.ndarray:
        """The bars (S,) on all stress components in eV/Å³; NaN where no stress is defined."""
        volumes = self.signals.volumes
        virials = self.pooled.stress * self.stress_scales * volumes
        virials = self._widened(virials, "virials", self.pooled)
        return np.where(self.unknown, np.inf, virials) / volumes

    @property
    def latent_distance(self) -> np.ndarray:
        """The mean distance (S,) of each structure to the nearest training latents."""
        return self.signals.nearest

    @property
    def out_of_distribution(self) -> np.ndarray:
        """The mask (S,) of structures beyond the distance cutoff, or with an infinite bar."""
        near = self._by_group(self._quantiles, lambda q: self.signals.nearest <= q.distance)
        flagged = ~near | self.unknown
        for index, part in self.undetermined_parts.items():
            flagged[index] |= bool(part.cause)
        return flagged

    @cached_property
    def novelty(self) -> np.ndarray:
        """Each atom's latent distance (A,), divided by the cutoff for its element."""
        cutoffs = self._by_group(self._quantiles, lambda q: q.atom_distance[self.signals.numbers])
        return self.signals.atom_nearest / cutoffs

    def cause(self, index: int) -> str:
        """Return why one structure's energy bar is infinite, or "" if it is not."""
        if not self.unknown[index]:
            return self.undetermined_parts.get(index, UndeterminedEnergy()).cause
        if index in self.foreign:
            return self.foreign[index]
        atoms = self.signals.frames[index]
        start = self.signals.sizes[:index].sum()
        atom = int(self.unseen[start : start + len(atoms)].argmax())
        return (
            f"atom {atom} ({atoms.symbols[atom]}) is of an element that was never trained on, or "
            "not yet calibrated"
        )

    def on_judged_atoms(self, name: str) -> np.ndarray:
        """Return the bar with this name, with zero for fixed atoms if the model ignores those."""
        values = getattr(self, name)
        if name not in PER_ATOM or not self.signals.potential.free_atoms_only:
            return values
        return np.where(self.signals.judged, values, 0)

    # The bars for the quantiles of any α

    def energy_bars(self, quantiles: GroupQuantiles) -> np.ndarray:
        """Return the energy bars (S,) in eV for these quantiles."""
        bars = self.bounded_energy_bars(quantiles)
        for index, part in self.undetermined_parts.items():
            bars[index] = max(bars[index], part.size)
        return bars

    def bounded_energy_bars(self, quantiles: GroupQuantiles | None = None) -> np.ndarray:
        """Return the energy bars (S,) in eV without the `undetermined_parts`.

        Those parts may cancel in an energy difference, so they are added to it separately.
        """
        quantiles = quantiles or self._quantiles
        scales = self.energy_scales
        sizes = self.signals.sizes
        bars = self._by_group(quantiles, lambda q: q.energy_bars(scales, sizes))
        bars = self._widened(bars, "energies", quantiles[None])
        bars[self.unknown] = np.inf
        return bars

    def force_bars(self, quantiles: GroupQuantiles) -> np.ndarray:
        """Return the force bars (A,) in eV/Å for these quantiles."""
        scales = self.force_scales
        numbers = self.signals.numbers
        bars = self._by_group(quantiles, lambda q: q.force_bars(scales, numbers))
        bars = self._widened(bars, "forces", quantiles[None])
        if self.foreign:
            owners = np.repeat(np.arange(len(self.signals.sizes)), self.signals.sizes)
            bars[np.isin(owners, list(self.foreign))] = np.inf
        return bars

    @property
    def extrapolation_shares(self) -> np.ndarray:
        """Each atom's share (A,) of the extrapolation error in eV, for energy differences."""
        # The estimates are made for 90%, and ``alpha_factor`` converts them to the chosen α.
        return self.pooled.alpha_factor * self.estimates.shares

    @property
    def usual_force_errors(self) -> np.ndarray:
        """The conformal force bars (A,) in eV/Å at 90%, whatever α is; zero if there are none."""
        if not self.has_forces:
            return np.zeros(len(self.signals.numbers))
        numbers = self.signals.numbers
        factors = self._by_group(self._quantiles, lambda q: q.usual_force_factors[numbers])
        return factors * self.force_scales

    @property
    def usual_stress_errors(self) -> np.ndarray:
        """The conformal stress bars (S,) in eV/Å³ at 90%, whatever α is."""
        return self.pooled.usual_stress_factor * self.stress_scales

    # The terms that the bars are made of

    @cached_property
    def energy_scales(self) -> np.ndarray:
        """The error scale (S,) of each structure's energy."""
        return self.calibration.scale.energy(self.signals)

    @cached_property
    def force_scales(self) -> np.ndarray:
        """The error scale (A,) of each atom's force."""
        return self.calibration.scale.forces(self.signals)

    @cached_property
    def stress_scales(self) -> np.ndarray:
        """The error scale (S,) of each structure's stress."""
        return self.calibration.scale.stress(self.signals, self.force_scales)

    @cached_property
    def estimates(self) -> Estimates:
        """The errors to expect outside the calibration data.

        A prediction may state a lower limit on its energy bar. If the atoms' shares of the energy
        error add up to less, the difference is spread evenly over the atoms.
        """
        estimates = self.calibration.rule.estimates(self.signals)
        least_bars = [prediction.least_bar for prediction in self.signals.predictions]
        if not any(least_bars):
            return estimates
        sizes = self.signals.sizes
        shortfall = np.maximum(least_bars - self.signals.totals(estimates.shares), 0) / sizes
        shares = estimates.shares + np.repeat(shortfall, sizes)
        energies = np.maximum(estimates.energies, least_bars)
        return estimates._replace(energies=energies, shares=shares)

    @property
    def undetermined(self) -> Undetermined:
        """The finder of the parts of these energies that the data do not determine."""
        by_composition = self._settings.unseen_elements == "infinite"
        return Undetermined(self.signals, self.calibration, by_composition)

    @cached_property
    def undetermined_parts(self) -> dict[int, UndeterminedEnergy]:
        """The undetermined part of each energy that has one, by the structure's index."""
        return self.undetermined.of_structures()

    @cached_property
    def groups(self) -> np.ndarray:
        """The calibration group (S,) of each structure."""
        grouping = self.calibration.grouping
        if grouping:
            return grouping.of(self.signals)
        return np.full(len(self.signals.frames), FAMILIAR)

    @property
    def has_forces(self) -> bool:
        """Whether there are force bars. A group has them if all structures together do."""
        return self.pooled.has_forces

    @cached_property
    def unseen(self) -> np.ndarray:
        """The atoms (A,) that get an infinite bar because their element was never trained on."""
        return ~self._by_group(self._quantiles, lambda q: q.trusted[self.signals.numbers])

    @cached_property
    def foreign(self) -> dict[int, str]:
        """The cause for each structure whose charge or spin is unlike the data, by its index."""
        potential = self.signals.potential
        # A model with several states knows for itself which it was trained on.
        source = "the model's data" if potential.electronic_state else "the calibration data"
        causes = [
            potential.foreign_state(atoms) or foreign_state(atoms, self.calibration.states, source)
            for atoms in self.signals.frames
        ]
        return {index: cause for index, cause in enumerate(causes) if cause}

    @cached_property
    def unknown(self) -> np.ndarray:
        """The structures (S,) with a new element, charge or spin, whose errors nothing bounds."""
        unknown = np.zeros(len(self.signals.frames), dtype=bool)
        if self.signals.anywhere(self.unseen):
            unknown |= self.signals.totals(self.unseen) > 0
        for index in self.foreign:
            unknown[index] = True
        return unknown

    def _widened(self, bars: np.ndarray, name: str, pooled: Quantiles) -> np.ndarray:
        """Raise conformal bars to the extrapolation estimate, the field ``name`` of `Estimates`."""
        if self.calibration.settings.scale != "auto":  # a scale that was named is used alone
            return bars
        return np.maximum(bars, pooled.alpha_factor * getattr(self.estimates, name))

    def _by_group(
        self, quantiles: GroupQuantiles, compute: Callable[[Quantiles], np.ndarray]
    ) -> np.ndarray:
        """Return values (S,) or (A,), each from the quantiles of its structure's group."""
        if self.calibration.grouping is None:
            return compute(quantiles[None])
        values = compute(quantiles[self.groups[0]])
        for group in set(self.groups.tolist()) - {self.groups[0]}:
            in_group = self.groups == group
            if len(values) != len(in_group):  # the values are per atom
                in_group = np.repeat(in_group, self.signals.sizes)
            values = np.where(in_group, compute(quantiles[group]), values)
        return values
