"""The checks that a DFT input passes before a run folder spends any label on it."""

from __future__ import annotations

import math
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.example import without_fixed_zeros
from ase_uq.data.labels import as_example, attached_results
from ase_uq.errors import AseUqError, AseUqWarning, InputError, OtherOracleError
from ase_uq.reference.checks import difference
from ase_uq.reference.inputs.base import KPTS, DFTInput, frames_of
from ase_uq.reference.jobs import Job, stored_result
from ase_uq.reference.labelling import Labelling
from ase_uq.storage.files import read_json, write_json

CHECK_FOLDER = "input-check"
"""Where a run folder keeps the jobs that repeated a finished output, one for each input."""
SAME_DENSITY = 1e-3
"""Two densities of k-points that differ by less than this share are the same."""


def check_same_density(folder: Path, dft_input: DFTInput, has_labels: bool) -> None:
    """Refuse an input with other k-points than those of a folder's labels, and store its own.

    Repeating a label would not show this, since a job keeps the mesh that it was first given.
    """
    density = dft_input.density
    path = folder / "k-points.json"
    before = read_json(path).get("density")
    if density is None or (before and math.isclose(before, density, rel_tol=SAME_DENSITY)):
        return
    if before and has_labels:
        raise OtherOracleError(
            f"{folder} holds jobs with other k-points than those of {dft_input.path}. Use a new "
            "folder, or the input that the run began with"
        )
    write_json(path, {"density": density})


def reproduce_finished_output(folder: Path, labelling: Labelling) -> None:
    """Repeat the first step of the output beside the input, and refuse a result that differs.

    That shows that the jobs are the user's calculation, and are read rightly. Only the first step
    serves, since a relaxation of the cell keeps the basis that it began with.
    """
    dft_input = labelling.dft_input
    assert dft_input is not None
    output = dft_input.finished_output()
    finished = _first_step(output, labelling.max_atoms) if output else None
    if finished is None:
        return
    atoms = Atoms(finished.numbers, finished.positions, cell=finished.cell, pbc=finished.pbc)
    if dft_input.atoms is not None and np.array_equal(dft_input.atoms.numbers, atoms.numbers):
        atoms.set_initial_magnetic_moments(dft_input.atoms.get_initial_magnetic_moments())
    job = Job(atoms, settings={KPTS: list(dft_input.mesh)} if dft_input.mesh else {})
    place = folder / CHECK_FOLDER / dft_input.digest[:12]
    earlier = stored_result(place)
    if earlier and not earlier.labels:
        shutil.rmtree(place)
    ((_, result),) = labelling.run([(job, place)])
    if result.labels is None:
        raise AseUqError(
            f"the job that repeats {output} failed, so no other was run: {result.cause}"
        )
    gap = difference(_printed_labels(finished, result.labels), result.labels, len(atoms))
    if gap:
        # The user may mend the program or the output, and then the job must run again.
        shutil.rmtree(place.with_suffix(".failed"), ignore_errors=True)
        place = place.rename(place.with_suffix(".failed"))
        raise AseUqError(
            f"{dft_input.path.name} does not reproduce {output}: the job in {place} differs by "
            f"{gap}, so no other was run. Compare the two. If that output is of other settings, "
            "move it away"
        )


def _first_step(output: Path, max_atoms: int | None) -> Atoms | None:
    """Return an output's first labelled frame, or say why it is not repeated."""
    try:
        frames = frames_of(output)
    except InputError as error:
        frames = []
        cause = str(error)
    else:
        cause = f"it has over {max_atoms} atoms" if frames else "it has no finished step"
    if frames and len(frames[0]) <= (max_atoms or math.inf):
        return frames[0]
    warnings.warn(f"{output} is not repeated as a check: {cause}", AseUqWarning, stacklevel=2)
    return None


def _printed_labels(finished: Atoms, repeated: dict[str, Any]) -> dict[str, Any]:
    """Return a frame's labels, with the ``repeated`` forces where its code hid them."""
    labels = attached_results(finished)
    forces = without_fixed_zeros(as_example(finished)).forces
    if forces is not None:
        labels["forces"] = np.where(np.isnan(forces), repeated["forces"], forces)
    return labels
