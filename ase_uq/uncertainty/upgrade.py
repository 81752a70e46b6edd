"""Converting the contents of an older model file to the present format.

No other code knows an old format. The formats differ as follows:

- Format 2 added stress scores, levels of theory and, under "growth", a first extrapolation rule.
- Format 3 added the present extrapolation rule. No older file holds its calibration structures, so
  its rule uses only the signals whose edges can be found without them.
- Format 4 added a potential's Pulay stress.

A correction to a base model also used to fade out for a whole structure at once, and now fades atom
by atom.

A file of format 1 that the second release saved again says version 2. So each step goes by what the
file holds, and not by its number. A shape of 119 is a table by atomic number.

The extrapolation rule widens the bars outside the calibration data. It reads signals, such as the
distance from the training data, and a signal's edge is the value at which the calibration data end.
A correction is a small network that is added to a base model, and fades out far from its labels.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from ase_uq.errors import AseUqWarning
from ase_uq.potentials.adapted.correction import (
    KINDS,
    Correction,
    Sample,
    element_offsets,
    scaled,
    training_frame,
)
from ase_uq.potentials.adapted.fading import Fading
from ase_uq.potentials.base import Prediction, State, Supplied
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.potentials.probes import Probes
from ase_uq.potentials.registry import unpacked
from ase_uq.storage.arrays import ELEMENTS, prefixed, under
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.latent.space import LatentSpace, Mahalanobis
from ase_uq.uncertainty.rule import (
    EDGES,
    Formula,
    Rule,
    best_formula,
    edge_of,
    usual_sizes,
)
from ase_uq.uncertainty.signals.cells import CELL_LIMITS, Cells
from ase_uq.uncertainty.signals.composition import Compositions
from ase_uq.uncertainty.signals.fragments import Interactions

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class MissingValues:
    """What is assumed in place of the values that an old file lacks. All were set by hand."""

    usual_force: float = 1.0
    """eV/Å. It stands for the forces in the calibration structures."""
    narrow_cell_atoms: int = 100
    """Format 1 does not hold its cells. With fewer atoms than this, they are taken as narrow."""
    folds: int = 10
    """Folds of the training latents, each left out in turn to see how far a new structure lies."""
    fading_neighborhood_atoms: int = 8
    """About the total weight of the atoms whose distances `Fading` averages."""
    labelled_structure_atoms: int = 64
    """Atoms in a labelled structure of a correction, where the file does not tell."""


ASSUMED = MissingValues()
STAND_IN_WARNING = (
    "this correction of an earlier release stands in for its base, and no longer falls back on it "
    "far from its labels, since that made energies depend on the size of the cell. Near its labels "
    "it is as it was. Fit it again to get the base back"
)
_NETWORK_DEFAULTS = {"fixed_features": True, "ignores_stress": False}
_DATA_DEFAULTS = {"electronic_state": None, "level_of_theory": None}
"""With `_NETWORK_DEFAULTS`: the settings that the built-in potential has gained since format 1."""


class StandIn(Correction):
    """A correction of format 2 whose network learned the whole labels, in place of the base.

    The base has the weight 1 - strength. It never fades, because a base's total energy cannot be
    brought back atom by atom. It stays a stand-in when it is saved or trained further, and a new
    cross-validation replaces it by a plain `Correction`.
    """

    kind = 0.0
    """The number by which a model file names this class of correction."""

    @classmethod
    def fitted(
        cls,
        samples: Sequence[Sample],
        train: Callable[[list[Atoms]], GMPPotential],
        strength: float = 1.0,
        error_ratio: float = 1.0,
    ) -> Self:
        """Train the network on the whole labels, with its fading switched off."""
        frames = [training_frame(sample.label) for sample in samples]
        network = train(frames)
        fading = Fading.fitted(network, frames, error_ratio).switched_off()
        return cls(network, fading, element_offsets(samples, network), strength, error_ratio)

    def added(self, atoms: Atoms, base: Prediction, term: Prediction) -> Prediction:
        """Return the network's ``term`` plus the base's prediction, weighted by 1 - strength."""
        return super().added(atoms, scaled(base, 1 - self.strength), term)


KINDS[StandIn.kind] = StandIn


def upgraded(header: dict[str, Any], arrays: Arrays) -> State:
    """Return the header and the arrays as the present format has them.

    Format 4 only adds parts to a potential: a Pulay stress, messages, states and charges. A file
    without their arrays has none.
    """
    if header["format_version"] < 3:
        header, arrays = _in_format_3(header, arrays)
    for settings in _potential_settings(header["potential"]):
        if "form" in settings:  # a correction's network must not gain charges when it trains on
            settings["network"]["settings"].setdefault("charges", {})
    return header, _with_local_corrections(header, arrays)


def _in_format_3(header: dict[str, Any], arrays: Arrays) -> State:
    """Convert the contents of a file of format 1 or 2 to format 3."""
    for settings in _potential_settings(header):
        _upgrade_potential(settings)
    header["settings"].pop("search", None)
    if header["calibration"] is None:
        return header, arrays
    calibration = header["calibration"]
    stored = under("calibration", arrays)
    calibration["settings"].pop("search", None)
    calibration["guard_factor"] = calibration.pop("caution", 1.0)
    calibration["runs"] = 0
    # A unit of -1 marks a structure as independent, and not as a frame of an MD run.
    stored["scores/units"] = np.full(len(stored["scores/sizes"]), -1)
    _add_what_format_1_lacks(calibration, stored, header["potential"])
    _add_the_rule(calibration, stored, header["potential"])
    return header, arrays | prefixed("calibration", stored)


def rule_without_structures(
    formula: Formula, space: LatentSpace, errors: CalibrationErrors, edges: Mapping[str, np.ndarray]
) -> Rule:
    """Return an extrapolation rule that is made without the calibration structures.

    ``edges`` (119,) are those already known, by the signal's name. The others come from the
    calibration errors and the training latents, which every old file holds.
    """
    points = space.arrays["atom_points"]
    numbers = space.arrays["atom_numbers"]
    measured = {"nearest": errors.distances[errors.owners], "atom_nearest": errors.atom_distances}
    # The signals of a new size keep an edge of zero, as no calibration structure has a new size.
    table = np.zeros((ELEMENTS, len(formula.signals)))
    for column, (name, (share, _)) in enumerate(formula.signals.items()):
        if name in edges:
            table[:, column] = edges[name]
        elif name in measured:
            table[:, column] = edge_of(measured[name], errors, share)
        elif name == "atom_mahalanobis":
            table[:, column] = EDGES.margin * space.atom_mahalanobis(points, numbers).max()
        elif name == "mahalanobis":
            distances = _left_out_distances(space.arrays["structure_points"])
            table[:, column] = EDGES.margin * np.quantile(distances, share, method="higher")
    return Rule(formula, table, usual_sizes(errors, np.full(ELEMENTS, ASSUMED.usual_force)))


def _left_out_distances(points: np.ndarray) -> np.ndarray:
    """Return the Mahalanobis distance of each training latent from those of the other folds."""
    folds = np.arange(len(points)) % ASSUMED.folds
    distances = [np.ones(1)]
    if len(points) <= 1:
        return distances[0]
    for fold in np.unique(folds):
        left_out = points[folds == fold]
        spread = Mahalanobis([points[folds != fold]])
        distances.append(spread(left_out, np.zeros(len(left_out), int)))
    return np.concatenate(distances)


def _potential_settings(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the settings of each potential in a header: members, bases and first models too."""
    if isinstance(value, dict) and value.keys() == {"backend", "settings"}:
        yield value["settings"]
    if isinstance(value, dict | list):
        for inner in list(value.values() if isinstance(value, dict) else value):
            yield from _potential_settings(inner)


def _upgrade_potential(settings: dict[str, Any]) -> None:
    """Add the settings that a potential has gained, in place.

    A subclass is stored under its class name, so the kind of potential is told by its settings.
    """
    lacking: dict[str, Any] = {}
    if {"descriptor", "hidden", "reference_energies"} <= settings.keys():
        lacking = _NETWORK_DEFAULTS | _DATA_DEFAULTS
    elif {"calculator", "sha256"} <= settings.keys():
        lacking = {"conservative": True}
    elif {"path", "sha256"} <= settings.keys():  # GemNet-OC
        lacking = {"level_of_theory": None}
    settings |= lacking | settings


def _with_local_corrections(header: dict[str, Any], arrays: Arrays) -> Arrays:
    """Return the arrays with each old correction converted to fade atom by atom.

    A correction used to fade as a whole, by the root mean square distance of all atoms.
    """
    arrays = dict(arrays)
    for prefix, settings in _corrections(header, arrays):
        correction_arrays = under(prefix, arrays)
        edge = arrays.pop(f"{prefix}/fading/edge")
        calibration_sizes = arrays.get(
            "calibration/scores/sizes", [ASSUMED.labelled_structure_atoms]
        )
        sizes = correction_arrays.get("held_out/sizes", calibration_sizes)
        # The labelled structures are not stored. At worst, all of a structure's squared distance
        # came from the neighbourhood of one atom.
        spots = max(max(sizes) / ASSUMED.fading_neighborhood_atoms, 1)
        arrays[f"{prefix}/fading/atom_edge"] = np.array(edge * spots**0.5)
        kind, strength, _ = settings["form"]
        if kind == StandIn.kind:
            arrays[f"{prefix}/fading/steepness"] = np.array(0.0)
            if strength:
                warnings.warn(STAND_IN_WARNING, AseUqWarning, stacklevel=2)
        if prefix.startswith("potential") and "probes" in (header["calibration"] or {}):
            network: Any = unpacked(
                settings["network"], under("network", correction_arrays), Supplied()
            )
            fading = Fading.from_arrays(under(f"{prefix}/fading", arrays))
            _drop_faded_probes(header["calibration"], arrays, network, fading, float(edge))
    return arrays


def _corrections(header: dict[str, Any], arrays: Arrays) -> list[tuple[str, dict[str, Any]]]:
    """Return the array prefix and the settings of each correction that faded as a whole."""
    grouping = (header["calibration"] or {}).get("grouping") or {}
    pending: list[tuple[str, Any]] = [
        ("potential", header["potential"]),
        ("calibration/grouping/potential", grouping.get("potential")),
    ]
    found = []
    while pending:
        prefix, potential = pending.pop()
        if any(name.startswith(f"{prefix}/") and name.endswith("/fading/edge") for name in arrays):
            settings = potential["settings"]
            if f"{prefix}/fading/edge" in arrays:
                found.append((prefix, settings))
            pending.append((f"{prefix}/base", settings.get("base")))
            for index, member in enumerate(settings.get("members", ())):
                pending.append((f"{prefix}/{index}", member))
    return found


def _drop_faded_probes(
    calibration: dict[str, Any], arrays: Arrays, network: Any, fading: Fading, edge: float
) -> None:
    """Drop the stored predictions (probes) for which the correction faded or now fades.

    Such a prediction has changed, so checking it would refuse the right base model.
    """
    old = Probes.from_state(calibration.pop("probes"), under("calibration/probes", arrays))
    by_frame = [fading.distances(network, atoms) for atoms in old.frames]
    unchanged = np.array(
        [
            distances.squares.mean() <= edge**2 and distances.around.max() <= fading.atom_edge
            for distances in by_frame
        ]
    )
    if unchanged.any():
        forces = old.forces[np.repeat(unchanged, list(map(len, old.frames)))]
        kept = Probes(
            list(compress(old.frames, unchanged)), old.energies[unchanged], forces, old.noise
        )
        calibration["probes"], probe_arrays = kept.state()
        arrays |= prefixed("calibration/probes", probe_arrays)


def _add_what_format_1_lacks(calibration: dict[str, Any], stored: Arrays, potential: Any) -> None:
    """Fill in the entries that format 2 added, in place, wherever they are missing."""
    lacking = {"noise": 0.0, "level_of_theory": None, "crossed": False, "teacher": None}
    lacking["method"] = calibration["settings"]["scale"]
    calibration |= lacking | calibration
    if not calibration.get("states"):
        stated = [settings.get("electronic_state") for settings in _potential_settings(potential)]
        calibration["states"] = [state for state in stated if state][:1]
    no_stress = np.full(len(stored["scores/sizes"]), np.nan)
    stored.setdefault("scores/stress_errors", no_stress)
    stored.setdefault("scores/stress_scales", no_stress)
    stored.setdefault("own_keys", np.empty(0, np.int64))
    if calibration["method"].startswith("deviation"):
        stored.setdefault("scale/floors", np.zeros(2))


def _add_the_rule(calibration: dict[str, Any], stored: Arrays, potential: Any) -> None:
    """Add the extrapolation rule and the references that its signals read, in place."""
    errors = CalibrationErrors.from_arrays(under("scores", stored))
    growth = under("growth", stored)
    stored |= prefixed("compositions", _compositions(stored, errors, potential).arrays())
    stored |= prefixed("cells", _cells(growth, errors).arrays())
    stored |= prefixed("interactions", Interactions.none().arrays())
    calibration["references"] = ["compositions", "cells"]
    edges = {}
    if growth:
        calibration["references"].append("surroundings")
        edges["surroundings"] = EDGES.margin * growth["limits"][0] * growth["edges"][:, 1]
        edges["drift"] = np.full(ELEMENTS, EDGES.margin * growth["limits"][1])
    formula = best_formula(calibration["references"])
    space = LatentSpace(under("space", stored))
    calibration["rule"], rule = rule_without_structures(formula, space, errors, edges).state()
    stored |= prefixed("rule", rule)


def _compositions(stored: Arrays, errors: CalibrationErrors, potential: Any) -> Compositions:
    """Return the compositions whose energy the training set determines.

    The posterior's matrix spans the element counts of the training set. If a file has none, the
    calibration set stands in.
    """
    counts = errors.counts()
    if "rows/elements" in stored:
        elements = stored["rows/elements"]
        products = stored["rows/of_energies"][-len(elements) :, -len(elements) :]
        counts = np.zeros((len(elements), ELEMENTS))
        counts[:, elements] = products
    settings = potential["settings"].get("members", [potential])[0]["settings"]
    lone = [atomic_numbers[symbol] for symbol in settings.get("reference_energies", ())]
    return Compositions.spanning(counts, lone)


def _cells(growth: Arrays, errors: CalibrationErrors) -> Cells:
    """Return the training cell sizes from the "growth" arrays, or else from the calibration set."""
    if growth:
        recurring, narrowness = map(np.array, growth["size_risks"])
        return Cells(growth["sizes"], recurring, narrowness, growth["volumes"])
    sizes = np.unique(errors.sizes)
    few_sizes = CELL_LIMITS.structures_per_size * len(sizes) <= len(errors)
    narrow = sizes[-1] < ASSUMED.narrow_cell_atoms
    return Cells(sizes, np.array(float(few_sizes)), np.array(float(narrow)), np.full(2, np.nan))
