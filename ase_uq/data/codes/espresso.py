"""The reader of the output of Quantum ESPRESSO's pw.x.

ASE parses a cleaned copy of the text, in which each step has only its last energy. ASE would take
the first, which for a hybrid functional is not the converged one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms, units

from ase_uq.data.codes.inputs import element_of_species, follow_pseudopotentials
from ase_uq.data.codes.steps import (
    NONZERO,
    first_shown,
    labelled,
    last_found,
    level_keys,
    not_self_consistent,
    parsed,
    parts_from,
    refuse_biases,
    refuse_signs,
    stated,
    whole_steps,
    whole_text,
)
from ase_uq.data.level_names import Level, hybrid_name

_ENERGY = re.compile(r"(?m)^!+ +total energy.*\n")
_MISLEADING = re.compile(
    r"(?m)^((?! *ATOMIC_POSITIONS *(\(.*)?$).*ATOMIC_POSITIONS"
    r"|.*End of (self-consistent|band structure) calc|.*number of k points=|.*Debye|.*Makov-Payne"
    r"|.*Dipole moments).*\n"
)
"""Lines that are removed: remarks that name ATOMIC_POSITIONS, and the headings of bands and
dipoles, which ASE often cannot read.
"""
_REFUSED = {
    "a fixed potential (FCP or GC-SCF)": r"^ +(?:FCP: |.*total charge of GC-SCF"
    r"|Grand-Canonical SCF)",
    "": r"^!+ +(?!total energy|Total\+Makov-Payne)[A-Za-z][^=\n]*energy[^=\n]*(?==)",
}
"""The kinds of calculation that are not read. The unnamed one is any unknown final energy."""
_BIASES = {
    "external forces (ATOMIC_FORCES)": r"^ +External forces energy +=",
    # A dipole correction alone prints the same heading as a field, but no amplitude.
    "an applied electric field (tefield with eamp)": rf"^ +E field amplitude .*: *{NONZERO}",
    "an applied electric field (lelfield)": r"^ +Using Berry phase electric field\s+"
    rf"(?:In a\.u\..*\n[-0.\s]*[1-9]|Direction.*\s+Intensity.*: *{NONZERO})",
    "an applied electric field (esm_efield)": rf"^ +field strength += *{NONZERO}",
    "a charged plate (gate)": r"^ +Adding charged plate|^ +gate field correction +=",
    "a constrained magnetisation (constrained_magnetization)": r"^ +(?:constraint energy \(Ry\) ="
    rf"|E_constraint:) *{NONZERO}|^ +lambda += *{NONZERO}\S* Ry",
    "an applied magnetic field (B_field)": r"^ +External magnetic field:[-0. ]*[1-9]",
    "excited carriers (twochem)": r"^ *-+2CHEM-+",
    "a biasing potential (PLUMED)": r"^ *CREATING PLUMED FROM THE PROGRAM|^ *PLUMED: ",
}
"""The applied fields and restraints, each with the pattern that shows it."""
_SOLVENTS = {
    "RISM": r"^ +(?:(?:3D|Laue)-RISM Calculation|solvation energy \(RISM\))",
    "Environ": r"^ +Environ Module",
}
"""The pattern that shows each model of a solvent, which is a part of the level of theory."""
_SPECIES = re.compile(r"(?m)^ +([A-Za-z]\S*) +(\d+\.\d\d) +\d+\.\d{5} +([A-Za-z]+)")
"""A row of the table of species. The groups are the label, the valence electrons and the element
of the pseudopotential.
"""
_FAILED = "convergence NOT achieved"
_FUNCTIONAL_BY_INDICES = {
    "1 1": "LDA",
    "1 4": "LDA",
    "1 4 3 4": "PBE",
    "1 4 10 8": "PBEsol",
    "1 4 2 2": "PW91",
    "6 4 8 4": "PBE0",
    "1 4 12 4": "HSE06",
}
"""The numbers that pw.x prints for a functional, without the zeros at their end."""
_HYBRID_SCREENING = {"PBE0": 0.0, "HSE06": 0.2}
"""The screening in 1/Å of the hybrids whose share of exact exchange a run may change."""
_DISPERSION = {
    "D3": r"^ +DFT-D3 Dispersion",
    "XDM": r"^ +Dispersion XDM Correction",
    "MBD": r"^ +(?:Many-Body Dispersion|MBD Correction)",
    "TS": r"^ +(?:TS-vdW|Dispersion T-S Correction)",
    "D2": r"^ +(?:Parameters for Dispersion|Dispersion Correction +=)",
}
"""The pattern that shows each dispersion correction. The first that matches counts."""
_HUBBARD = re.compile(r"^ +(?:Hubbard (?:energy|param|proj)|\w+ (?:LDA|DFT)\+U calculation)", re.M)


def espresso_frames(path: Path) -> Iterator[Atoms]:
    """Yield a labelled frame for each complete step of each run in a pw.x output."""
    text = whole_text(path)
    refuse_signs(path, text, _REFUSED)
    refuse_biases(path, text, _BIASES)
    runs = parts_from("Program PWSCF", _MISLEADING.sub("", text))[1:]
    cut_short = any("JOB DONE" not in run or "Maximum CPU time" in run for run in runs)
    failed = 0
    if "Band Structure Calculation" in text and not _ENERGY.search(text):
        raise not_self_consistent(path, "calculation = 'nscf' or 'bands'")
    frames = []
    for run in runs:
        level = level_keys(path, _level(run))
        # A relaxation tightens the threshold as it goes, so the loosest is the user's.
        thresholds = re.findall(r"(?m)^ +(?:scf )?convergence threshold += +([-+.\dE]+)", run)
        threshold = max(map(float, thresholds), default=None)
        steps = parts_from("ATOMIC_POSITIONS", run)
        failed += sum(_FAILED in step for step in steps)
        if "JOB DONE" not in run and not _is_whole(steps[-1]):
            steps.pop()
        steps = list(map(_with_last_energy, steps))
        finished = list(filter(_ENERGY.search, steps))
        if not finished:
            continue
        images = parsed("".join(steps), "espresso-out")
        images = [atoms for atoms in images if "energy" in atoms.calc.results]
        potentials = {label: element for label, _, element in _SPECIES.findall(steps[0])}
        for atoms, step in zip(images, finished, strict=True):
            follow_pseudopotentials(atoms, potentials)
            converged = _has_converged(step, threshold)
            frames.append(labelled(atoms, converged=converged, **level, **_charge(steps[0], atoms)))
    return whole_steps(path, frames, cut_short, failed)


def _has_converged(step: str, threshold: float | None) -> bool:
    """Tell whether a step's last SCF error is within the ``threshold`` in Ry.

    With scf_must_converge off, pw.x reports convergence whatever accuracy it has reached.
    """
    error = last_found(r"(?:estimated scf accuracy +<|exchange err \(dexx\) +=) +([-+.\dE]+)", step)
    if not error or threshold is None:
        return True
    # This allows for rounding: the threshold is printed with two digits, the error to 1e-8.
    return float(error) <= 1.05 * threshold + 5e-9


def _level(run: str) -> Level:
    """Return the level of theory that a run prints."""
    method = last_found(r"^ +Exchange-correlation *= *([^(\n]+)", run)
    indices = last_found(r"^ +Exchange-correlation *=[^(\n]+\s*\(([ \d]+)\)", run)
    if not method.startswith("XC-"):  # those are libxc's numbers
        method = _FUNCTIONAL_BY_INDICES.get(re.sub("( 0)+$", "", " ".join(indices.split())), method)
    return Level(
        _with_exact_exchange(method, run),
        dispersion=first_shown(run, _DISPERSION),
        hubbard=_hubbard(run),
        solvent=first_shown(run, _SOLVENTS),
    )


def _with_exact_exchange(method: str, run: str) -> str:
    """Return the name of a functional, given the share and the screening that the run prints."""
    exact_exchange = last_found(r"^ +EXX-fraction += +([\d.]+)", run)
    if not exact_exchange:
        return method
    changed = last_found(r"^ +EXX Screening parameter changed: +([\d.]+)", run)  # in 1/bohr
    screening = float(changed) / units.Bohr if changed else _HYBRID_SCREENING.get(method, 0.0)
    if method in _HYBRID_SCREENING:
        return hybrid_name("PBE", float(exact_exchange), screening)
    return hybrid_name(method, float(exact_exchange), screening) if screening else method


def _hubbard(run: str) -> list[tuple[str, float]] | None:
    """Return the elements with their U in eV, or None if there is a U of unknown size."""
    if not _HUBBARD.search(run):
        return []
    rows = re.findall(r"(?m)^ +U\(([A-Z][a-z]?)\w*-\d[spdf]\) *= *(-?[\d.]+)", run)
    # Before version 7.1, it is a table.
    table = last_found(r"atomic species +L +U +alpha.*\n((?: +[A-Z].*\n)+)", run)
    rows += re.findall(r"(?m)^ *([A-Z][a-z]?)\S* +\d +(-?[\d.]+)", table)
    return [(element, float(u)) for element, u in rows] or None


def _is_whole(step: str) -> bool:
    """Tell whether a step has printed its forces, and all of its stress if it began that."""
    stress_lines = step.partition("Computing stress")[2].splitlines()
    is_stress_cut = 1 <= len(stress_lines) < 7  # the tensor ends on the seventh line
    return "Total force" in step and not is_stress_cut


def _with_last_energy(step: str) -> str:
    """Return the step's text with only its final energy, or with none if its SCF did not end."""
    energies = _ENERGY.findall(step)
    # A hybrid marks its converged energy with "!!", or goes on to the forces.
    is_unfinished_hybrid = "EXX" in step and "!!" not in step and "Forces acting" not in step
    if not energies or is_unfinished_hybrid or _FAILED in step:
        return _ENERGY.sub("", step)
    before, _, after = step.rpartition(energies[-1])
    return _ENERGY.sub("", before) + "!    " + energies[-1].lstrip("! ") + after


def _charge(heading: str, atoms: Atoms) -> dict[str, float]:
    """Return the valence electrons of the atoms less those of the cell, if both are stated."""
    valences = {
        element_of_species(label, potential): valence
        for label, valence, potential in _SPECIES.findall(heading)
    }
    found = stated(heading, electrons=r"of electrons += +([\d.]+)")
    if not found or not valences.keys() >= set(atoms.symbols):
        return {}
    neutral = sum(float(valences[symbol]) for symbol in atoms.symbols)
    return {"charge": round(neutral - found["electrons"], 2)}
