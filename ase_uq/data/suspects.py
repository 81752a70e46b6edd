"""Labels that would spoil a model, told by what any real forces and stresses obey."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms, units

from ase_uq.data.labels import loss_weights
from ase_uq.structures.electronic_state import is_free_atom
from ase_uq.structures.geometry import fixed_atoms, has_stress
from ase_uq.structures.neighbors import find_pairs

WINDOW, MOST_WINDOWS, FEWEST_BONDS, WRONG_WAY = 20, 40, 30, -0.25
"""Frames that are judged together, and the correlation under which their forces are reversed."""
HIGHEST_STRESS, HIGHEST_MODULUS = 3.0, 3000.0
"""eV/Å³, which is 480 GPa; and GPa, which is seven times diamond's."""


def suspects(frames: Sequence[Atoms]) -> list[str]:
    """Return a sentence for each kind of fault in frames from `read_dataset`, naming the frames."""
    found = {
        "the forces seem to have the wrong sign, since short bonds pull and long ones push; are "
        "they gradients?": _reversed_forces(frames),
        "fixed atoms have forces of exactly zero, which the model would learn; write the raw "
        "forces, with get_forces(apply_constraint=False)": _zeroed(frames),
        "the stress is too large for eV/Å³; if it is in GPa or kbar, state that with a key such as "
        "stress_unit=GPa, and mind that VASP's has the other sign": sorted(
            {*huge_stresses(frames), *_by_volume(frames, too_stiff=True)}
        ),
        "the stress seems to have the wrong sign, since the pressure rises with the volume; ASE's "
        "is negative under compression": _by_volume(frames, too_stiff=False),
    }
    return [
        *(f"in {listed(rows)}, {text}" for text, rows in found.items() if rows),
        *isolated_conflicts(frames),
    ]


def listed(indices: Sequence[int]) -> str:
    """Name some frames.

    >>> listed([0, 1, 2, 7])
    'frames 0 to 2, 7'
    """
    runs = np.split(np.array(indices), np.flatnonzero(np.diff(indices) != 1) + 1)
    words = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    more = f" and more ({len(indices)} in all)" * (len(words) > 6)
    return f"frame{'s' * (len(indices) > 1)} {', '.join(words[:6])}{more}"


def isolated_conflicts(frames: Sequence[Atoms]) -> Iterator[str]:
    """Yield a sentence for each element whose isolated atoms have different energies."""
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for index, energy in _labels(frames, "energy"):
        if is_free_atom(frames[index]):
            found[frames[index].symbols[0]][index] = float(energy)
    for symbol, own in found.items():
        if (high := max(own.values())) - (low := min(own.values())) > 0.01:
            yield (
                f"in {listed(list(own))}, isolated {symbol} atoms disagree: "
                f"{low:.6g} and {high:.6g} eV"
            )


def huge_stresses(frames: Sequence[Atoms]) -> list[int]:
    """Return the frames whose stress states no unit, and can hardly be in eV/Å³."""
    stresses = (
        (i, own) for i, own in _labels(frames, "stress") if "stress_unit" not in frames[i].info
    )
    return [
        index
        for index, own in stresses
        if abs(own).max() > HIGHEST_STRESS and has_stress(frames[index])
    ]


def _labels(frames: Sequence[Atoms], name: str) -> Iterator[tuple[int, np.ndarray]]:
    place = ("energy", "forces", "stress").index(name)
    for index, atoms in enumerate(frames):
        if atoms.calc and name in atoms.calc.results and loss_weights(atoms)[place]:
            yield index, atoms.calc.results[name]


def _zeroed(frames: Sequence[Atoms]) -> list[int]:
    found = []
    for index, forces in _labels(frames, "forces"):
        fixed = fixed_atoms(frames[index])
        if fixed.any() and not forces[fixed].any() and abs(forces).max() > 0.02:
            found.append(index)
    return found


def _reversed_forces(frames: Sequence[Atoms]) -> list[int]:
    """Among the nearest neighbours of two elements, the shorter pairs repel more."""
    rows = list(_labels(frames, "forces"))
    windows, found = [rows[start : start + WINDOW] for start in range(0, len(rows), WINDOW)], []
    for window in windows[:: 1 + len(windows) // MOST_WINDOWS]:
        kinds, lengths, pushes = np.concatenate(
            [_bonds(frames[i], own) for i, own in window], axis=1
        )
        groups = np.unique(kinds, return_inverse=True)[1]
        x, y = (
            own - (np.bincount(groups, own) / np.bincount(groups))[groups]
            for own in (lengths, pushes)
        )
        if (
            len(x) >= FEWEST_BONDS
            and y.std() > 0.05
            and -np.mean(x * y) < WRONG_WAY * x.std() * y.std() - 1e-9
        ):
            found += [index for index, _ in window]
    return found


def _bonds(atoms: Atoms, forces: np.ndarray) -> np.ndarray:
    """Return (3, B): each atom's nearest pair's elements, length, and force apart."""
    ends, vectors = pairs = find_pairs(atoms, 3.2)
    lengths, shortest = pairs.distances(), np.full(len(atoms), np.inf)
    np.minimum.at(shortest, ends, lengths[:, None])
    rows = (lengths[:, None] == shortest[ends]).any(axis=1)
    pushes = np.einsum("px,px->p", forces[ends[rows, 1]] - forces[ends[rows, 0]], vectors[rows])
    kinds = np.sort(atoms.numbers[ends[rows]], axis=1) @ [200, 1]
    return np.array([kinds, lengths[rows], pushes / lengths[rows]])


def _by_volume(frames: Sequence[Atoms], too_stiff: bool) -> list[int]:
    """Return the frames of each formula whose bulk modulus is absurdly large, or else negative."""
    formulas: dict[bytes, list[tuple[int, float, float]]] = defaultdict(list)
    for index, stress in _labels(frames, "stress"):
        if (atoms := frames[index]).pbc.all():
            formulas[np.sort(atoms.numbers).tobytes()].append(
                (index, np.log(atoms.get_volume()), stress[:3].mean())
            )
    found: list[int] = []
    for own in formulas.values():
        rows, volumes, tensions = np.transpose(own)
        # Far from its usual volume a solid breaks, and a slab's volume is mostly vacuum.
        near = abs(volumes - np.median(volumes)) < 0.1
        if near.sum() < 8 or volumes[near].std() < 0.003 or not tensions[near].std():
            continue
        match = np.corrcoef(volumes[near], tensions[near])[0, 1]
        modulus = abs(match) * tensions[near].std() / volumes[near].std() / units.GPa
        if (abs(match) > 0.7 and modulus > HIGHEST_MODULUS) if too_stiff else match < -0.7:
            found += rows.astype(int).tolist()
    return sorted(found)
