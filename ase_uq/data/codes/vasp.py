"""VASP. ASE leaves out the functional and which steps converged, and stumbles over some OUTCARs."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import ase.io
from ase import Atoms

from ase_uq.data.codes.steps import labelled, refuse_signs, text_of, whole_steps

_TAG = re.compile(r'\b([A-Z_]+)\s*=\s*([^\s;"]+)|name="(\w+)">\s*([^\s<]+)')
_POTENTIAL = re.compile(r"\b(PAW\w*) [A-Z][a-z]?[\w.]* \d\d[A-Z][a-z]{2}\d{4}")
_ELECTRONIC_STEP = re.compile(r"<scstep>|--- Iteration +\d+\( *\d+\)")
_IONIC_STEP_ENDS = re.compile("</calculation>|FREE ENERGIE OF THE ION-ELECTRON SYSTEM")
_BY_POTENTIAL = {"PAW_PBE": "PE", "PAW_GGA": "91", "PAW": "CA"}
_FUNCTIONALS = {"PE": "PBE", "RP": "RPBE", "PS": "PBEsol", "91": "PW91", "CA": "LDA", "PZ": "LDA"}
_BEYOND_DFT = re.compile("ACFDT|RPA|(EV|QP|SC)?G0?W|BSE|CHI|MP2|CRPA")
_OF_THE_CHARGE = re.compile(r"ZVAL|ions per type|<rc><c>|^( +\d+\.\d\d)+ *$")
_OFF = ("--", "F", "FALSE", "NONE", "0")
_VDW_COLUMN = re.compile(r"( +eV)? +w/o vdW *= *\S+")
_OF_A_STEP = re.compile("Iteration|POSITION|FREE ENERGIE|in kB|TOTEN|without entropy|aborting loop")


def vasprun_frames(path: Path) -> Iterator[Atoms]:
    return _frames(path, path, "vasp-xml")


def outcar_frames(path: Path) -> Iterator[Atoms]:
    with tempfile.TemporaryDirectory() as folder, text_of(path) as lines:
        with (mended := Path(folder, "OUTCAR")).open("w", encoding="utf-8") as stream:
            stream.writelines(_dft_steps(_energy_last(_ended(lines))))
        for name in ("CONTCAR", "POSCAR"):  # where ASE looks for the constraints
            if path.with_name(name).is_file():
                shutil.copy(path.with_name(name), folder)
        yield from _frames(path, mended, "vasp-out")


def _frames(path: Path, source: Path, kind: str) -> Iterator[Atoms]:
    with text_of(source) as lines:
        run = VaspRun.of(lines)
    if run.beyond_dft:
        refuse_signs(path, run.beyond_dft, {"": ".+"})
    frames = ase.io.iread(str(source.absolute()), ":", format=kind, do_not_split_by_at_sign=True)
    steps = zip(run.converged, frames, strict=False)
    state = {"xc_functional": run.functional} | run.charge
    own = (labelled(atoms, converged=done, **state) for done, atoms in steps)
    return whole_steps(path, own, run.cut_short)


def _ended(lines: Iterator[str]) -> Iterator[str]:
    """Give the last line its end, if it is a whole energy line or a rule."""
    for line in lines:
        whole = re.search(r"sigma->0\) = +-?\d+\.(\d{6}|\d{8})$|^ -{83}$", line)
        yield line + "\n" * bool(whole and not line.endswith("\n"))


def _energy_last(lines: Iterator[str]) -> Iterator[str]:
    """VASP 4 prints a step's energy before its stress and forces, and later versions after."""
    first = next(lines, "")
    yield first
    held, rules = list[str](), None
    for line in lines:
        if "vasp.4" not in first:
            yield line
        elif "FREE ENERGIE OF THE ION-ELECTRON SYSTEM" in line:
            held = [line, *islice(lines, 4)]
        else:
            yield line
            rules = 0 if "TOTAL-FORCE" in line else rules
            if rules is not None and (rules := rules + line.startswith(" ---")) == 2:
                yield from held
                held, rules = [], None


def _dft_steps(lines: Iterator[str]) -> Iterator[str]:
    """Leave out the steps that are machine-learned, print no positions, or are cut off."""
    step: list[str] = []
    for line in lines:
        step.append(line)
        if "FREE ENERGIE OF THE ION-ELECTRON SYSTEM" not in line:
            continue
        ending = [_VDW_COLUMN.sub("", own) for own in islice(lines, 4)]
        if len(ending) < 4 or not ending[-1].endswith("\n"):
            step.pop()
            break
        own_forces = any("TOTAL-FORCE" in own and "(ML)" not in own for own in step)
        kept = own_forces and "ML FREE" not in line
        yield from (
            own
            for own in (*step, *ending)
            if "(ML)" not in own and (kept or not _OF_A_STEP.search(own))
        )
        step = []
    yield from step


@dataclass(frozen=True)
class VaspRun:
    """``converged`` has one entry for each ionic step that ended."""

    functional: str
    converged: list[bool]
    cut_short: bool
    """Whether another step was begun."""
    charge: dict[str, float]
    """Empty if the file does not state the electrons and the valences."""
    beyond_dft: str
    """The setting, if any, by which its energy is not that of the ionic steps."""

    @classmethod
    def of(cls, lines: Iterable[str]) -> VaspRun:
        """A step has not converged if it used all NELM iterations and VASP does not say it did."""
        tags: dict[str, str] = {}
        converged: list[bool] = []
        iterations, reached, heading = 0, False, list[str]()
        for line in lines:
            if _ELECTRONIC_STEP.search(line):
                iterations += 1
            elif _IONIC_STEP_ENDS.search(line):
                limit = tags.get("NELM", "")
                converged.append(reached or iterations < (int(limit) if limit.isdigit() else 60))
                iterations, reached = 0, False
            elif iterations:
                reached |= "aborting loop because EDIFF is reached" in line and _explicit(tags)
            elif not converged:
                _note_settings(line, tags)
                heading += [line] * bool(_OF_THE_CHARGE.search(line))
        beyond = f"ALGO = {tags['ALGO']}" if _BEYOND_DFT.match(tags.get("ALGO", "")) else ""
        return cls(
            _functional(tags), converged, iterations > 0, _charge("".join(heading), tags), beyond
        )


def _explicit(tags: dict[str, str]) -> bool:
    """Before version 6, VASP says that EDIFF is reached even when it gives up."""
    return tags.get("version", "") >= "vasp.6"


def _note_settings(line: str, tags: dict[str, str]) -> None:
    if line.startswith(" vasp."):
        tags["version"] = line.split()[0]
    if potential := _POTENTIAL.search(line):
        tags["potential"] = potential[1]
    for name, value, xml_name, xml_value in _TAG.findall(line):
        if xml_name:  # later sections reuse names, NELM among them
            tags.setdefault(xml_name, xml_value.upper())
        else:  # an OUTCAR first repeats the INCAR, comments included, and then what applies
            tags[name] = value.strip(".").upper()


def _charge(heading: str, tags: dict[str, str]) -> dict[str, float]:
    """Return the valence electrons of the atoms less those of the cell."""
    kinds = re.findall(r"<rc><c> *(\d+)</c><c>[^<]*</c><c>[^<]*</c><c> *([\d.]+)</c>", heading)
    if counts := re.search(r"ions per type =([ \d]+)", heading):
        sizes, listed = counts[1].split(), re.search(r"(?m)^ +ZVAL += +([\d.\s]+)", heading)
        valences = re.findall(r"ZVAL += +([\d.]+) +mass and valenz", heading)
        if len(valences) != len(sizes) and listed:
            valences = listed[1].split()[: len(sizes)]
        kinds = list(zip(sizes, valences, strict=True)) if len(valences) == len(sizes) else []
    if not kinds or not re.fullmatch(r"[\d.]+", electrons := tags.get("NELECT", "")):
        return {}
    return {"charge": round(sum(int(n) * float(z) for n, z in kinds) - float(electrons), 2) + 0.0}


def _functional(tags: dict[str, str]) -> str:
    used = {name: value for name, value in tags.items() if value not in _OFF}
    base = used.get("GGA") or _BY_POTENTIAL.get(tags.get("potential", ""), "unknown")
    name = used.get("METAGGA") or _FUNCTIONALS.get(base, base)
    return name + "+HF" * ("LHFCALC" in used) + "+vdW" * ("IVDW" in used or "LUSE_VDW" in used)
