"""One active-learning run: its models, its training and calibration sets, and its retraining.

A run is a sequence of rounds in a `RunFolder`. Each round has some structures labelled by the
oracle (the reference calculator); one such calculation is a "job". Learning from a pool, learning
during MD and the searches all choose their structures differently, and then use the `Run` here to
read the latest model and to learn from the labels.

Calibration structures are named by their job's number, which counts from 1. The n calibration
structures that the run began with have no job, and are numbered from -n to -1. A calibration
structure that is "retired" no longer calibrates, and goes to the training set.

A "small cell" is a piece cut from a structure that is too large for the oracle. A potential that
``needs_offsets`` was trained elsewhere, so its energy zero may differ from the oracle's. A
calibration that is ``shipped_for`` a level of theory came with the package.
"""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.example import without_fixed_zeros
from ase_uq.data.labels import accepted, as_example, as_examples
from ase_uq.errors import AseUqError, InputError, NearCopiesWarning, TeacherWarning
from ase_uq.learning.recall.memory import Memory
from ase_uq.learning.recall.search import recalled
from ase_uq.learning.recall.settings import RecallSettings
from ase_uq.learning.retraining import (
    RetrainingRequest,
    RetrainingRules,
    has_doubled,
    retrain_on_all_data,
    retrain_with_recalled_data,
)
from ase_uq.learning.storage.folder import CALIBRATION, RECALLED, TRAINING, RunFolder
from ase_uq.learning.storage.records import AmendPlan, MDPlan, Plan, Record, Retraining
from ase_uq.potentials.adapted.corrected import CorrectedPotential
from ase_uq.potentials.base import Potential, Supplied, Trainable
from ase_uq.potentials.registry import rebuilt
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job
from ase_uq.structures.electronic_state import check_one_state, shared_state
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.calibrating import mask_without_copies
from ase_uq.uncertainty.conformal.quantile import scores_needed
from ase_uq.uncertainty.file import read_model
from ase_uq.uncertainty.groups import NOVEL, ByElements, ByFirstModel, Grouping
from ase_uq.uncertainty.training_set import TrainingLatents

TRAINING_FAILED = "training-failed"
"""A marker file in a round whose training failed. It lets the user change ``fit_options``."""
TEST_TASKS = ("audit", "screen", "phonons", "thermo")
"""Tasks whose labels test a model or give a result. They train only if another task asks too."""
FEWEST_DISTANCE_REFERENCES = 2
"""Without a training set, this many calibration structures are needed beyond the scored ones, to
measure latent distances from."""


def digest(frames: Sequence[Atoms], energies: Iterable[float] = (), text: str = "") -> str:
    """Return a short hash of structures, and of any energies (eV) and text that go with them."""
    content = structure_keys(frames).tobytes() + np.round(list(energies), 5).tobytes()
    return "#" + hashlib.sha256(content + text.encode()).hexdigest()[:16]


def becomes_a_base(potential: Potential) -> bool:
    """Tell whether a potential is a wrapped pretrained network that cannot be trained itself.

    Such a potential learns by becoming the base of a `CorrectedPotential`, which tunes a copy.
    """
    return not isinstance(potential, Trainable) and bool(potential.tunable())


def learning_form(potential: Potential, seed: int = 0) -> Potential:
    """Return the potential to train: this one, or a `CorrectedPotential` with it as the base."""
    return CorrectedPotential(potential, seed=seed) if becomes_a_base(potential) else potential


class Run:
    """The models of one active-learning run, and the labels that they are trained on.

    ``callback`` gets the record of each finished round. ``supplied`` holds the objects that a model
    file needs but cannot store, such as the user's calculator. The caller holds the folder's lock.
    """

    def __init__(
        self, folder: RunFolder, callback: Callable[[Record], None], supplied: Supplied
    ) -> None:
        self.folder = folder
        self.callback = callback
        self._supplied = supplied
        self._judge: tuple[UncertainCalculator, Judge] | None = None
        self._loaded: tuple[object, UncertainCalculator] | None = None
        self._memory: Memory | None = None

    def load(self, number: int | None = None) -> UncertainCalculator:
        """Load a new copy of the model after round ``number``, by default the last finished one."""
        path = self.folder.model_path(len(self.folder.records) if number is None else number)
        return UncertainCalculator.of(read_model(path, self._supplied))

    @property
    def settings(self) -> dict[str, Any]:
        """The stored settings of the learner, such as ``seed``, ``alpha`` and ``fit_options``."""
        return self.folder.settings["learner"]

    @property
    def model(self) -> UncertainCalculator:
        """The model after the last finished round. It is shared, so do not change it."""
        path = self.folder.model_path(len(self.folder.records))
        if self._loaded is None or self._loaded[0] != path:
            self._loaded = path, self.load()
        return self._loaded[1]

    @property
    def judge(self) -> Judge:
        """The checker of new labels, which compares them with the latest model."""
        model = self.model
        if self._judge is None or self._judge[0] is not model:
            self._judge = model, Judge(model, same_reference=not self.may_have_another_zero)
        return self._judge[1]

    @property
    def may_have_another_zero(self) -> bool:
        """Whether the model's energy zero may differ from the oracle's.

        That is so for a pretrained model, and for one that came without its data, until it has been
        trained on the oracle's labels.
        """
        potential = self.model.potential
        is_first = potential.fingerprint == self.first.potential.fingerprint
        return becomes_a_base(potential) or (is_first and self.lacks_its_data)

    @property
    def lacks_its_data(self) -> bool:
        """Whether the first model was trained on the user's labels, and came without them."""
        was_trained = self.first.calibrated and not self.first.potential.needs_offsets
        return was_trained and not self.folder.initial[TRAINING]

    def check_states(self, **sets: Sequence[Atoms]) -> None:
        """Refuse structures, in sets named for the message, of a state that it cannot learn."""
        potential = self.model.potential
        if not potential.learns_states:
            if potential.geometry_only:
                check_one_state(potential.electronic_state, **sets)
            return
        if not self.lacks_its_data:
            return
        # The structures that stand in for missing data have one state, that of the run.
        advice = "give its training data too (--training)"
        if "states" in potential.optional_parts():
            raise InputError(f"the model would forget its other charges and spins, so {advice}")
        try:
            check_one_state(potential.electronic_state, **sets)
        except InputError as error:
            raise InputError(f"{error}. For that, {advice}") from error

    @property
    def memory(self) -> Memory | None:
        """The structures that stand in for the first model's data, if it came without them.

        They are searched for, and stored, once there is a label to train on.
        """
        if self._memory is None and self.lacks_its_data and self.bought(TRAINING):
            first = self.first.model
            settings = self.folder.choices(RecallSettings)
            if not self.folder.section(RECALLED):
                # In a round of MD, the frame that the guard stopped at comes first, and the
                # trusted frames come last. So this takes one of each.
                examples = [self.usable[0].atoms, self.usable[-1].atoms]
                frames = recalled(first, examples, self.settings["seed"], settings)
                self.folder.store_recalled(frames)
            self._memory = Memory(first, self.folder.recalled(), settings)
        return self._memory

    @property
    def forgotten(self) -> list[str]:
        """Notes on what the model may have lost of the first one, each to follow "note that"."""
        learned = self._training_jobs(self._retired_and_trained_on)
        return self.memory.notes(self.model.model, self.usable, learned) if self.memory else []

    @property
    def needed(self) -> int:
        """The fewest calibration structures that give a finite error bar at the run's α."""
        return scores_needed(self.settings["alpha"])

    @property
    def max_atoms(self) -> int | None:
        """The largest number of atoms in a structure for the oracle, or None for no limit."""
        return self.folder.store.labelling.max_atoms

    @cached_property
    def initial_keys(self) -> np.ndarray:
        """The `structure_keys` of the initial data, and of all that the first model trained on."""
        keys = structure_keys(self.folder.initial[TRAINING] + self.folder.initial[CALIBRATION])
        seen = self.first.potential.training_keys
        return keys if seen is None else np.union1d(keys, seen)

    @cached_property
    def first(self) -> UncertainCalculator:
        """The model that the run began with. It is shared, so do not change it."""
        return self.load(0)

    @property
    def usable(self) -> list[Job]:
        """The labelled jobs that may train or calibrate, each in the role that it first had."""
        roles: dict[int, str] = {}
        for plan in (*self.folder.plans, self.folder.open_plan()):
            if plan and plan.task not in TEST_TASKS:
                for number, role in zip(plan.jobs, plan.roles, strict=True):
                    roles.setdefault(number, role)
        labels = self.folder.store.usable
        return [
            replace(labels[number], role=role) for number, role in roles.items() if number in labels
        ]

    def bought(self, role: str) -> list[Job]:
        """Return the usable jobs with this role, which is `TRAINING` or `CALIBRATION`."""
        return [job for job in self.usable if job.role == role]

    @property
    def retired(self) -> list[int]:
        """The numbers of the calibration structures that no longer calibrate."""
        return self._last_retraining.retired if self._last_retraining else []

    @property
    def _retired_and_trained_on(self) -> list[int]:
        return self._last_retraining.learned if self._last_retraining else []

    @property
    def _last_retraining(self) -> Retraining | None:
        latest_first = (record.retraining for record in reversed(self.folder.records))
        return next(filter(None, latest_first), None)

    def training(self, retired: Sequence[int] | None = None) -> list[Atoms]:
        """Return the training set, which includes the ``retired`` calibration structures.

        By default those are the ones that the latest model was trained on.
        """
        if retired is None:
            retired = self._retired_and_trained_on
        initial = self.folder.initial
        moved = [initial[CALIBRATION][number] for number in sorted(retired) if number < 0]
        return initial[TRAINING] + moved + [job.atoms for job in self._training_jobs(retired)]

    def _training_jobs(self, retired: Collection[int]) -> list[Job]:
        retired = set(retired)
        return [job for job in self.usable if job.role == TRAINING or job.number in retired]

    def training_latents(self) -> TrainingLatents | None:
        """Return the latest model's latents of its training set, or None if it is untrained."""
        model = self.model
        if model.calibrated:
            return model.calibration.training
        if not model.potential.trained:
            return None
        training = self.training()
        if not training:
            return None
        return TrainingLatents.of(model.potential, training, model.settings.explained_variance)

    def grouping(self, pool: Sequence[Atoms] = ()) -> Grouping | None:
        """Return the rule that divides structures into familiar and novel ones, if there is one.

        The two groups are calibrated separately. The rule is chosen from the first ``pool`` that
        the run sees, before any selection, and is then stored.
        """
        rule = self.folder.section("groups").get("rule")
        if rule is None and not pool:
            return None
        if rule is None:
            self.folder.agree("groups", {"rule": self._choose_grouping_rule(pool)})
            return self.grouping()
        if rule == "first model":
            first = self.first
            space = first.calibration.training.space
            cutoff = first.quantiles.distance
            return ByFirstModel(first.potential, space, first.settings.neighbors, cutoff)
        return self._grouping_by_elements() if rule == "elements" else None

    def calibration_by_job(self) -> dict[int, Atoms]:
        """Return the calibration structures that have not retired, by number, the oldest first."""
        initial = self.folder.initial[CALIBRATION]
        retired = set(self.retired)
        frames = dict(enumerate(initial, -len(initial)))
        frames |= {job.number: job.atoms for job in self.bought(CALIBRATION)}
        return {number: atoms for number, atoms in frames.items() if number not in retired}

    def calibration(self, grouping: Grouping | None, retire: Collection[int] = ()) -> list[Atoms]:
        """Return the structures to calibrate on, without those whose numbers are in ``retire``."""
        frames = self.calibration_by_job()
        frames = {number: atoms for number, atoms in frames.items() if number not in retire}
        time_blocks = self.folder.choices(RetrainingRules).time_blocks
        frames = _with_time_blocks(frames, self._jobs_of_last_check(), time_blocks)
        novel = {number for number in frames if grouping and grouping(frames[number]) == NOVEL}
        novel_initial = {number for number in novel if number < 0}
        if len(novel - novel_initial) >= self.needed:
            # The initial set's few novel structures are milder than the pool's, and would bias
            # the bars of that group.
            return [atoms for number, atoms in frames.items() if number not in novel_initial]
        return list(frames.values())

    def learn(
        self,
        plan: Plan,
        retire: Collection[int] = (),
        neighbors: int | None = None,
        effort: str = "usual",
        guard_factor: float = 1.0,
    ) -> Record:
        """Retrain and recalibrate on the labels that no model has used, and save the new model.

        Pass the result to `close` to finish the round.

        Parameters
        ----------
        plan
            The round's plan.
        retire
            The numbers of structures that move from calibration to training, if the round trains.
        neighbors
            How many of the nearest training points a latent distance is to be averaged over.
        effort
            ``"brief"``, ``"usual"`` or ``"full"``. The last trains even without a new label.
        guard_factor
            The factor on the force errors that a guard expects. It is stored with the calibration.
        """
        model = self.model
        unused = self._checked_unused_jobs()
        added = [job for job in unused if job.role == TRAINING]
        energy_mae, force_mae = _mean_absolute_errors(model, [job.atoms for job in added])
        trains = bool(added) or effort == "full"
        if trains:
            retired = sorted({*self.retired, *retire})
            learned = retired
        else:
            retired = sorted(set(self.retired))
            learned = self._retired_and_trained_on
        training = self.training(learned)
        grouping = self.grouping()
        calibration = self.calibration(grouping, retired)

        path = self.folder.round_path(plan.round) / "model.uq"
        drops_labels = isinstance(plan, AmendPlan) and plan.dropped is not None
        data_have_changed = bool(unused) or trains or drops_labels
        is_untuned = becomes_a_base(model.potential)
        can_calibrate_alone = len(calibration) >= self.needed + FEWEST_DISTANCE_REFERENCES
        has_enough_data = bool(training) or (is_untuned and can_calibrate_alone)
        if data_have_changed and has_enough_data and not path.exists():
            trains = trains and bool(training)
            improved = self._model_to_improve(trains, drops_labels, neighbors)
            recalled_to_train, recalled_as_known = self._recalled_frames(learned)
            # Each label was checked when it came in, and a run must not stall on it later.
            training = accepted(training)
            calibration = accepted(calibration)
            try:
                if trains:
                    request = self._retraining_request(training, learned, added, effort)
                    self._retrain(improved.potential, request, recalled_to_train, drops_labels)
                self._calibrate(improved, recalled_as_known + training, calibration, grouping)
            except AseUqError:
                path.with_name(TRAINING_FAILED).touch()
                raise
            _set_guard_factor(improved, guard_factor)
            # An untuned model that got no new calibration keeps the bars that it came with.
            if trains or improved.calibrated or not is_untuned:
                improved.save(path)

        retraining = Retraining(
            training=len(training),
            calibration=len(calibration),
            batch_energy_mae=energy_mae,
            batch_force_mae=force_mae,
            retired=retired,
            learned=learned,
        )
        return Record(plan=plan, labelled=[job.number for job in unused], retraining=retraining)

    def calibrate_alone(self, plan: Plan, frames: Sequence[Atoms]) -> None:
        """Calibrate the latest model on these frames alone, and save it as this round's model."""
        with warnings.catch_warnings(action="ignore", category=NearCopiesWarning):
            model = UncertainCalculator.of(self.model.model.calibrated_on(frames))
        model.save(self.folder.round_path(plan.round) / "model.uq")

    def close(self, record: Record) -> None:
        """Finish a round: add the counts of labels and the errors to its record, and write it."""
        folder = self.folder
        number = record.plan.round
        record = replace(record, labels=len(folder.store.labels), failed=len(folder.store.failures))
        path = folder.round_path(number) / "model.uq"
        if path.exists():
            model = self.load(number)
            self._loaded = path, model
        else:
            model = self.model
        if model.calibrated:
            scores = model.calibration.errors
            record = replace(record, calibration_energy_mae=float(scores.energy_errors.mean()))
            if model.quantiles.has_forces:
                force_error = float(np.nanmean(scores.force_errors))
                record = replace(record, calibration_force_error=force_error)
        folder.finish(record)
        self.callback(record)

    def _grouping_by_elements(self) -> ByElements:
        """Return the grouping in which an element that the initial training set lacks is novel."""
        frames = self.folder.initial[TRAINING]
        return ByElements(frozenset(z for atoms in frames for z in atoms.numbers.tolist()))

    def _choose_grouping_rule(self, pool: Sequence[Atoms]) -> str:
        if not self.settings["calibration_share"]:
            return "none"
        by_elements = self._grouping_by_elements()
        if by_elements.known and any(by_elements(atoms) == NOVEL for atoms in pool):
            return "elements"
        # What a shipped calibration finds novel says nothing of the errors after tuning.
        if self.first.calibrated and not self.first.calibration.shipped_for:
            return "first model"
        return "none"

    def _jobs_of_last_check(self) -> Sequence[int]:
        """Return the jobs of the final check of learning during MD, unless MD has gone on since."""
        for plan in reversed((*self.folder.plans, self.folder.open_plan())):
            if isinstance(plan, MDPlan):
                return plan.jobs if plan.stage == "check" else []
        return []

    def _checked_unused_jobs(self) -> list[Job]:
        """Check the labels that no model has used yet, and return those that do not look wrong."""
        used = {number for record in self.folder.records for number in record.labelled}
        numbers = [job.number for job in self.usable if job.number not in used]
        self.folder.store.examine(numbers, self.judge)
        return [job for job in self.usable if job.number not in used]

    def _model_to_improve(
        self, trains: bool, drops_labels: bool, neighbors: int | None
    ) -> UncertainCalculator:
        """Return an uncalibrated copy of the model that this round starts from."""
        settings = self.model.settings.changed({"neighbors": neighbors} if neighbors else {})
        # Without its data, going back to the first model is the only way to forget a bad label.
        goes_back = trains and drops_labels and self.lacks_its_data
        potential = rebuilt(self.first.potential if goes_back else self.model.potential)
        if trains:
            potential = learning_form(potential, self.settings["seed"])
        return UncertainCalculator(potential, **vars(settings))

    def _recalled_frames(self, retired: Sequence[int]) -> tuple[list[Atoms], list[Atoms]]:
        """Return the recalled structures to train on, and those that the bars count as known."""
        if self.memory is None:
            return [], []
        labels = self.usable
        training_jobs = self._training_jobs(retired)
        frames = accepted(self.memory.training(labels, training_jobs))
        return frames, accepted(self.memory.known(labels, training_jobs))

    def _retraining_request(
        self, training: list[Atoms], retired: Sequence[int], added: list[Job], effort: str
    ) -> RetrainingRequest:
        jobs = self.bought(TRAINING) if self.lacks_its_data else self._training_jobs(retired)
        return RetrainingRequest(
            training=training,
            new_labels=len(added),
            small_cells=_count_small_cells(jobs),
            new_small_cells=_count_small_cells(added),
            effort=effort,
            fit_options=self.settings["fit_options"],
        )

    def _retrain(
        self,
        potential: Potential,
        request: RetrainingRequest,
        recalled_frames: list[Atoms],
        drops_labels: bool,
    ) -> None:
        """Train the potential in place: on all of its data, or else with the recalled frames."""
        rules = self.folder.choices(RetrainingRules)
        if self.lacks_its_data:
            recall = self.folder.choices(RecallSettings)
            retrain_with_recalled_data(potential, request, recalled_frames, rules, recall)
            first = self.first.potential
            if (
                recalled_frames
                and type(potential) is CorrectedPotential
                and type(first) is CorrectedPotential
            ):
                # The correction fades away from its training data, and recalled frames spread less
                # than the first model's data did.
                potential.widen_fading_to_cover(first)
            return
        initial_count = 0
        if self.folder.initial[TRAINING]:
            initial_count = int(np.isin(structure_keys(request.training), self.initial_keys).sum())
        restart = self._must_restart(potential, request, initial_count, drops_labels, rules)
        retrain_on_all_data(potential, request, initial_count, restart, rules)

    def _must_restart(
        self,
        potential: Potential,
        request: RetrainingRequest,
        initial_count: int,
        drops_labels: bool,
        rules: RetrainingRules,
    ) -> bool:
        """Tell whether training starts from scratch, and not from the present weights."""
        if potential.tunable():  # it has no input scaling to fit, and its base is always at hand
            return drops_labels
        if not potential.trained or (drops_labels and not self.first.potential.needs_offsets):
            return True
        if not initial_count and request.effort == "full":
            return True
        count = len(request.training)
        if count > rules.largest_set_to_restart:
            return False
        count_before = len(self.training()) - request.new_labels
        if not initial_count and has_doubled(count_before, count):
            return True
        jobs = self._training_jobs(self._retired_and_trained_on)
        small_cells_before = _count_small_cells(jobs) - request.new_small_cells
        return has_doubled(small_cells_before, request.small_cells)

    def _calibrate(
        self,
        model: UncertainCalculator,
        training: list[Atoms],
        calibration: list[Atoms],
        grouping: Grouping | None,
    ) -> None:
        """Calibrate the model in place, if it can score enough distinct structures."""
        state = model.potential.electronic_state
        if state and model.potential.learns_states:
            # A new charge or spin can calibrate only once a label of it has been trained on.
            calibration = [atoms for atoms in calibration if shared_state(state, [atoms])]
        known = model.potential.elements
        usable = calibration
        if known is not None and model.settings.unseen_elements == "infinite":
            usable = [atoms for atoms in calibration if known.issuperset(atoms.numbers.tolist())]
        examples = as_examples(usable, "calibration") if usable else []
        if mask_without_copies(examples).sum() >= self.needed:
            with warnings.catch_warnings():
                # A draw from MD may well lie one step from a training frame.
                warnings.simplefilter("ignore", NearCopiesWarning)
                # The summary says this once, instead of every round.
                warnings.simplefilter("ignore", TeacherWarning)
                model.calibrate(calibration, training or None, grouping=grouping)


def _count_small_cells(jobs: Iterable[Job]) -> int:
    return sum(job.is_small_cell for job in jobs)


def _set_guard_factor(calculator: UncertainCalculator, guard_factor: float) -> None:
    """Store the factor in the calculator's calibration, if it has one."""
    # ``stored`` is the calibration, or None if there is none.
    calibration = calculator.model.stored
    if calibration is not None:
        calibration = replace(calibration, guard_factor=guard_factor)
        calculator.model = replace(calculator.model, stored=calibration)


def _with_time_blocks(
    frames: dict[int, Atoms], check_jobs: Sequence[int], block_count: int
) -> dict[int, Atoms]:
    """Mark the frames from before a final check as ``block_count`` runs, in the order of time.

    The check's frames come from independent runs. The blocks get negative numbers in
    ``info["run"]``, which sets them apart from those.
    """
    if not check_jobs:
        return frames
    earlier = {
        number: accepted([atoms])[0] for number, atoms in frames.items() if number not in check_jobs
    }
    for index, atoms in enumerate(earlier.values()):
        atoms.info["run"] = -1 - block_count * index // len(earlier)
    return frames | earlier


def _mean_absolute_errors(
    model: UncertainCalculator, frames: Sequence[Atoms]
) -> tuple[float | None, float | None]:
    """Return the energy MAE (eV) and force MAE (eV/Å) of the model on labelled frames."""
    if not frames or not model.potential.trained:
        return None, None
    energies = []
    forces = []
    examples = [without_fixed_zeros(as_example(atoms)) for atoms in frames]
    for example, prediction in zip(examples, model.potential.predict_all(frames), strict=True):
        energies.append(abs(prediction.energy - example.energy))
        if example.forces is not None and prediction.forces is not None:
            forces.append(abs(prediction.forces - example.forces))
    force_mae = float(np.nanmean(np.concatenate(forces))) if forces else None
    return float(np.mean(energies)), force_mae
