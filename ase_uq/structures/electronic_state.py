"""The total charge and the spin that a structure states, and comparing them between structures.

A model that sees only the geometry holds for one charge and spin state, and refuses data that mix
states. The built-in potential takes the state as an input if its data hold several. With any model,
the error bars flag a structure in a state that the data did not have.

The spin may be stated in three ways: as a "multiplicity", as the "total magnetic moment" of the
initial moments, or as a "spin", which programs use for 2S + 1, for 2S and for S.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.structures.geometry import charge_and_spin

State = dict[str, float | str]
"""The total charge and the spin by quantity. A value that is not a number is kept as text."""
_DEFAULT_SPIN = {"multiplicity": 1.0, "total magnetic moment": 0.0, "spin": None}
"""What a state holds for each way of stating the spin, if the structure says nothing."""
_NEUTRAL_SINGLETS = (
    {"total charge": 0.0, "multiplicity": 1.0},
    {"total charge": 0.0, "multiplicity": 1.0, "total magnetic moment": 0.0},
)
"""The `electronic_state` of a cell and of a molecule that state nothing."""
MOLECULE_VACUUM = 4.0
"""Å. An empty layer this thick across each periodic direction makes a cell a molecule's box."""
FREE_ATOM_CELL = 7
"""Å. A single atom counts as isolated if each periodic cell vector is longer than this."""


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
                        f"{place} has {quantity} {value}, against {expected} in {origin}. This "
                        "model holds for one charge and spin. The built-in potential and its "
                        "corrections can be trained on several"
                    )
    return {name: value for name, (value, _) in first.items()}


def shared_state(known: Mapping[str, Any] | None, frames: Sequence[Atoms]) -> dict[str, Any] | None:
    """Return the one state of the frames and of a model's earlier data, or None for several.

    Several states are refused unless each is clear from how it is spelled.
    """
    try:
        state = check_one_state(known, training=frames)
    except InputError:
        _check_spelling(frames)
        return None
    # That check passes a ``spin`` that only some frames state. An odd electron is no other state.
    bonded = (atoms for atoms in frames if not is_free_atom(atoms))
    if "spin" in state and len({charge_and_unpaired(atoms)[1] // 2 for atoms in bonded}) > 1:
        return None
    return state


def _check_spelling(frames: Sequence[Atoms]) -> None:
    """Refuse a state that is no number, and values of ``spin`` that could not be told apart."""
    spins: dict[tuple[float, float], float | str] = {}
    for index, atoms in enumerate(frames):
        stated = charge_and_spin(atoms)
        for quantity, value in stated.items():
            if isinstance(value, str):
                raise InputError(f"training frame {index} has {quantity} {value!r}, not a number")
        if "spin" in stated and "multiplicity" not in stated and not is_free_atom(atoms):
            first = spins.setdefault(charge_and_unpaired(atoms), stated["spin"])
            if first != stated["spin"]:
                raise InputError(
                    f"the data have spin {first:g} and spin {stated['spin']:g}, which may be one "
                    "state or two, since 'spin' can mean 2S + 1, 2S or S. State the 'multiplicity'"
                )


def charge_and_unpaired(atoms: Atoms) -> tuple[float, float]:
    """Return the total charge and the number of unpaired electrons, stated or not.

    A molecule that states no spin has the lowest. The spin of a solid that states none counts as
    zero, and so does that of a free atom.

    >>> charge_and_unpaired(Atoms("OH2", info={"charge": 1}))
    (1.0, 1.0)
    """
    stated = charge_and_multiplicity(atoms)
    multiplicity = stated.get("multiplicity")
    if is_free_atom(atoms):
        multiplicity = 1
    elif multiplicity is None:
        multiplicity = 2 if lowest_multiplicity(atoms) == 2 and is_molecule(atoms) else 1
    return float(stated.get("charge", 0)), float(multiplicity - 1)


def state_in_words(charge: float, unpaired: float) -> str:
    """Describe a result of `charge_and_unpaired`."""
    return f"charge {charge:g} with multiplicity {unpaired + 1:g}"


def is_free_atom(atoms: Atoms) -> bool:
    """Tell an isolated atom, in a box or not, from a crystal with one atom in its cell."""
    return len(atoms) == 1 and bool((atoms.cell.lengths()[atoms.pbc] > FREE_ATOM_CELL).all())


def is_neutral_atom(atoms: Atoms) -> bool:
    """Tell whether this is a free atom without a charge. Only that has a reference energy."""
    return is_free_atom(atoms) and not charge_and_unpaired(atoms)[0]


def is_molecule(atoms: Atoms) -> bool:
    """Tell a molecule or a cluster, in a box or not, from a solid, a liquid, a slab or a wire."""
    if not atoms.pbc.any():
        return True
    fractions = np.sort(atoms.get_scaled_positions()[:, atoms.pbc], axis=0)
    gaps = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(axis=0)
    widths = 1 / atoms.cell.reciprocal().lengths()[atoms.pbc]
    return bool((gaps * widths > MOLECULE_VACUUM).all())


def lowest_multiplicity(atoms: Atoms) -> int:
    """Return 1 for an even number of electrons, and 2 for an odd one."""
    charge = charge_and_spin(atoms).get("total charge")
    electrons = int(atoms.numbers.sum())
    if isinstance(charge, float):
        electrons -= round(charge)
    return 1 + electrons % 2


def electronic_state(atoms: Atoms) -> State:
    """Return the total charge and the spin by quantity. Unless stated, it is a neutral singlet."""
    state: State = {"total charge": 0.0, "multiplicity": 1.0}
    if not atoms.pbc.any():
        state["total magnetic moment"] = 0.0
    state |= charge_and_spin(atoms)
    # Free atoms, given for their reference energies, differ in spin by element.
    return {"total charge": state["total charge"]} if is_free_atom(atoms) else state


def charge_and_multiplicity(atoms: Atoms, info_only: bool = False) -> dict[str, float]:
    """Return the ``charge`` and the ``multiplicity``, where the structure states them.

    A ``spin`` is 2S + 1, 2S or S, whichever comes first that the electron count allows. With
    ``info_only``, the initial charges and moments of the atoms are ignored.
    """
    stated = charge_and_spin(Atoms(info=atoms.info) if info_only else atoms)
    stated = {name: value for name, value in stated.items() if isinstance(value, float)}
    found = {"charge": stated.get("total charge"), "multiplicity": stated.get("multiplicity")}
    if "spin" in stated and "multiplicity" not in stated:
        spin: Any = stated["spin"]
        # Only the parity of the electron count matters.
        electrons = lowest_multiplicity(atoms) - 1
        options = (spin, spin + 1, 2 * spin + 1)
        allowed = (option for option in options if option >= 1 and (option + electrons) % 2 == 1)
        found["multiplicity"] = next(allowed, None)
    elif "total magnetic moment" in stated and "multiplicity" not in stated:
        found["multiplicity"] = round(float(stated["total magnetic moment"])) + 1
    numbers = {name: float(value) for name, value in found.items() if value is not None}
    return {name: int(value) if value.is_integer() else value for name, value in numbers.items()}


def distinct_states(frames: Iterable[Atoms]) -> list[State]:
    """Return each `electronic_state` among the frames once."""
    found = (tuple(electronic_state(atoms).items()) for atoms in frames)
    return [dict(state) for state in dict.fromkeys(found)]


def foreign_state(atoms: Atoms, known: Sequence[Mapping[str, Any]], source: str) -> str | None:
    """Say how a structure's charge or spin differs from all ``known`` states, or return None.

    A structure that states no charge is neutral. A molecule that states no spin has the lowest that
    its electrons allow. A solid that states none finds its spin by itself, so that is not compared.
    ``source`` names the data that have the known states.
    """
    stated = charge_and_spin(atoms)
    if not stated and any(state in _NEUTRAL_SINGLETS for state in known):
        return None  # the usual case, which MD meets at every step
    quantities: State = {"total charge": 0.0} | stated
    if is_free_atom(atoms):
        quantities = {"total charge": quantities["total charge"]}
    else:
        # The state of a free atom holds no spin, and says nothing of other structures.
        known = [state for state in known if "multiplicity" in state] or known
    clashes = [_clashes(atoms, quantities, state) for state in known]
    if not clashes or not all(clashes):
        return None
    nearest_clashes = min(clashes, key=len)
    name, value = next(iter(nearest_clashes.items()))
    found = f"has {name} {value}" if name in stated else f"states no {name}, so that is {value}"
    seen = dict.fromkeys(_described(name, state) for state in known)
    return f"the structure {found}, against {' or '.join(sorted(seen))} in {source}"


def spin_info(state: Mapping[str, Any]) -> State:
    """Return the ``info`` by which a structure states the spin of this `electronic_state`."""
    info = _explicit_spin(state)
    moment = info.pop("total magnetic moment", None)
    if moment:
        info.setdefault("multiplicity", float(moment) + 1)
    return info


def _clashes(atoms: Atoms, quantities: State, known: Mapping[str, Any]) -> State:
    """Return those of the structure's quantities that a known state contradicts."""
    clashes = {name: value for name, value in quantities.items() if not _agree(name, value, known)}
    states_spin = quantities.keys() & _DEFAULT_SPIN.keys()
    # Data that state no spin are recorded as singlets, even if they are radicals.
    if states_spin or _agree("multiplicity", 1.0, known) or is_free_atom(atoms):
        return clashes
    lowest = float(lowest_multiplicity(atoms))
    if not _agree("multiplicity", lowest, known) and is_molecule(atoms):
        clashes["multiplicity"] = lowest
    return clashes


def _described(name: str, known: Mapping[str, Any]) -> str:
    """Return a known state's value of this quantity, or its spin as the data spelled it."""
    explicit = _explicit_spin(known)
    if name in _DEFAULT_SPIN and explicit and name not in explicit:
        return " and ".join(f"{spelling} {value}" for spelling, value in explicit.items())
    return str(known.get(name, "none stated"))


def _explicit_spin(known: Mapping[str, Any]) -> State:
    """Return the entries of a state's spin that differ from the defaults, and so were stated."""
    return {
        name: known[name]
        for name, default in _DEFAULT_SPIN.items()
        if known.get(name, default) != default
    }


def _agree(name: str, value: float | str, known: Mapping[str, Any]) -> bool:
    """Tell whether a quantity's value fits a known state, however that state spelled its spin."""
    if name == "total charge":
        return value == known.get(name, 0.0)
    explicit = _explicit_spin(known)
    if explicit.get("spin") == 1 and name != "spin":  # read as a singlet, like the default
        del explicit["spin"]
    if name in explicit:
        return value == explicit[name]
    allowed = [_multiplicities(*pair) for pair in explicit.items()] or [{1.0}]
    return bool(_multiplicities(name, value).intersection(*allowed))


def _multiplicities(name: str, value: float | str) -> set[float | str]:
    """Return the multiplicities that a value of this quantity may mean."""
    if isinstance(value, str) or name == "multiplicity":
        return {value}
    if name == "spin":
        return {value, value + 1, 2 * value + 1}
    return {value + 1}  # a total magnetic moment is 2S
