"""`ActiveLearner`, the public interface to active learning.

Each method checks its arguments, and hands over to the code for its task: ``pool/``, ``md/`` or
``searching/``. A task works in rounds of choosing structures, labelling them with the oracle (the
reference calculator) and retraining. All of it is kept in a run folder.

A "label" is the oracle's energy, forces and stress for one structure, and a "job" is one such
calculation. A "walker" is one of several MD runs that collect structures for the same model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import as_frames, with_results
from ase_uq.data.reading import Source, read_dataset, read_structures
from ase_uq.errors import InputError
from ase_uq.guard.guard import Guard
from ase_uq.learning.md.model_policy import learn_a_model
from ase_uq.learning.pool import manual
from ase_uq.learning.pool.pool import Pool
from ase_uq.learning.pool.selection import STRATEGIES
from ase_uq.learning.run import digest
from ase_uq.learning.searching.band import Band, Pathway
from ase_uq.learning.searching.property import Property
from ase_uq.learning.searching.relaxation import Relaxation, Relaxed
from ase_uq.learning.storage import history
from ase_uq.learning.storage.folder import TRAINING, RunFolder
from ase_uq.learning.storage.records import Record
from ase_uq.learning.summary import Summary
from ase_uq.learning.work import Callback, Start, Work
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.runtime.sizes import BUDGET, MOST, check_sizes
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.estimate import Estimate

PARALLEL_NEB_BATCH = 3
"""The default number of NEB images that are labelled at once when there is an executor."""


class ActiveLearner:
    """An active-learning run, which improves a model with as few reference calculations as it can.

    The folder is the whole state. Make the same calls again to resume. The model, data and
    settings may then be left out, and are refused if they differ. The oracle must be given
    again, and is refused if it does not give the folder's labels.

    Parameters
    ----------
    calc
        The model to start from, which is not changed. By default a new `GMPPotential`. A wrapped
        SevenNet, CHGNet or MACE needs no data, and becomes the base of a `CorrectedPotential`.
    training, calibration
        The labelled structures behind ``calc``. A search needs none, and takes any model.
    oracle
        The path of a DFT input (see `input_oracle`), or a function that makes an ASE calculator for
        each job. It may also be ``"emt"``, ``"xtb"``, ``"pyscf:FUNCTIONAL/BASIS"`` or
        ``"module:function"``. None uses the pool's own labels.
    directory
        The run folder.
    executor
        Runs jobs, and scores large pools in chunks. By default this process does.
    fit_options
        Go to the potential's ``fit``, such as ``{"max_steps": 1000}``.
    calibration_share
        The share of labels (0.25) that are random draws for calibration, never trained on.
    time_limit
        Seconds after which a job is killed and recorded as failed.
    max_atoms
        The most atoms that the oracle gets. Of a larger structure, it gets a small cell around the
        atom in question. The folder remembers this, until you give another.
    seed
        For the random draws and thermostats (0).
    callback
        Called with each round's row of `history`.
    format, write_options
        For ASE's writer (extxyz). Without an oracle, a search writes out the structures that it
        needs. Hand their results to `add_labels`, and call it again. The folder remembers both.
        If the format is the path of a DFT input, each job gets a folder with a copy of that.
    """

    def __init__(
        self,
        calc: UncertainCalculator | None = None,
        *,
        training: Iterable[Atoms] | None = None,
        calibration: Iterable[Atoms] | None = None,
        oracle: Oracle | str | None = None,
        directory: PathLike = "ase-uq-run",
        executor: Executor | None = None,
        fit_options: Mapping[str, Any] | None = None,
        calibration_share: float | None = None,
        time_limit: float | None = None,
        max_atoms: int | None = None,
        seed: int | None = None,
        callback: Callback | None = None,
        format: str | None = None,
        write_options: Mapping[str, Any] | None = None,
    ) -> None:
        first = Start(calc, training, calibration, fit_options, calibration_share, seed)
        labelling = Labelling(oracle, executor, time_limit, max_atoms, format, write_options)
        self._folder = RunFolder(directory, labelling)
        self._store = self._folder.store
        self._work = Work(self._folder, first, callback)
        self._run = self._work.run
        self._given_calculator = calc
        self._latest_calculator: tuple[Path, UncertainCalculator] | None = None

    @property
    def directory(self) -> Path:
        """The run folder."""
        return self._folder.path

    @property
    def model_path(self) -> Path:
        """The file of the latest model."""
        return self._work.model_path

    @property
    def calculator(self) -> UncertainCalculator:
        """The latest model."""
        if self._given_calculator and not self._work.has_model:
            return UncertainCalculator.of(self._given_calculator.model)
        self._work.need_model()
        if self._latest_calculator is None or self._latest_calculator[0] != self.model_path:
            self._latest_calculator = self.model_path, self._run.load()
        return self._latest_calculator[1]

    @property
    def labelled(self) -> list[Atoms]:
        """The labelled structures, in order, with ``job``, ``round`` and ``role`` in ``info``."""
        frames = []
        for job in self._store.labels.values():
            atoms = with_results(job.atoms, job.results)
            atoms.info.update(job=job.number, round=job.round, role=job.role)
            frames.append(atoms)
        return frames

    @property
    def failures(self) -> dict[int, str]:
        """The cause of each failed job, by its number."""
        return self._store.failures

    @property
    def history(self) -> list[dict[str, Any]]:
        """One row for each round, as in ``history.csv``."""
        return [history.row_of(record) for record in self._folder.records]

    def learn_from_pool(
        self,
        pool: Source,
        rounds: int = 5,
        batch_size: int = 100,
        *,
        selection: str = "diverse",
        tolerance: float | None = None,
        force_tolerance: float | None = None,
    ) -> Summary:
        """Label batches from a pool until the folder has ``rounds`` of them, or none are left.

        ``batch_size`` counts every label of a round. ``selection`` is ``"diverse"`` (the widest
        bars first, without near-duplicates), ``"distance"`` (the farthest from the training set) or
        ``"random"``.

        With a ``tolerance`` on the energy MAE (eV) or a ``force_tolerance`` on the force MAE
        (eV/Å), it also ends when two batches in a row were predicted that well before they were
        trained on.
        """
        check_sizes(rounds=rounds, batch_size=batch_size)
        self._work.prepare_to_learn()
        with self._work.on("pool"):
            candidates = self._pool(pool, selection, labelled=self._store.labelling.oracle is None)
            settings = {
                "pool": digest(candidates.frames),
                "batch_size": batch_size,
                "selection": selection,
            }
            self._folder.agree("pool", settings)
            limits = {"rounds": rounds, "tolerance": tolerance, "force_tolerance": force_tolerance}
            self._folder.remember("pool", limits)
            while True:
                done = [record for record in self._folder.records if record.plan.task == "pool"]
                plan = self._folder.open_plan()
                if plan is None and len(done) >= rounds:
                    return self._work.summary("the budget is spent")
                within = [
                    _is_within_tolerance(record, tolerance, force_tolerance) for record in done[-2:]
                ]
                if plan is None and within == [True, True]:
                    return self._work.summary("two batches in a row were within the tolerance")
                plan = plan or candidates.begin_round("pool", batch_size, selection)
                if plan is None:
                    return self._work.summary("the pool is used up")
                self._work.label(plan)
                self._run.close(self._run.learn(plan))

    def learn_from_md(
        self,
        make_dynamics: Callable[[Atoms], Any],
        atoms: Atoms | Iterable[Atoms],
        *,
        steps: int,
        guard: Guard | None = None,
        max_labels: int | None = BUDGET,
        audit_rate: float = 0.0,
        interval: int = 10,
        bias: float = 0.0,
    ) -> Summary:
        """Take ``steps`` steps with each walker, and label and retrain wherever the guard stops.

        ``make_dynamics(atoms)`` is called anew after each stop, and gives any ASE dynamics.
        ``atoms`` is one start or several, which are not changed. The default guard has a
        tolerance of 0.7 eV/Å, and a resumed run keeps its own limits.
        ``max_labels`` counts all jobs, and None is no limit. Up to 29 are kept for the end, when
        the final model is run afresh, tested and calibrated. ``bias`` (0.2, say) is the size of a
        force towards what the model does not know, relative to the true forces. A share
        ``audit_rate`` of the trusted steps is labelled too, to measure the coverage and adjust α.
        Every ``interval``-th trusted frame goes to ``walker-N.extxyz`` in the folder.
        """
        given = [atoms] if isinstance(atoms, Atoms) else atoms
        starts = as_frames(_limited_list(given, MOST["walkers"], "walkers"), "starting")
        starts = list(map(self._store.labelling.in_state_of_input, starts))
        options = {
            "steps": steps,
            "max_labels": max_labels,
            "audit_rate": audit_rate,
            "interval": interval,
            "bias": bias,
        }
        return learn_a_model(self._work, make_dynamics, starts, guard, options)

    def relax(
        self, atoms: Any, *, fmax: float = 0.05, max_labels: int | None = 100, cell: bool = False
    ) -> Relaxed:
        """Find a minimum of the reference, with few calls of it. ``atoms`` is not changed.

        It ends when the reference's own forces are under ``fmax`` (eV/Å), and a few more labels
        find no mode that leads down. With ``cell``, or given a cell filter, the cell relaxes too.
        ``max_labels`` counts the jobs of this relaxation.
        """
        dft_input = self._store.labelling.dft_input
        if cell and isinstance(atoms, Atoms) and dft_input and dft_input.pressure:
            raise InputError(
                f"{dft_input.path.name} relaxes its cell at {dft_input.pressure:g} GPa, and a job "
                "keeps no such setting. State the pressure that you want, with --pressure or in a "
                "cell filter"
            )
        found = self._work.search(max_labels, Relaxation, atoms, fmax, cell)
        self._state_as_computed([found.atoms])
        return found

    def neb(
        self,
        images: Iterable[Atoms],
        *,
        fmax: float = 0.05,
        max_labels: int | None = 100,
        batch_size: int | None = None,
    ) -> Pathway:
        """Find the saddle of the reference, from a first band. Its ends are relaxed if need be.

        It ends when the reference's own forces at the top are under ``fmax`` (eV/Å), and just one
        mode there is unstable, which leads to both ends. Up to ``batch_size`` images are labelled
        at once: by default 3 on an executor, and else 1.
        """
        if batch_size is None:
            batch_size = PARALLEL_NEB_BATCH if self._store.labelling.executor else 1
        check_sizes(batch_size=batch_size)
        images = getattr(images, "images", images)  # ASE's NEB object holds its images there
        images = _limited_list(images, MOST["images"] + 2, "images with ends")
        found = self._work.search(max_labels, Band, images, fmax, batch_size)
        self._state_as_computed(found.images)
        return found

    def learn_property(
        self,
        function: Callable[[Any], Any],
        *,
        tolerance: Any,
        max_labels: int | None = 100,
        unit: str = "",
    ) -> Estimate:
        """Find what ``function(calculator)`` gives with the reference, with few calls of it.

        ``function`` takes an ASE calculator and returns a number or an array, and runs several
        times on the model. The structures that its result rests on are labelled, until the result
        is known within ``tolerance``: one number, or one for each value. ``unit`` is only printed.
        """
        return self._work.search(max_labels, Property, function, tolerance, unit)

    def drop_labels(self, jobs: Iterable[int]) -> Summary:
        """Withdraw the labels of these jobs, and retrain and recalibrate without them."""
        numbers = sorted({int(job) for job in jobs})
        with self._work.on("amend", asks_oracle=False):
            unknown = set(numbers) - self._store.labels.keys() - self._store.dropped
            if unknown:
                raise InputError(f"job {min(unknown)} has no label to drop")
            # Retired jobs are those that have moved from the calibration set to the training set.
            trained_on = {*self._run.retired, *(job.number for job in self._run.bought(TRAINING))}
            effort = "full" if trained_on & set(numbers) else "usual"
            return self._work.amend(f"dropped {len(numbers)} labels", numbers, effort)

    def accept_labels(self, jobs: Iterable[int]) -> Summary:
        """Use the labels of these jobs, which were held back, and retrain and recalibrate.

        A label is held back, and not used, if it looks as if it cannot be right.
        """
        numbers = {int(job) for job in jobs}
        with self._work.on("amend", asks_oracle=False):
            self._store.accept(numbers)
            return self._work.amend(f"accepted {len(numbers)} labels")

    def retry_failed(self) -> Summary:
        """Run the failed jobs again, and retrain on those that now succeed."""
        return self._work.retry_failed()

    def propose(
        self,
        pool: Source,
        n: int,
        *,
        selection: str = "diverse",
        format: str | None = None,
        write_options: Mapping[str, Any] | None = None,
    ) -> list[Atoms]:
        """Choose ``n`` structures to label yourself, and write each to a file.

        Their ``info`` holds ``job`` and ``file``; ``format`` is any that ASE writes, with
        ``write_options`` for its writer. By default those are the learner's. If the oracle or the
        format is a DFT input, ``file`` is a folder that is ready to submit.
        The same call gives the same structures until `add_labels` has taken some results.
        """
        check_sizes(n=n)
        earlier = self._store.labelling
        if earlier.oracle is not None and earlier.dft_input is not None:
            # The folder then remembers the input, which says what charge the results have.
            format = format or str(earlier.dft_input.path)
        labelling = replace(earlier, format=format, write_options=write_options)
        self._store.labelling = labelling.after(earlier.remembered)
        self._work.prepare_to_learn()
        with self._work.on("manual", asks_oracle=False):
            candidates = self._pool(pool, selection, labelled=False)
            self._folder.remember("labelling", {})
            return manual.propose(self._run, candidates, n, selection)

    def add_labels(self, source: Source, **reading: Any) -> Summary:
        """Take results for proposed structures, in any order, then retrain and recalibrate.

        Missing ones can follow later. ``reading`` goes to `read_dataset`.
        """
        return self._work.add_labels(source, reading)

    def _state_as_computed(self, frames: Iterable[Atoms]) -> None:
        """Make a search's results state any charge and spin that the DFT input gave them."""
        for atoms in frames:
            atoms.info = self._store.labelling.in_state_of_input(atoms).info

    def _pool(self, pool: Source, selection: str, labelled: bool) -> Pool:
        """Read and check a pool. If it is ``labelled``, its labels take the place of an oracle."""
        if selection not in STRATEGIES:
            raise InputError(f"selection must be one of {', '.join(STRATEGIES)}, not {selection!r}")
        # Without an oracle the labels count, under whatever keys a file has them.
        read = read_dataset if labelled else read_structures
        frames = as_frames(read(pool), "pool")
        if not labelled:
            frames = list(map(self._store.labelling.in_state_of_input, frames))
        return Pool(self._run, frames, labelled)


def _limited_list(frames: Any, most: int, what: str) -> Any:
    """List the structures, and refuse more than ``most``, without reading an endless source."""
    if isinstance(frames, str | Atoms) or not isinstance(frames, Iterable):
        return frames  # `as_frames` says what is wrong with these
    listed = list(islice(frames, most + 1))
    if len(listed) > most:
        raise InputError(f"there must be at most {most:,} {what}")
    return listed


def _is_within_tolerance(
    record: Record, tolerance: float | None, force_tolerance: float | None
) -> bool:
    """Tell whether a round's batch was predicted within the tolerances; False if there are none."""
    assert record.retraining  # every round of a pool retrains
    pairs = (
        (record.retraining.batch_energy_mae, tolerance),
        (record.retraining.batch_force_mae, force_tolerance),
    )
    checks = [error is not None and error <= limit for error, limit in pairs if limit is not None]
    return bool(checks) and all(checks)
