"""The result of calibrating a potential: everything that its error bars are computed from.

``calibrating.py`` makes a `Calibration`, ``file.py`` stores it and ``bars.py`` reads it. It keeps
the errors themselves and not only their quantiles, so that the miscoverage rate α can change later.
In shapes, S counts the scored structures, and 119 is a table by atomic number.

A score is an error divided by its error scale, which guesses the error's size without a label.
After active learning, familiar and novel structures form two groups with separate quantiles.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ase_uq.errors import InputError, ModelFileError
from ase_uq.potentials.base import Potential, State, Supplied
from ase_uq.potentials.probes import Probes
from ase_uq.potentials.pulay import PulayStress
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.uncertainty.conformal.quantile import conformal_quantile, scores_needed
from ase_uq.uncertainty.conformal.quantiles import Quantiles
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.groups import GROUPS, Grouping, grouping_from_state
from ase_uq.uncertainty.posterior import Posterior
from ase_uq.uncertainty.rule import Rule
from ase_uq.uncertainty.scales import SCALES, Scale
from ase_uq.uncertainty.scales.flat import FLAT_ENERGY_SUFFIX
from ase_uq.uncertainty.settings import Settings
from ase_uq.uncertainty.signals.fragments import Interactions
from ase_uq.uncertainty.training_set import TrainingLatents

GroupQuantiles = dict[int | None, Quantiles]
"""The quantiles of each calibration group, and under None those of all structures together."""
SAME_COMPOSITION = 1e-9
"""Two compositions are the same if their atomic fractions differ by less than this rounding."""


@dataclass(frozen=True)
class Calibration:
    """The training latents, the error scale, and the errors of the calibration structures."""

    training: TrainingLatents
    scale: Scale
    errors: CalibrationErrors
    settings: Settings
    """The settings that the calibration was made with."""
    grouping: Grouping | None
    """What assigns structures to groups with separate quantiles, if there are groups."""
    groups: np.ndarray
    """The group (S,) of each scored structure."""
    keys: np.ndarray
    """`structure_keys` of the structures that were scored or that fitted the scale, if known."""
    states: list[dict[str, Any]]
    """The charges and spins among its structures."""
    probes: Probes | None
    """Stored predictions that recognise a potential whose fingerprint does not identify it."""
    rule: Rule
    """The rule that estimates the errors outside the calibration data."""
    interactions: Interactions
    """The bounds on the interaction of fragments that lie beyond the model's cutoff."""
    posterior: Posterior | None = None
    """The last-layer posterior for differences and derived quantities, if there is one."""
    cross_validated: bool = False
    """Whether the scores are the cross-validation residuals of the training structures."""
    teacher: str | None = None
    """The model that gave the labels, if they are not the reference's."""
    guard_factor: float = 1.0
    """Factor on the force errors that an MD guard expects. Active learning measures it."""
    runs: int = 0
    """The number of MD runs that the structures come from, or zero if all are independent."""
    shipped_for: str | None = None
    """The level of theory of the labels, if this calibration came with the package."""
    pulay: PulayStress = field(default_factory=PulayStress)
    """The Pulay stress of the labels. The model file stores it with the potential."""

    @property
    def method(self) -> str:
        """The name of the scale in use, without the suffix that marks a flattened energy scale."""
        return self.scale.name.removesuffix(FLAT_ENERGY_SUFFIX)

    @property
    def caveats(self) -> list[str]:
        """Why these bars are only an estimate, and any Pulay stress of the labels, in sentences."""
        caveats = []
        if self.shipped_for:
            caveats.append(
                f"the bars bound the gap to {self.shipped_for}. They were calibrated on small "
                "inorganic crystals, and are an estimate"
            )
        if self.cross_validated:
            caveats.append("the bars come from cross-validation, so they are an estimate")
        needed = scores_needed(self.settings.alpha)
        if 0 < self.runs < needed:
            caveats.append(
                f"the calibration frames come from {self.runs} of the {needed} independent runs "
                "that are needed, so blocks of time stand in, and the bars are an estimate"
            )
        if self.teacher:
            caveats.append(teacher_note(self.teacher))
        return caveats + self.pulay.notes

    def energy_bar_at_composition(self, counts: np.ndarray) -> float:
        """Return the energy bar in eV from the calibration structures of one composition alone.

        ``counts`` (119,) are the atoms of each element. The bar holds even if the training set does
        not determine the energy of this composition. With too few such structures, it is infinite.
        """
        alpha = self.settings.alpha
        differences = abs(self._atomic_fractions - counts / counts.sum()).max(axis=1)
        alike = differences < SAME_COMPOSITION
        if alike.sum() < scores_needed(alpha):
            return np.inf
        errors_per_atom = self.errors.energy_errors / self.errors.sizes
        return counts.sum() * conformal_quantile(errors_per_atom[alike], alpha)

    @cached_property
    def _atomic_fractions(self) -> np.ndarray:
        return self.errors.counts() / self.errors.sizes[:, None]

    def quantiles_by_group(self, potential: Potential, settings: Settings) -> GroupQuantiles:
        """Return the quantiles of each group, and under None those of all structures."""
        pooled = self.quantiles(potential, settings)
        if self.grouping is None:
            return dict.fromkeys((None, *GROUPS), pooled)
        return {None: pooled} | {g: self.quantiles(potential, settings, g) for g in GROUPS}

    def quantiles(
        self, potential: Potential, settings: Settings, group: int | None = None
    ) -> Quantiles:
        """Return the quantiles of one group, or of all, under settings that may have changed.

        A group with too few scores falls back on the scores of all structures. Its grouping then
        says which elements get a finite bar.
        """

        def quantiles_of(errors: CalibrationErrors, known: frozenset[int]) -> Quantiles:
            # These elements get a finite bar. Under "distance", even unseen ones do.
            trusted = np.full(ELEMENTS, settings.unseen_elements == "distance")
            trusted[list(known)] = True
            return self.scale.quantiles(errors, settings.rules, trusted)

        known = potential.elements or self.training.space.elements
        pooled = quantiles_of(self.errors, known)
        if group is None or self.grouping is None:
            return pooled
        in_group = quantiles_of(self.errors.select(self.groups == group), known)
        has_enough_scores = in_group.count >= scores_needed(settings.alpha)
        if has_enough_scores and (in_group.has_forces or not pooled.has_forces):
            return in_group
        return quantiles_of(self.errors, self.grouping.fallback_elements(group, known))

    def check(self, potential: Potential, settings: Settings) -> None:
        """Raise `InputError` if there are too few scores for an energy bar."""
        try:
            self.quantiles(potential, settings).check()
        except InputError as error:
            spent = len(self.keys) - len(self.errors)
            if spent <= 0:
                raise
            raise InputError(
                f"{error} ({spent} more fitted the error scale; calibrate again with this alpha)"
            ) from None

    def state(self) -> State:
        """Return the header and the arrays that a model file stores."""
        header, arrays = self.training.state()
        header |= {"settings": vars(self.settings), "method": self.scale.name}
        arrays |= prefixed("scores", self.errors.arrays()) | prefixed("scale", self.scale.arrays())
        arrays |= {"groups": self.groups, "own_keys": self.keys}
        header |= {"states": self.states, "guard_factor": self.guard_factor}
        header |= {"crossed": self.cross_validated, "teacher": self.teacher, "runs": self.runs}
        header["shipped_for"] = self.shipped_for
        header["rule"], rule_arrays = self.rule.state()
        arrays |= prefixed("rule", rule_arrays) | prefixed(
            "interactions", self.interactions.arrays()
        )
        if self.posterior is not None:
            arrays |= prefixed("posterior", self.posterior.arrays())
        if self.probes is not None:
            header["probes"], probe_arrays = self.probes.state()
            arrays |= prefixed("probes", probe_arrays)
        if self.grouping is not None:
            header["grouping"], grouping_arrays = self.grouping.state()
            arrays |= prefixed("grouping", grouping_arrays)
        return header, arrays

    @classmethod
    def from_state(
        cls, header: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Calibration:
        """Rebuild it from a model file. ``supplied`` holds calculators that it cannot store."""
        method = header["method"]
        if method not in SCALES:
            raise ModelFileError(f"needs the error scale {method!r:.60}; import its module first")
        errors = CalibrationErrors.from_arrays(under("scores", arrays))
        grouping = None
        if "grouping" in header:
            grouping = grouping_from_state(header["grouping"], under("grouping", arrays), supplied)
        posterior = under("posterior", arrays)
        probes = None
        if "probes" in header:
            probes = Probes.from_state(header["probes"], under("probes", arrays))
        return cls(
            TrainingLatents.from_state(header, arrays, SCALES[method].needs == "features"),
            SCALES[method].from_arrays(under("scale", arrays)),
            errors,
            Settings(**header["settings"]),
            grouping,
            checked(arrays, "groups", (len(errors),), "i"),
            checked(arrays, "own_keys", (None,), "i"),
            list(map(dict, header["states"])),
            probes,
            Rule.from_state(header["rule"], under("rule", arrays)),
            Interactions.from_arrays(under("interactions", arrays)),
            Posterior.from_arrays(posterior) if posterior else None,
            bool(header["crossed"]),
            header["teacher"],
            float(header["guard_factor"]),
            int(header["runs"]),
            header.get("shipped_for"),
        )


def teacher_note(teacher: str) -> str:
    """Return the caveat for bars that were calibrated on the labels of another model."""
    return (
        f"the bars are calibrated on the labels of a model ({teacher}), so they bound only the gap "
        "to that teacher. Calibrate on reference labels that neither model saw"
    )
