"""The tags of an INCAR that no job can keep, and those that are listed for each species."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ase_uq.data.codes.vasp_settings import VaspSettings
from ase_uq.errors import InputError
from ase_uq.reference.inputs.base import refuse_settings
from ase_uq.reference.inputs.vasp_files import Potential, Tags, is_on, number_of, numbers

_FIELD = "applies a field or a constraint, and a label is the energy of the atoms alone"
_FIXED_POTENTIAL = "fixes the potential, and a label has a fixed charge"
_OTHER_ATOMS = "changes what the atoms are"
_PART_OF_MESH = "holds for one mesh alone. Use NKRED"
REFUSED = {
    "EFIELD": _FIELD,
    "EFIELD_PEAD": _FIELD,
    "BEXT": _FIELD,
    "EFOR": _FIELD,
    "I_CONSTRAINED_M": _FIELD,
    "OCCEXT": _FIELD,
    "EFERMI_REF": _FIXED_POTENTIAL,
    "TARGETMU": _FIXED_POTENTIAL,
    "VCA": _OTHER_ATOMS,
    "ZVAL": _OTHER_ATOMS,
    "EVENONLY": _PART_OF_MESH,
    "ODDONLY": _PART_OF_MESH,
    "LSPIRAL": "sets a spin spiral, whose wave vector belongs to one cell",
    "PLUGINS": "runs code that may change the energy and the forces",
}
"""The tags that are refused if they are switched on, each with the reason."""
_TETRAHEDRA = (
    "is the tetrahedron method, whose forces are not the slope of a metal's energy, and which "
    "fails on the few k-points of a large cell. Use ISMEAR = 0 with SIGMA = 0.05"
)
_FORCE_FIELD = "is for VASP's force field, and runs no DFT. Give the input that trained it"
REFUSED_VALUES = {
    **{f"ISMEAR = {value}": _TETRAHEDRA for value in (-4, -5, -14, -15)},
    "ISMEAR = -2": "fixes the occupations of one structure's bands",
    "ISMEAR = -3": "loops over several smearings",
    "ICHARG = 5": "takes the density from another program",
    "ICORELEVEL = 2": "excites a core electron, and a label is of the ground state",
    "LDAUTYPE = 3": _FIELD,
    **{f"ML_ISTART = {value}": _FORCE_FIELD for value in (2, 3, 4)},
    **{f"ML_MODE = {value}": _FORCE_FIELD for value in ("RUN", "SELECT", "REFIT", "REFITBAYESIAN")},
}
"""The values of other tags that are refused, each with the reason."""
DROPPED = re.compile(
    # Relaxations, dynamics and paths.
    r"POTIM|EDIFFG|NFREE|PSTRESS|LATTICE_CONSTRAINTS|IOPTCELL|TEBEG|TEEND|SMASS|PMASS|MDALGO"
    r"|[NK]BLOCK|LANGEVIN_\w+|ANDERSEN_PROB|LBLUEOUT|HILLS_\w+|SPRING\w*|FBIAS_\w+|INCREM"
    r"|IMAGES|LCLIMB|ICHAIN|IOPT|ML_\w+"
    # Responses, and the analysis of a finished run.
    r"|LEPSILON|LCALCEPS|LCALCPOL|LBERRY|LPEAD|LOPTICS|LCHIMAG|LEFG|QUAD_EFG|LHYPERFINE|NGYROMAG"
    r"|LPARD|IBAND|KPUSE|LWANNIER90\w*|WANNIER90_WIN|LPHON_\w+|PHON_\w+"
    # What belongs to the old structure. A job gets its own, where it needs them.
    r"|KSPACING|KGAMMA|MAGMOM|M_CONSTR|NUPDOWN|NELECT|FERWE|FERDO|NKRED[XYZ]?"
)
"""The names of the tags that are not copied into a job."""
BY_SPECIES = (
    *("LDAUL", "LDAUU", "LDAUJ", "ROPT", "DARWINR", "DARWINV"),
    *("VDW_C6", "VDW_C6AU", "VDW_R0", "VDW_R0AU", "VDW_ALPHA"),
    *("RWIGS", "POMASS"),
)
"""The tags with one value for each pseudopotential of the POTCAR."""
WITHOUT_EFFECT = ("RWIGS", "POMASS")
"""Those of them that change no label."""
HIGH_PRECISION = 1.3
"""With PREC = High, VASP's default cutoff is the POTCAR's times this."""


def refuse_what_no_job_can_keep(path: Path, tags: Tags) -> None:
    """Refuse an INCAR that is no self-consistent ground state of the atoms alone."""
    in_use = [name.partition("/")[0] for name, value in tags.items() if is_on(value)]
    refuse_settings(path, in_use, REFUSED)
    words = {name: value.split()[0].strip(".,").upper() for name, value in tags.items()}
    refuse_settings(path, [f"{name} = {word}" for name, word in words.items()], REFUSED_VALUES)
    settings = VaspSettings(words)
    if settings.beyond_dft:
        raise InputError(f"{path} cannot be the oracle, since {settings.beyond_dft} is beyond DFT")
    if settings.not_self_consistent:
        raise InputError(
            f"{path} cannot be the oracle, since {settings.not_self_consistent} is not "
            "self-consistent. Give the input of the run before it"
        )


def lists_by_element(tags: Tags, potentials: Sequence[Potential]) -> dict[str, dict[str, float]]:
    """Return each element's values of the tags `BY_SPECIES`.

    An element may be several species, if those are computed in the same way.
    """
    lists = {name: numbers(tags[name]) for name in BY_SPECIES if name in tags}
    for name, values in lists.items():
        if len(values) < len(potentials):
            raise ValueError(
                f"{name} needs a value for each of the {len(potentials)} species in the POTCAR"
            )
    by_element: dict[str, dict[str, float]] = {}
    methods: dict[str, object] = {}
    for index, (element, text) in enumerate(potentials):
        of_species = {name: values[index] for name, values in lists.items()}
        method = text, [value for name, value in of_species.items() if name not in WITHOUT_EFFECT]
        if methods.setdefault(element, method) != method:
            raise ValueError(
                f"{element} is several species that differ, and a new structure does not say which "
                f"of them an atom is. Give all {element} one pseudopotential and one U"
            )
        by_element.setdefault(element, of_species)
    return by_element


def implicit_cutoffs(tags: Tags, potentials: Sequence[Potential]) -> Tags:
    """Return the cutoffs that VASP takes from the POTCAR, and that would change with a job's."""

    def largest(name: str) -> float:
        return max(potential.number(name) for potential in potentials)

    precision = tags.get("PREC", "Normal")[0].upper()
    cutoffs = {}
    if "ENCUT" not in tags:
        cutoff = largest("ENMIN" if precision == "L" else "ENMAX")
        if precision == "H":
            cutoff *= HIGH_PRECISION
        cutoffs["ENCUT"] = f"{number_of(tags, 'ENMAX', cutoff):.10g}"  # ENMAX is its older name
    if "ENAUG" not in tags and precision in ("M", "H"):  # only these take their fine grid from it
        cutoffs["ENAUG"] = f"{largest('EAUG'):.10g}"
    return cutoffs
