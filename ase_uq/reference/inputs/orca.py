"""An input of ORCA as the oracle.

Such an input has lines of keywords after "!", blocks of settings after "%", and the coordinates
between two "*". The keywords and blocks are copied as text, so unknown ones stay.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.reference.inputs.base import DFTInput, Files, refuse_settings, text_if_any
from ase_uq.reference.inputs.meshes import Mesh

_FIELD = "applies a field or adds charges, and a label is the energy of the atoms alone"
_EXCITED = "is for excited states, and a label is of the ground state"
_ORBITALS = "names the orbitals or the atoms of one structure"
_SEVERAL = "runs several calculations. Give an input with only the one that makes the labels"
_LAYERS = "divides the atoms of one structure into layers"
REFUSED_BLOCKS = {
    **dict.fromkeys(("%tddft", "%cis", "%rocis", "%mecp", "%conical", "%esd"), _EXCITED),
    **dict.fromkeys(("%casscf", "%mrci", "%ice"), _ORBITALS),
    "%pointcharges": _FIELD,
    "%compound": _SEVERAL,
    "%qmmm": _LAYERS,
    "%mm": _LAYERS,
}
"""The blocks that no job can keep, each with the reason."""
REFUSED_KEYWORDS = {
    r".*EOM.*|ADC2|DELTASCF|SURFCROSS.*|MECP-OPT|CI-OPT|ESD.*": _EXCITED,
    r".*(?:CASSCF|NEVPT2|CASPT2|MRCI).*": _ORBITALS,
    r"EXTRAPOLATE.*|COMPOUND.*": _SEVERAL,
    r"MM|.*QM/?MM|QM/.*": _LAYERS,
    r"NOITER": "is not self-consistent",
    r"EXTOPT": "takes the energy from another program",
}
"""The same for keywords, as patterns."""
REFUSED_SETTINGS = {
    r"EField(?=[\s=]+(?:[-+.\d][-+.\de]*[,\s]+){2}[-+.\d])(?=[\s=]+[-+0.,\s]*[1-9])": _FIELD,
    r"BrokenSym|FlipSpin|FinalMs|Rotate|AtomRadii|Frag(?:Basis|Aux\w+|ECP)|ReadFrag\w+": _ORBITALS,
    r"NRoots": _EXCITED,
}
"""The same for the settings within any block that is kept."""
DROPPED_BLOCKS = (
    *("%geom", "%freq", "%neb", "%irc", "%md", "%mtr", "%goat", "%vpt2", "%paras", "%frag"),
    *("%eprnmr", "%elprop", "%plots", "%moinp", "%base", "%sym", "%symmetry", "%coords"),
)
"""The blocks that belong to the old structure, to its files, or to another kind of job."""
_KEYWORD_LINE = re.compile(r"(?m)^[ \t]*!([^%\n]*)")
_OPTIMISATION = re.compile(r"[\w-]*OPT(?:H|TS)?|SCANTS", re.I)
_DROPPED_KEYWORD = re.compile(
    rf"{_OPTIMISATION.pattern}|(?:NUM|AN)?FREQ|SP|ENERGY|EN(?:ERGY)?GRAD|GRADIENT|[\w-]*NEB[\w-]*"
    r"|IRC|MD|GOAT.*|NMR|VPT2|MOREAD|(?:NO)?AUTOSTART|USESYM\w*|BOHRS|MINIPRINT",
    re.I,
)
_DROPPED_SETTING = re.compile(
    r"\b(?:(?:RunTyp|AutoStart|UseSym\w*)[\s=]+\w+|Guess[\s=]+MORead|MOInp[\s=]+\"[^\"]*\""
    r"|PrintLevel[\s=]+(?:Mini|Nothing))[ \t]*;?",
    re.I,
)
_NO_GRADIENT = re.compile(r".*(?:CCSD|QCISD|CEPA|CPF|MP3|MP2-F12|F12-.*MP2).*", re.I)
"""The methods for which ORCA prints a gradient only with NumGrad."""
_CONVERGENCE = re.compile(r"(?:SLOPPY|LOOSE|NORMAL|STRONG|(?:VERY)?TIGHT|EXTREME)SCF|SCFCONV\d+")
_COORDINATES = re.compile(
    r"(?<!\S)\*\s*(?:xyz|int|internal|gzmt|pdb)(?:file\s+([-+]?\d+)\s+(\d+)([^\n]*)"
    r"|\s+([-+]?\d+)\s+(\d+)([^*]*)\*?)",
    re.I,
)
"""The groups are the charge, the multiplicity, and either a file's name or the rows."""
_SPECIAL_CENTRE = re.compile(r"(?im)^\s*(?:Q\s|[a-z]+\d*\s*[:>])|\b(?:New|Add|Del)\w+|\bZ\s*=")
"""A point charge, a ghost atom, an embedding potential, or one atom's own basis or charge."""
_BASIS_FILE = re.compile(r'(\w*GTO\w*Name[\s=]+)"([^"]+)"', re.I)
_ERROR = re.compile(
    r"(?m)^.*(?:INPUT ERROR|\bE(?:RROR|rror) *[:(]|SCF NOT CONVERGED|error termination).*"
    r"(?:\n.*){0,2}"
)
LAUNCHERS = ("mpirun", "mpiexec", "srun")
"""The programs that must not start ORCA, which starts its parallel parts itself."""


class OrcaInput(DFTInput):
    """An input of ORCA."""

    code = "ORCA"
    programs = ("orca",)
    ase_section = "orca"
    ase_variables = ("ASE_ORCA_COMMAND",)
    arguments = ("job.inp",)
    stdout = "job.out"

    @classmethod
    def recognises(cls, path: Path, text: str) -> bool:
        """Tell whether the text has ORCA's keywords or blocks, and its form of coordinates."""
        if "* O   R   C   A *" in text:  # an output repeats its input
            return False
        text = _without_comments(text)
        has_coordinates = _COORDINATES.search(text) or re.search(r"(?i)% *co(ords|mpound)\b", text)
        return bool(has_coordinates and re.search(r"(?m)^\s*[!%]", text))

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        text = _without_comments(text_if_any(path))
        if "$new_job" in text.lower():
            raise InputError(f"{path} cannot be the oracle, since $new_job {_SEVERAL}")
        settings = _COORDINATES.sub("", text)
        keywords = " ".join(_KEYWORD_LINE.findall(settings)).replace("!", " ").split()
        blocks = _blocks(_KEYWORD_LINE.sub("", settings))
        refuse_settings(path, (name for name, _ in blocks), REFUSED_BLOCKS)
        self._read_coordinates(text, dict(blocks).get("%coords", ""))
        self.keywords = self._kept_keywords(keywords)
        self.blocks = self._kept_blocks(blocks)

    def files(self, atoms: Atoms, mesh: Mesh) -> Files:
        """Return the job's input, and any files with basis sets that it names."""
        charge, multiplicity = self.state_of_molecule(atoms)
        lines = [f"! {' '.join(self.keywords)}", *self.blocks, f"* xyz {charge} {multiplicity}"]
        for symbol, (x, y, z) in zip(atoms.symbols, atoms.positions, strict=True):
            lines.append(f"{symbol:2} {x:16.10f} {y:16.10f} {z:16.10f}")
        files: Files = {path.name: path for path in self.side_files if path.is_file()}
        return files | {"job.inp": "\n".join([*lines, "*", ""])}

    def full_command(self, words: list[str]) -> list[str]:
        """Return the command with ORCA's full path, beside which it finds its parallel parts."""
        program = shutil.which(words[0]) or words[0]
        if Path(program).name in LAUNCHERS:
            raise InputError(
                f"ORCA starts its own processes, so leave out {words[0]}, and use %pal in the input"
            )
        if Path(program).name == "orca":
            program = os.path.realpath(program)
        return [program, *words[1:], *self.arguments]

    def failure(self, folder: Path) -> str:
        """Return ORCA's first error message."""
        text = text_if_any(folder / self.stdout) + text_if_any(folder / "stderr.txt")
        error = _ERROR.search(text)
        return " ".join(re.sub(r"[!*-]{3,}|\*", " ", error[0]).split()) if error else ""

    def _read_coordinates(self, text: str, block: str) -> None:
        """Take the charge and the multiplicity, and refuse centres that are not plain atoms."""
        found = _COORDINATES.search(text)
        if found and found[1]:
            charge, multiplicity, name = found.group(1, 2, 3)
            lines = text_if_any(self.path.parent / name.strip(' *"')).splitlines()
            rows = "\n".join(lines[2:]) if ".xyz" in name else ""
        elif found:
            charge, multiplicity, rows = found.group(4, 5, 6)
        else:
            charge = next(iter(re.findall(r"(?i)\bCharge[\s=]+([-+]?\d+)", block)), "0")
            multiplicity = next(iter(re.findall(r"(?i)\bMult[\s=]+(\d+)", block)), "1")
            rows = block
        self.charge = float(charge)
        self.multiplicity = float(multiplicity)
        special = _SPECIAL_CENTRE.search(rows)
        if special:
            raise InputError(
                f"{self.path} cannot be the oracle, since its coordinates have a ghost atom, a "
                f"point charge, or a setting for one atom ({special[0].strip()}). Give a basis to "
                "a whole element, in %basis"
            )

    def _kept_keywords(self, keywords: list[str]) -> list[str]:
        """Return the keywords of a job."""
        capitals = [keyword.upper() for keyword in keywords]
        self._refuse_matches("\n".join(keywords), REFUSED_KEYWORDS, "^(?:{})$")
        for method in filter(_NO_GRADIENT.fullmatch, keywords):
            if "NUMGRAD" not in capitals:
                raise InputError(
                    f"{self.path} cannot be the oracle, since {method} has no analytic gradient. "
                    "Add NumGrad, if six energies for each atom are affordable"
                )
        kept = [keyword for keyword in keywords if not _DROPPED_KEYWORD.fullmatch(keyword)]
        optimises = any(map(_OPTIMISATION.fullmatch, keywords))
        if optimises and not any(map(_CONVERGENCE.fullmatch, capitals)):
            kept.append("TightSCF")  # an optimisation has this by default
        return [*kept, "EnGrad", "NoAutoStart"]

    def _kept_blocks(self, blocks: list[tuple[str, str]]) -> list[str]:
        """Return the blocks of a job, and note the files that they name."""
        kept = []
        for name, text in blocks:
            if name in DROPPED_BLOCKS:
                continue
            self._refuse_matches(text, REFUSED_SETTINGS, r"\b(?:{})\b")
            text = _BASIS_FILE.sub(self._beside_the_job, _DROPPED_SETTING.sub("", text))
            kept.append("\n".join(line.rstrip() for line in text.splitlines() if line.strip()))
        return kept

    def _beside_the_job(self, setting: re.Match[str]) -> str:
        """Return a setting that names a file, with the name of that file's copy."""
        path = self.path.parent / setting[2]
        self.side_files.append(path)
        return f'{setting[1]}"{path.name}"' if path.is_file() else setting[0]

    def _refuse_matches(self, text: str, reasons: Mapping[str, str], frame: str) -> None:
        """Refuse the input if the text has one of these patterns, put into the ``frame``."""
        for pattern, reason in reasons.items():
            found = re.search(frame.format(pattern), text, re.I | re.M)
            if found:
                raise InputError(f"{self.path} cannot be the oracle, since {found[0]} {reason}")


def _without_comments(text: str) -> str:
    """Remove the comments. One runs from a "#" to the next one, or to the end of its line."""
    text = re.sub(r"(?m)^[ \t]*##.*", "", text)  # a heading, such as "## Basis set"
    return re.sub(r'("[^"\n]*")|#[^#\n]*#?', lambda found: found[1] or " ", text)


def _blocks(text: str) -> list[tuple[str, str]]:
    """Return the name, in lower case, and the text of each block. One lasts until the next."""
    found = re.finditer(r'% *(\w+)(?:"[^"\n]*"|[^%])*', text)
    return [(f"%{block[1].lower()}", block[0]) for block in found]
