"""`run_md`: molecular dynamics that stops before the forces are wrong, or learns on the fly.

A guard watches the model's error bars. Without an oracle, which is a reference calculator, the run
stops when they pass the guard's limits, and writes out the structures to label. With an oracle, it
labels them, retrains and goes on. The settings are stored in the frames of the trajectory, so that
either kind of run can be resumed.

A job is one calculation of the oracle, and a label is its result. The run folder keeps the labels
and the model of each round of retraining.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from tqdm import tqdm

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.writing import unwritable_constraints
from ase_uq.dynamics import DynamicsState
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.guard.limits import Outcome
from ase_uq.guard.tolerance import FORCE_TOLERANCE
from ase_uq.guard.trajectories import MODEL_ID, model_id
from ase_uq.learning.md.energy_zero import LEAST_REPORTED_ENERGY_JUMP
from ase_uq.learning.md.log import Log, Means
from ase_uq.learning.md.output import FOLDER_KEY, Output, move_to
from ase_uq.learning.md.settings import MDSettings, changeable_settings, continued, of_frame
from ase_uq.learning.md.tracks import UserTrajectory
from ase_uq.learning.md.trajectory_policy import TrajectoryPolicy, check_can_learn_on_the_fly
from ase_uq.learning.places import cells_at_worst
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.summary import Summary
from ase_uq.learning.work import Callback, Start, Work
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.storage.files import PathLike, free_name
from ase_uq.structures.supercells import repeat_counts, supercell

DEFAULT_MAX_ATOMS = 200
"""The default for the most atoms in one reference calculation: about what DFT can afford."""
PROGRESS_INTERVAL = 10
"""The steps between two updates of the progress bar."""


@dataclass(frozen=True, kw_only=True)
class MDOutcome(Outcome):
    """How `run_md` ended. It is the guard's `Outcome`, with the run's files and labels."""

    trajectory: Path
    time: float
    """The simulated time since the start of the run, in fs."""
    calculator: UncertainCalculator = field(repr=False)
    """The latest model."""
    log: Path
    """The CSV file with the temperature, pressure, volume and energy at each saved step."""
    means: Means
    """The means of those after the equilibration, in ``means.values`` by their names."""
    learning: Summary | None = None
    """With an oracle: what was learned, and what the final audit found."""
    figures: dict[str, Any] = field(default_factory=dict, repr=False)
    """With an oracle: the content of the run folder's ``summary.json``."""
    to_label: list[Path] = field(default_factory=list)
    """Without an oracle: the structures that a stop has written out."""
    note: str = ""
    """A sentence that says what those structures are, or why none were written."""
    notes: list[str] = field(default_factory=list)
    """What a reader of the trajectory's energies and of the latest model's bars should know."""

    @property
    def labels(self) -> int:
        """How many reference labels the run's folder holds."""
        return self.learning.labels if self.learning else 0

    def __str__(self) -> str:
        if self.learning is None:
            return super().__str__()
        verdict = "Done" if self.learning.finished else "Not finished"
        return f"{verdict} at step {self.step}; {self.learning}"


def run_md(
    calc: UncertainCalculator,
    atoms: Atoms,
    *,
    temperature: float | None = None,
    steps: int | None = None,
    output: PathLike = "md.extxyz",
    resume: bool = False,
    force: bool = False,
    interval: int | None = None,
    repeat: int | Sequence[int] | None = None,
    thermostat: str | None = None,
    timestep: float | None = None,
    friction: float | None = None,
    pressure: float | None = None,
    cell_shape: str | None = None,
    final_temperature: float | None = None,
    ramp_steps: int | None = None,
    tolerance: float | None = None,
    strain_tolerance: float | None = None,
    max_uncertainty: float | None = None,
    max_force_uncertainty: float | None = None,
    max_novelty: float | None = None,
    alpha: float | None = None,
    force_coverage: str | None = None,
    seed: int | None = None,
    oracle: Oracle | str | None = None,
    max_labels: int | None = None,
    max_atoms: int | None = None,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    training: Iterable[Atoms] | None = None,
    calibration: Iterable[Atoms] | None = None,
    fit_options: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    format: str | None = None,
    write_options: Mapping[str, Any] | None = None,
) -> MDOutcome:
    """Run MD that stops before the forces are wrong, or with an oracle learns there and goes on.

    Neither ``calc`` nor ``atoms`` is changed. An argument that is left out takes the value in
    brackets, or on a resume the one that the run had.

    Parameters
    ----------
    atoms
        The start, with its momenta if it has any.
    repeat
        Makes a supercell of the start, with new momenta: so many times along each axis that is
        periodic and has no vacuum, or by three counts.
    steps
        The last step, counted from the start of the run (10,000).
    output, interval
        The trajectory (.extxyz, .traj, .db or .csv), and the steps between its frames (10).
    resume, force
        Go on from the last frame of an existing output, or replace it. A resume may change the
        budgets ``steps`` and ``max_labels``, and refuses any other setting that differs.
    temperature, thermostat, timestep, friction, pressure, cell_shape, final_temperature, ramp_steps
        As for `dynamics.Thermostat`, in K (300), fs, 1/fs and GPa. A ramp takes all the steps,
        unless ``ramp_steps`` says otherwise.
    tolerance, strain_tolerance, max_uncertainty, max_force_uncertainty, max_novelty
        The limits of the `Guard`. With none of them, the tolerance is 1 eV/Å.
    alpha, force_coverage
        For the bars. By default they are those of ``calc``.
    oracle, executor, time_limit, training, calibration, fit_options, callback
        As for `ActiveLearner`. A resume must name the oracle again.
    max_labels, max_atoms
        The budget of jobs (200), and the most atoms that one may have (200).
    directory
        Keeps the labels and the models (``OUTPUT-labels``).
    format, write_options
        Without an oracle, a stop writes the structures to label into ``OUTPUT-to-label``, through
        this writer of ASE (extxyz).
    """
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"calc must be an UncertainCalculator, not {type(calc).__name__}")
    if not isinstance(atoms, Atoms):
        raise InputError(f"the start must be Atoms, not {type(atoms).__name__}")
    given = _without_none(
        temperature=temperature,
        steps=steps,
        interval=interval,
        repeat=None if repeat is None else repeat_counts(atoms, repeat),
        thermostat=thermostat,
        timestep=timestep,
        friction=friction,
        pressure=pressure,
        cell_shape=cell_shape,
        final_temperature=final_temperature,
        ramp_steps=ramp_steps,
        tolerance=tolerance,
        strain_tolerance=strain_tolerance,
        max_uncertainty=max_uncertainty,
        max_force_uncertainty=max_force_uncertainty,
        max_novelty=max_novelty,
        alpha=alpha,
        force_coverage=force_coverage,
        seed=seed,
        max_labels=max_labels,
    )
    for_learning = _without_none(
        max_labels=max_labels,
        directory=directory,
        executor=executor,
        time_limit=time_limit,
        training=training,
        calibration=calibration,
        fit_options=fit_options,
    )
    if oracle is None and for_learning:
        raise InputError(f"{min(for_learning)} needs an oracle")
    if oracle is not None and Path(output).suffix == ".csv":
        raise InputError("an oracle needs a trajectory with positions, and a .csv holds none")
    labelling = Labelling(oracle, executor, time_limit, max_atoms, format, write_options)
    trajectory = Output(output, resume, force)
    with trajectory.held():
        labelling = labelling.after(trajectory.labelling)
        if oracle is None:
            return _run_guarded(calc, atoms, given, trajectory, labelling)
        folder = RunFolder(directory or trajectory.default_folder(), labelling)
        # The model may come without its training data. Similar structures are then generated.
        initial = Start(calc, training, calibration, fit_options, needs_data=False)
        atoms = labelling.in_state_of_input(atoms)
        return _run_with_learning(initial, atoms, given, trajectory, folder, callback)


def write_to_label(
    calculator: UncertainCalculator, atoms: Atoms, stem: Path, labelling: Labelling
) -> tuple[list[Path], str]:
    """Write inputs for reference calculations on the structure that stopped a run.

    A structure that is too large is replaced by small cells around its most uncertain atoms. The
    files go into a new folder, STEM-to-label. Return them, and a sentence for the user.
    """
    try:
        cells = cells_at_worst(
            calculator, without_labels(atoms), labelling.max_atoms or DEFAULT_MAX_ATOMS
        )
        folder = free_name(f"{stem}-to-label")
        folder.mkdir()
        numbered_cells = enumerate(cells, 1)
        files = [
            labelling.write(folder / f"cell-{number}", cell) for number, cell in numbered_cells
        ]
    except InputError as error:
        return [], f"Nothing was written to label, since {error}."
    what = "small cells around its worst atoms" if cells[0].is_small_cell else "it"
    return files, f"{folder} holds {what}, to label and to add to the training data."


def work_for_one_run(folder: RunFolder, initial: Start, callback: Callback | None) -> Work:
    """Set up the run folder of a trajectory that learns on the fly, in ASE or in LAMMPS.

    ``initial`` holds the model that the run begins with, and its data.
    """
    if folder.store.labelling.max_atoms is None:
        folder.store.labelling = replace(folder.store.labelling, max_atoms=DEFAULT_MAX_ATOMS)
    work = Work(folder, initial, callback)
    work.prepare_to_learn()
    return work


def _run_guarded(
    calc: UncertainCalculator,
    start: Atoms,
    given: dict[str, Any],
    output: Output,
    labelling: Labelling,
) -> MDOutcome:
    """Run until the last step, or until the guard stops the run.

    ``given`` holds the arguments of `run_md` that the user set. ``output.last`` is the last frame
    of the run that is resumed, or None for a new run.
    """
    _check_can_resume_without_oracle(calc, output)
    stored = of_frame(output.last) if output.last else {}
    settings = _resolved_settings(calc, start, given, continued(given, stored, output.path))
    start = _checked_start(start, settings, output)
    calculator = _copy_with_bar_settings(calc, settings)
    if _resumes_with_another_model(calc, output):
        # The new model may get past the frame that stopped the old one, so that frame is removed.
        output.drop_untrusted_last_frame()
    atoms = _copy_with_info(start, settings.for_frames() | output.for_frames(labelling, None))
    atoms.info[MODEL_ID] = model_id(calculator)
    atoms.calc = calculator
    _warn_about_start(atoms, output)
    notes = [*_energy_jump_notes(calculator, output), *calculator.calibration.caveats]
    first_step = 0
    if output.last:
        first_step = int(output.last.info["step"])
        move_to(output.last, atoms)
    log = Log(output.path, settings)
    outcome, last_step = _integrate(atoms, settings, output, log, first_step)
    files: list[Path] = []
    note = ""
    if outcome.worst_atom is not None:
        stem = output.path.with_suffix("")
        files, note = write_to_label(calculator, outcome.atoms, stem, labelling)
    return MDOutcome(
        **vars(outcome),
        trajectory=output.path,
        time=last_step * (settings.timestep or 0),
        calculator=calculator,
        log=log.path,
        means=log.means(calculator, outcome.last_trusted or start),
        to_label=files,
        note=note,
        notes=notes,
    )


def _integrate(
    atoms: Atoms, settings: MDSettings, output: Output, log: Log, first_step: int
) -> tuple[Outcome, int]:
    """Run the dynamics under the guard. Return its outcome, and the step that was reached."""
    rng = np.random.default_rng([settings.seed, first_step])
    make_dynamics = settings.make_thermostat()
    dynamics = make_dynamics(atoms, rng, DynamicsState(first_step))
    # The ``pending`` file names the run folder of a run with an oracle, until a frame names it.
    output.pending.unlink(missing_ok=True)
    with _progress_bar(settings, first_step) as show_step:
        dynamics.attach(lambda: show_step(dynamics.nsteps), interval=PROGRESS_INTERVAL)
        dynamics.attach(lambda: log.add(atoms, dynamics.nsteps), interval=settings.interval)
        outcome = settings.make_guard().run(
            dynamics,
            max(settings.steps - first_step, 0),
            output.path,
            interval=settings.interval,
            append=output.last is not None,
            force=True,  # `Output` has already checked that the file may be written
        )
    log.keep_until(outcome.step - 1 if outcome.stopped else dynamics.nsteps)
    return outcome, dynamics.nsteps


def _run_with_learning(
    initial: Start,
    start: Atoms,
    given: dict[str, Any],
    output: Output,
    folder: RunFolder,
    callback: Callback | None,
) -> MDOutcome:
    """Run until the last step. Wherever the guard would stop, label, retrain and go on."""
    assert initial.calc is not None
    # Walkers are the MD runs of active learning. Here there is only one.
    if not output.resume and any(folder.path.glob("rounds/*/walkers.traj")):
        raise InputError(f"{folder.path} holds a run; pass --resume, or another --directory")
    values = _merged_with_stored_settings(given, output, folder)
    settings = _resolved_settings(initial.calc, start, given, values)
    start = _checked_start(start, settings, output)
    calculator = _copy_with_bar_settings(initial.calc, settings)
    check_can_learn_on_the_fly(calculator, settings.max_labels)
    frame_info = settings.for_frames() | output.for_frames(folder.store.labelling, folder.path)
    atoms = _copy_with_info(start, frame_info)
    _warn_about_start(atoms, output)
    log = Log(output.path, settings)
    initial = replace(initial, calc=calculator, seed=settings.seed)
    work = work_for_one_run(folder, initial, callback)
    work.prepare_to_learn([atoms])
    with folder.open():
        settings.store(folder)
    output.announce(folder.path)
    output.drop_untrusted_last_frame()
    _remember_energy_jump(work, output, folder)
    policy = TrajectoryPolicy(work, settings.make_guard(), settings.max_labels)
    first_step = int(output.last.info["step"]) if output.last else 0
    with _progress_bar(settings, first_step) as show_step:
        track = UserTrajectory(output, log, settings, frame_info, show_step)
        summary = policy.run_in_ase(settings, atoms, track)
    # A frame now names the run folder, so the ``pending`` file that did so is not needed.
    if output.last is not None and FOLDER_KEY in output.last.info:
        output.pending.unlink(missing_ok=True)
    stopped = summary.steps < settings.steps
    log.keep_until(summary.steps)
    latest = work.run.load()
    return MDOutcome(
        stopped=stopped,
        step=summary.steps,
        cause=summary.reason,
        atoms=summary.walkers[0],
        last_trusted=summary.walkers[0] if summary.steps else None,
        trajectory=output.path,
        time=summary.steps * (settings.timestep or 0),
        calculator=latest,
        log=log.path,
        means=log.means(latest, summary.walkers[0]),
        learning=summary,
        notes=[*folder.section("trajectory").get("notes", ()), *summary.notes],
        figures=policy.figures(summary, stopped),
    )


def _merged_with_stored_settings(
    given: dict[str, Any], output: Output, folder: RunFolder
) -> dict[str, Any]:
    """Add the settings that the trajectory and the run folder remember, and refuse conflicts."""
    changeable = changeable_settings(folder)
    stored_in_frame = of_frame(output.last) if output.last else {}
    values = continued(given, stored_in_frame, output.path, changeable)
    return continued(values, folder.section("md"), folder.path, changeable)


def _remember_energy_jump(work: Work, output: Output, folder: RunFolder) -> None:
    """Store a note if the folder's first model resumes the trajectory of another model."""
    if folder.records:  # the jumps of the folder's later models are in those records
        return
    notes = _energy_jump_notes(work.run.load(), output)
    if notes:
        with folder.open():
            folder.remember("trajectory", {"notes": notes})


def _without_none(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _resolved_settings(
    calc: UncertainCalculator, start: Atoms, given: Mapping[str, Any], values: dict[str, Any]
) -> MDSettings:
    """Complete ``values`` with defaults, and refuse any ``given`` argument that has no effect."""
    for name in ("alpha", "force_coverage"):
        values[name] = values.get(name) or getattr(calc.settings, name)
    settings = MDSettings.resolved(values, [start], FORCE_TOLERANCE)
    if settings.thermostat is None:
        raise InputError("that folder holds a run of other dynamics; use a new one")
    settings.check_all_are_used(given)
    return settings


def _checked_start(given: Atoms, settings: MDSettings, output: Output) -> Atoms:
    """Return the supercell that the run starts from. A resume may be given that cell itself."""
    is_repeated = output.last is not None and len(output.last) == len(given)
    start = given if is_repeated else supercell(given, settings.repeat)
    output.check_same_structure(start)
    settings.check_can_run(start)
    return start


def _copy_with_bar_settings(calc: UncertainCalculator, settings: MDSettings) -> UncertainCalculator:
    calculator = UncertainCalculator.of(calc.model)
    calculator.set(alpha=settings.alpha, force_coverage=settings.force_coverage)
    return calculator


def _copy_with_info(start: Atoms, frame_info: Mapping[str, Any]) -> Atoms:
    """Return a copy with ``frame_info`` added to its ``info``, and all None values removed."""
    atoms = start.copy()
    atoms.info = _without_none(**{**atoms.info, **frame_info})
    return atoms


def _warn_about_start(atoms: Atoms, output: Output) -> None:
    """Warn if the start's momenta are used, or if the output cannot hold its constraints."""
    if atoms.get_momenta().any() and output.last is None:
        message = f"starting with the file's momenta, at {atoms.get_temperature():.0f} K"
        warnings.warn(message, AseUqWarning, stacklevel=4)
    lost = unwritable_constraints(atoms)
    if lost and output.path.suffix.endswith("xyz"):
        message = f"{output.path} cannot hold the constraint {lost[0]}; a .traj can"
        warnings.warn(message, AseUqWarning, stacklevel=4)


def _resumes_with_another_model(calc: UncertainCalculator, output: Output) -> bool:
    """Tell whether the trajectory's last frame names another model than ``calc``."""
    if not output.last:
        return False
    return output.last.info.get(MODEL_ID, model_id(calc)) != model_id(calc)


def _energy_jump_notes(calc: UncertainCalculator, output: Output) -> list[str]:
    """Return a note on the jump in energy when another model resumes a run, unless it is small."""
    last = output.last
    if last is None or not _resumes_with_another_model(calc, output):
        return []
    jump = calc.get_potential_energy(without_labels(last)) - last.get_potential_energy()
    if abs(jump) <= LEAST_REPORTED_ENERGY_JUMP * len(last):
        return []
    return [
        f"another model goes on after step {last.info['step']}, so the energy jumps there by "
        f"{jump:+.4g} eV"
    ]


def _check_can_resume_without_oracle(calc: UncertainCalculator, output: Output) -> None:
    """Refuse to resume a run that had an oracle with its outdated first model, or with no frame."""
    folder = output.earlier_folder
    if folder is None:
        return
    models = sorted(folder.glob("rounds/*/model.uq"))
    was_retrained = len(models) > 1
    if was_retrained and _first_model_id(folder) == "#" + calc.potential.fingerprint:
        remedy = f"pass its latest model, {models[-1]}"
    elif output.last is None:
        remedy = f"delete {output.pending}"
    else:
        return
    raise InputError(
        f"this run learns from an oracle, in {folder}. Name the oracle again (--oracle). To go "
        f"on without one, {remedy}"
    )


def _first_model_id(folder: Path) -> str | None:
    """Return "#" and the fingerprint of the model that a run folder began with."""
    return RunFolder(folder).section("learner").get("model")


@contextmanager
def _progress_bar(settings: MDSettings, first_step: int) -> Iterator[Callable[[int], Any]]:
    """Show a progress bar on a terminal, and yield a function that moves it to a step."""
    total = max(settings.steps, first_step)
    with tqdm(total=total, initial=first_step, unit="step", disable=None, leave=False) as bar:
        yield lambda step: bar.update(step - bar.n)
