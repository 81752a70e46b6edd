"""Bringing the contents of an older model file up to date. No other code knows an old format.

A file of format 1 that the second release saved again says version 2. So each step goes by what
the file holds, and not by its number. No old file holds its calibration structures, so each gets
the formula for the signals whose edges can be found in it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    ROOM,
    Formula,
    Rule,
    best_formula,
    edge_of,
    usual_sizes,
)
from ase_uq.uncertainty.signals.cells import RECURRING, Cells
from ase_uq.uncertainty.signals.composition import Compositions
from ase_uq.uncertainty.signals.fragments import Interactions

Arrays = dict[str, np.ndarray]
USUAL_FORCE = 1.0
"""eV/Å. It stands for the forces of the calibration structures, which no old file holds."""
NARROW_ATOMS = 100
"""Format 1 does not hold its cells. With fewer atoms than this, they are taken as narrow."""
FOLDS = 10
ATOMS_AROUND, USUAL_ATOMS = 8, 64
"""About the weight of the atoms whose distances `Fading` averages; and the size of the labelled
structures, where a file does not tell it."""
STANDS_IN = (
    "this correction of an earlier release stands in for its base, and no longer falls back on it "
    "far from its labels, since that made energies depend on the size of the cell. Near its labels "
    "it is as it was. Fit it again to get the base back"
)
_OF_A_NETWORK = {"fixed_features": True, "ignores_stress": False}
_OF_THE_DATA = {"electronic_state": None, "level_of_theory": None}


class StandIn(Correction):
    """A correction of format 2 whose network learned the whole labels, in place of the base.

    The base has the weight 1 - strength. It never fades, because a base's total energy cannot be
    brought back atom by atom. It stays a stand-in when it is saved or trained further, and a new
    cross-validation replaces it by a plain `Correction`.
    """

    kind = 0.0

    @classmethod
    def fitted(
        cls,
        samples: Sequence[Sample],
        train: Callable[[list[Atoms]], GMPPotential],
        strength: float = 1.0,
        error_ratio: float = 1.0,
    ) -> Self:
        frames = [training_frame(sample.label) for sample in samples]
        network = train(frames)
        fading = Fading.fitted(network, frames, error_ratio).switched_off()
        return cls(network, fading, element_offsets(samples, network), strength, error_ratio)

    def added(self, atoms: Atoms, base: Prediction, term: Prediction) -> Prediction:
        return super().added(atoms, scaled(base, 1 - self.strength), term)


KINDS[StandIn.kind] = StandIn


def upgraded(header: dict[str, Any], arrays: Arrays) -> State:
    """Return the header and the arrays as the present format has them.

    Format 4 only adds a potential's Pulay stress, and a file without that array has none.
    """
    if header["format_version"] < 3:
        header, arrays = _in_format_3(header, arrays)
    return header, _with_local_corrections(header, arrays)


def _in_format_3(header: dict[str, Any], arrays: Arrays) -> State:
    for settings in _potentials(header):
        _upgrade_potential(settings)
    header["settings"].pop("search", None)
    if header["calibration"] is None:
        return header, arrays
    calibration = header["calibration"]
    stored = under("calibration", arrays)
    calibration["settings"].pop("search", None)
    calibration["guard_factor"] = calibration.pop("caution", 1.0)
    calibration["runs"] = 0
    stored["scores/units"] = np.full(len(stored["scores/sizes"]), -1)
    _add_what_format_1_lacks(calibration, stored, header["potential"])
    _add_the_rule(calibration, stored, header["potential"])
    return header, arrays | prefixed("calibration", stored)


def rule_without_structures(
    formula: Formula, space: LatentSpace, errors: CalibrationErrors, edges: Mapping[str, np.ndarray]
) -> Rule:
    """Return the rule from what every old file holds, and from these further edges (119,)."""
    points = space.arrays["atom_points"]
    numbers = space.arrays["atom_numbers"]
    measured = {"nearest": errors.distances[errors.owners], "atom_nearest": errors.atom_distances}
    table = np.zeros((ELEMENTS, len(formula.signals)))  # no calibration structure has a new size
    for column, (name, (share, _)) in enumerate(formula.signals.items()):
        if name in edges:
            table[:, column] = edges[name]
        elif name in measured:
            table[:, column] = edge_of(measured[name], errors, share)
        elif name == "atom_mahalanobis":
            table[:, column] = ROOM * space.atom_mahalanobis(points, numbers).max()
        elif name == "mahalanobis":
            distances = _left_out_distances(space.arrays["structure_points"])
            table[:, column] = ROOM * np.quantile(distances, share, method="higher")
    return Rule(formula, table, usual_sizes(errors, np.full(ELEMENTS, USUAL_FORCE)))


def _left_out_distances(points: np.ndarray) -> np.ndarray:
    """Return the Mahalanobis distance of each training latent from those of the other folds."""
    folds = np.arange(len(points)) % FOLDS
    distances = [np.ones(1)]
    for fold in np.unique(folds) if len(points) > 1 else ():
        left_out = points[folds == fold]
        spread = Mahalanobis([points[folds != fold]])
        distances.append(spread(left_out, np.zeros(len(left_out), int)))
    return np.concatenate(distances)


def _potentials(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the settings of each potential in a header: members, bases and first models too."""
    if isinstance(value, dict) and value.keys() == {"backend", "settings"}:
        yield value["settings"]
    if isinstance(value, dict | list):
        for inner in list(value.values() if isinstance(value, dict) else value):
            yield from _potentials(inner)


def _upgrade_potential(settings: dict[str, Any]) -> None:
    """A subclass is stored under its own name, so a potential is told by its settings."""
    lacking: dict[str, Any] = {}
    if {"descriptor", "hidden", "reference_energies"} <= settings.keys():
        lacking = _OF_A_NETWORK | _OF_THE_DATA
    elif {"calculator", "sha256"} <= settings.keys():
        lacking = {"conservative": True}
    elif {"path", "sha256"} <= settings.keys():  # GemNet-OC
        lacking = {"level_of_theory": None}
    settings |= lacking | settings


def _with_local_corrections(header: dict[str, Any], arrays: Arrays) -> Arrays:
    """A correction used to fade as one, by the root mean square distance of all atoms."""
    arrays = dict(arrays)
    for place, settings in _corrections(header, arrays):
        own = under(place, arrays)
        edge = arrays.pop(f"{place}/fading/edge")
        sizes = own.get("held_out/sizes", arrays.get("calibration/scores/sizes", [USUAL_ATOMS]))
        # The labelled structures are gone. At worst, one spot held all of a structure's distance.
        arrays[f"{place}/fading/atom_edge"] = np.array(
            edge * max(max(sizes) / ATOMS_AROUND, 1) ** 0.5
        )
        kind, strength, _ = settings["form"]
        if kind == StandIn.kind:
            arrays[f"{place}/fading/steepness"] = np.array(0.0)
            if strength:
                warnings.warn(STANDS_IN, AseUqWarning, stacklevel=2)
        if place.startswith("potential") and "probes" in (header["calibration"] or {}):
            network: Any = unpacked(settings["network"], under("network", own), Supplied())
            fading = Fading.from_arrays(under(f"{place}/fading", arrays))
            _drop_faded_probes(header["calibration"], arrays, network, fading, float(edge))
    return arrays


def _corrections(header: dict[str, Any], arrays: Arrays) -> list[tuple[str, dict[str, Any]]]:
    """Return the prefix of the arrays and the settings of each correction that faded as one."""
    grouping = (header["calibration"] or {}).get("grouping") or {}
    left = [("potential", header["potential"])]
    left += [("calibration/grouping/potential", grouping.get("potential"))]
    found = []
    while left:
        place, potential = left.pop()
        if any(name.startswith(f"{place}/") and name.endswith("/fading/edge") for name in arrays):
            settings = potential["settings"]
            found += [(place, settings)] * (f"{place}/fading/edge" in arrays)
            left += [(f"{place}/base", settings.get("base"))]
            left += [(f"{place}/{i}", own) for i, own in enumerate(settings.get("members", ()))]
    return found


def _drop_faded_probes(
    calibration: dict[str, Any], arrays: Arrays, network: Any, fading: Fading, edge: float
) -> None:
    """Where a correction faded or now fades, a stored answer would refuse the right base."""
    old = Probes.from_state(calibration.pop("probes"), under("calibration/probes", arrays))
    found = [fading.distances(network, atoms) for atoms in old.frames]
    same = np.array(
        [own.squares.mean() <= edge**2 and own.around.max() <= fading.atom_edge for own in found]
    )
    if same.any():
        forces = old.forces[np.repeat(same, list(map(len, old.frames)))]
        left = Probes(list(compress(old.frames, same)), old.energies[same], forces, old.noise)
        calibration["probes"], answers = left.state()
        arrays |= prefixed("calibration/probes", answers)


def _add_what_format_1_lacks(calibration: dict[str, Any], stored: Arrays, potential: Any) -> None:
    lacking = {"noise": 0.0, "level_of_theory": None, "crossed": False, "teacher": None}
    calibration |= lacking | {"method": calibration["settings"]["scale"]} | calibration
    if not calibration.get("states"):
        stated = [settings.get("electronic_state") for settings in _potentials(potential)]
        calibration["states"] = [state for state in stated if state][:1]
    no_stress = np.full(len(stored["scores/sizes"]), np.nan)
    stored.setdefault("scores/stress_errors", no_stress)
    stored.setdefault("scores/stress_scales", no_stress)
    stored.setdefault("own_keys", np.empty(0, np.int64))
    if calibration["method"].startswith("deviation"):
        stored.setdefault("scale/floors", np.zeros(2))


def _add_the_rule(calibration: dict[str, Any], stored: Arrays, potential: Any) -> None:
    errors = CalibrationErrors.from_arrays(under("scores", stored))
    growth = under("growth", stored)
    stored |= prefixed("compositions", _compositions(stored, errors, potential).arrays())
    stored |= prefixed("cells", _cells(growth, errors).arrays())
    stored |= prefixed("interactions", Interactions.none().arrays())
    calibration["references"] = ["compositions", "cells"]
    edges = {}
    if growth:
        calibration["references"].append("surroundings")
        edges["surroundings"] = ROOM * growth["limits"][0] * growth["edges"][:, 1]
        edges["drift"] = np.full(ELEMENTS, ROOM * growth["limits"][1])
    formula = best_formula(calibration["references"])
    space = LatentSpace(under("space", stored))
    calibration["rule"], rule = rule_without_structures(formula, space, errors, edges).state()
    stored |= prefixed("rule", rule)


def _compositions(stored: Arrays, errors: CalibrationErrors, potential: Any) -> Compositions:
    """The posterior's rows span the training set's counts. Else the calibration set stands in."""
    counts = errors.counts()
    if "rows/elements" in stored:
        elements = stored["rows/elements"]
        products = stored["rows/of_energies"][-len(elements) :, -len(elements) :]
        counts = np.zeros((len(elements), ELEMENTS))
        counts[:, elements] = products
    given = potential["settings"].get("members", [potential])[0]["settings"]
    lone = [atomic_numbers[symbol] for symbol in given.get("reference_energies", ())]
    return Compositions.spanning(counts, lone)


def _cells(growth: Arrays, errors: CalibrationErrors) -> Cells:
    if growth:
        recurring, narrowness = map(np.array, growth["size_risks"])
        return Cells(growth["sizes"], recurring, narrowness, growth["volumes"])
    sizes = np.unique(errors.sizes)
    few_sizes = RECURRING * len(sizes) <= len(errors)
    narrow = sizes[-1] < NARROW_ATOMS
    return Cells(sizes, np.array(float(few_sizes)), np.array(float(narrow)), np.full(2, np.nan))
