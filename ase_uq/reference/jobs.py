"""`Job`, which is one single-point calculation of the reference, and its `JobResult`.

Each job runs in a folder of its own, and leaves its result there as a JSON file. A successful
result is called a label.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.io import jsonio

from ase_uq.data.example import is_left_out
from ase_uq.data.labels import attached_results, checked_labels
from ase_uq.errors import InputError
from ase_uq.potentials.pretrained.hooks import parts
from ase_uq.storage.files import replacing

RESULT = "ase-uq-result.json"
"""The name of the file in which a finished job leaves its result."""


@dataclass(frozen=True)
class Job:
    """A request for one single point.

    Two jobs are the same if they have the same structure, ``settings`` and ``repeat``.
    """

    atoms: Atoms
    """The structure. Where it carries results, those are its label."""
    core_atoms: int | None = None
    """For a small cell that was cut from a large structure: how many of its first atoms have
    their true surroundings. It is None for a whole structure."""
    needs: Sequence[str] = ()
    """The results besides the energy that the task cannot do without, such as "forces"."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The calculator's parameters for this job alone, such as ``{"kpts": [4, 4, 4]}``."""
    repeat: int = 0
    """Above zero, it asks on purpose for one more calculation of the same thing."""
    number: int = 0
    """Its number in the folder, which the store gives it."""
    round: int = 0
    """The round of the run that first asked for it."""
    role: str = ""
    """What that round wanted it for: ``"training"`` or ``"calibration"``."""

    @property
    def is_small_cell(self) -> bool:
        """Whether it was cut from a larger structure."""
        return self.core_atoms is not None

    @property
    def results(self) -> dict[str, Any]:
        """The label that the structure carries, under ASE's names. It may be empty."""
        return self.atoms.calc.results if self.atoms.calc else {}


@dataclass(frozen=True)
class JobResult:
    """What came of a job: its labels, or the cause of its failure."""

    labels: dict[str, Any] | None = None
    """The results under ASE's names, in the job's orientation and order of atoms."""
    cause: str | None = None
    """Why the job failed, if it did."""
    notes: Sequence[str] = ()
    """What the user should know about the oracle."""
    teacher: str | None = None
    """The name of the machine-learned model that stood in for the reference, if one did."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """What the result says of itself, such as its level of theory."""
    seconds: float | None = None
    """How long the calculation took, if it was run from here."""


def result_of(atoms: Atoms) -> JobResult:
    """Return what the atoms' calculator gives, if it is finite and has converged."""
    try:
        labels = checked_labels(attached_results(atoms), len(atoms))
    except InputError as error:
        return JobResult(cause=str(error))
    if "energy" not in labels:
        return JobResult(cause="the energy label is missing")
    # `is_left_out` finds a frame whose ``info`` says that it did not converge.
    if is_left_out(atoms) or not _has_converged(atoms.calc):
        return JobResult(cause="it did not converge")
    return JobResult(labels)


def stored_result(folder: Path) -> JobResult | None:
    """Return the result that a job left in its folder, if it has finished."""
    if not (folder / RESULT).exists():
        return None
    return JobResult(**jsonio.read_json(folder / RESULT))


def store_result(folder: Path, result: JobResult) -> None:
    """Leave a result in its job's folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / RESULT) as scratch:
        jsonio.write_json(scratch, asdict(result))


def _has_converged(calculator: Any) -> bool:
    """Tell whether neither the calculator nor any that it wraps reports a failure to converge."""
    flag = getattr(calculator, "converged", None)
    if callable(flag):
        flag = flag()
    flag = getattr(calculator, "results", {}).get("converged", flag)
    if flag is not None and not flag:
        return False
    return all(_has_converged(part) for part in parts(calculator))
