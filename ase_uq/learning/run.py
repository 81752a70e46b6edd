"""What every kind of round shares: the models of a run, and retraining on new labels."""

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
from ase_uq.errors import AseUqError, NearCopiesWarning, TeacherWarning
from ase_uq.learning.recall.memory import Memory
from ase_uq.learning.recall.search import recalled
from ase_uq.learning.recall.settings import RECALL
from ase_uq.learning.storage.folder import CALIBRATION, RECALLED, TRAINING, RunFolder
from ase_uq.learning.storage.records import AmendPlan, MDPlan, Plan, Record, Retraining
from ase_uq.potentials.adapted.corrected import CorrectedPotential
from ase_uq.potentials.base import Potential, Supplied, Trainable
from ase_uq.potentials.registry import rebuilt
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.calibrating import first_copies
from ase_uq.uncertainty.conformal.quantile import scores_needed
from ase_uq.uncertainty.file import read_model
from ase_uq.uncertainty.groups import NOVEL, ByElements, ByFirstModel, Grouping
from ase_uq.uncertainty.training_set import TrainingLatents

TRAINING_FAILED = "training-failed"
"""While the open round has a file of this name, ``fit_options`` may be changed."""
LAST_RESTART = 256
"""A model that began with no data starts anew whenever its training set doubles, up to this size.

Its input scaling is fitted once for each start, and a few structures give a poor one. So do cool
ones for hot, so any model whose data are at hand starts anew when its cut cells double.
"""
TEST_TASKS = ("audit", "screen")
"""Their labels test a model or a selection, so no model learns them unless it asks for them too."""
CUT_EFFORT = 4, 10
"""With new cut cells, a brief retraining takes from so many to so many times its steps."""


def digest(frames: Sequence[Atoms], energies: Iterable[float] = (), text: str = "") -> str:
    """Return a short name for a list of structures."""
    content = structure_keys(frames).tobytes() + np.round(list(energies), 5).tobytes()
    return "#" + hashlib.sha256(content + text.encode()).hexdigest()[:16]


def becomes_a_base(potential: Potential) -> bool:
    """Tell whether it is a wrapped pretrained network, which learns by way of a tuned copy."""
    return not isinstance(potential, Trainable) and bool(potential.tunable())


def learning_form(potential: Potential, seed: int = 0) -> Potential:
    """Return the potential that is trained in this one's place."""
    return CorrectedPotential(potential, seed=seed) if becomes_a_base(potential) else potential


class Run:
    """The models of a run, and the labels that they learn. The caller holds the folder's lock."""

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
        """Open the model after this round, or after the last finished one, as a copy of its own."""
        path = self.folder.model_path(len(self.folder.records) if number is None else number)
        return UncertainCalculator.of(read_model(path, self._supplied))

    @property
    def settings(self) -> dict[str, Any]:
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
        """What checks the labels that the model is about to learn."""
        model = self.model
        if self._judge is None or self._judge[0] is not model:
            self._judge = model, Judge(model, same_reference=not self.may_have_another_zero)
        return self._judge[1]

    @property
    def may_have_another_zero(self) -> bool:
        """Whether the model has yet to meet the oracle: it is pretrained, or came without data."""
        potential = self.model.potential
        is_first = potential.fingerprint == self.first.potential.fingerprint
        return becomes_a_base(potential) or (is_first and self.lacks_its_data)

    @property
    def lacks_its_data(self) -> bool:
        """Whether the first model was trained on the user's labels, and came without them."""
        was_trained = self.first.calibrated and not self.first.potential.needs_offsets
        return was_trained and not self.folder.initial[TRAINING]

    @property
    def memory(self) -> Memory | None:
        """What stands in for the first model's data. It is made once there is a label to learn."""
        if self._memory is None and self.lacks_its_data and self.bought(TRAINING):
            first = self.first.model
            if not self.folder.section(RECALLED):
                # A round has its offending structure first, and the trusted ones last.
                examples = [self.usable[0].atoms, self.usable[-1].atoms]
                self.folder.store_recalled(recalled(first, examples, self.settings["seed"]))
            self._memory = Memory(first, self.folder.recalled())
        return self._memory

    @property
    def forgotten(self) -> list[str]:
        """What the model could not keep of the first one, in clauses that follow "note that"."""
        learned = self._training_jobs(self._learned)
        return self.memory.notes(self.usable, learned) if self.memory else []

    @property
    def needed(self) -> int:
        """The fewest calibration structures that give a bar."""
        return scores_needed(self.settings["alpha"])

    @property
    def max_atoms(self) -> int | None:
        """The most atoms that the oracle gets."""
        return self.folder.store.labelling.max_atoms

    @cached_property
    def initial_keys(self) -> np.ndarray:
        """`structure_keys` of all that the run began with, or that its first model had seen."""
        keys = structure_keys(self.folder.initial[TRAINING] + self.folder.initial[CALIBRATION])
        seen = self.first.potential.training_keys
        return keys if seen is None else np.union1d(keys, seen)

    @cached_property
    def first(self) -> UncertainCalculator:
        """The model that the run began with. It is shared, so do not change it."""
        return self.load(0)

    @property
    def usable(self) -> list[Job]:
        """The jobs whose labels a model may see, each in the role that the run first gave it."""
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
        """Return the usable jobs that train, or those that calibrate."""
        return [job for job in self.usable if job.role == role]

    @property
    def retired(self) -> list[int]:
        """The jobs that no longer calibrate. The first calibration set counts from -n to -1."""
        return self._last_retraining.retired if self._last_retraining else []

    @property
    def _learned(self) -> list[int]:
        return self._last_retraining.learned if self._last_retraining else []

    @property
    def _last_retraining(self) -> Retraining | None:
        latest_first = (record.retraining for record in reversed(self.folder.records))
        return next(filter(None, latest_first), None)

    def training(self, retired: Sequence[int] | None = None) -> list[Atoms]:
        """Return the training set. It takes in the calibration structures that have ``retired``."""
        retired = self._learned if retired is None else retired
        first = self.folder.initial
        spare = [first[CALIBRATION][number] for number in sorted(retired) if number < 0]
        return first[TRAINING] + spare + [job.atoms for job in self._training_jobs(retired)]

    def _training_jobs(self, retired: Collection[int]) -> list[Job]:
        retired = set(retired)
        return [job for job in self.usable if job.role == TRAINING or job.number in retired]

    def reference(self) -> TrainingLatents | None:
        """Return what the latest model measures distances from, or None if there is no model."""
        model = self.model
        if model.calibrated:
            return model.calibration.training
        if not model.potential.trained or not (training := self.training()):
            return None
        return TrainingLatents.of(model.potential, training, model.settings.explained_variance)

    def grouping(self, pool: Sequence[Atoms] = ()) -> Grouping | None:
        """Return the calibration groups. The first pool fixes them, before any selection."""
        rule = self.folder.section("groups").get("rule")
        if rule is None and not pool:
            return None
        first = self.first
        by_elements = ByElements(
            frozenset(z for a in self.folder.initial[TRAINING] for z in a.numbers.tolist())
        )
        if rule is None:
            # What a shipped calibration finds novel says nothing of the errors after tuning.
            own_bars = first.calibrated and not first.calibration.shipped_for
            rule = "first model" if own_bars else "none"
            if by_elements.known and any(by_elements(atoms) == NOVEL for atoms in pool):
                rule = "elements"
            self.folder.agree(
                "groups", {"rule": rule if self.settings["calibration_share"] else "none"}
            )
            return self.grouping()
        if rule == "first model":
            space = first.calibration.training.space
            cutoff = first.quantiles.distance
            return ByFirstModel(first.potential, space, first.settings.neighbors, cutoff)
        return by_elements if rule == "elements" else None

    def calibration_by_job(self) -> dict[int, Atoms]:
        """Return the calibration structures that have not `retired`, the oldest first."""
        initial = self.folder.initial[CALIBRATION]
        retired = set(self.retired)
        frames = dict(enumerate(initial, -len(initial)))
        frames |= {job.number: job.atoms for job in self.bought(CALIBRATION)}
        return {job: atoms for job, atoms in frames.items() if job not in retired}

    def calibration(self, grouping: Grouping | None, retire: Collection[int] = ()) -> list[Atoms]:
        """Return the structures to calibrate on."""
        frames = {job: a for job, a in self.calibration_by_job().items() if job not in retire}
        frames = _in_runs(frames, self._last_check())
        novel = {job for job, atoms in frames.items() if grouping and grouping(atoms) == NOVEL}
        if sum(job > 0 for job in novel) >= self.needed:
            # The first set's few novel structures are milder than the pool's, and would bias it.
            return [atoms for job, atoms in frames.items() if job > 0 or job not in novel]
        return list(frames.values())

    def learn(
        self,
        plan: Plan,
        retire: Collection[int] = (),
        neighbors: int | None = None,
        effort: str = "usual",
        guard_factor: float = 1.0,
    ) -> Record:
        """Retrain and recalibrate on the labels that no model has used. Pass the result to `close`.

        If it trains, the jobs in ``retire`` go from calibration to training. ``neighbors`` replaces
        that setting of the model.
        ``effort`` is ``"brief"``, ``"usual"`` or ``"full"``, which trains even with no new label.
        ``guard_factor`` goes to the calibration.
        """
        folder = self.folder
        model = self.model
        used = {number for record in folder.records for number in record.labelled}
        untuned = becomes_a_base(model.potential)
        folder.store.examine(
            [job.number for job in self.usable if job.number not in used], self.judge
        )
        fresh = [job for job in self.usable if job.number not in used]
        added = [job for job in fresh if job.role == TRAINING]
        errors = _errors(model, [job.atoms for job in added])
        trains = bool(added) or effort == "full"
        retired = sorted({*self.retired, *(retire if trains else ())})
        learned = retired if trains else self._learned
        training = self.training(learned)
        grouping = self.grouping()
        calibration = self.calibration(grouping, retired)
        path = folder.round_path(plan.round) / "model.uq"
        drops_labels = isinstance(plan, AmendPlan) and plan.dropped is not None
        # Two more than the scores serve as the reference, where there is no training set.
        possible = training or (untuned and len(calibration) >= self.needed + 2)
        if (fresh or trains or drops_labels) and possible and not path.exists():
            settings = vars(model.settings.changed({"neighbors": neighbors} if neighbors else {}))
            trains = trains and bool(training)
            # Without its data, the first model is the only way back from a spoilt label.
            goes_back = trains and drops_labels and self.lacks_its_data
            potential = rebuilt(self.first.potential if goes_back else model.potential)
            if trains:
                potential = learning_form(potential, self.settings["seed"])
            stand_ins, vouched_for = self._stand_ins(learned)
            improved = UncertainCalculator(potential, **settings)
            # Each label was checked when it came in, and a run must not stall on it later.
            training = accepted(training)
            calibration = accepted(calibration)
            try:
                if trains:
                    if self.lacks_its_data:
                        self._train_on(improved.potential, stand_ins, training, added, effort)
                    else:
                        self._retrain(improved.potential, learned, added, effort, drops_labels)
                self._calibrate(improved, vouched_for + training, calibration, grouping)
            except AseUqError:
                path.with_name(TRAINING_FAILED).touch()
                raise
            if (made := improved.model.stored) is not None:
                improved.model = replace(
                    improved.model, stored=replace(made, guard_factor=guard_factor)
                )
            if trains or improved.calibrated or not untuned:  # or it keeps the bars that it has
                improved.save(path)
        retraining = Retraining(
            training=len(training),
            calibration=len(calibration),
            batch_energy_mae=errors[0],
            batch_force_mae=errors[1],
            retired=retired,
            learned=learned,
        )
        return Record(plan=plan, labelled=[job.number for job in fresh], retraining=retraining)

    def calibrate_alone(self, plan: Plan, frames: Sequence[Atoms]) -> None:
        """Make the round's model the present one, calibrated on just these frames."""
        with warnings.catch_warnings(action="ignore", category=NearCopiesWarning):
            model = UncertainCalculator.of(self.model.model.calibrated_on(frames))
        model.save(self.folder.round_path(plan.round) / "model.uq")

    def close(self, record: Record) -> None:
        """Finish a round: add where the run now stands to its record, and write that."""
        folder = self.folder
        number = record.plan.round
        record = replace(record, labels=len(folder.store.labels), failed=len(folder.store.failures))
        if (path := folder.round_path(number) / "model.uq").exists():
            self._loaded = path, (model := self.load(number))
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

    def _last_check(self) -> Sequence[int]:
        """Return the jobs of the latest fresh runs, unless MD has gone on since."""
        plans = [own for own in (*self.folder.plans, self.folder.open_plan()) if own]
        last = next((own for own in reversed(plans) if isinstance(own, MDPlan)), None)
        return last.jobs if last and last.stage == "check" else []

    def _stand_ins(self, retired: Sequence[int]) -> tuple[list[Atoms], list[Atoms]]:
        """Return the recalled structures to train on, and those that the bars count as known."""
        if self.memory is None:
            return [], []
        labels = self.usable, self._training_jobs(retired)
        frames = accepted(self.memory.training(*labels))
        return frames, [] if self.memory.zero_is_open(*labels) else frames

    def _train_on(
        self,
        potential: Potential,
        stand_ins: list[Atoms],
        training: list[Atoms],
        added: list[Job],
        effort: str,
    ) -> None:
        """Retrain a model that lacks its data. It never starts anew, as its weights hold them."""
        options = self.settings["fit_options"]
        if effort == "brief" and not options.keys() & {"max_steps", "max_seconds"}:
            times = RECALL.effort
            if any(job.is_small_cell for job in added):
                cut = sum(job.is_small_cell for job in self.bought(TRAINING))
                times = int(np.clip(cut // 3, *CUT_EFFORT))
            brief = {name: times * own for name, own in potential.brief_retraining.items()}
            options = brief | options
        # A few labels are repeated, or the stand-ins would take nearly all of the steps.
        repeats = sum(map(len, stand_ins)) // sum(map(len, training))
        frames = stand_ins + training * int(np.clip(repeats, 1, RECALL.repeats))
        new = range(len(frames) - min(len(training), max(len(added), 8)), len(frames))
        potential.retrain(frames, new, restart=False, **options)
        first = self.first.potential
        if (
            stand_ins
            and type(potential) is CorrectedPotential
            and type(first) is CorrectedPotential
        ):
            potential.keep_reach_of(first)  # the stand-ins spread less than the data did

    def _retrain(
        self,
        potential: Potential,
        retired: Sequence[int],
        added: list[Job],
        effort: str,
        spoilt: bool,
    ) -> None:
        training = accepted(self.training(retired))
        count = len(training)
        before = len(self.training()) - len(added)
        initial = int(np.isin(structure_keys(training), self.initial_keys).sum())
        initial *= bool(self.folder.initial[TRAINING])
        doubled = count.bit_length() > before.bit_length() and count <= LAST_RESTART
        cut = sum(job.is_small_cell for job in self._training_jobs(retired))
        new_cells = sum(job.is_small_cell for job in added)
        cut_before = (
            sum(job.is_small_cell for job in self._training_jobs(self._learned)) - new_cells
        )
        if potential.tunable():  # it has no input scaling to fit, and its base is always at hand
            restart = spoilt
        else:
            restart = not initial and (doubled or effort == "full")
            restart |= cut.bit_length() > cut_before.bit_length() and count <= LAST_RESTART
            restart |= not potential.trained or (spoilt and not self.first.potential.needs_offsets)
        # Without an older set to balance, it is the last few labels that need the emphasis.
        new = range(initial or max(0, count - max(len(added), 8) * (effort != "full")), count)
        options = self.settings["fit_options"]
        if effort == "brief" and not options.keys() & {"max_steps", "max_seconds"}:
            # A cut cell is dear, and holds much that is new.
            times = int(np.clip(cut // 3, *CUT_EFFORT)) if new_cells else 1
            brief = {name: times * own for name, own in potential.brief_retraining.items()}
            options = {**(brief if new_cells or not restart else {}), **options}
        potential.retrain(training, new, restart=restart, **options)

    def _calibrate(
        self,
        model: UncertainCalculator,
        training: list[Atoms],
        calibration: list[Atoms],
        grouping: Grouping | None,
    ) -> None:
        known = model.potential.elements
        usable = calibration
        if known is not None and model.settings.unseen_elements == "infinite":
            usable = [atoms for atoms in calibration if known.issuperset(atoms.numbers.tolist())]
        if first_copies(as_examples(usable, "calibration") if usable else []).sum() >= self.needed:
            with warnings.catch_warnings():
                # A draw from MD may well lie one step from a training frame.
                warnings.simplefilter("ignore", NearCopiesWarning)
                # The summary says this once, instead of every round.
                warnings.simplefilter("ignore", TeacherWarning)
                model.calibrate(calibration, training or None, grouping=grouping)


def _in_runs(frames: dict[int, Atoms], fresh: Sequence[int]) -> dict[int, Atoms]:
    """Beside the frames of ``fresh`` runs, the earlier ones count as three blocks of time."""
    if not fresh:
        return frames
    earlier = {job: accepted([atoms])[0] for job, atoms in frames.items() if job not in fresh}
    for index, atoms in enumerate(earlier.values()):
        atoms.info["run"] = -1 - 3 * index // len(earlier)
    return frames | earlier


def _errors(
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
    return float(np.mean(energies)), float(np.nanmean(np.concatenate(forces))) if forces else None
