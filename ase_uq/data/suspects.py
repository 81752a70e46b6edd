"""Finding labels that cannot be right, by rules that any real energies, forces and stresses obey.

All labels that come in pass this check, which needs no model. It finds forces or stresses with the
wrong sign, stresses in the wrong unit, and energies that are far from those of similar structures.
Refusing a true label is a fault too, so each test lets an extreme label pass if it could be true.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii
from scipy.stats import spearmanr

from ase_uq.data.example import (
    Example,
    is_accepted,
    is_left_out,
    loss_weights,
    origin_of,
    without_fixed_zeros,
)
from ase_uq.data.signs import look_reversed
from ase_uq.data.theory import MIX_ACCEPTED, pair_descriptor
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.structures.electronic_state import electronic_state, is_free_atom
from ase_uq.structures.geometry import charge_and_spin, has_stress

FEWEST_PEERS = 6
"""The fewest other values against which a label is judged, here and in the checks with a model."""
LEAST_OUTLIER_GAP = 2.0
"""eV. No check calls an energy an outlier unless it is off by more than this."""
REVERSED = "the forces seem to have the wrong sign"
REMEDY = (
    "Correct or remove those frames. If they are right, read them with "
    "read_dataset(..., accept_labels=True) (--accept-labels)"
)
_RANGES_SHOWN = 6
"""The most ranges of frames that a message lists."""
Examples = Mapping[int, Example]
"""Examples by the frame number that names each in a message."""


@dataclass(frozen=True)
class PlausibilityLimits:
    """What true labels stay within. A value without a stated reason was set by hand."""

    # The sign of the forces
    window_frames: int = 20
    """Consecutive frames whose forces are judged together."""
    most_windows: int = 40
    """The most windows that are looked at, which bounds the cost for a large data set."""

    # The size of the stress
    highest_stress: float = 3.0
    """eV/Å³, which is 480 GPa. A larger value is probably in another unit."""
    crushed_packing: float = 1.2
    """Volume of the covalent spheres over that of the cell, beyond which any stress can be true."""
    crushed_density: float = 0.22
    """Atoms per Å³ beyond which any stress can be true."""
    crushing_force: float = 20.0
    """eV/Å of a force component beyond which any stress can be true."""

    # The bulk modulus, from frames of one formula
    volume_range: float = 0.1
    """The largest |ln(V / median V)|. Further out a solid breaks, or the cell holds vacuum."""
    fewest_volumes: int = 8
    """With fewer frames in that range, no modulus is fitted."""
    least_volume_spread: float = 0.003
    """With a smaller standard deviation of ln V, no modulus is fitted."""
    clear_correlation: float = 0.7
    """The size of the correlation of stress with ln V from which the modulus is believed."""
    standard_errors: float = 4
    """A negative correlation must be this far from zero, since a few frames give one by chance."""
    highest_modulus: float = 3000.0
    """GPa, which is seven times diamond's."""

    # Outliers among the energies of one formula
    outlier_spreads: float = 10.0
    """An outlier is this many times further from the median energy than is usual."""
    usual_quantile: float = 0.75
    """The quantile of the distances from the median energy that counts as usual."""
    outlier_ranges: float = 4.0
    """It is also this many times the others' whole range away, unlike the start of a relaxation."""
    relaxation_distance: float = 0.3
    """Å. It is also further off than the work of its forces over this distance."""
    most_peers: int = 30
    """The most structures that an outlier's geometry is compared with."""
    spacing_quantile: float = 0.9
    """The quantile of each peer's distance to its nearest peer that counts as the usual spacing."""
    spacing_factor: float = 2
    """An outlier's geometry lies within this many usual spacings of a peer's."""
    force_factor: float = 2
    """An outlier's largest force is at most this many times the largest among the peers."""
    isolated_atom_tolerance: float = 0.01
    """eV by which two calculations of the same isolated atom may differ."""


LIMITS = PlausibilityLimits()


class Fault(NamedTuple):
    """Some frames, and what is wrong with their labels."""

    rows: list[int]
    cause: str

    def __str__(self) -> str:
        return f"in {listed(self.rows)}, {self.cause}"


def screened(examples: Sequence[Example], role: str) -> list[Example]:
    """Refuse labels that cannot be right, and warn of those that are left out.

    Return the examples without the forces that a constraint has set to zero. ``role``, such as
    "training", names the data in messages.
    """
    kept = [without_fixed_zeros(example) for example in examples]
    frames = [example.atoms for example in examples]
    refuse(faults(dict(enumerate(kept))), frames, role)
    unconverged = [index for index, atoms in enumerate(frames) if is_left_out(atoms)]
    if unconverged:
        message = f"{role} {listed(unconverged)} did not converge. Such frames are left out"
        warnings.warn(message, AseUqWarning, stacklevel=4)
    zeroed = [
        index
        for index, example in enumerate(kept)
        if example is not examples[index] and not is_accepted(frames[index])
    ]
    if zeroed:
        warnings.warn(f"{role} labels: {_zeroed_forces_fault(zeroed)}", AseUqWarning, stacklevel=4)
    return kept


def refuse(found: Iterable[Fault], frames: Sequence[Atoms], role: str = "") -> None:
    """Raise `InputError` for the first fault. Frames from a file are named by their index there."""
    fault = next(iter(found), None)
    if fault is None:
        return
    prefix = f"{role} labels: " if role else ""
    origins = list(filter(None, (origin_of(frames[row]) for row in fault.rows)))
    if len(origins) == len(fault.rows):
        files = list(dict.fromkeys(path for path, _ in origins))
        others = f" (the first of {len(files)} such files)" if len(files) > 1 else ""
        prefix = f"{files[0]}{others}: "
        rows = sorted(row for path, row in origins if path == files[0])
        fault = Fault(rows, fault.cause)
    raise InputError(f"{prefix}{fault}. {REMEDY}")


def faults(examples: Examples) -> Iterator[Fault]:
    """Yield each kind of label that cannot be right, among those that nobody has accepted."""
    judged = {
        index: example
        for index, example in examples.items()
        if not is_accepted(example.atoms) and not is_left_out(example.atoms)
    }
    reversed_forces = Fault(
        _reversed_forces(judged),
        f"{REVERSED}, since short bonds pull and long ones push, as with gradients",
    )
    stress_in_wrong_unit = Fault(
        sorted({*_huge_stresses(judged), *_wrong_bulk_modulus(judged, too_stiff=True)}),
        "the stress is too large for eV/Å³; if it is in GPa or kbar, state that with a key such as "
        "stress_unit=GPa, and mind that VASP's has the other sign",
    )
    reversed_stress = Fault(
        _wrong_bulk_modulus(judged, too_stiff=False),
        "the stress seems to have the wrong sign, since the pressure rises with the volume; ASE's "
        "is negative under compression",
    )
    for fault in (reversed_forces, stress_in_wrong_unit, reversed_stress):
        if fault.rows:
            yield fault
    with_energy = {index: example for index, example in judged.items() if _has_energy(example)}
    yield from isolated_conflicts(with_energy)
    yield from _energy_outliers(with_energy)


def stored_examples(frames: Sequence[Atoms]) -> dict[int, Example]:
    """Return the labels of frames from `read_dataset`. A missing energy is NaN."""
    examples = {}
    for index, atoms in enumerate(frames):
        results = atoms.calc.results if atoms.calc else {}
        _, force_weight, stress_weight = loss_weights(atoms)
        examples[index] = Example(
            atoms,
            results.get("free_energy", results.get("energy", np.nan)),
            results.get("forces") if force_weight else None,
            results.get("stress") if stress_weight and has_stress(atoms) else None,
        )
    return examples


def stored_faults(frames: Sequence[Atoms]) -> Iterator[Fault]:
    """Yield the `faults` of frames from `read_dataset`."""
    examples = stored_examples(frames)
    return faults({index: without_fixed_zeros(example) for index, example in examples.items()})


def suspects(frames: Sequence[Atoms]) -> list[str]:
    """Return a sentence for each kind of fault in frames from `read_dataset`, naming the frames."""
    examples = stored_examples(frames)
    zeroed = [
        index for index, example in examples.items() if without_fixed_zeros(example) is not example
    ]
    found = list(stored_faults(frames))
    if zeroed:
        found.append(_zeroed_forces_fault(zeroed))
    return [str(fault) for fault in found]


def listed(indices: Sequence[int]) -> str:
    """Name some frames for a message, with consecutive ones as a range.

    >>> listed([0, 1, 2, 7])
    'frames 0 to 2, 7'
    """
    runs = np.split(np.array(indices), np.flatnonzero(np.diff(indices) != 1) + 1)
    ranges = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    noun = "frames" if len(indices) > 1 else "frame"
    more = f" and more ({len(indices)} in all)" if len(ranges) > _RANGES_SHOWN else ""
    return f"{noun} {', '.join(ranges[:_RANGES_SHOWN])}{more}"


def isolated_conflicts(examples: Examples) -> Iterator[Fault]:
    """Yield a fault for each element whose isolated atoms, in one state, differ in energy."""
    found: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for index, example in examples.items():
        atoms = example.atoms
        if is_free_atom(atoms):
            state = str(sorted(charge_and_spin(atoms).items()))
            found[atoms.symbols[0], state][index] = float(example.energy)
    for (symbol, _), energies in found.items():
        low = min(energies.values())
        high = max(energies.values())
        if high - low > LIMITS.isolated_atom_tolerance:
            cause = f"isolated {symbol} atoms disagree: {low:.6g} and {high:.6g} eV"
            yield Fault(list(energies), cause)


def _zeroed_forces_fault(rows: list[int]) -> Fault:
    return Fault(
        rows,
        "fixed atoms have forces of exactly zero, which are left out. To use the raw forces, "
        "write them with get_forces(apply_constraint=False)",
    )


def _has_energy(example: Example) -> bool:
    return bool(np.isfinite(example.energy) and loss_weights(example.atoms)[0])


def _largest_force(example: Example) -> float:
    return 0.0 if example.forces is None else float(abs(np.nan_to_num(example.forces)).max())


def _relaxation_energy(example: Example) -> float:
    """Return a rough bound in eV on what the structure could gain by relaxing."""
    forces = np.zeros((1, 3)) if example.forces is None else np.nan_to_num(example.forces)
    return LIMITS.relaxation_distance * float(np.linalg.norm(forces, axis=1).sum())


def _reversed_forces(examples: Examples) -> list[int]:
    """Return the frames of each sampled window whose forces seem to be gradients."""
    rows = [index for index, example in examples.items() if example.forces is not None]
    if not rows:
        return []
    windows = np.array_split(rows, max(1, len(rows) // LIMITS.window_frames))
    stride = 1 + len(windows) // LIMITS.most_windows
    found = []
    for window in windows[::stride]:
        if look_reversed([examples[row] for row in window.tolist()]):
            found += window.tolist()
    return found


def _huge_stresses(examples: Examples) -> list[int]:
    """Return the frames whose stress states no unit, and can hardly be in eV/Å³."""
    return [
        index
        for index, example in examples.items()
        if example.stress is not None
        and abs(example.stress).max() > LIMITS.highest_stress
        and "stress_unit" not in example.atoms.info
        and not _is_crushed(example)
    ]


def _is_crushed(example: Example) -> bool:
    """Tell whether the atoms are pressed together so hard that any stress can be true."""
    atoms = example.atoms
    volume = atoms.cell.volume
    sphere_volume = 4 / 3 * np.pi * np.sum(covalent_radii[atoms.numbers] ** 3)
    return bool(
        sphere_volume > LIMITS.crushed_packing * volume
        or len(atoms) > LIMITS.crushed_density * volume
        or _largest_force(example) > LIMITS.crushing_force
    )


def _by_formula(examples: Examples) -> Iterable[list[int]]:
    """Return the frame numbers of each chemical formula."""
    formulas: dict[bytes, list[int]] = defaultdict(list)
    for index, example in examples.items():
        formulas[np.sort(example.atoms.numbers).tobytes()].append(index)
    return formulas.values()


def _wrong_bulk_modulus(examples: Examples, too_stiff: bool) -> list[int]:
    """Return the frames of each formula whose bulk modulus cannot be right.

    With ``too_stiff`` that means absurdly large, and without it negative.
    """
    solids = {
        index: example
        for index, example in examples.items()
        if example.stress is not None and example.atoms.pbc.all() and not _is_crushed(example)
    }
    found: list[int] = []
    for rows in _by_formula(solids):
        if _has_wrong_modulus([solids[row] for row in rows], too_stiff):
            found += rows
    return sorted(found)


def _has_wrong_modulus(solids: list[Example], too_stiff: bool) -> bool:
    """Judge the slope of the mean stress against ln V, for frames of one formula."""
    log_volumes = np.log([solid.atoms.cell.volume for solid in solids])
    in_range = abs(log_volumes - np.median(log_volumes)) < LIMITS.volume_range
    log_volumes = log_volumes[in_range]
    tensions = np.array([np.asarray(solid.stress)[:3].mean() for solid in solids])[in_range]
    count = in_range.sum()
    if count < LIMITS.fewest_volumes:
        return False
    if log_volumes.std() < LIMITS.least_volume_spread or not tensions.std():
        return False
    correlation = np.corrcoef(log_volumes, tensions)[0, 1]
    if too_stiff:
        modulus = abs(correlation) * tensions.std() / log_volumes.std() / units.GPa
        is_clear = abs(correlation) > LIMITS.clear_correlation
        return bool(is_clear and modulus > LIMITS.highest_modulus)
    # Past its greatest tension a solid does soften, while its energy still rises.
    energies = np.array([solid.energy for solid in solids])[in_range]
    is_torn = tensions.min() > 0 and np.cov(log_volumes, energies)[0, 1] > 0
    by_chance = np.tanh(LIMITS.standard_errors / np.sqrt(count - 3))  # Fisher's z-transformation
    # One sheared cell at the end of the range can set the slope, so the ranks must agree with it.
    correlation = max(correlation, spearmanr(log_volumes, tensions).statistic)
    return bool(correlation < -max(LIMITS.clear_correlation, by_chance) and not is_torn)


def _energy_outliers(examples: Examples) -> Iterator[Fault]:
    """Yield one fault for all frames whose energy is far from that of structures just like them."""
    # Frames of a mix of levels of theory that the user has accepted are not compared.
    one_level = {
        index: example
        for index, example in examples.items()
        if not example.atoms.info.get(MIX_ACCEPTED)
    }
    outliers: dict[int, float] = {}
    for rows in _by_formula(one_level):
        if len(rows) > FEWEST_PEERS:
            outliers.update(_outliers_of_formula(examples, rows))
    if outliers:
        gap = outliers[min(outliers)]
        yield Fault(sorted(outliers), f"the energy is {gap:+.3g} eV from that of like structures")


def _outliers_of_formula(examples: Examples, rows: list[int]) -> Iterator[tuple[int, float]]:
    """Yield each outlier among these frames of one formula, with its eV above their median.

    A far energy is an outlier only if the geometry, forces, charge and spin do not explain it.
    """
    gaps = np.array([examples[row].energy for row in rows], dtype=float)
    gaps -= np.median(gaps)
    usual_gap = np.quantile(abs(gaps), LIMITS.usual_quantile, method="lower")
    is_far = abs(gaps) > max(LEAST_OUTLIER_GAP, LIMITS.outlier_spreads * usual_gap)
    # A relaxation has a tail of high energies, which is not far from the rest for its width.
    is_far &= abs(gaps) > LIMITS.outlier_ranges * np.ptp(gaps[~is_far])
    if not is_far.any():
        return
    peers = [examples[row] for row in np.array(rows)[~is_far].tolist()]
    peers = peers[:: 1 + len(peers) // LIMITS.most_peers]
    descriptors = np.array([pair_descriptor(peer.atoms) for peer in peers])
    between_peers = np.linalg.norm(descriptors[:, None] - descriptors, axis=2)
    usual_spacing = np.quantile(np.sort(between_peers, axis=1)[:, 1], LIMITS.spacing_quantile)
    strongest_force = max(map(_largest_force, peers))
    for index in np.flatnonzero(is_far):
        example = examples[rows[index]]
        distances = np.linalg.norm(descriptors - pair_descriptor(example.atoms), axis=1)
        nearest_peer = peers[distances.argmin()]
        explained = _relaxation_energy(example) + _relaxation_energy(nearest_peer)
        if (
            distances.min() <= LIMITS.spacing_factor * usual_spacing
            and _largest_force(example) <= LIMITS.force_factor * strongest_force
            and abs(example.energy - nearest_peer.energy) > explained
            and electronic_state(example.atoms) == electronic_state(nearest_peer.atoms)
        ):
            yield rows[index], gaps[index]
