"""The settings that a vasprun.xml or an OUTCAR states: the kind of run, its level and charge."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ase_uq.data.codes.steps import with_leading_zeros
from ase_uq.data.level_names import FORMER, Level, hybrid_name

_TAG = re.compile(r'\b([A-Z][A-Z_\d]*|Zab_vdW)\s*=\s*([^\s;"]+)|name="(\w+)" *>\s*([^\s<]+)')
_FOR_EACH_SPECIES = re.compile(r'\b(LDAU[LUJ])(?:" *>|\s*=)([-\d.\s]+)')
_POTENTIAL = re.compile(r"\b(PAW\w*) [A-Z][a-z]?[\w.]* \d\d[A-Z][a-z]{2}\d{4}")
_OF_THE_CHARGE = re.compile(r"ZVAL|ions per type|<rc><c>|^( +\d+\.\d\d)+ *$")
_OFF = ("--", "F", "FALSE", "NONE", "0")
_BY_POTENTIAL = {"PAW_PBE": "PE", "PAW_GGA": "91", "PAW": "CA"}
_BEYOND_DFT = re.compile("ACFDT|RPA|(EV|QP|SC)?G0?W|BSE|CHI|MP2|CRPA")
_FIXED_ORBITALS = {"ALGO": ("NONE", "NOTHING", "EIGENVAL", "SUBROT"), "IALGO": ("2", "3", "4")}
_DISPERSION = {
    **dict.fromkeys(("1", "10"), "D2"),
    **dict.fromkeys(("2", "20"), "TS"),
    "11": "D3",
    "12": "D3(BJ)",
    "13": "D4",
    "202": "MBD",
    "4": "dDsC",
}
_NONLOCAL = {
    "RE": "vdW-DF",
    "ML": "vdW-DF2",
    "OR": "optPBE-vdW",
    "BO": "optB88-vdW",
    "MK": "optB86b-vdW",
    "CX": "vdW-DF-cx",
}
_FORMER_NAMES = {"PE": "PBE", "RP": "RPBE", "PS": "PBEsol", "91": "PW91", "CA": "LDA", "PZ": "LDA"}


@dataclass
class VaspSettings:
    """It is filled line by line. The tags' names and values are in capitals."""

    tags: dict[str, str] = field(default_factory=dict)
    by_species: dict[str, list[float]] = field(default_factory=dict)
    heading: list[str] = field(default_factory=list)
    """The lines that give the species and their valences."""
    formerly_missed: set[str] = field(default_factory=set)
    """The tags that earlier releases did not find in this file."""

    def note(self, line: str) -> None:
        """Take a line from before the first electronic step."""
        line = with_leading_zeros(line)
        if _OF_THE_CHARGE.search(line):
            self.heading.append(line)
        if line.startswith(" vasp."):
            self.tags["version"] = line.split()[0]
        if potential := _POTENTIAL.search(line):
            self.tags["potential"] = potential[1]
        if "LDA+U is selected" in line or "for each species LDAUU" in line:
            self.tags["LDAU"] = "T"
        if "non-selfconsistent MetaGGA" in line:  # an older switch of the same name
            self.formerly_missed.add("METAGGA")
            return
        line = re.split("[#!]", line)[0]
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
        return "" if value in _OFF else value

    def number(self, name: str, default: float) -> float:
        try:
            return float(self.tags[name].replace("D", "E"))
        except (KeyError, ValueError):
            return default

    @property
    def beyond_dft(self) -> str:
        """The setting, if any, by which the run's energy is not that of its ionic steps."""
        return f"ALGO = {self.tags['ALGO']}" if _BEYOND_DFT.match(self.used("ALGO")) else ""

    @property
    def not_self_consistent(self) -> str:
        """The setting, if any, that holds the density or the orbitals fixed."""
        names = [name for name, values in _FIXED_ORBITALS.items() if self.tags.get(name) in values]
        if self.number("ICHARG", 0) >= 10:
            names.append("ICHARG")
        return f"{names[-1]} = {self.tags[names[-1]]}" if names else ""

    @property
    def has_response(self) -> bool:
        """Whether the steps of a linear response follow those of the ground state."""
        switches = ("LEPSILON", "LCALCEPS", "LCHIMAG")
        return any(map(self.used, switches)) or self.used("IBRION") in ("7", "8")

    def charge(self) -> dict[str, float]:
        """Return the valence electrons of the atoms less those of the cell, if both are stated."""
        heading = "".join(self.heading)
        sizes = self._sizes()
        valences = re.findall(r"<rc><c> *\d+</c>(?:<c>[^<]*</c>){2}<c> *([\d.]+)</c>", heading)
        valences = valences or re.findall(r"ZVAL += +([\d.]+) +mass and valenz", heading)
        listed = re.search(r"(?m)^ +ZVAL += +([\d.\s]+)", heading)
        if len(valences) != len(sizes) and listed:
            valences = listed[1].split()[: len(sizes)]
        electrons = self.number("NELECT", -1)
        if not sizes or len(valences) != len(sizes) or electrons < 0:
            return {}
        protons = float(np.dot(sizes, np.array(valences, dtype=float)))
        return {"charge": round(protons - electrons, 2) + 0.0}

    def level(self, symbols: Sequence[str] = ()) -> Level:
        """Return the level of theory. The atoms' ``symbols`` tell which element has which U."""
        method = self._semilocal()
        scheme = _DISPERSION.get(self.used("IVDW"), f"IVDW {self.used('IVDW')}")
        if not self.used("IVDW"):
            scheme = "D2" if self.used("LVDW") else ""
        if self.used("LUSE_VDW"):
            if method == "MK" and self.number("ZAB_VDW", 0) < -1:
                method = "rev-vdW-DF2"
            elif method in _NONLOCAL:
                method = _NONLOCAL[method]
            else:
                scheme = "nonlocal"
        if method and self.used("LHFCALC"):
            method = self._hybrid(method)
        solvent = f"ε {self.number('EB_K', 78.4):g}" if self.used("LSOL") else ""
        return Level(method, dispersion=scheme, hubbard=self._hubbard(symbols), solvent=solvent)

    def former_name(self) -> dict[str, str]:
        """Return the name that models and run folders of earlier releases have for this level."""
        seen = {name: self.used(name) for name in self.tags.keys() - self.formerly_missed}
        gga = self.used("GGA") or _BY_POTENTIAL.get(self.used("potential"), "unknown")
        name = seen.get("METAGGA") or _FORMER_NAMES.get(gga, gga)
        if seen.get("LHFCALC"):
            name += "+HF"
        if seen.get("IVDW") or seen.get("LUSE_VDW"):
            name += "+vdW"
        return {FORMER: name}

    def _semilocal(self) -> str:
        name = self.used("XC") or self.used("METAGGA") or self.used("GGA")
        if name == "LIBXC":
            return f"{self.used('LIBXC1')} {self.used('LIBXC2')}".strip()
        return name or _BY_POTENTIAL.get(self.used("potential"), "")

    def _hybrid(self, functional: str) -> str:
        share = self.number("AEXX", 0.25)
        if functional in ("B3", "B5") and share == 0.2:
            return "B3LYP" if functional == "B3" else "B3LYP5"
        if share == 1 and self.number("AGGAC", 0) == 0:
            return "HF"
        return hybrid_name(functional, share, self.number("HFSCREEN", 0))

    def _hubbard(self, symbols: Sequence[str]) -> list[tuple[str, float]] | None:
        if not self.used("LDAU"):
            return []
        sizes = self._sizes()
        values = self.by_species.get("LDAUU", [])
        if len(values) < len(sizes) or sum(sizes) != len(symbols):
            return None
        exchange = self.by_species.get("LDAUJ", []) + [0.0] * len(sizes)
        shells = self.by_species.get("LDAUL", []) + [2.0] * len(sizes)
        return [
            (symbols[end - 1], round(u, 1) - round(j, 1))
            for end, u, j, shell in zip(np.cumsum(sizes), values, exchange, shells, strict=False)
            if shell >= 0
        ]

    def _sizes(self) -> list[int]:
        """Return the number of atoms of each species."""
        heading = "".join(self.heading)
        counts = re.search(r"ions per type =([ \d]+)", heading)
        sizes = counts[1].split() if counts else re.findall(r"<rc><c> *(\d+)</c>", heading)
        return [int(size) for size in sizes]
