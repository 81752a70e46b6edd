"""`JobMeshes`: giving each job of a run folder its k-mesh, as one of the job's ``settings``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ase_uq.reference.inputs.base import CENTRED, KPTS, DFTInput
from ase_uq.reference.inputs.meshes import (
    MESHES,
    MeshedCell,
    breaks_symmetry,
    shared_within_run,
    shared_within_search,
)
from ase_uq.reference.jobs import Job


class JobMeshes:
    """Chooses meshes for an input, so that a job gets the same one however often it is asked for.

    The first cell of each shape and formula gets the mesh of the input's density. It is the
    "anchor" of its strained copies, which share that mesh.
    """

    def __init__(self, dft_input: DFTInput) -> None:
        self._input = dft_input
        self._anchors: dict[str, list[MeshedCell]] = defaultdict(list)
        """By formula, the anchors among the stored jobs that have been looked at."""
        self._cells: dict[int, MeshedCell] = {}
        """The cell of each of those jobs, by its number."""

    def assign(
        self, jobs: Sequence[Job], stored: Mapping[int, Job], search: Sequence[Job] = ()
    ) -> list[Job]:
        """Return the jobs with meshes. ``search`` holds the earlier jobs of their search."""
        if self._input.density is None:
            return list(jobs)
        for number in sorted(stored.keys() - self._cells.keys()):
            if KPTS in stored[number].settings:
                self._cells[number] = self._cell_of(stored[number])
                _add_if_new(self._anchors[_formula(stored[number])], self._cells[number])
        in_search = [self._cell_of(job) for job in search if KPTS in job.settings]
        anchors = {formula: list(self._anchors[formula]) for formula in map(_formula, jobs)}
        meshed = []
        for job in jobs:
            if not job.number and KPTS not in job.settings:
                cell = self._input.meshed(job.atoms)
                mesh = shared_within_search(cell, in_search)
                mesh = mesh or shared_within_run(cell, anchors[_formula(job)]) or cell.mesh
                _add_if_new(anchors[_formula(job)], cell._replace(mesh=mesh))
                job = replace(job, settings={**job.settings, KPTS: list(mesh)})
                if self._needs_centring(job, search):
                    job = replace(job, settings={**job.settings, CENTRED: True})
            meshed.append(job)
        return meshed

    def _needs_centring(self, job: Job, search: Sequence[Job]) -> bool:
        """Tell whether a job is of a search that strains its cell, where a shift would jump."""
        cell = self._cell_of(job)
        shift = self._input.shift(cell.mesh)
        if not shift.any():
            return False
        for earlier in search:
            if KPTS not in earlier.settings:
                continue
            if self._cell_of(earlier).is_strained_copy(cell, MESHES.strain_within_search):
                return bool(earlier.settings.get(CENTRED))
        return "stress" in job.needs and breaks_symmetry(cell, shift)

    def _cell_of(self, job: Job) -> MeshedCell:
        return self._cells.get(job.number) or MeshedCell.of(job.atoms, job.settings[KPTS])


def _add_if_new(anchors: list[MeshedCell], cell: MeshedCell) -> None:
    if shared_within_run(cell, anchors) is None:
        anchors.append(cell)


def _formula(job: Job) -> str:
    return job.atoms.get_chemical_formula()
