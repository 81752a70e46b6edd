"""`LabelStore`: the one place from which every task in a run folder gets its labels.

A job is one single-point calculation of the reference, and its result is a label. The store numbers
the jobs, returns the labels that it already holds, and has the others computed: by the oracle (the
reference calculator), or by the user from input files. Labels that look wrong are "held back" until
the user accepts or drops them.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ase import Atoms

from ase_uq.data.example import is_accepted
from ase_uq.data.labels import accepted, naming
from ase_uq.data.reading import Source
from ase_uq.data.theory import check_one_level
from ase_uq.errors import AseUqError, AseUqWarning, HeldBackWarning, InputError, OtherOracleError
from ase_uq.reference.by_hand import match_results
from ase_uq.reference.checks import Judge, difference
from ase_uq.reference.input_check import check_same_density, reproduce_finished_output
from ase_uq.reference.inputs.base import DFTInput
from ase_uq.reference.inputs.job_meshes import JobMeshes
from ase_uq.reference.job_list import JobIndex
from ase_uq.reference.jobs import Job, JobResult, result_of, store_result
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.ledger import Ledger
from ase_uq.reference.writing import charge_in

COMPARED_LABELS = 40
"""New labels are compared with this many of the latest ones, unless a model has learned those."""
SUSPICIOUS_BATCH_SIZE = 4
"""If this many new jobs all fail, or are all held back, the oracle itself is in doubt."""


@dataclass(frozen=True)
class Delivery:
    """The outcome of a request for labels."""

    jobs: list[Job]
    """The jobs in the order of the request. Equal structures have the same job."""
    labels: dict[int, Job]
    """By number, those that have a usable label, which their atoms carry."""
    failed: dict[int, str]
    """The cause of each failed job, by its number."""
    held_back: dict[int, str]
    """Why each label that looks wrong is not used, by its job's number."""
    waiting: list[Atoms]
    """The structures that were written out, each with ``job`` and ``file`` in its ``info``."""


class LabelStore(Ledger):
    """The labels of one reference. A label belongs to a structure, so any task can reuse it."""

    def __init__(self, path: Path, labelling: Labelling) -> None:
        super().__init__(path)
        self.labelling = labelling
        self._meshes: tuple[DFTInput, JobMeshes] | None = None
        self._has_reproduced_output = False

    def request(
        self,
        jobs: Sequence[Job],
        judge: Judge,
        *,
        essential: bool = False,
        retry: bool = False,
        by_hand: bool = True,
    ) -> Delivery:
        """Return the jobs' labels, and compute only those that the folder does not hold.

        The ``judge`` checks each label. Without an oracle, the missing structures are written out,
        if they may be labelled ``by_hand``. With ``retry``, jobs that failed earlier run again. If
        the folder has no label yet and all jobs fail, that is an error. For a request of a single
        job, it is an error only if the request is ``essential``.
        """
        jobs = self.register(jobs)
        distinct = list({job.number: job for job in jobs}.values())
        if self.labelling.oracle is not None:
            failures = self.failures if retry else {}
            self.set_aside([job for job in distinct if job.number in failures])
            self._run_jobs(self._unanswered(distinct), essential)
        waiting = [] if self.labelling.oracle else self._unanswered(distinct, retry)
        if waiting and not by_hand:
            raise InputError(f"round {waiting[0].round} needs the oracle that it was begun with")
        numbers = {job.number for job in jobs} - {job.number for job in waiting}
        self.examine(sorted(numbers), judge)
        accepted_by_user = self.accepted
        labels = _among(self.usable, numbers)
        for number in labels.keys() & accepted_by_user:
            labels[number] = replace(labels[number], atoms=accepted([labels[number].atoms])[0])
        return Delivery(
            jobs=jobs,
            labels=labels,
            failed=_among(self.failures, numbers),
            held_back=_among(self.held_back, numbers),
            waiting=[self.write_out(job) for job in waiting],
        )

    def register(self, jobs: Sequence[Job], after_failure: bool = False) -> list[Job]:
        """Give each job its number: that of the same calculation, or else a new one.

        A structure whose label was dropped gets a new job. With ``after_failure``, so does one
        whose job failed. A structure that carries results brings them as its label.
        """
        first_free = len(self.jobs) + 1
        jobs = self.with_meshes(jobs)
        found = self.find(jobs, after_failure)
        new: list[Job] = []
        among_new = JobIndex()
        numbers = []
        for job, known in zip(jobs, found, strict=True):
            same = known or next(iter(among_new.like(job)), None)
            if same is None:
                same = replace(job, number=first_free + len(new))
                new.append(same)
                among_new.add(same)
            numbers.append(same.number)
        if new:
            self.check_input()
        for job in new:
            self.labelling.check_covers(job.atoms)
        self.job_list.add(new)
        stored = self.jobs
        self._commit_attached_labels(jobs, numbers)
        return [
            replace(stored[number], needs=job.needs or stored[number].needs)
            for job, number in zip(jobs, numbers, strict=True)
        ]

    def find(self, jobs: Sequence[Job], after_failure: bool = False) -> list[Job | None]:
        """Return the stored job for each of these, or None. One that has a label is preferred."""
        stored = self.jobs
        labels = self.labels
        ignored = self.dropped | (self.failures.keys() if after_failure else set())
        found: list[Job | None] = []
        for job in self.with_meshes(jobs):
            if job.number:
                found.append(stored[job.number])
                continue
            same = [other for other in self.job_list.like(job) if other.number not in ignored]
            labelled = [other for other in same if other.number in labels]
            found.append(next(iter(labelled or same), None))
        return found

    def with_meshes(self, jobs: Sequence[Job], search: Sequence[Job] = ()) -> list[Job]:
        """Return the jobs with their k-meshes, if a DFT input has any. See `JobMeshes.assign`."""
        dft_input = self.labelling.dft_input
        if dft_input is None:
            return list(jobs)
        if self._meshes is None or self._meshes[0] is not dft_input:
            self._meshes = dft_input, JobMeshes(dft_input)
        return self._meshes[1].assign(jobs, self.jobs, search)

    def check_input(self) -> None:
        """Refuse a DFT input whose k-points are not those of the labels."""
        if self.labelling.dft_input is not None:
            check_same_density(self.path, self.labelling.dft_input, bool(self.labels))

    def hand_in(
        self,
        source: Source,
        reading: Mapping[str, Any],
        check: Callable[[list[Job]], None] | None = None,
    ) -> list[Job]:
        """Take results that the user computed, and return the jobs that have got a label.

        ``reading`` goes to `read_dataset`. ``check`` sees those jobs with their labels' ``info``
        before anything is stored, and may refuse them.
        """
        dft_input = self.labelling.dft_input
        charge = dft_input.charge if dft_input else charge_in(self.labelling.write_options or {})
        results = match_results(self, source, reading, charge)
        results = [(job, self._with_state(job, result)) for job, result in results]
        labelled = []
        for job, result in results:
            if result.labels:
                atoms = job.atoms.copy()
                atoms.info.update(result.info)
                labelled.append(replace(job, atoms=atoms))
        if check:
            check(labelled)
        check_one_level([job.atoms for job in (*self.usable.values(), *labelled)])
        for job, result in results:
            store_result(self.job_path(job), result)
        self.commit(results)
        return labelled

    def examine(self, numbers: Sequence[int], judge: Judge) -> None:
        """Hold back those of these jobs' labels that cannot be right, and say so."""
        usable = self.usable
        accepted_by_user = self.accepted
        accepted_by_user |= {number for number, job in usable.items() if is_accepted(job.atoms)}
        new = [number for number in numbers if number in usable and number not in accepted_by_user]
        if all(judge.has_seen(usable[number]) for number in new):
            return
        # If the judge's model was trained on the earlier labels, it stands in for them as peers.
        peers = []
        if not judge.same_reference:
            peers = [number for number in usable if number not in accepted_by_user]
            peers = peers[-COMPARED_LABELS:]
        causes = judge.doubts({number: usable[number] for number in sorted({*new, *peers})})
        if not causes:
            return
        self.hold_back(causes)
        message = held_back_note(causes, self.path)
        if len(new) >= SUSPICIOUS_BATCH_SIZE and causes.keys() >= set(new):
            raise AseUqError(f"{message}. Check the oracle before it labels more")
        warnings.warn(message, HeldBackWarning, stacklevel=2)

    def write_out(self, job: Job) -> Atoms:
        """Write a job's input. Return its structure, with ``job`` and ``file`` in its ``info``."""
        folder = self.path / "rounds" / f"{job.round:04d}" / "proposed"
        folder.mkdir(parents=True, exist_ok=True)
        atoms = job.atoms.copy()
        atoms.info["job"] = job.number
        with naming(f"job {job.number}"):
            path = self.labelling.write(folder / f"job-{job.number:06d}", replace(job, atoms=atoms))
        atoms.info["file"] = str(path)
        return atoms

    def _with_state(self, job: Job, result: JobResult) -> JobResult:
        """Return a result that states the charge and spin which the DFT input gave its job."""
        if self.labelling.dft_input is None or not result.labels:
            return result
        added = self.labelling.dft_input.state_it_adds(job.atoms)
        return replace(result, info={**result.info, **added})

    def _commit_attached_labels(self, jobs: Sequence[Job], numbers: Sequence[int]) -> None:
        """Commit the labels that structures carry. They must agree with any that are stored."""
        labels = self.all_labels
        stored = self.jobs
        results = {}
        for job, number in zip(jobs, numbers, strict=True):
            if job.number or not job.results:
                continue
            if number not in labels:
                results[number] = stored[number], result_of(job.atoms)
                continue
            gap = difference(labels[number].results, job.results, len(job.atoms))
            if gap:
                raise OtherOracleError(
                    f"{self.path} holds the labels of another reference: on job {number}, these "
                    f"differ by {gap}. Use a new folder"
                )
        self.commit(list(results.values()))

    def _unanswered(self, jobs: Sequence[Job], with_failed: bool = False) -> list[Job]:
        """Return the jobs that have not been tried, or whose label lacks what they need."""
        labels = self.labels
        settled = self.dropped
        if not with_failed:
            settled |= self.failures.keys()

        def is_answered(job: Job) -> bool:
            return job.number in labels and set(job.needs) <= labels[job.number].results.keys()

        return [job for job in jobs if job.number not in settled and not is_answered(job)]

    def _run_jobs(self, jobs: Sequence[Job], essential: bool) -> None:
        """Run the jobs, and commit each result as it arrives."""
        if not jobs:
            return
        if self.labelling.dft_input is not None and not self._has_reproduced_output:
            reproduce_finished_output(self.path, self.labelling)
            self._has_reproduced_output = True
        earlier = self.labels
        self.set_aside([job for job in jobs if job.number in earlier])
        give_notes = not earlier
        for job, result in self.labelling.run([(job, self.job_path(job)) for job in jobs]):
            self.commit([(job, result)])
            if give_notes and result.notes:
                give_notes = False
                for note in result.notes:
                    warnings.warn(f"job {job.number}: {note}", AseUqWarning, stacklevel=2)
        failures = _among(self.failures, {job.number for job in jobs})
        if not failures:
            return
        first = min(failures)
        if len(failures) == len(jobs) and self._looks_broken(jobs, essential):
            self.set_aside(jobs)  # so that a repaired set-up is tried on the same structures
            job = self.jobs[first]
            cause = failures[first].replace(str(self.job_path(job)), str(self.earlier_try(job)))
            raise AseUqError(
                f"all {len(jobs)} jobs of round {jobs[0].round} failed, the first with: "
                f"{cause}. Fix that, and run this again to retry them"
            )
        warnings.warn(
            f"{len(failures)} of {len(jobs)} jobs failed and give no label (job {first}: "
            f"{failures[first]}); see {self.path / 'failures.json'}",
            AseUqWarning,
            stacklevel=2,
        )

    def _looks_broken(self, failed: Sequence[Job], essential: bool) -> bool:
        """Tell whether the failure of a whole batch points to a faulty set-up of the oracle.

        If the same batch fails a second time, the structures may be the cause instead.
        """
        if not self.labels:
            return essential or len(failed) > 1
        return len(failed) >= SUSPICIOUS_BATCH_SIZE and not self.earlier_try(failed[0]).exists()


def held_back_note(causes: Mapping[int, str], folder: Path) -> str:
    """Say which labels are held back and why, and what the user can do about it."""
    numbers = sorted(causes)
    words = " ".join(map(str, numbers))
    return (
        f"in job {numbers[0]}, {causes[numbers[0]]}. The labels of jobs {numbers} are held back. "
        f"If they are right, use them with accept_labels({numbers}), or ase-uq learn {folder} "
        f"--accept {words}. If not, withdraw them with drop_labels or --drop"
    )


def waiting_note(waiting: Sequence[Atoms]) -> str:
    """Say where the structures are that wait for a single point."""
    if len(waiting) == 1:
        return f"{waiting[0].info['file']} waits for a single point"
    places = dict.fromkeys(str(Path(atoms.info["file"]).parent) for atoms in waiting)
    return f"{len(waiting)} structures in {' and '.join(places)} wait for a single point"


def _among(by_number: Mapping[int, Any], numbers: set[int]) -> dict[int, Any]:
    return {number: value for number, value in by_number.items() if number in numbers}
