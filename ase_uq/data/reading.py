"""`read_dataset`: from files as they were saved to frames with checked labels in eV and Å.

The steps are to parse each file (``formats.py``), to find its labels (``keys.py``), to convert
their units (``units.py``), and then to check all frames together for mixed levels of theory
(``theory.py``) and impossible labels (``suspects.py``).
"""

from __future__ import annotations

import copy
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from ase import Atoms

from ase_uq.data.example import ACCEPTED, is_left_out
from ase_uq.data.formats import OUTPUT_READERS, files_in, format_of, stream_frames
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
"""A file, a folder or a structure, or several of those."""
ErrorHandler = Callable[[InputError, Atoms | None], None]
"""A function that takes an error and its frame, or None if the error is of a whole file."""
VIRIAL_UNIT_KEY = "virial_unit"
"""The key of ``info`` that states the energy unit of a virial."""


class _RawFrame(NamedTuple):
    """A frame whose labels have been found, and are still in the units of the file."""

    atoms: Atoms
    labels: dict[str, Any]
    sources: dict[str, str]
    """The key that each label came from."""
    index_in_file: int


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
        in_ev(energy_unit)  # refuses an unknown unit before any file is read
    frames: list[Atoms] = []
    found_labels: set[str] = set()
    check_steps = require_labels and not accept_labels
    for prefix, batch in _batches(source, on_error, elements, energy_unit, check_steps):
        if accept_labels:
            for atoms in batch:
                atoms.info[ACCEPTED] = True
        raw_frames = _find_batch_labels(prefix, batch, keys, require_labels, on_error)
        found_labels.update(name for raw in raw_frames for name in raw.sources)
        sizes = _energy_unit_sizes(prefix, raw_frames, energy_unit)
        for raw, size in zip(raw_frames, sizes, strict=True):
            frames.append(_finished_frame(prefix, raw, size))
    if not frames:
        if on_error:
            return []
        raise InputError("there are no structures to read, or none that converged")
    if found_labels or require_labels:
        _check_named_keys(keys, found_labels, frames[0])
    frames = _select_level(frames, theory)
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


def _find_batch_labels(
    prefix: str,
    batch: list[Atoms],
    keys: LabelKeys,
    require_labels: bool,
    on_error: ErrorHandler | None,
) -> list[_RawFrame]:
    """Check each frame of one file, and return the usable ones with their labels."""
    unconverged = set[int]()
    if require_labels:
        unconverged = {index for index, atoms in enumerate(batch) if is_left_out(atoms)}
    if unconverged and not on_error:
        _warn_of_unconverged(prefix, unconverged)
    raw_frames = []
    for index, atoms in enumerate(batch):
        if index in unconverged and not on_error:
            continue
        with _reported(on_error, atoms), naming(f"{prefix}frame {index}"):
            if index in unconverged:
                raise InputError("it did not converge")
            check_structure(atoms)
            labels, sources = find_labels(atoms, keys)
            if require_labels and "energy" not in labels:
                raise InputError(_missing_label_message("energy", keys.energy, atoms))
            atoms = _with_plain_unit_keys(atoms, sources)
            # This refuses an unknown unit here, where the error gets the frame's number.
            _label_unit_sizes(atoms, 1.0, sources)
            raw_frames.append(_RawFrame(atoms, labels, sources, index))
    return raw_frames


def _finished_frame(prefix: str, raw: _RawFrame, unit_size: float) -> Atoms:
    """Return the frame with its labels in eV and Å, and with the file that it came from."""
    frame = _with_converted_labels(raw.atoms, raw.labels, raw.sources, unit_size)
    if prefix and frame.calc:
        frame.calc.origin = prefix.removesuffix(", "), raw.index_in_file
    return frame


def _check_named_keys(keys: LabelKeys, found_labels: set[str], first_frame: Atoms) -> None:
    """Refuse a key that the user named and that no frame has."""
    for name, key in vars(keys).items():
        if key is not None and name not in found_labels:
            raise InputError(_missing_label_message(name, key, first_frame))


def _select_level(frames: list[Atoms], theory: str | None) -> list[Atoms]:
    """Return the frames of the level of theory that was asked for, and refuse a mix of levels."""
    if theory == ANY:
        accept_mixture(frames)
        return frames
    if theory is not None:
        frames = of_level(frames, str(theory))
    reason = mixture(frames)
    if reason:
        raise InputError(reason)
    return frames


def _warn_of_unconverged(prefix: str, indices: set[int]) -> None:
    warnings.warn(
        f"{prefix}{listed(sorted(indices))} did not converge electronically. Such frames are left "
        "out, unless accept_labels=True (--accept-labels)",
        AseUqWarning,
        stacklevel=4,
    )


@contextmanager
def _reported(on_error: ErrorHandler | None, atoms: Atoms | None) -> Iterator[None]:
    """Hand an `InputError` to ``on_error`` and go on. Without a handler, the error is raised."""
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
    check_steps: bool = False,
) -> Iterator[tuple[str, list[Atoms]]]:
    """Yield the frames of each file, or of consecutive Atoms, with a prefix for messages.

    With ``check_steps``, the energies in a code's output must agree with the work of its forces.
    """
    items: Any = [source] if isinstance(source, str | os.PathLike | Atoms) else source
    # Copied as they arrive, since a generator may yield one moving Atoms object again and again.
    for are_atoms, group in groupby(items, key=lambda item: isinstance(item, Atoms)):
        if are_atoms:
            yield "", [_snapshot(atoms, index) for index, atoms in enumerate(group)]
            continue
        for item in group:
            if not isinstance(item, str | os.PathLike):
                raise InputError(f"expected a path or Atoms, not {type(item).__name__}")
            for path in files_in(Path(item).expanduser()):
                frames = []
                with _reported(on_error, None):
                    alone = not Path(item).expanduser().is_dir()
                    parsed = list(stream_frames(path, alone, elements, energy_unit))
                    if check_steps and len(parsed) > 2 and format_of(path) in OUTPUT_READERS:
                        with naming(str(path)):
                            check_slopes([atoms for atoms in parsed if not is_left_out(atoms)])
                    frames = parsed
                yield f"{path}, ", frames


def _snapshot(atoms: Atoms, index: int) -> Atoms:
    """Return a copy with its present results, which later changes to the original cannot reach."""
    with naming(f"frame {index}"):
        check_geometry(atoms)
        return with_results(atoms, attached_results(atoms))


def _missing_label_message(name: str, key: str | None, atoms: Atoms) -> str:
    named_key = f" {key!r}" if key else ""
    return (
        f"the {name} label{named_key} is missing (keys found: "
        f"{', '.join(stored_keys(atoms)) or 'none'}); name it with {name}_key= (--{name}-key)"
    )


def _energy_unit_sizes(prefix: str, frames: list[_RawFrame], given: str | None) -> list[float]:
    """Return each frame's energy unit in eV: the one stated, else the one given, else eV."""
    stated = [stated_units(raw.atoms.info).get("energy", (None, None))[1] for raw in frames]
    if given:
        stated = [given if unit in (None, ASSUMED) else unit for unit in stated]
        others = [unit for unit in set(stated) if in_ev(str(unit)) != in_ev(given)]
        if others:
            message = f"{prefix}frames that state their unit ({others[0]}) keep it, not {given}"
            warnings.warn(message, AseUqWarning, stacklevel=3)
    _check_default_units(prefix, frames, stated)
    # `ASSUMED` marks the frames of an .npz that states no unit.
    defaults = {None: "eV", ASSUMED: "kcal/mol"}
    return [in_ev(defaults.get(unit, str(unit))) for unit in stated]


def _check_default_units(prefix: str, frames: list[_RawFrame], stated: list[str | None]) -> None:
    """Refuse energies that state no unit, if something speaks against the default one."""
    unstated = [
        index
        for index, unit in enumerate(stated)
        if unit in (None, ASSUMED) and "energy" in frames[index].labels
    ]
    if not unstated:
        return
    for index in unstated:
        stray = stray_unit(frames[index].atoms.info)
        if stray:
            raise InputError(
                f"{prefix}frame {index} names the unit {stray}, but not what is in it; state the "
                "energy's unit with energy_unit= (--energy-unit)"
            )
    first = unstated[0]
    energies = [frames[index].labels["energy"] for index in unstated]
    likely = unit_by_size(energies, [frames[index].atoms for index in unstated])
    expected = "kcal/mol" if stated[first] == ASSUMED else None
    if likely != expected:
        hint = f"by its size is in {likely}, not eV" if likely else "may not be in kcal/mol"
        raise InputError(
            f"{prefix}frame {first}: the energy {energies[0]:.8g} has no stated "
            f"unit, and {hint}; state it with energy_unit= (--energy-unit)"
        )


def _with_converted_labels(
    atoms: Atoms, results: dict[str, Any], sources: dict[str, str], unit: float
) -> Atoms:
    """Return a copy with the labels attached in eV and Å. ``unit`` is the energy unit in eV."""
    sizes = _label_unit_sizes(atoms, unit, sources)
    stated = stated_units(atoms.info)
    converted = {name: results[name] * sizes[name] for name in LABELS if name in results}
    frame = with_results(atoms, results | converted)
    unit_keys = [key for key, _ in stated.values()]
    # A label moves out of its old key. Left there, it would stay in the old unit, and ASE cannot
    # write a frame that has one name in two places.
    for key in (*converted, *sources.values(), VIRIAL_UNIT_KEY, *unit_keys):
        frame.info.pop(key, None)
        frame.arrays.pop(key, None)
    if unit != 1 or "energy" in stated:
        frame.info["energy_unit"] = "eV"
    if "stress" in stated:
        frame.info["stress_unit"] = "eV/A^3"
    return frame


def _label_unit_sizes(atoms: Atoms, unit: float, sources: dict[str, str]) -> dict[str, float]:
    """Return the factor that converts each label to eV and Å. ``unit`` is the energy unit in eV.

    Forces and stress that state no unit are in the energy unit per Å and per Å³.
    """
    stated = {
        name: text for name, (_, text) in stated_units(atoms.info).items() if name != "energy"
    }
    sizes = dict.fromkeys(LABELS, unit) | {
        name: in_ase_units(name, text) for name, text in stated.items()
    }
    if sizes.get("length", 1.0) != 1:
        raise InputError(f"its lengths are in {stated['length']}; convert them to Å")
    if is_virial(sources.get("stress", "")):
        sizes["stress"] = (
            in_ev(str(atoms.info[VIRIAL_UNIT_KEY])) if VIRIAL_UNIT_KEY in atoms.info else unit
        )
    return sizes


def _with_plain_unit_keys(atoms: Atoms, sources: dict[str, str]) -> Atoms:
    """Rename a unit that is named after a label's key: ``REF_energy_unit`` to ``energy_unit``."""
    renames = {}
    for key in atoms.info:
        if "unit" not in str(key).lower():
            continue
        for name, source in sources.items():
            pattern = rf"{re.escape(source)}[-_]?units?"
            if name != "free_energy" and re.fullmatch(pattern, key, re.I):
                renames[key] = VIRIAL_UNIT_KEY if is_virial(source) else f"{name}_unit"
    if not renames:
        return atoms
    atoms = copy.copy(atoms)
    replaced = {*renames, *renames.values()}
    kept = {key: value for key, value in atoms.info.items() if key not in replaced}
    # The renamed keys go last, because the last key that states a unit counts.
    atoms.info = kept | {new: atoms.info[old] for old, new in renames.items()}
    return atoms
