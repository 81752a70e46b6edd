"""Labels that cannot be right, told by what any real energies, forces and stresses obey.

This is the one check for all labels that come in. It needs no model. A false refusal is a fault
too, so each test leaves alone what a wild but true label could be.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii

from ase_uq.data.example import (
    Example,
    is_accepted,
    is_left_out,
    loss_weights,
    origin_of,
    without_fixed_zeros,
)
from ase_uq.data.signs import look_reversed
from ase_uq.data.theory import MIX_ACCEPTED, closeness
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.structures.electronic_state import electronic_state, is_free_atom
from ase_uq.structures.geometry import charge_and_spin, has_stress

WINDOW, MOST_WINDOWS = 20, 40
"""Frames whose forces are judged together, and how many such windows are looked at."""
HIGHEST_STRESS, HIGHEST_MODULUS = 3.0, 3000.0
"""eV/Å³, which is 480 GPa; and GPa, which is seven times diamond's."""
CRUSHED_PACKING, CRUSHED_DENSITY, CRUSHING_FORCE = 1.2, 0.22, 20.0
"""Covalent spheres over the volume, atoms/Å³, and eV/Å, beyond which any stress can be true."""
FEWEST_PEERS, MOST_PEERS, SPREADS, LEAST_GAP = 6, 30, 10.0, 2.0
"""A stray energy is this many spreads, and eV, from those of other frames of its formula."""
RANGES, RELAXATION = 4.0, 0.3
"""It is also this many times their whole range away, and more than its forces give over these Å."""
REVERSED = "the forces seem to have the wrong sign"
REMEDY = (
    "Mend or remove those frames. If they are right, read them with "
    "read_dataset(..., accept_labels=True) (--accept-labels)"
)
Examples = Mapping[int, Example]
"""By the number that names each in a message."""


class Fault(NamedTuple):
    """Some frames, and what is wrong with their labels."""

    rows: list[int]
    cause: str

    def __str__(self) -> str:
        return f"in {listed(self.rows)}, {self.cause}"


def screened(examples: Sequence[Example], role: str) -> list[Example]:
    """Refuse labels that cannot be right, and say which others are left out."""
    kept = [without_fixed_zeros(example) for example in examples]
    frames = [example.atoms for example in examples]
    refuse(faults(dict(enumerate(kept))), frames, role)
    if rows := [index for index, atoms in enumerate(frames) if is_left_out(atoms)]:
        message = f"{role} {listed(rows)} did not converge. Such frames are left out"
        warnings.warn(message, AseUqWarning, stacklevel=4)
    zeroed = (index for index, own in enumerate(kept) if own is not examples[index])
    if rows := [index for index in zeroed if not is_accepted(frames[index])]:
        warnings.warn(f"{role} labels: {_zeros(rows)}", AseUqWarning, stacklevel=4)
    return kept


def refuse(found: Iterable[Fault], frames: Sequence[Atoms], role: str = "") -> None:
    """Raise `InputError` for the first fault. Frames from a file are named by their place there."""
    for fault in found:
        place = f"{role} labels: " if role else ""
        origins = [origin for row in fault.rows if (origin := origin_of(frames[row]))]
        if len(origins) == len(fault.rows):
            files = list(dict.fromkeys(path for path, _ in origins))
            place = files[0] + f" (the first of {len(files)} such files)" * (len(files) > 1) + ": "
            rows = sorted(row for path, row in origins if path == files[0])
            fault = Fault(rows, fault.cause)
        raise InputError(f"{place}{fault}. {REMEDY}")


def faults(examples: Examples) -> Iterator[Fault]:
    """Yield each kind of label that cannot be right, among those that nobody has accepted."""
    doubted = {
        index: example
        for index, example in examples.items()
        if not is_accepted(example.atoms) and not is_left_out(example.atoms)
    }
    found = {
        f"{REVERSED}, since short bonds pull and long ones push, as with gradients": (
            _reversed_forces(doubted)
        ),
        "the stress is too large for eV/Å³; if it is in GPa or kbar, state that with a key such as "
        "stress_unit=GPa, and mind that VASP's has the other sign": sorted(
            {*_huge_stresses(doubted), *_by_volume(doubted, too_stiff=True)}
        ),
        "the stress seems to have the wrong sign, since the pressure rises with the volume; ASE's "
        "is negative under compression": _by_volume(doubted, too_stiff=False),
    }
    yield from (Fault(rows, cause) for cause, rows in found.items() if rows)
    weighed = {index: own for index, own in doubted.items() if _has_energy(own)}
    yield from isolated_conflicts(weighed)
    yield from _stray_energies(weighed)


def stored_examples(frames: Sequence[Atoms]) -> dict[int, Example]:
    """Return the labels of frames from `read_dataset`. A missing energy is NaN."""
    examples = {}
    for index, atoms in enumerate(frames):
        results = atoms.calc.results if atoms.calc else {}
        weights = loss_weights(atoms)
        examples[index] = Example(
            atoms,
            results.get("free_energy", results.get("energy", np.nan)),
            results.get("forces") if weights[1] else None,
            results.get("stress") if weights[2] and has_stress(atoms) else None,
        )
    return examples


def stored_faults(frames: Sequence[Atoms]) -> Iterator[Fault]:
    """Yield the `faults` of frames from `read_dataset`."""
    examples = stored_examples(frames)
    return faults({index: without_fixed_zeros(own) for index, own in examples.items()})


def suspects(frames: Sequence[Atoms]) -> list[str]:
    """Return a sentence for each kind of fault in frames from `read_dataset`, naming the frames."""
    examples = stored_examples(frames)
    zeroed = [index for index, own in examples.items() if without_fixed_zeros(own) is not own]
    return [*map(str, stored_faults(frames)), *([str(_zeros(zeroed))] if zeroed else [])]


def listed(indices: Sequence[int]) -> str:
    """Name some frames.

    >>> listed([0, 1, 2, 7])
    'frames 0 to 2, 7'
    """
    runs = np.split(np.array(indices), np.flatnonzero(np.diff(indices) != 1) + 1)
    words = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    more = f" and more ({len(indices)} in all)" * (len(words) > 6)
    return f"frame{'s' * (len(indices) > 1)} {', '.join(words[:6])}{more}"


def isolated_conflicts(examples: Examples) -> Iterator[Fault]:
    """Yield each element whose isolated atoms, in one state, have different energies."""
    found: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for index, example in examples.items():
        if is_free_atom(atoms := example.atoms):
            state = charge_and_spin(atoms)
            found[atoms.symbols[0], str(sorted(state.items()))][index] = float(example.energy)
    for (symbol, _), own in found.items():
        if (high := max(own.values())) - (low := min(own.values())) > 0.01:
            cause = f"isolated {symbol} atoms disagree: {low:.6g} and {high:.6g} eV"
            yield Fault(list(own), cause)


def _zeros(rows: list[int]) -> Fault:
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
    forces = np.zeros((1, 3)) if example.forces is None else np.nan_to_num(example.forces)
    return RELAXATION * float(np.linalg.norm(forces, axis=1).sum())


def _reversed_forces(examples: Examples) -> list[int]:
    rows = [index for index, example in examples.items() if example.forces is not None]
    if not rows:
        return []
    windows = [own.tolist() for own in np.array_split(rows, max(1, len(rows) // WINDOW))]
    return [
        index
        for window in windows[:: 1 + len(windows) // MOST_WINDOWS]
        if look_reversed([examples[row] for row in window])
        for index in window
    ]


def _huge_stresses(examples: Examples) -> list[int]:
    """Return the frames whose stress states no unit, and can hardly be in eV/Å³."""
    return [
        index
        for index, example in examples.items()
        if example.stress is not None
        and abs(example.stress).max() > HIGHEST_STRESS
        and "stress_unit" not in example.atoms.info
        and not _is_crushed(example)
    ]


def _is_crushed(example: Example) -> bool:
    atoms = example.atoms
    volume = example.atoms.cell.volume
    spheres = 4 / 3 * np.pi * np.sum(covalent_radii[atoms.numbers] ** 3)
    dense = spheres > CRUSHED_PACKING * volume or len(atoms) > CRUSHED_DENSITY * volume
    return bool(dense or _largest_force(example) > CRUSHING_FORCE)


def _by_formula(examples: Examples) -> Iterable[list[int]]:
    formulas: dict[bytes, list[int]] = defaultdict(list)
    for index, example in examples.items():
        formulas[np.sort(example.atoms.numbers).tobytes()].append(index)
    return formulas.values()


def _by_volume(examples: Examples, too_stiff: bool) -> list[int]:
    """Return the frames of each formula whose bulk modulus is absurdly large, or else negative."""
    solids = {
        index: own
        for index, own in examples.items()
        if own.stress is not None and own.atoms.pbc.all() and not _is_crushed(own)
    }
    found: list[int] = []
    for rows in _by_formula(solids):
        members = [solids[row] for row in rows]
        volumes = np.log([own.atoms.cell.volume for own in members])
        # Far from its usual volume a solid breaks, and a slab's volume is mostly vacuum.
        near = abs(volumes - np.median(volumes)) < 0.1
        volumes = volumes[near]
        tensions = np.array([np.asarray(own.stress)[:3].mean() for own in members])[near]
        if near.sum() < 8 or volumes.std() < 0.003 or not tensions.std():
            continue
        match = np.corrcoef(volumes, tensions)[0, 1]
        modulus = abs(match) * tensions.std() / volumes.std() / units.GPa
        if too_stiff:
            wrong = abs(match) > 0.7 and modulus > HIGHEST_MODULUS
        else:
            # Past its greatest tension a solid does soften, while its energy still rises.
            energies = np.array([own.energy for own in members])[near]
            torn = tensions.min() > 0 and np.cov(volumes, energies)[0, 1] > 0
            # Chance gives a few frames a high correlation.
            wrong = match < -max(0.7, np.tanh(4 / np.sqrt(near.sum() - 3))) and not torn
        found += rows * bool(wrong)
    return sorted(found)


def _stray_energies(examples: Examples) -> Iterator[Fault]:
    """Yield frames whose energy is far from that of structures which are just like them."""
    one_level = {i: own for i, own in examples.items() if not own.atoms.info.get(MIX_ACCEPTED)}
    strays: dict[int, float] = {}
    for rows in (own for own in _by_formula(one_level) if len(own) > FEWEST_PEERS):
        gaps = np.array([examples[row].energy for row in rows], dtype=float)
        gaps -= np.median(gaps)
        far = abs(gaps) > max(LEAST_GAP, SPREADS * np.quantile(abs(gaps), 0.75, method="lower"))
        # A relaxation has a tail of high energies, which is not far from the rest for its width.
        far &= abs(gaps) > RANGES * np.ptp(gaps[~far])
        if not far.any():
            continue
        peers = [examples[row] for row in np.array(rows)[~far].tolist()]
        peers = peers[:: 1 + len(peers) // MOST_PEERS]
        shapes = np.array([closeness(peer.atoms) for peer in peers])
        apart = np.linalg.norm(shapes[:, None] - shapes, axis=2)
        usual = np.quantile(np.sort(apart, axis=1)[:, 1], 0.9)
        strongest = max(map(_largest_force, peers))
        for place in np.flatnonzero(far):
            own = examples[rows[place]]
            distances = np.linalg.norm(shapes - closeness(own.atoms), axis=1)
            twin = peers[distances.argmin()]
            if (
                distances.min() <= 2 * usual
                and _largest_force(own) <= 2 * strongest
                and abs(gaps[place]) > _relaxation_energy(own)
                and electronic_state(own.atoms) == electronic_state(twin.atoms)
            ):
                strays[rows[place]] = gaps[place]
    if strays:
        gap = strays[min(strays)]
        yield Fault(sorted(strays), f"the energy is {gap:+.3g} eV from that of like structures")
