"""The settings that a vasprun.xml or an OUTCAR states: the kind of run, its level and its charge.

``vasp.py`` feeds the lines of a file to `VaspSettings`, and then asks it whether the run gives
labels, and how to name their level of theory.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ase_uq.data.codes.steps import with_leading_zeros
from ase_uq.data.level_names import FORMER, Level, hybrid_name

_TAG = re.compile(r'\b([A-Z][A-Z_\d]*|Zab_vdW)\s*=\s*([^\s;"]+)|name="(\w+)" *>\s*([^\s<]+)')
"""A tag and its value. The first two groups are for an OUTCAR, and the last two for XML."""
_FOR_EACH_SPECIES = re.compile(r'\b(LDAU[LUJ])(?:" *>|\s*=)([-\d.\s]+)')
"""The tags of DFT+U, which have one value for each species."""
_POTENTIAL = re.compile(r"\b(PAW\w*) [A-Z][a-z]?[\w.]* \d\d[A-Z][a-z]{2}\d{4}")
"""The title of a pseudopotential. The group is its family, such as PAW_PBE."""
_SPECIES_LINE = re.compile(r"ZVAL|ions per type|<rc><c>|^( +\d+\.\d\d)+ *$")
"""A line that gives the atom counts or the valences of the species."""
_OFF_VALUES = ("--", "F", "FALSE", "NONE", "0")
_GGA_BY_POTENTIAL = {"PAW_PBE": "PE", "PAW_GGA": "91", "PAW": "CA"}
"""The value that the tag GGA has by default, for each family of pseudopotentials."""
_BEYOND_DFT = re.compile("ACFDT|RPA|(EV|QP|SC)?G0?W|BSE|CHI|MP2|CRPA")
"""The values of ALGO for many-body methods."""
_FIXED_ORBITALS = {"ALGO": ("NONE", "NOTHING", "EIGENVAL", "SUBROT"), "IALGO": ("2", "3", "4")}
"""The values of these tags with which the orbitals are not optimised."""
_DISPERSION = {
    **dict.fromkeys(("1", "10"), "D2"),
    **dict.fromkeys(("2", "20"), "TS"),
    "11": "D3",
    "12": "D3(BJ)",
    "13": "D4",
    "202": "MBD",
    "4": "dDsC",
}
"""The dispersion correction for each value of IVDW."""
_NONLOCAL_BY_GGA = {
    "RE": "vdW-DF",
    "ML": "vdW-DF2",
    "OR": "optPBE-vdW",
    "BO": "optB88-vdW",
    "MK": "optB86b-vdW",
    "CX": "vdW-DF-cx",
}
"""The van der Waals functional that each value of GGA gives with LUSE_VDW."""
_FORMER_NAMES = {"PE": "PBE", "RP": "RPBE", "PS": "PBEsol", "91": "PW91", "CA": "LDA", "PZ": "LDA"}
"""The names that earlier releases stored for the values of GGA."""


@dataclass
class VaspSettings:
    """The tags of a VASP run, collected line by line. Their names and values are in capitals."""

    tags: dict[str, str] = field(default_factory=dict)
    by_species: dict[str, list[float]] = field(default_factory=dict)
    """The values of LDAUL, LDAUU and LDAUJ."""
    species_lines: list[str] = field(default_factory=list)
    """The lines that give the species and their valences."""
    formerly_missed: set[str] = field(default_factory=set)
    """The tags that earlier releases did not find in this file."""

    def note(self, line: str) -> None:
        """Take a line from before the first electronic step."""
        line = with_leading_zeros(line)
        if _SPECIES_LINE.search(line):
            self.species_lines.append(line)
        if line.startswith(" vasp."):
            self.tags["version"] = line.split()[0]
        potential = _POTENTIAL.search(line)
        if potential:
            self.tags["potential"] = potential[1]
        if "LDA+U is selected" in line or "for each species LDAUU" in line:
            self.tags["LDAU"] = "T"
        if "non-selfconsistent MetaGGA" in line:  # an older switch of the same name
            self.formerly_missed.add("METAGGA")
            return
        self._note_tags(re.split("[#!]", line)[0])

    def _note_tags(self, line: str) -> None:
        """Store the tags of a line that has no comment."""
        for name, values in _FOR_EACH_SPECIES.findall(line):
            self.by_species[name] = [float(value) for value in re.findall(r"-?\d+\.?\d*", values)]
        for name, value, xml_name, xml_value in _TAG.findall(line):
            if xml_name:  # later sections reuse names, NELM among them
                self.tags.setdefault(xml_name.upper(), xml_value.strip(".").upper())
            else:  # an OUTCAR first repeats the INCAR, and then states what applies
                self.tags[name.upper()] = value.strip(".").upper()

    def note_late(self, line: str) -> None:
        """Take a later line. Some versions state the dispersion only when they compute it."""
        found = re.match(r" *IVDW *= *(\d+)", line) if "IVDW" in line else None
        if found and not self.used("IVDW"):
            self.tags["IVDW"] = found[1]
            self.formerly_missed.add("IVDW")

    def used(self, name: str) -> str:
        """Return the value of a tag, or "" if it is missing or switched off."""
        value = self.tags.get(name, "")
        return "" if value in _OFF_VALUES else value

    def number(self, name: str, default: float) -> float:
        """Return a tag's value as a number, or the default if it is missing or is no number."""
        try:
            return float(self.tags[name].replace("D", "E"))
        except (KeyError, ValueError):
            return default

    @property
    def beyond_dft(self) -> str:
        """The setting, if any, by which the run's energy is not that of its ionic steps."""
        return f"ALGO = {self.tags['ALGO']}" if _BEYOND_DFT.match(self.used("ALGO")) else ""

    @property
    def bias(self) -> str:
        """The applied field or the restraint, if any, that the run's energy includes."""
        # A field acts along IDIPOL, and a constraint has the weight LAMBDA.
        if self.number("EFIELD", 0) and self.tags.get("IDIPOL") != "0":
            return "an applied electric field (EFIELD)"
        if self.number("I_CONSTRAINED_M", 0) and self.number("LAMBDA", 1):
            return "constrained magnetic moments (I_CONSTRAINED_M)"
        return ""

    @property
    def not_self_consistent(self) -> str:
        """The setting, if any, that holds the density or the orbitals fixed."""
        names = [name for name, values in _FIXED_ORBITALS.items() if self.tags.get(name) in values]
        if self.number("ICHARG", 0) >= 10:  # these values keep the density fixed
            names.append("ICHARG")
        return f"{names[-1]} = {self.tags[names[-1]]}" if names else ""

    @property
    def has_response(self) -> bool:
        """Whether the steps of a linear response follow those of the ground state."""
        switches = ("LEPSILON", "LCALCEPS", "LCHIMAG")
        return any(map(self.used, switches)) or self.used("IBRION") in ("7", "8")

    def charge(self) -> dict[str, float]:
        """Return the valence electrons of the atoms less those of the cell, if both are stated."""
        text = "".join(self.species_lines)
        species_counts = self._species_counts()
        # The valences are in the XML's table of species, or in either of two places of an OUTCAR.
        valences = re.findall(r"<rc><c> *\d+</c>(?:<c>[^<]*</c>){2}<c> *([\d.]+)</c>", text)
        valences = valences or re.findall(r"ZVAL += +([\d.]+) +mass and valenz", text)
        listed = re.search(r"(?m)^ +ZVAL += +([\d.\s]+)", text)
        if len(valences) != len(species_counts) and listed:
            valences = listed[1].split()[: len(species_counts)]
        electrons = self.number("NELECT", -1)
        if not species_counts or len(valences) != len(species_counts) or electrons < 0:
            return {}
        neutral = float(np.dot(species_counts, np.array(valences, dtype=float)))
        return {"charge": round(neutral - electrons, 2) + 0.0}  # adding zero turns -0.0 into 0.0

    def level(self, symbols: Sequence[str] = ()) -> Level:
        """Return the level of theory. The atoms' ``symbols`` tell which element has which U."""
        method = self._semilocal()
        scheme = self._dispersion_scheme()
        if self.used("LUSE_VDW"):
            # Two functionals have GGA = MK, and only Zab_vdW tells them apart.
            if method == "MK" and self.number("ZAB_VDW", 0) < -1:
                method = "rev-vdW-DF2"
            elif method in _NONLOCAL_BY_GGA:
                method = _NONLOCAL_BY_GGA[method]
            else:
                scheme = "nonlocal"
        if method and self.used("LHFCALC"):
            method = self._hybrid(method)
        # VASPsol's default permittivity is that of water.
        solvent = f"ε {self.number('EB_K', 78.4):g}" if self.used("LSOL") else ""
        return Level(method, dispersion=scheme, hubbard=self._hubbard(symbols), solvent=solvent)

    def former_name(self) -> dict[str, str]:
        """Return the name that models and run folders of earlier releases have for this level."""
        seen = {name: self.used(name) for name in self.tags.keys() - self.formerly_missed}
        gga = self.used("GGA") or _GGA_BY_POTENTIAL.get(self.used("potential"), "unknown")
        name = seen.get("METAGGA") or _FORMER_NAMES.get(gga, gga)
        if seen.get("LHFCALC"):
            name += "+HF"
        if seen.get("IVDW") or seen.get("LUSE_VDW"):
            name += "+vdW"
        return {FORMER: name}

    def _dispersion_scheme(self) -> str:
        """Return the name of the added dispersion correction, or "" if there is none."""
        ivdw = self.used("IVDW")
        if ivdw:
            return _DISPERSION.get(ivdw, f"IVDW {ivdw}")
        return "D2" if self.used("LVDW") else ""

    def _semilocal(self) -> str:
        """Return the functional as the tags spell it, without exact exchange or dispersion."""
        name = self.used("XC") or self.used("METAGGA") or self.used("GGA")
        if name == "LIBXC":
            return f"{self.used('LIBXC1')} {self.used('LIBXC2')}".strip()
        return name or _GGA_BY_POTENTIAL.get(self.used("potential"), "")

    def _hybrid(self, functional: str) -> str:
        """Return the name of the hybrid that the run builds on this semilocal functional."""
        # AEXX is the share of exact exchange, and AGGAC that of the GGA's correlation.
        exact_exchange = self.number("AEXX", 0.25)
        if functional in ("B3", "B5") and exact_exchange == 0.2:
            return "B3LYP" if functional == "B3" else "B3LYP5"
        if exact_exchange == 1 and self.number("AGGAC", 0) == 0:
            return "HF"
        return hybrid_name(functional, exact_exchange, self.number("HFSCREEN", 0))

    def _hubbard(self, symbols: Sequence[str]) -> list[tuple[str, float]] | None:
        """Return the elements with their U - J in eV, or None if there is a U of unknown size."""
        if not self.used("LDAU"):
            return []
        species_counts = self._species_counts()
        values = self.by_species.get("LDAUU", [])
        if len(values) < len(species_counts) or sum(species_counts) != len(symbols):
            return None
        # Missing values are VASP's defaults. A negative LDAUL switches U off for that species.
        exchange = self.by_species.get("LDAUJ", []) + [0.0] * len(species_counts)
        shells = self.by_species.get("LDAUL", []) + [2.0] * len(species_counts)
        last_atoms = np.cumsum(species_counts) - 1
        return [
            (symbols[atom], round(u, 1) - round(j, 1))
            for atom, u, j, shell in zip(last_atoms, values, exchange, shells, strict=False)
            if shell >= 0
        ]

    def _species_counts(self) -> list[int]:
        """Return the number of atoms of each species."""
        text = "".join(self.species_lines)
        in_outcar = re.search(r"ions per type =([ \d]+)", text)
        counts = in_outcar[1].split() if in_outcar else re.findall(r"<rc><c> *(\d+)</c>", text)
        return [int(count) for count in counts]
