"""Gaussian and ORCA. ASE reads one step at a time here, so that each keeps its own state."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms

from ase_uq.data.codes.steps import labelled, parsed, parts_from, stated, whole_steps, whole_text
from ase_uq.errors import AseUqWarning

_GAUSSIAN_STATE = r"Charge = *(-?\d+) Multiplicity = *(\d+)(?! in fragment| for )"
_ORCA_STATE = {
    "charge": r"Total Charge +Charge +\.+ +(-?\d+)",
    "multiplicity": r"Multiplicity +Mult +\.+ +(\d+)",
}
_ORCA_DOUBT = r" *\(?Wavefunction not fully converged.*"


def gaussian_frames(path: Path) -> Iterator[Atoms]:
    text, frames, state, turned = whole_text(path), [], {}, False
    for job in re.split(r"(?<=Normal termination)", text):
        own_axes = bool(re.search("(Input|Z-Matrix) orientation:", job))
        steps = parts_from(f"{'(?:Input|Z-Matrix)' if own_axes else 'Standard'} orientation:", job)
        if found := re.search(_GAUSSIAN_STATE, job):
            state = {"charge": int(found[1]), "multiplicity": int(found[2])}
        if " termination" not in job and "Cartesian Forces:" not in steps[-1]:
            steps.pop()
        for step in steps[1:]:
            # The forces of an excited state belong to its energy, not to the SCF's.
            step = re.sub(r"Total Energy, E\((TD|CIS)\S*\) =", "Energy=", step)
            doubt = re.search(
                r"criterion not met\.\s+SCF Done(?!(?s:.)*SCF Done)|Convergence failure", step
            )
            for atoms in parsed(step, "gaussian-out"):
                if "energy" in atoms.calc.results:
                    turned |= not own_axes and "forces" in atoms.calc.results
                    frames.append(
                        labelled(atoms, ["forces"] * (not own_axes), converged=not doubt, **state)
                    )
    if turned:
        warnings.warn(
            f"{path}: its forces are left out. They are in the input orientation, which the file "
            "does not print; run with NoSymm or Geom=PrintInputOrient",
            AseUqWarning,
            stacklevel=2,
        )
    return whole_steps(path, frames, " termination" not in text[-2000:])


def orca_frames(path: Path) -> Iterator[Atoms]:
    text, frames, state, failed = whole_text(path), [], dict[str, float](), 0
    steps = parts_from(r"CARTESIAN COORDINATES \(ANGSTROEM\)", text)[1:]
    cut_short = "ORCA TERMINATED NORMALLY" not in text[-2000:]
    for step in steps:
        state |= {name: int(value) for name, value in stated(step, **_ORCA_STATE).items()}
        unfinished = cut_short and step is steps[-1] and "RMS gradient" not in step
        if unfinished or "FINAL SINGLE POINT ENERGY" not in step:
            failed += "SCF NOT CONVERGED" in step
            continue
        count = len(re.split(r"\n\s*\n", step)[0].splitlines()) - 2
        plain = re.sub(
            r"ORCA TERMINATED|ORCA GEOMETRY RELAX|Total Dipole|Number of atoms|" + _ORCA_DOUBT,
            "",
            step,
        )
        plain = re.sub(r"(CARTESIAN GRADIENT.*\n-+\n)\s*\n?(?= +1 )", r"\1\n", plain)
        atoms = parsed(
            f"Number of atoms ... {count}\n{plain}\nORCA TERMINATED NORMALLY\n", "orca-output"
        )[0]
        converged = not re.search(_ORCA_DOUBT + "|SCF NOT CONVERGED", step)
        frames.append(labelled(atoms, converged=converged, **state))
    return whole_steps(path, frames, cut_short, failed)
