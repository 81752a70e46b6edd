"""`read_dataset`: from files as they were saved to frames with checked labels in eV and Å."""

from __future__ import annotations

import copy
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from ase import Atoms

from ase_uq.data.example import ACCEPTED, is_left_out
from ase_uq.data.formats import OUTPUTS, files_in, kind_of, stream_frames
from ase_uq.data.keys import LabelKeys, find_labels, is_virial, stored_keys
from ase_uq.data.labels import LABELS, attached_results, check_structure, naming, with_results
from ase_uq.data.slopes import check_slopes
from ase_uq.data.suspects import listed, refuse, stored_faults
from ase_uq.data.theory import ANY, accept_mixture, mixture, of_level
from ase_uq.data.units import ASSUMED, in_ase_units, in_ev, stated_units, stray_unit, unit_by_size
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.storage.files import PathLike
from ase_uq.structures.geometry import check_geometry

Source = PathLike | Atoms | Iterable[PathLike | Atoms]
ErrorHandler = Callable[[InputError, Atoms | None], None]
VIRIAL = "virial_unit"


def read_dataset(
    source: Source,
    *,
    energy_key: str | None = None,
    forces_key: str | None = None,
    stress_key: str | None = None,
    energy_unit: str | None = None,
    theory: str | None = None,
    accept_labels: bool = False,
    require_labels: bool = True,
    on_error: ErrorHandler | None = None,
    elements: Sequence[str] | None = None,
) -> list[Atoms]:
    """Read labelled structures, as copies that have their labels attached as an ASE calculator.

    Parameters
    ----------
    source
        A file, a folder, several of either, or any iterable of `Atoms`.
    energy_key, forces_key, stress_key
        Where the labels are. Usual spellings are found unaided, unless there are two.
        A stress key with ``virial`` in its name is converted.
    energy_unit
        The unit of the source, such as ``"kcal/mol"``. Forces and stress are taken to be in that
        unit per Å and per Å³. Frames that state a unit, as a code's output does, keep theirs.
    theory
        Frames from two levels of theory are refused. Name a level, such as ``"PBE"``, to take the
        frames that state it, or pass ``"any"`` to take all.
    accept_labels
        Take every label as it is, here and in all later steps. Otherwise frames that did not
        converge are left out, and labels that cannot be right are refused.
    require_labels
        Refuse a frame without an energy. Forces and stress may always be missing. Without this,
        all structures are kept, and their labels are checked only where they are used.
    on_error
        Called with the error and the frame (None for a whole file) instead of raising; the frame
        or file is then left out.
    elements
        One symbol for each atom type of a LAMMPS file.

    Examples
    --------
    >>> atoms = Atoms("H2", [(0, 0, 0), (0, 0, 0.74)], info={"REF_energy": -1.17})
    >>> round(read_dataset([atoms], energy_unit="Hartree")[0].get_potential_energy(), 2)
    -31.84
    """
    keys = LabelKeys(energy_key, forces_key, stress_key)
    if energy_unit is not None:
        in_ev(energy_unit)
    frames: list[Atoms] = []
    used: set[str] = set()
    checks = require_labels and not accept_labels
    for prefix, batch in _batches(source, on_error, elements, energy_unit, checks):
        raw = []
        results = []
        origins = []
        places = []
        for atoms in batch if accept_labels else ():
            atoms.info[ACCEPTED] = True
        failed = {i for i, atoms in enumerate(batch) if require_labels and is_left_out(atoms)}
        if failed and not on_error:
            _note_unconverged(prefix, failed)
        for index, atoms in enumerate(batch):
            if index in failed and not on_error:
                continue
            with _reported(on_error, atoms), naming(f"{prefix}frame {index}"):
                if index in failed:
                    raise InputError("it did not converge")
                check_structure(atoms)
                labels, sources = find_labels(atoms, keys)
                if require_labels and "energy" not in labels:
                    raise InputError(_missing("energy", energy_key, atoms))
                atoms = _with_plain_unit_keys(atoms, sources)
                _sizes(atoms, 1.0, sources)  # refuses an unknown unit, with the frame's number
                raw.append(atoms)
                results.append(labels)
                origins.append(sources)
                places.append(index)
                used.update(sources)
        sizes = _unit_sizes(prefix, raw, results, energy_unit)
        labelled = map(_labelled, raw, results, origins, sizes)
        for frame, place in zip(labelled, places, strict=True):
            if prefix and frame.calc:
                frame.calc.origin = prefix.removesuffix(", "), place
            frames.append(frame)
    if not frames:
        if on_error:
            return []
        raise InputError("there are no structures to read, or none that converged")
    for name, key in vars(keys).items():
        if key is not None and name not in used and (used or require_labels):
            raise InputError(_missing(name, key, frames[0]))
    if theory not in (None, ANY):
        frames = of_level(frames, str(theory))
    if theory == ANY:
        accept_mixture(frames)
    elif reason := mixture(frames):
        raise InputError(reason)
    if require_labels:
        refuse(stored_faults(frames), frames)
    return frames


def read_structures(source: Source, elements: Sequence[str] | None = None) -> list[Atoms]:
    """Return the frames as they were saved or given, without looking at labels."""
    if isinstance(source, list) and all(isinstance(item, Atoms) for item in source):
        return source
    return [atoms for _, frames in _batches(source, None, elements) for atoms in frames]


def stream_structures(
    paths: Iterable[PathLike], elements: Sequence[str] | None = None
) -> Iterator[Atoms]:
    """Yield the frames of files and folders as they were saved, without holding them all."""
    given = [Path(path).expanduser() for path in paths]
    for file in [file for path in given for file in files_in(path)]:
        yield from stream_frames(file, file in given, elements)


def _note_unconverged(prefix: str, indices: set[int]) -> None:
    warnings.warn(
        f"{prefix}{listed(sorted(indices))} did not converge electronically. Such frames are left "
        "out, unless accept_labels=True (--accept-labels)",
        AseUqWarning,
        stacklevel=3,
    )


@contextmanager
def _reported(on_error: ErrorHandler | None, atoms: Atoms | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if on_error is None:
            raise
        on_error(error, atoms)


def _batches(
    source: Source,
    on_error: ErrorHandler | None,
    elements: Sequence[str] | None,
    energy_unit: str | None = None,
    checks: bool = False,
) -> Iterator[tuple[str, list[Atoms]]]:
    """Yield the frames of each file, or of each run of Atoms, with a prefix for messages.

    With ``checks``, the steps of a code's output are held against each other.
    """
    items: Any = [source] if isinstance(source, str | os.PathLike | Atoms) else source
    # Copied as they arrive, since a generator may yield one moving Atoms object again and again.
    for are_atoms, run in groupby(items, key=lambda item: isinstance(item, Atoms)):
        if are_atoms:
            yield "", [_frozen(atoms, index) for index, atoms in enumerate(run)]
            continue
        for item in run:
            if not isinstance(item, str | os.PathLike):
                raise InputError(f"expected a path or Atoms, not {type(item).__name__}")
            for path in files_in(Path(item).expanduser()):
                frames = []
                with _reported(on_error, None):
                    alone = not Path(item).expanduser().is_dir()
                    read = list(stream_frames(path, alone, elements, energy_unit))
                    if checks and read[2:] and kind_of(path) in OUTPUTS:
                        with naming(str(path)):
                            check_slopes([atoms for atoms in read if not is_left_out(atoms)])
                    frames = read
                yield f"{path}, ", frames


def _frozen(atoms: Atoms, index: int) -> Atoms:
    with naming(f"frame {index}"):
        check_geometry(atoms)
        return with_results(atoms, attached_results(atoms))


def _missing(name: str, key: str | None, atoms: Atoms) -> str:
    return (
        f"the {name} label{f' {key!r}' if key else ''} is missing (keys found: "
        f"{', '.join(stored_keys(atoms)) or 'none'}); name it with {name}_key= (--{name}-key)"
    )


def _unit_sizes(
    prefix: str, frames: list[Atoms], results: list[dict[str, Any]], given: str | None
) -> list[float]:
    """Return each frame's energy unit in eV: the one stated, else the one given, else eV."""
    stated = [stated_units(atoms.info).get("energy", (None, None))[1] for atoms in frames]
    if given:
        stated = [given if unit in (None, ASSUMED) else unit for unit in stated]
        if others := [unit for unit in set(stated) if in_ev(str(unit)) != in_ev(given)]:
            message = f"{prefix}frames that state their unit ({others[0]}) keep it, not {given}"
            warnings.warn(message, AseUqWarning, stacklevel=3)
    open_ = [
        i for i, unit in enumerate(stated) if unit in (None, ASSUMED) and "energy" in results[i]
    ]
    for index in open_:
        if stray := stray_unit(frames[index].info):
            raise InputError(
                f"{prefix}frame {index} names the unit {stray}, but not what is in it; state the "
                "energy's unit with energy_unit= (--energy-unit)"
            )
    if open_:
        first = open_[0]
        likely = unit_by_size([results[i]["energy"] for i in open_], [frames[i] for i in open_])
        if likely != ("kcal/mol" if stated[first] == ASSUMED else None):
            hint = f"by its size is in {likely}, not eV" if likely else "may not be in kcal/mol"
            raise InputError(
                f"{prefix}frame {first}: the energy {results[first]['energy']:.8g} has no stated "
                f"unit, and {hint}; state it with energy_unit= (--energy-unit)"
            )
    return [in_ev({None: "eV", ASSUMED: "kcal/mol"}.get(unit, str(unit))) for unit in stated]


def _labelled(atoms: Atoms, results: dict[str, Any], sources: dict[str, str], unit: float) -> Atoms:
    sizes = _sizes(atoms, unit, sources)
    stated = stated_units(atoms.info)
    converted = {name: results[name] * sizes[name] for name in LABELS if name in results}
    frame = with_results(atoms, results | converted)
    # A label moves out of its old key. Left there, it would stay in the old unit, and ASE cannot
    # write a frame that has one name in two places.
    for key in (*converted, *sources.values(), VIRIAL, *(own for own, _ in stated.values())):
        frame.info.pop(key, None)
        frame.arrays.pop(key, None)
    if unit != 1 or "energy" in stated:
        frame.info["energy_unit"] = "eV"
    if "stress" in stated:
        frame.info["stress_unit"] = "eV/A^3"
    return frame


def _sizes(atoms: Atoms, unit: float, sources: dict[str, str]) -> dict[str, float]:
    """Return the size of each label's unit. Unless stated, it is the energy's for each Å or Å³."""
    stated = {name: own for name, (_, own) in stated_units(atoms.info).items() if name != "energy"}
    sizes = dict.fromkeys(LABELS, unit) | {
        name: in_ase_units(name, own) for name, own in stated.items()
    }
    if sizes.get("length", 1.0) != 1:
        raise InputError(f"its lengths are in {stated['length']}; convert them to Å")
    if is_virial(sources.get("stress", "")):
        sizes["stress"] = in_ev(str(atoms.info[VIRIAL])) if VIRIAL in atoms.info else unit
    return sizes


def _with_plain_unit_keys(atoms: Atoms, sources: dict[str, str]) -> Atoms:
    """Let a unit that is named after a label's own key, such as ``REF_energy_unit``, count."""
    plain = {
        key: VIRIAL if is_virial(source) else f"{name}_unit"
        for key in atoms.info
        if "unit" in str(key).lower()
        for name, source in sources.items()
        if name != "free_energy" and re.fullmatch(rf"{re.escape(source)}[-_]?units?", key, re.I)
    }
    if not plain:
        return atoms
    atoms = copy.copy(atoms)
    rest = {key: value for key, value in atoms.info.items() if key not in {*plain, *plain.values()}}
    atoms.info = rest | {new: atoms.info[old] for old, new in plain.items()}  # the last key counts
    return atoms
