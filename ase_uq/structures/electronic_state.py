"""The total charge and the spin that a structure states."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.structures.geometry import charge_and_spin

State = dict[str, float | str]
_SINGLET = {"multiplicity": 1.0, "total magnetic moment": 0.0, "spin": None}


def check_one_state(
    known: Mapping[str, Any] | None = None, /, **sets: Iterable[Atoms]
) -> dict[str, Any]:
    """Refuse a mix of total charges or multiplicities, and return the one state.

    ``known`` is the state of a model's training data. Keywords name the sets in the error.
    """
    first = {name: (value, "the training data") for name, value in (known or {}).items()}
    for role, frames in sets.items():
        for index, atoms in enumerate(frames):
            place = f"{role} frame {index}"
            for quantity, value in electronic_state(atoms).items():
                expected, origin = first.setdefault(quantity, (value, place))
                if value != expected:
                    raise InputError(
                        f"{place} has {quantity} {value}, against {expected} in {origin}. GMP sees "
                        "neither charge nor spin, so use one model for each charge and spin state"
                    )
    return {name: value for name, (value, _) in first.items()}


def is_free_atom(atoms: Atoms) -> bool:
    """Tell an isolated atom, in a box or not, from a crystal with one atom in its cell."""
    return len(atoms) == 1 and bool((atoms.cell.lengths()[atoms.pbc] > 7).all())


def electronic_state(atoms: Atoms) -> State:
    """Return the total charge and the spin by quantity. Unless stated, it is a neutral singlet."""
    state: State = {"total charge": 0.0, "multiplicity": 1.0}
    state |= {} if atoms.pbc.any() else {"total magnetic moment": 0.0}
    state |= charge_and_spin(atoms)
    # Free atoms, given for their reference energies, each have their own spin.
    return {"total charge": state["total charge"]} if is_free_atom(atoms) else state


def charge_and_multiplicity(atoms: Atoms, info_only: bool = False) -> dict[str, float]:
    """Return the ``charge`` and the ``multiplicity``, where the structure states them.

    A ``spin`` is 2S + 1, 2S or S, whichever comes first that the electron count allows.
    """
    stated = charge_and_spin(Atoms(info=atoms.info) if info_only else atoms)
    stated = {name: value for name, value in stated.items() if isinstance(value, float)}
    found = {"charge": stated.get("total charge"), "multiplicity": stated.get("multiplicity")}
    if "spin" in stated and "multiplicity" not in stated:
        spin: Any = stated["spin"]
        electrons = atoms.numbers.sum() - charge_and_spin(atoms).get("total charge", 0)
        options = (spin, spin + 1, 2 * spin + 1)
        found["multiplicity"] = next(
            (m for m in options if m >= 1 and (m + electrons) % 2 == 1), None
        )
    elif "total magnetic moment" in stated and "multiplicity" not in stated:
        found["multiplicity"] = round(float(stated["total magnetic moment"])) + 1
    numbers = {name: float(value) for name, value in found.items() if value is not None}
    return {name: int(value) if value.is_integer() else value for name, value in numbers.items()}


def distinct_states(frames: Iterable[Atoms]) -> list[State]:
    """Return each `electronic_state` among the frames once."""
    found = (tuple(electronic_state(atoms).items()) for atoms in frames)
    return [dict(state) for state in dict.fromkeys(found)]


def foreign_state(atoms: Atoms, known: Sequence[Mapping[str, Any]]) -> str | None:
    """Return how the charge or spin that a structure states differs from all ``known`` states."""
    stated = charge_and_spin(atoms)
    if is_free_atom(atoms):
        stated = {name: value for name, value in stated.items() if name == "total charge"}
    clashes = [[name for name in stated if not _agree(name, stated[name], own)] for own in known]
    if not clashes or not all(clashes):
        return None
    name = min(clashes, key=len)[0]
    seen = sorted({str(own[name]) for own in known if name in own})
    return (
        f"the structure has {name} {stated[name]}, against {' or '.join(seen) or 'none stated'} "
        "in the model's data"
    )


def _agree(name: str, value: float | str, known: Mapping[str, Any]) -> bool:
    if name == "total charge":
        return value == known.get(name, 0.0)
    # A singlet is also what a state holds when its frames said nothing under that name.
    told = {n: known[n] for n in _SINGLET if known.get(n, _SINGLET[n]) != _SINGLET[n]}
    if told.get("spin") == 1 and name != "spin":  # a singlet, unless they said otherwise too
        del told["spin"]
    if name in told:
        return value == told[name]
    allowed = [_multiplicities(*pair) for pair in told.items()] or [{1.0}]
    return bool(_multiplicities(name, value).intersection(*allowed))


def _multiplicities(name: str, value: float | str) -> set[float | str]:
    """Return what a value may mean. Programs use ``spin`` for 2S + 1, for 2S and for S."""
    if isinstance(value, str) or name == "multiplicity":
        return {value}
    return {value, value + 1, 2 * value + 1} if name == "spin" else {value + 1}
