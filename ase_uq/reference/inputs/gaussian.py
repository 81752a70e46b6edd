"""An input of Gaussian as the oracle.

Such an input has "Link 0" lines after "%", the keywords (its "route") after "#", a title, the
molecule, and further sections. ASE's reader refuses or rewrites many routes, so the keywords are
copied as text, and unknown ones stay.
"""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.reference.inputs.base import DFTInput, Files, text_if_any
from ase_uq.reference.inputs.gaussian_sections import for_elements, read_sections
from ase_uq.reference.inputs.meshes import Mesh

_EXCITED = "is for excited states, and a label is of the ground state"
_SEVERAL = "runs several calculations. Give an input with only the one that makes the labels"
_CHECKPOINT = "takes the method or the charge from a checkpoint file. State them in the input"
REFUSED = {
    r"field\b.*|charge\b.*": "applies a field or adds charges, and a label is of the atoms alone",
    r"(?:r|u|ro)?(?:td|tda|cis|eom\w*|zindo|sac-?ci)\b.*": _EXCITED,
    r"(?:oniom|counter\w*|cp|massage)\b.*": "treats the atoms of one structure differently",
    r"(?:cas|casscf|gvb)\b.*|guess.*\b(?:alter|permute|cards|frag\w*)\b.*": (
        "names the orbitals or the fragments of one structure"
    ),
    r"(?:r|u|ro)?(?:g[1-4](?:mp2)?(?:b3)?|(?:ro)?cbs-.*|w1\w*)|stable.*opt.*": _SEVERAL,
    r"(?:r|u)?(?:(?:ccsd|qcisd|bd)[=(]+(?:.*,)?tq?\b.*|mp4(?![=(]+s?dq\b).*|mp5.*)|ro(?:mp|cc).*": (
        "has no analytic gradient"
    ),
    r"(?:amber|uff|dreiding|external)\b.*": "is no method of electronic structure in Gaussian",
    r"pbc\b.*": "is periodic, and only molecules are taken",
    r"guess.*\bonly\b.*": "is not self-consistent",
    r"chkbas.*|(?:check|read|rd)basis|restart|geom.*\ballch.*": _CHECKPOINT,
    r"scrf.*\b(?:check\w*|chk|restart)\b.*": _CHECKPOINT,
}
"""The keywords that no job can keep, as patterns, each with the reason."""
_DROPPED_KEYWORD = re.compile(
    r"(?:[fp]?opt(?:i\w*)?|freq\w*|forces?|sp|scan|irc|ircmax|admp|bomd|polar\w*|nmr|volume|stable"
    r"|prop|geom\w*|units?|(?:no)?symm?(?:e\w*)?|output|punch)\b.*|pop.*(?:read|nbo\w*del).*"
    r"|density.*ch.*",
    re.I,
)
"""The keywords that belong to the old structure, to its files, or to another kind of job."""
DROPPED_OPTIONS = {
    "guess": ("read", "check", "checkpoint", "tcheck", "restart", "save"),
    "scf": ("restart",),
    "cphf": ("rdfreq",),
}
"""The same for options of the keywords that stay."""
_DROPPED_LINK_0 = re.compile(r"% *(?:old\w+|s?chk|rwf|int|d2e|scr|(?:no|error)?save|kjob)\b", re.I)
_READS_CORE_POTENTIALS = re.compile(r"pseudo[=(]+(?:read|cards)\)?", re.I)
_CHARGE_LINE = re.compile(r"\s*([-+]?\d+)[\s,]+(\d+)(?:[\s,]+[-+]?\d+)*[\s,]*")
"""The charge and the multiplicity of the molecule, and then those of any fragments."""
_SPECIAL_CENTRE = re.compile(r"(?im)^\s*(?:\w+-)?Bq|^\s*Tv\b|\bZ(?:nuc|eff) *=")
"""A ghost atom, a lattice vector, or a nucleus with a charge of its own."""
_KEYWORD = re.compile(r"(?:\((?:[^()]|\([^()]*\))*\)|[^\s,;/])+")
"""A keyword with its options. A slash divides the method from the basis set."""
_ERROR = re.compile(r"((?:.*\n){0,3}) Error termination")
LINE_LENGTH = 78
"""Characters. Older versions read no more than 80 of a line."""


class GaussianInput(DFTInput):
    """An input of Gaussian."""

    code = "Gaussian"
    programs = ("g16", "g09")
    ase_section = "gaussian"
    ase_variables = ("ASE_GAUSSIAN_COMMAND",)
    stdin = "job.com"
    stdout = "job.log"
    output_suffixes = (".log", ".out")

    @classmethod
    def recognises(cls, path: Path, text: str) -> bool:
        """Tell whether the text begins with a route, and goes on to a charge and multiplicity."""
        sections = _sections(re.sub(r"(?m)^[ \t]*%.*\n", "", text))
        if not sections or not sections[0][0].lstrip().startswith("#"):
            return False
        has_molecule = any(_CHARGE_LINE.fullmatch(lines[0]) for lines in sections[1:3])
        return has_molecule or bool(re.search(r"(?i)geom\S*allch", " ".join(sections[0])))

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self._read(text_if_any(path))
        except ValueError as error:
            raise InputError(f"{path} cannot be the oracle, since {error}") from None

    def files(self, atoms: Atoms, mesh: Mesh) -> Files:
        """Return the job's input. NoSymm keeps the forces in the orientation of its atoms."""
        charge, multiplicity = self.state_of_molecule(atoms)
        if self._has("gen|genecp"):
            covered = (element for entry in self.sections.basis for element in entry.elements)
            self.check_elements(atoms, covered, "basis set")
        basis = for_elements(self.sections.basis, set(atoms.symbols))
        core_potentials = for_elements(self.sections.core_potentials, set(atoms.symbols))
        route = self.route
        # Gaussian would wait for a section that has become empty.
        if not core_potentials:
            route = _READS_CORE_POTENTIALS.sub("", re.sub(r"(?i)\bgenecp\b", "Gen", route))
        if not basis:
            route = re.sub(r"(?i)\bextrabasis\b", "", route)
        route = " ".join(["#P", *route.split(), "Force", "NoSymm"])
        lines = textwrap.wrap(route, LINE_LENGTH, break_long_words=False, break_on_hyphens=False)
        molecule = [f"{charge} {multiplicity}"]
        for symbol, (x, y, z) in zip(atoms.symbols, atoms.positions, strict=True):
            molecule.append(f"{symbol:2} {x:16.10f} {y:16.10f} {z:16.10f}")
        sections = [[*self.link_0, *lines], ["Single point"], molecule]
        sections += [basis, core_potentials, self.sections.solvent]
        return {"job.com": "".join("\n".join(lines) + "\n\n" for lines in sections if lines) + "\n"}

    def failure(self, folder: Path) -> str:
        """Return the lines with which Gaussian explains its error termination."""
        error = _ERROR.search(text_if_any(folder / self.stdout))
        return " ".join(error[1].split()) if error else ""

    def _read(self, text: str) -> None:
        """Read the input. This raises `ValueError` with the cause if it cannot serve."""
        if re.search(r"(?im)^\s*--link1--", text):
            raise ValueError(f"--Link1-- {_SEVERAL}")
        text = re.sub(r"(?m)^[ \t]*@([^!\n]+).*", self._included, text)
        link_0 = [line.strip() for line in re.findall(r"(?m)^[ \t]*%[^!\n]*", text)]
        self.link_0 = [line for line in link_0 if not _DROPPED_LINK_0.match(line)]
        route, *sections = _sections(re.sub(r"(?m)^[ \t]*%.*\n", "", text))
        self._read_route(route)
        has_title = len(sections) > 1 and _CHARGE_LINE.fullmatch(sections[1][0])
        molecule, *others = sections[1:] if has_title else sections
        self._read_molecule(molecule)
        self.sections = read_sections(others, reads_solvent=self._has(r"scrf.*\bread\b.*"))
        if self._has("gen|genecp|extrabasis") != bool(self.sections.basis):
            raise ValueError("it needs both a keyword such as Gen and a basis set, or neither")
        reads_core_potentials = self._has(f"genecp|{_READS_CORE_POTENTIALS.pattern}")
        if reads_core_potentials != bool(self.sections.core_potentials):
            raise ValueError(
                "it needs both GenECP or Pseudo=Read and a section of ECPs, or neither"
            )

    def _included(self, line: re.Match[str]) -> str:
        """Return the text of the file that a line such as "@basis.gbs/N" names."""
        path = self.path.parent / re.sub(r"(?i)\s*/N$", "", line[1].strip())
        if not path.is_file():
            raise ValueError(f"it includes {path}, which does not exist")
        self.side_files.append(path)
        return text_if_any(path).strip("\n")

    def _read_route(self, lines: list[str]) -> None:
        """Keep the route's keywords, without its "#" and its level of printing."""
        route = " ".join(re.sub(r"(?i)^\s*#(?:[pnt](?!\S))?", "", line) for line in lines)
        route = re.sub(r"\s*([=/,])\s*", r"\1", route)
        route = re.sub(r"\s*\(\s*", "(", route)
        if "//" in route:
            raise ValueError(f"a route with // {_SEVERAL}")
        for keyword in _KEYWORD.findall(route):
            for pattern, reason in REFUSED.items():
                if re.fullmatch(pattern, keyword, re.I):
                    raise ValueError(f"{keyword} {reason}")
        kept = _KEYWORD.sub(lambda keyword: _for_a_job(keyword[0]), route)
        self.route = " ".join(word.strip(",;/") for word in kept.split())

    def _read_molecule(self, lines: list[str]) -> None:
        """Take the charge and the multiplicity, and refuse centres that are not plain atoms."""
        state = _CHARGE_LINE.fullmatch(lines[0])
        if not state:
            raise ValueError("no charge and multiplicity follow its title")
        self.charge = float(state[1])
        self.multiplicity = float(state[2])
        special = _SPECIAL_CENTRE.search("\n".join(lines[1:]))
        if special:
            raise ValueError(
                "its molecule has a ghost atom, a lattice vector or an altered nucleus "
                f"({special[0].strip()})"
            )

    def _has(self, pattern: str) -> bool:
        """Tell whether one of the keywords that stay is of this pattern."""
        return any(re.fullmatch(pattern, word, re.I) for word in _KEYWORD.findall(self.route))


def _sections(text: str) -> list[list[str]]:
    """Return the lines of each section, without the comments, which follow a "!"."""
    text = re.sub(r"(?m)^[ \t]*!.*\n?|[ \t]*!.*", "", text)
    return [part.strip("\n").splitlines() for part in re.split(r"\n\s*\n", text) if part.strip()]


def _for_a_job(keyword: str) -> str:
    """Return a keyword without the options that a job drops, or a blank if nothing stays."""
    if _DROPPED_KEYWORD.fullmatch(keyword):
        return " "
    name, *rest = re.split(r"=?\(|=", keyword, maxsplit=1)
    if name.lower() not in DROPPED_OPTIONS or not rest:
        return keyword
    options = rest[0].removesuffix(")").replace(",", " ").split()
    kept = [option for option in options if option.lower() not in DROPPED_OPTIONS[name.lower()]]
    if kept == options:
        return keyword
    return f"{name}=({','.join(kept)})" if kept else " "
