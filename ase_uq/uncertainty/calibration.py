"""`Calibration`: all that calibrating a potential has found."""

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
from ase_uq.uncertainty.scales.flat import FLAT
from ase_uq.uncertainty.settings import Settings
from ase_uq.uncertainty.signals.fragments import Interactions
from ase_uq.uncertainty.training_set import TrainingLatents

GroupQuantiles = dict[int | None, Quantiles]
"""Those of each calibration group, and under None those of all structures."""


@dataclass(frozen=True)
class Calibration:
    """The training latents, the error scale, and the errors of the calibration structures."""

    training: TrainingLatents
    scale: Scale
    errors: CalibrationErrors
    settings: Settings
    """Those that it was made with."""
    grouping: Grouping | None
    groups: np.ndarray
    """The group (S,) of each scored structure."""
    keys: np.ndarray
    """`structure_keys` of the structures that were scored or that fitted the scale, if known."""
    states: list[dict[str, Any]]
    """The charges and spins among its structures."""
    probes: Probes | None
    """For a potential that its fingerprint does not fix."""
    rule: Rule
    """What estimates the errors outside the calibration data."""
    interactions: Interactions
    """What it showed of fragments that lie far apart."""
    posterior: Posterior | None = None
    """For differences and derived quantities, if the potential can have one."""
    crossed: bool = False
    """Whether the scores are the training structures' own, from cross-validation."""
    teacher: str | None = None
    """The model that gave the labels, if they are not the reference's."""
    guard_factor: float = 1.0
    """Multiplies the force errors that a guard expects. Learning measures it at its stops."""
    runs: int = 0
    """How many runs its structures come from, or zero if each stands by itself."""
    shipped_for: str | None = None
    """The level of theory of its labels, if it came with the package and not from the user's."""
    pulay: PulayStress = field(default_factory=PulayStress)
    """That of the potential, which stores it."""

    @property
    def method(self) -> str:
        """The name of the scale that ``settings.scale`` stands for."""
        return self.scale.name.removesuffix(FLAT)

    @property
    def caveats(self) -> list[str]:
        """Why these bars are only an estimate, and any Pulay stress of the labels, in sentences."""
        caveats = []
        if self.shipped_for:
            caveats.append(
                f"the bars bound the gap to {self.shipped_for}. They were calibrated on small "
                "inorganic crystals, and are an estimate"
            )
        if self.crossed:
            caveats.append("the bars come from cross-validation, so they are an estimate")
        if 0 < self.runs < (needed := scores_needed(self.settings.alpha)):
            caveats.append(
                f"the calibration frames come from {self.runs} of the {needed} independent runs "
                "that are needed, so blocks of time stand in, and the bars are an estimate"
            )
        return caveats + ([teacher_note(self.teacher)] if self.teacher else []) + self.pulay.notes

    def error_at(self, counts: np.ndarray) -> float:
        """Return the energy bar in eV that the structures of this very composition give alone.

        It holds whatever the training set left open, as after an audit. With too few such
        structures, it is infinite. ``counts`` (119,) are the atoms of each element.
        """
        errors = self.errors
        alpha = self.settings.alpha
        alike = abs(self._compositions - counts / counts.sum()).max(axis=1) < 1e-9
        if alike.sum() < scores_needed(alpha):
            return np.inf
        return counts.sum() * conformal_quantile(
            (errors.energy_errors / errors.sizes)[alike], alpha
        )

    @cached_property
    def _compositions(self) -> np.ndarray:
        return self.errors.counts() / self.errors.sizes[:, None]

    def quantiles_by_group(self, potential: Potential, settings: Settings) -> GroupQuantiles:
        pooled = self.quantiles(potential, settings)
        if self.grouping is None:
            return dict.fromkeys((None, *GROUPS), pooled)
        return {None: pooled} | {g: self.quantiles(potential, settings, g) for g in GROUPS}

    def quantiles(
        self, potential: Potential, settings: Settings, group: int | None = None
    ) -> Quantiles:
        """Return the quantiles of one group, or of all, under settings that may have changed.

        A group with too few scores gets those of all, and its grouping says which elements then
        count as known.
        """

        def of(errors: CalibrationErrors, known: frozenset[int]) -> Quantiles:
            trusted = np.full(ELEMENTS, settings.unseen_elements == "distance")
            trusted[list(known)] = True
            return self.scale.quantiles(errors, settings.rules, trusted)

        known = potential.elements or self.training.space.elements
        pooled = of(self.errors, known)
        if group is None or self.grouping is None:
            return pooled
        own = of(self.errors.select(self.groups == group), known)
        if own.count >= scores_needed(settings.alpha) and own.has_forces >= pooled.has_forces:
            return own
        return of(self.errors, self.grouping.fallback_elements(group, known))

    def check(self, potential: Potential, settings: Settings) -> None:
        """Raise `InputError` if there are too few scores for an energy bar."""
        try:
            self.quantiles(potential, settings).check()
        except InputError as error:
            if (spent := len(self.keys) - len(self.errors)) <= 0:
                raise
            raise InputError(
                f"{error} ({spent} more fitted the error scale; calibrate again with this alpha)"
            ) from None

    def state(self) -> State:
        header, arrays = self.training.state()
        header |= {"settings": vars(self.settings), "method": self.scale.name}
        arrays |= prefixed("scores", self.errors.arrays()) | prefixed("scale", self.scale.arrays())
        arrays |= {"groups": self.groups, "own_keys": self.keys}
        header |= {"states": self.states, "guard_factor": self.guard_factor}
        header |= {"crossed": self.crossed, "teacher": self.teacher, "runs": self.runs}
        header["shipped_for"] = self.shipped_for
        header["rule"], usual = self.rule.state()
        arrays |= prefixed("rule", usual) | prefixed("interactions", self.interactions.arrays())
        if self.posterior is not None:
            arrays |= prefixed("posterior", self.posterior.arrays())
        if self.probes is not None:
            header["probes"], answers = self.probes.state()
            arrays |= prefixed("probes", answers)
        if self.grouping is not None:
            header["grouping"], rule = self.grouping.state()
            arrays |= prefixed("grouping", rule)
        return header, arrays

    @classmethod
    def from_state(
        cls, header: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Calibration:
        method = header["method"]
        if method not in SCALES:
            raise ModelFileError(f"needs the error scale {method!r:.60}; import its module first")
        errors = CalibrationErrors.from_arrays(under("scores", arrays))
        grouping = None
        if "grouping" in header:
            grouping = grouping_from_state(header["grouping"], under("grouping", arrays), supplied)
        probes = None
        posterior = under("posterior", arrays)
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
    return (
        f"the bars are calibrated on the labels of a model ({teacher}), so they bound only the gap "
        "to that teacher. Calibrate on reference labels that neither model saw"
    )
