"""The readers of VASP's vasprun.xml and OUTCAR.

ASE does the parsing, but fails on or misreads many real files. So the lines first pass through
filters that write a temporary copy with only what belongs to the labels, in the usual order.
`VaspRun` adds what ASE leaves out: the settings, and whether each step converged.
"""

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
    biased,
    labelled,
    level_keys,
    not_self_consistent,
    refuse_signs,
    text_of,
    whole_steps,
)
from ase_uq.data.codes.vasp_settings import VaspSettings

_ELECTRONIC_STEP = re.compile(r"<scstep>|--- Iteration +\d+\( *\d+\)")
_ENERGY_HEADING = "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"
_ENERGY_LINES = 4
"""The lines that follow that heading in an OUTCAR, up to the last energy."""
_DEFAULT_EDIFF = 1e-4
"""eV. VASP's default for the tolerance of the SCF."""
_SMALLEST_EDIFF = 1e-8
"""eV. A vasprun.xml prints energies to eight decimals, so no smaller change can be seen."""
_DEFAULT_NELM = 60
"""VASP's default for the most electronic steps."""
_VDW_COLUMN = re.compile(r"( +eV)? +w/o vdW *= *\S+")
"""An extra column that some versions print after the energies."""
_STEP_RESULT = re.compile(
    "Iteration|POSITION|FREE ENERGIE|in kB|TOTEN|without entropy|aborting loop"
)
"""The lines of an OUTCAR by which ASE would recognise a step."""
_ATOM_ROW = re.compile(r"<rc><c>[^<]*</c><c> *(\d+) *</c></rc>")
"""An atom in a vasprun.xml. The group is the number of its species."""
_SPECIES_ROW = re.compile(r"<rc><c>[ \d]+</c><c>([^<]*)</c>(?:<c>[^<]*</c>){2}<c>([^<]*)</c>")
"""A species in a vasprun.xml. The groups are its symbol and the name of its pseudopotential."""


def vasprun_frames(path: Path) -> Iterator[Atoms]:
    """Yield a labelled frame for each ionic step of a vasprun.xml."""

    def clean(lines: Iterator[str]) -> Iterator[str]:
        return _without_response_steps(_with_full_symbols(lines))

    return _read_cleaned(path, "vasp-xml", clean)


def outcar_frames(path: Path) -> Iterator[Atoms]:
    """Yield a labelled frame for each ionic step of an OUTCAR that DFT computed."""

    def clean(lines: Iterator[str]) -> Iterator[str]:
        return _only_dft_steps(_with_energy_last(_with_last_line_end(lines)))

    return _read_cleaned(path, "vasp-out", clean)


def _read_cleaned(
    path: Path, kind: str, clean: Callable[[Iterator[str]], Iterator[str]]
) -> Iterator[Atoms]:
    """Write the lines that ``clean`` gives to a temporary file, and yield ASE's frames of that."""
    with tempfile.TemporaryDirectory() as folder:
        cleaned = Path(folder, "cleaned")
        with text_of(path) as lines, cleaned.open("w", encoding="utf-8") as stream:
            stream.writelines(clean(lines))
        for name in ("CONTCAR", "POSCAR"):  # where ASE looks for an OUTCAR's constraints
            if path.with_name(name).is_file():
                shutil.copy(path.with_name(name), folder)
        with text_of(cleaned) as lines:
            run = VaspRun.of(lines)
        # Any text in ``beyond_dft`` is refused, and the error quotes it.
        refuse_signs(path, run.settings.beyond_dft, {"": ".+"})
        if run.settings.bias:
            raise biased(path, run.settings.bias)
        if run.settings.not_self_consistent:
            raise not_self_consistent(path, run.settings.not_self_consistent)
        frames = ase.io.iread(str(cleaned), ":", format=kind, do_not_split_by_at_sign=True)
        yield from whole_steps(path, _labelled_steps(path, run, frames), run.cut_short)


def _labelled_steps(path: Path, run: VaspRun, frames: Iterable[Atoms]) -> Iterator[Atoms]:
    """Add the convergence, the level of theory and the charge to each of ASE's frames."""
    state: dict[str, str | float] = {}
    for converged, atoms in zip(run.converged, frames, strict=False):
        if not state:
            state |= level_keys(path, run.settings.level(atoms.get_chemical_symbols()))
            # Earlier releases stored a shorter name for the level. It is kept where it differs.
            former = run.settings.former_name()
            if state and state["xc_functional"] not in former.values():
                state |= former
            state |= run.settings.charge()
        yield labelled(atoms, converged=converged, **state)


def _with_full_symbols(lines: Iterator[str]) -> Iterator[str]:
    """Name the atoms after their pseudopotentials. VASP writes X for Xe, and r for Zr."""
    heading = []
    for line in lines:
        heading.append(line)
        if "</atominfo>" in line:
            break
    text = "".join(heading).lstrip()
    symbols = []
    for written, potential in _SPECIES_ROW.findall(text):
        named = re.match(r"\s*\S+ +([A-Z][a-z]?)(?![a-z])", potential)
        symbols.append(named[1] if named and named[1] in atomic_numbers else written)
    if symbols:
        text = _ATOM_ROW.sub(
            lambda row: f"<rc><c>{symbols[int(row[1]) - 1]}</c><c>{row[1]}</c></rc>", text
        )
    yield from text.splitlines(keepends=True)
    yield from lines


def _without_response_steps(lines: Iterator[str]) -> Iterator[str]:
    """Leave out the electronic steps of a linear response, which follow the ground state's."""
    settings = VaspSettings()
    for line in lines:
        yield line
        if "<calculation>" in line:
            break
        settings.note(line)
    if settings.has_response:
        yield from _until_scf_converges(lines, settings)
    else:
        yield from lines


def _until_scf_converges(lines: Iterator[str], settings: VaspSettings) -> Iterator[str]:
    """Drop each ionic step's electronic steps after its energy settles. Nothing else marks them."""
    # The first steps keep the density fixed, so their energy may settle too.
    delay = abs(settings.number("NELMDL", 0))
    tolerance = max(settings.number("EDIFF", _DEFAULT_EDIFF), _SMALLEST_EDIFF)
    energies: list[float] = []
    settled = False
    skipping = False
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
        if settled:
            continue
        found = re.search(r'"e_fr_energy"> *(-?[\d.]+)', line)
        if found:
            energies.append(float(found[1]))
            settled = len(energies) > delay + 1 and abs(energies[-1] - energies[-2]) < tolerance


def _with_last_line_end(lines: Iterator[str]) -> Iterator[str]:
    """Give the last line its end, if it is a complete line of energies or of dashes."""
    for line in lines:
        if line.endswith("\n"):
            yield line
        elif re.search(r"sigma->0\) = +-?\d*\.(\d{6}|\d{8}) *$|^ -{83} *$", line):
            yield line + "\n"
        else:
            yield line


def _with_energy_last(lines: Iterator[str]) -> Iterator[str]:
    """Put a step's energy after its stress and forces. Up to version 5.2, VASP prints it before."""
    delayed: list[str] = []
    has_forces = False
    dashed_lines_left = 0  # the table of forces lies between two lines of dashes
    for line in lines:
        if _ENERGY_HEADING in line or _ELECTRONIC_STEP.search(line):
            yield from delayed  # its step has printed no forces
            delayed = []
            is_early = _ENERGY_HEADING in line and "ML FREE" not in line and not has_forces
            has_forces = False
            if is_early:
                delayed = [line, *islice(lines, _ENERGY_LINES)]
                continue
        yield line
        if _begins_dft_forces(line):
            has_forces = True
            dashed_lines_left = 2
        elif dashed_lines_left and line.startswith(" ---"):
            dashed_lines_left -= 1
            if delayed and not dashed_lines_left and line.endswith("\n"):
                yield from delayed
                delayed = []
                has_forces = False


def _begins_dft_forces(line: str) -> bool:
    return "TOTAL-FORCE" in line and "(ML)" not in line


def _only_dft_steps(lines: Iterator[str]) -> Iterator[str]:
    """Leave out the steps that are machine-learned, print no positions, or are cut off."""
    step: list[str] = []
    for line in lines:
        step.append(line)
        if _ENERGY_HEADING not in line:
            continue
        energy_lines = [_VDW_COLUMN.sub("", text) for text in islice(lines, _ENERGY_LINES)]
        if len(energy_lines) < _ENERGY_LINES or not energy_lines[-1].endswith("\n"):
            step.pop()
            break
        is_dft_step = any(map(_begins_dft_forces, step)) and "ML FREE" not in line
        for text in (*step, *energy_lines):
            if "(ML)" not in text and (is_dft_step or not _STEP_RESULT.search(text)):
                yield text
        step = []
    yield from step


@dataclass(frozen=True)
class VaspRun:
    """The facts about a run that ASE's readers leave out."""

    settings: VaspSettings
    converged: list[bool]
    """One entry for each ionic step that ended."""
    cut_short: bool
    """Whether another step was begun, and the job did not end."""

    @classmethod
    def of(cls, lines: Iterable[str]) -> VaspRun:
        """Read the lines of a vasprun.xml or an OUTCAR.

        A step has not converged if it used all NELM iterations, unless VASP says that it did.
        """
        settings = VaspSettings()
        converged: list[bool] = []
        iterations = 0
        verdict = ""  # the line that ends the ground state's loop; a response's loops may follow
        for line in lines:
            if _ELECTRONIC_STEP.search(line):
                if not verdict:
                    iterations += 1
            elif _ENERGY_HEADING in line or "</calculation>" in line:
                # Before version 6, VASP says that EDIFF is reached even when it gives up.
                reached = "EDIFF is reached" in verdict and settings.used("version") >= "vasp.6"
                converged.append(reached or iterations < settings.number("NELM", _DEFAULT_NELM))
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
