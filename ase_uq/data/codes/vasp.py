"""VASP. ASE parses a copy that holds only what belongs to the labels, in the usual order."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import ase.io
from ase import Atoms
from ase.data import atomic_numbers

from ase_uq.data.codes.steps import (
    labelled,
    level_keys,
    not_self_consistent,
    refuse_signs,
    text_of,
    whole_steps,
)
from ase_uq.data.codes.vasp_settings import VaspSettings

_ELECTRONIC_STEP = re.compile(r"<scstep>|--- Iteration +\d+\( *\d+\)")
_ENERGY = "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"
_VDW_COLUMN = re.compile(r"( +eV)? +w/o vdW *= *\S+")
_OF_A_STEP = re.compile("Iteration|POSITION|FREE ENERGIE|in kB|TOTEN|without entropy|aborting loop")
_ATOM = re.compile(r"<rc><c>[^<]*</c><c> *(\d+) *</c></rc>")
_SPECIES = re.compile(r"<rc><c>[ \d]+</c><c>([^<]*)</c>(?:<c>[^<]*</c>){2}<c>([^<]*)</c>")


def vasprun_frames(path: Path) -> Iterator[Atoms]:
    return _frames(path, "vasp-xml", lambda lines: _ground_state(_whole_symbols(lines)))


def outcar_frames(path: Path) -> Iterator[Atoms]:
    return _frames(path, "vasp-out", lambda lines: _dft_steps(_energy_last(_ended(lines))))


def _frames(
    path: Path, kind: str, mend: Callable[[Iterator[str]], Iterator[str]]
) -> Iterator[Atoms]:
    with tempfile.TemporaryDirectory() as folder:
        mended = Path(folder, "mended")
        with text_of(path) as lines, mended.open("w", encoding="utf-8") as stream:
            stream.writelines(mend(lines))
        for name in ("CONTCAR", "POSCAR"):  # where ASE looks for an OUTCAR's constraints
            if path.with_name(name).is_file():
                shutil.copy(path.with_name(name), folder)
        with text_of(mended) as lines:
            run = VaspRun.of(lines)
        refuse_signs(path, run.settings.beyond_dft, {"": ".+"})
        if run.settings.not_self_consistent:
            raise not_self_consistent(path, run.settings.not_self_consistent)
        frames = ase.io.iread(str(mended), ":", format=kind, do_not_split_by_at_sign=True)
        yield from whole_steps(path, _labelled_steps(path, run, frames), run.cut_short)


def _labelled_steps(path: Path, run: VaspRun, frames: Iterable[Atoms]) -> Iterator[Atoms]:
    state: dict[str, str | float] = {}
    for converged, atoms in zip(run.converged, frames, strict=False):
        if not state:
            state |= level_keys(path, run.settings.level(atoms.get_chemical_symbols()))
            former = run.settings.former_name()
            if state and state["xc_functional"] not in former.values():
                state |= former
            state |= run.settings.charge()
        yield labelled(atoms, converged=converged, **state)


def _whole_symbols(lines: Iterator[str]) -> Iterator[str]:
    """Name the atoms after their pseudopotentials. VASP writes X for Xe, and r for Zr."""
    heading = []
    for line in lines:
        heading.append(line)
        if "</atominfo>" in line:
            break
    text = "".join(heading).lstrip()
    symbols = []
    for written, potential in _SPECIES.findall(text):
        named = re.match(r"\s*\S+ +([A-Z][a-z]?)(?![a-z])", potential)
        symbols.append(named[1] if named and named[1] in atomic_numbers else written)
    if symbols:
        text = _ATOM.sub(
            lambda row: f"<rc><c>{symbols[int(row[1]) - 1]}</c><c>{row[1]}</c></rc>", text
        )
    yield from text.splitlines(keepends=True)
    yield from lines


def _ground_state(lines: Iterator[str]) -> Iterator[str]:
    """Leave out the electronic steps of a response, which follow the ground state's unmarked."""
    settings = VaspSettings()
    for line in lines:
        yield line
        if "<calculation>" in line:
            break
        settings.note(line)
    if not settings.has_response:
        yield from lines
        return
    # The first steps keep the density fixed, so their energy may settle too.
    delay = abs(settings.number("NELMDL", 0))
    tolerance = max(settings.number("EDIFF", 1e-4), 1e-8)
    energies: list[float] = []
    settled = skipping = False
    for line in lines:
        if "<calculation>" in line:
            energies = []
            settled = False
        if "<scstep>" in line:
            skipping = settled
        if not skipping:
            yield line
        if "</scstep>" in line:
            skipping = False
        if not settled and (found := re.search(r'"e_fr_energy"> *(-?[\d.]+)', line)):
            energies.append(float(found[1]))
            settled = len(energies) > delay + 1 and abs(energies[-1] - energies[-2]) < tolerance


def _ended(lines: Iterator[str]) -> Iterator[str]:
    """Give the last line its end, if it is a whole energy line or a rule."""
    for line in lines:
        if line.endswith("\n"):
            yield line
        elif re.search(r"sigma->0\) = +-?\d*\.(\d{6}|\d{8}) *$|^ -{83} *$", line):
            yield line + "\n"
        else:
            yield line


def _energy_last(lines: Iterator[str]) -> Iterator[str]:
    """Put a step's energy after its stress and forces. Up to version 5.2, VASP prints it before."""
    held: list[str] = []
    has_forces = False
    rules_to_come = 0
    for line in lines:
        if _ENERGY in line or _ELECTRONIC_STEP.search(line):
            yield from held  # its step has printed no forces
            held = []
            is_early = _ENERGY in line and "ML FREE" not in line and not has_forces
            has_forces = False
            if is_early:
                held = [line, *islice(lines, 4)]
                continue
        yield line
        if "TOTAL-FORCE" in line and "(ML)" not in line:
            has_forces = True
            rules_to_come = 2
        elif rules_to_come and line.startswith(" ---"):
            rules_to_come -= 1
            if held and not rules_to_come and line.endswith("\n"):
                yield from held
                held = []
                has_forces = False


def _dft_steps(lines: Iterator[str]) -> Iterator[str]:
    """Leave out the steps that are machine-learned, print no positions, or are cut off."""
    step: list[str] = []
    for line in lines:
        step.append(line)
        if _ENERGY not in line:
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
    """What ASE leaves out of a run."""

    settings: VaspSettings
    converged: list[bool]
    """One entry for each ionic step that ended."""
    cut_short: bool
    """Whether another step was begun, and the job did not end."""

    @classmethod
    def of(cls, lines: Iterable[str]) -> VaspRun:
        """A step has not converged if it used all NELM iterations and VASP does not say it did."""
        settings = VaspSettings()
        converged: list[bool] = []
        iterations = 0
        verdict = ""  # the line that ends the ground state's loop; a response's loops may follow
        for line in lines:
            if _ELECTRONIC_STEP.search(line):
                iterations += not verdict
            elif _ENERGY in line or "</calculation>" in line:
                # Before version 6, VASP says that EDIFF is reached even when it gives up.
                reached = "EDIFF is reached" in verdict and settings.used("version") >= "vasp.6"
                converged.append(reached or iterations < settings.number("NELM", 60))
                iterations = 0
                verdict = ""
            elif "General timing and accounting" in line:
                iterations = 0
            elif iterations and "aborting loop" in line:
                verdict = verdict or line
            elif iterations or converged:
                settings.note_late(line)
            else:
                settings.note(line)
        return cls(settings, converged, iterations > 0)
