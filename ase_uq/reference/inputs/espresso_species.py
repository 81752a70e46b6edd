"""The species of a pw.x input, and those that a job needs.

pw.x gives a pseudopotential, a Hubbard U and a starting moment to a species, and not to an atom.
So a job has one species for each element and initial moment among its atoms.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from ase import Atoms

from ase_uq.data.codes.inputs import element_of_species
from ase_uq.data.codes.namelists import Namelist, number
from ase_uq.errors import InputError
from ase_uq.reference.inputs.base import text_if_any

MAGNETIZATION = "starting_magnetization({})"
SPECIES_SETTINGS = (
    "starting_magnetization",
    "starting_charge",
    "starting_ns_eigenvalue",
    "angle1",
    "angle2",
    "hubbard_u",
    "hubbard_u_back",
    "hubbard_j",
    "hubbard_j0",
    "hubbard_alpha",
    "hubbard_beta",
    "hubbard_occ",
    "london_c6",
    "london_rvdw",
)
"""The settings of &SYSTEM that have the number of a species among their indices."""
USUAL_VALENCE = 10.0
"""The valence electrons that are assumed where a pseudopotential cannot be read. This only scales a
first guess of the moment."""
FULL_POLARISATION = 0.99
"""The largest starting magnetisation. From 1 on, newer versions of pw.x read it in another unit."""
_VALENCE = re.compile(r"""(?i)z_valence\s*=\s*["']\s*([-+.\de]+)|([-+.\de]+)\s+Z valence""")
_ELEMENT = re.compile(r"""(?i)\belement\s*=\s*["']\s*([a-z]+)|(?m:^\s*([a-z]+) +Element\b)""")


@dataclass(frozen=True)
class Species:
    """One row of ATOMIC_SPECIES, with all else that the input says of it."""

    label: str
    element: str
    mass: str
    pseudopotential: Path
    valence: float | None
    """Its valence electrons, if the pseudopotential is on this machine."""
    settings: dict[str, str]
    """Its entries in &SYSTEM, with "{}" in the place of its number."""
    hubbard: list[list[str]]
    """Its rows of the HUBBARD card, with "{}" in the place of its label."""

    @property
    def moment(self) -> float:
        """The initial moment of each of its atoms, in Bohr magnetons."""
        magnetization = number(self.settings.get(MAGNETIZATION, "0"))
        if abs(magnetization) > 1:
            return magnetization
        return magnetization * (self.valence or USUAL_VALENCE)

    def with_moment(self, moment: float) -> Species:
        """Return a copy whose atoms start with this moment, in Bohr magnetons."""
        if np.isclose(moment, self.moment):
            return self
        share = moment / (self.valence or USUAL_VALENCE)
        share = np.clip(share, -FULL_POLARISATION, FULL_POLARISATION)
        return replace(self, settings=self.settings | {MAGNETIZATION: f"{share:.4f}"})

    def differs_beyond_spin(self, other: Species) -> bool:
        """Tell whether two species are computed differently, apart from their first guesses."""

        def method(species: Species) -> object:
            settings = species.settings.items()
            lasting = {name: number(value) for name, value in settings if "starting" not in name}
            hubbard = sorted((*row[:-1], number(row[-1])) for row in species.hubbard)
            return species.pseudopotential, lasting, hubbard

        return method(self) != method(other)


def take_species(
    system: Namelist, rows: Sequence[list[str]], hubbard: Sequence[list[str]], folder: Path
) -> list[Species]:
    """Return an input's species, and remove their settings from ``system``.

    ``rows`` are those of ATOMIC_SPECIES, and ``folder`` holds the pseudopotentials.
    """
    settings: list[dict[str, str]] = [{} for _ in rows]
    for key in [key for key in system if key.partition("(")[0] in SPECIES_SETTINGS]:
        name, *indices = re.findall(r"\w+", key)
        indices = indices or ["1"]
        place = 0 if name == "hubbard_occ" else -1
        first = int(indices[place]) - 1
        indices[place] = "{}"
        values = system.pop(key).replace(",", " ").split()
        for of_species, value in zip(settings[first:], values, strict=False):
            of_species[f"{name}({','.join(indices)})"] = value
    species = []
    for (label, mass, name, *_), of_species in zip(rows, settings, strict=True):
        text = text_if_any(folder / name)
        valence = _first_group(_VALENCE, text)
        element = _first_group(_ELEMENT, text).capitalize()
        species.append(
            Species(
                label=label,
                element=element or element_of_species(label, re.split("[^A-Za-z]", name)[0]),
                mass=mass,
                pseudopotential=folder / name,
                valence=float(valence) if valence else None,
                settings=of_species,
                hubbard=_hubbard_rows(hubbard, label),
            )
        )
    return species


def species_for(atoms: Atoms, known: Sequence[Species]) -> tuple[list[Species], list[str]]:
    """Return the species of a job, and the label of each of its atoms."""
    moments = atoms.get_initial_magnetic_moments()
    if moments.ndim > 1:
        raise InputError("the structure's moments are not collinear, and pw.x is not given such")
    species = []
    labels = np.empty(len(atoms), dtype=object)
    for element in dict.fromkeys(atoms.symbols):
        choices = _of_element(known, element, has_moments=bool(moments.any()))
        # A moment is only a first guess, and pw.x takes few species. So like ones share one.
        classes = np.sign(moments) * np.maximum(abs(moments).round(), 1)
        found = dict.fromkeys(classes[atoms.symbols == element].tolist())
        for index, moment_class in enumerate(found, 1):
            members = (atoms.symbols == element) & (classes == moment_class)
            chosen = _nearest(choices, moments[members].mean()) if moments.any() else choices[0]
            label = f"{element}{index}" if len(found) > 1 else element
            species.append(replace(chosen, label=label))
            labels[members] = label
    return species, labels.tolist()


def _of_element(known: Sequence[Species], element: str, has_moments: bool) -> list[Species]:
    """Return the input's species of an element, unless it is unclear which an atom should have."""
    choices = [species for species in known if species.element == element]
    names = " and ".join(species.label for species in choices)
    if any(choices[0].differs_beyond_spin(other) for other in choices):
        raise InputError(
            f"the species {names} differ in more than their moments, and a new structure does not "
            f"say which of them an atom is. Give all {element} one pseudopotential and one U"
        )
    if len({species.moment for species in choices}) > 1 and not has_moments:
        raise InputError(
            f"the species {names} have different moments, and the structure has none. Give its "
            "atoms initial magnetic moments, as in an extxyz file's column initial_magmoms"
        )
    return choices


def _nearest(choices: Sequence[Species], moment: float) -> Species:
    """Return the species whose moment is nearest to this one, changed to start with it."""
    for species in choices:
        # A structure that was read from a pw.x input has the magnetisations as its moments.
        if np.isclose(moment, number(species.settings.get(MAGNETIZATION, "0"))):
            return species
    return min(choices, key=lambda species: abs(species.moment - moment)).with_moment(moment)


def _hubbard_rows(rows: Sequence[list[str]], label: str) -> list[list[str]]:
    """Return those of the HUBBARD card's rows, such as "U Fe1-3d 4.0", that name a species."""
    found = []
    for kind, manifold, *values in rows:
        named, _, shell = manifold.partition("-")
        if named.lower() == label.lower():
            found.append([kind, "{}-" + shell, *values])
    return found


def _first_group(pattern: re.Pattern[str], text: str) -> str:
    found = pattern.search(text)
    return (found[1] or found[2]) if found else ""
