"""`input_oracle`: running the user's DFT program on a copy of their input, for each job."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes

from ase_uq.data.labels import attached_results
from ase_uq.data.theory import LEVEL_KEYS
from ase_uq.errors import AseUqError, InputError
from ase_uq.reference.inputs.base import DFTInput, frames_of, last_lines
from ase_uq.reference.inputs.codes import read_input
from ase_uq.reference.inputs.commands import check_program_exists, command_words
from ase_uq.reference.motion import Shape, find_motion
from ase_uq.storage.files import PathLike

ERRORS = "stderr.txt"
"""The file in a job's folder that gets the program's standard error."""
DEFAULT_FOLDER = "ase-uq-job"
"""Where a calculator runs if it is used by itself, outside a run folder."""


class JobFailed(AseUqError):
    """The program gave no result. The message quotes its reason, and names the job's folder."""


@dataclass(frozen=True)
class InputOracle:
    """An oracle that runs a ``command`` on copies of a DFT input. `input_oracle` makes one."""

    input: DFTInput
    command: tuple[str, ...]

    def __call__(self) -> InputCalculator:
        return InputCalculator(self)

    def check_can_start(self) -> None:
        """Refuse to go on if this machine lacks the program, or a file that the input names."""
        check_program_exists(self.input, self.command)


def input_oracle(path: PathLike, *, command: str | Sequence[str] | None = None) -> InputOracle:
    """Make an oracle from the input of a DFT code.

    Each job keeps the input's settings, and gets its own structure, charge, spin and k-mesh.
    Calling the oracle gives an ASE calculator.

    Parameters
    ----------
    path
        An input of Quantum ESPRESSO's pw.x, CP2K, ORCA or Gaussian, or a folder with VASP's INCAR.
    command
        How the program starts, such as ``"mpirun -np 8 pw.x"``. It runs without a shell. The
        default is the one in ASE's configuration, and then the program's usual name.
    """
    dft_input = read_input(path)
    return InputOracle(dft_input, tuple(command_words(dft_input, command)))


class InputCalculator(Calculator):
    """The ASE calculator of an `InputOracle`. Its parameter ``kpts`` fixes the k-mesh.

    Without that, the mesh follows the cell.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012
    discard_results_on_any_change = True
    sets_charge_and_spin = True

    def __init__(self, oracle: InputOracle) -> None:
        super().__init__(directory=DEFAULT_FOLDER)
        self.oracle = oracle
        self.label_info: dict[str, Any] = {}
        """The last result's level of theory, and any charge or spin that the input gave it."""

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """Return what has changed. ASE itself would overlook a new charge or spin in ``info``."""
        changes = super().check_state(atoms, tol)
        state = self.oracle.input.state
        if not changes and self.atoms is not None and state(self.atoms) != state(atoms):
            return ["info"]
        return changes

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Write the job's input, run the program, and read its output."""
        if self.results and not system_changes:
            return  # a second run would give no more than the first, such as a stress
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        dft_input = self.oracle.input
        folder = Path(self.directory).absolute()
        dft_input.write(folder, self.atoms, self.parameters)
        status = self._run(folder)
        computed = self._read(folder, status)
        motion = find_motion(Shape(_bare(self.atoms)), Shape(_bare(computed)))
        if motion is None:
            raise JobFailed(f"the output in {folder} is not of the structure that was asked for")
        self.results = motion.labels_for(self.atoms, computed, attached_results(computed))
        self.results.setdefault("free_energy", self.results["energy"])
        self.label_info = {key: computed.info[key] for key in LEVEL_KEYS if key in computed.info}
        self.label_info |= dft_input.state_it_adds(self.atoms)

    def _run(self, folder: Path) -> int:
        """Run the program in the folder, and return its exit status."""
        dft_input = self.oracle.input
        self.oracle.check_can_start()
        # An earlier try must not be read as the result of this one.
        if dft_input.output(folder).is_file():
            dft_input.output(folder).unlink()
        stdin_path = folder / dft_input.stdin if dft_input.stdin else Path(os.devnull)
        with (
            stdin_path.open("rb") as stdin,
            (folder / dft_input.stdout).open("wb") as stdout,
            (folder / ERRORS).open("wb") as stderr,
        ):
            words = dft_input.full_command(list(self.oracle.command))
            finished = subprocess.run(words, cwd=folder, stdin=stdin, stdout=stdout, stderr=stderr)
        return finished.returncode

    def _read(self, folder: Path, status: int) -> Atoms:
        """Return the job's labelled frame, or raise `JobFailed` with the best reason at hand."""
        dft_input = self.oracle.input
        if status == 0:
            try:
                frames = frames_of(dft_input.output(folder))
            except InputError as error:
                reason = str(error)
            else:
                if frames and "forces" in attached_results(frames[-1]):
                    return frames[-1]
                reason = "it printed no converged energy with forces"
        else:
            ending = last_lines(folder / ERRORS) or last_lines(folder / dft_input.stdout)
            reason = f"it ended with status {status}, after: {ending or 'no output'}"
        raise JobFailed(
            f"{dft_input.code} failed in {folder}: {dft_input.failure(folder) or reason}"
        )


def _bare(atoms: Atoms) -> Atoms:
    """Return the geometry alone, since an output may state other moments than its input."""
    return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
