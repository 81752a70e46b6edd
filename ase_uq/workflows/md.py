"""`run_md`: guarded molecular dynamics that resumes, and with an oracle learns on the fly."""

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
from ase_uq.learning.md.energy_zero import LEAST_JUMP
from ase_uq.learning.md.output import FOLDER_KEY, Output, move_to
from ase_uq.learning.md.settings import MDSettings, changeable_in, continued, of_frame
from ase_uq.learning.md.tracks import OneTrajectory
from ase_uq.learning.md.unbroken import TrajectoryPolicy, check_it_can_start
from ase_uq.learning.places import cells_at_worst
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.summary import Summary
from ase_uq.learning.work import Callback, Start, Work
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.reference.writing import write_input
from ase_uq.storage.files import PathLike, free_name
from ase_uq.structures.supercells import repeat_counts, supercell

MAX_ATOMS = 200
"""What DFT can afford, unless the user says otherwise."""


@dataclass(frozen=True, kw_only=True)
class MDOutcome(Outcome):
    """How `run_md` ended. It is the guard's `Outcome`, with the run's files and labels."""

    trajectory: Path
    time: float
    """fs from the start of the run."""
    calculator: UncertainCalculator = field(repr=False)
    """The latest model."""
    learning: Summary | None = None
    """With an oracle: what was learned, and what the final audit found."""
    figures: dict[str, Any] = field(default_factory=dict, repr=False)
    """With an oracle: the content of the run folder's ``summary.json``."""
    to_label: list[Path] = field(default_factory=list)
    """Without an oracle: the structures that a stop has written out."""
    note: str = ""
    """What those are, or why there are none."""
    notes: list[str] = field(default_factory=list)
    """What a reader of the trajectory's energies and of the latest model's bars should know."""

    @property
    def labels(self) -> int:
        """The labels in the run's folder."""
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
    given = _given(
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
    for_learning = _given(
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
            return _guarded(calc, atoms, given, trajectory, labelling)
        folder = RunFolder(directory or trajectory.default_folder(), labelling)
        first = Start(calc, training, calibration, fit_options, needs_data=False)
        return _learning(first, atoms, given, trajectory, folder, callback)


def write_to_label(
    calculator: UncertainCalculator, atoms: Atoms, stem: Path, labelling: Labelling
) -> tuple[list[Path], str]:
    """Write what to label of the structure that stopped a run. Return the files and a note."""
    format = labelling.format or "extxyz"
    try:
        cells = cells_at_worst(calculator, without_labels(atoms), labelling.max_atoms or MAX_ATOMS)
        folder = free_name(f"{stem}-to-label")
        folder.mkdir()
        files = [folder / f"cell-{index + 1}.{format}" for index in range(len(cells))]
        for path, cell in zip(files, cells, strict=True):
            write_input(path, cell.atoms, format, labelling.write_options or {})
    except InputError as error:
        return [], f"Nothing was written to label, since {error}."
    what = "small cells around its worst atoms" if cells[0].is_small_cell else "it"
    return files, f"{folder} holds {what}, to label and to add to the training data."


def work_for_one_run(folder: RunFolder, first: Start, callback: Callback | None) -> Work:
    """Set up the folder of a trajectory that learns on the fly, in any engine."""
    if folder.store.labelling.max_atoms is None:
        folder.store.labelling = replace(folder.store.labelling, max_atoms=MAX_ATOMS)
    work = Work(folder, first, callback)
    work.prepare_to_learn()
    return work


def _guarded(
    calc: UncertainCalculator,
    start: Atoms,
    given: dict[str, Any],
    output: Output,
    labelling: Labelling,
) -> MDOutcome:
    """Run until the last step, or until the guard objects."""
    _check_no_oracle_is_lacking(calc, output)
    stored = of_frame(output.last) if output.last else {}
    settings = _resolved(calc, start, given, continued(given, stored, output.path))
    start = _checked_start(start, settings, output)
    calculator = _with_settings(calc, settings)
    if output.last and output.last.info.get(MODEL_ID, model_id(calc)) != model_id(calc):
        output.drop_offender()  # another model may get past it
    atoms = _stating(start, settings.for_frames() | output.for_frames(labelling, None))
    atoms.info[MODEL_ID] = model_id(calculator)
    atoms.calc = calculator
    _give_notes(atoms, output)
    notes = [*_jump_at_resume(calculator, output), *calculator.calibration.caveats]
    first_step = 0
    if output.last:
        first_step = int(output.last.info["step"])
        move_to(output.last, atoms)
    rng = np.random.default_rng([settings.seed, first_step])
    dynamics = settings.make_thermostat()(atoms, rng, DynamicsState(first_step))
    output.pending.unlink(missing_ok=True)
    with _progress(settings, first_step) as show:
        dynamics.attach(lambda: show(dynamics.nsteps), interval=10)
        outcome = settings.make_guard().run(
            dynamics,
            max(settings.steps - first_step, 0),
            output.path,
            interval=settings.interval,
            append=output.last is not None,
            force=True,  # `Output` has made its own check
        )
    files: list[Path] = []
    note = ""
    if outcome.worst_atom is not None:
        stem = output.path.with_suffix("")
        files, note = write_to_label(calculator, outcome.atoms, stem, labelling)
    return MDOutcome(
        **vars(outcome),
        trajectory=output.path,
        time=dynamics.nsteps * (settings.timestep or 0),
        calculator=calculator,
        to_label=files,
        note=note,
        notes=notes,
    )


def _learning(
    first: Start,
    start: Atoms,
    given: dict[str, Any],
    output: Output,
    folder: RunFolder,
    callback: Callback | None,
) -> MDOutcome:
    """Run until the last step, and label and retrain where the guard objects."""
    assert first.calc is not None
    if not output.resume and any(folder.path.glob("rounds/*/walkers.traj")):
        raise InputError(f"{folder.path} holds a run; pass --resume, or another --directory")
    changeable = changeable_in(folder)
    values = continued(given, of_frame(output.last) if output.last else {}, output.path, changeable)
    values = continued(values, folder.section("md"), folder.path, changeable)
    settings = _resolved(first.calc, start, given, values)
    start = _checked_start(start, settings, output)
    calculator = _with_settings(first.calc, settings)
    check_it_can_start(calculator, settings.max_labels)
    stated = settings.for_frames() | output.for_frames(folder.store.labelling, folder.path)
    atoms = _stating(start, stated)
    _give_notes(atoms, output)
    work = work_for_one_run(folder, replace(first, calc=calculator, seed=settings.seed), callback)
    work.prepare_to_learn([atoms])
    with folder.open():
        settings.store(folder)
    output.announce(folder.path)
    output.drop_offender()
    # The folder's later models have their jumps in its records.
    jump = [] if folder.records else _jump_at_resume(work.run.load(), output)
    if jump:
        with folder.open():
            folder.remember("trajectory", {"notes": jump})
    policy = TrajectoryPolicy(work, settings.make_guard(), settings.max_labels)
    with _progress(settings, int(output.last.info["step"]) if output.last else 0) as show:
        track = OneTrajectory(output, settings, stated, show)
        summary = policy.run_in_ase(settings, atoms, track)
    if output.last is not None and FOLDER_KEY in output.last.info:
        output.pending.unlink(missing_ok=True)
    stopped = summary.steps < settings.steps
    return MDOutcome(
        stopped=stopped,
        step=summary.steps,
        cause=summary.reason,
        atoms=summary.walkers[0],
        last_trusted=summary.walkers[0] if summary.steps else None,
        trajectory=output.path,
        time=summary.steps * (settings.timestep or 0),
        calculator=work.run.load(),
        learning=summary,
        notes=[*folder.section("trajectory").get("notes", ()), *summary.notes],
        figures=policy.figures(summary, stopped),
    )


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _resolved(
    calc: UncertainCalculator, start: Atoms, given: Mapping[str, Any], values: dict[str, Any]
) -> MDSettings:
    for name in ("alpha", "force_coverage"):
        values[name] = values.get(name) or getattr(calc.settings, name)
    settings = MDSettings.resolved(values, [start], FORCE_TOLERANCE)
    if settings.thermostat is None:
        raise InputError("that folder holds a run of other dynamics; use a new one")
    settings.check_all_are_used(given)
    return settings


def _checked_start(given: Atoms, settings: MDSettings, output: Output) -> Atoms:
    """Return the start as the run repeats it. A resume may also be given the supercell itself."""
    is_repeated = output.last is not None and len(output.last) == len(given)
    start = given if is_repeated else supercell(given, settings.repeat)
    output.check_it_is_of(start)
    settings.check_can_run(start)
    return start


def _with_settings(calc: UncertainCalculator, settings: MDSettings) -> UncertainCalculator:
    calculator = UncertainCalculator.of(calc.model)
    calculator.set(alpha=settings.alpha, force_coverage=settings.force_coverage)
    return calculator


def _stating(start: Atoms, stated: Mapping[str, Any]) -> Atoms:
    """Return a copy whose ``info`` has these keys, and lacks those whose value is None."""
    atoms = start.copy()
    atoms.info = _given(**{**atoms.info, **stated})
    return atoms


def _give_notes(atoms: Atoms, output: Output) -> None:
    if atoms.get_momenta().any() and output.last is None:
        message = f"starting with the file's momenta, at {atoms.get_temperature():.0f} K"
        warnings.warn(message, AseUqWarning, stacklevel=4)
    lost = unwritable_constraints(atoms)
    if lost and output.path.suffix.endswith("xyz"):
        message = f"{output.path} cannot hold the constraint {lost[0]}; a .traj can"
        warnings.warn(message, AseUqWarning, stacklevel=4)


def _jump_at_resume(calc: UncertainCalculator, output: Output) -> list[str]:
    """Say by how much the energy jumps, if another model than the last frame's goes on."""
    last = output.last
    if last is None or last.info.get(MODEL_ID, model_id(calc)) == model_id(calc):
        return []
    jump = calc.get_potential_energy(without_labels(last)) - last.get_potential_energy()
    if abs(jump) <= LEAST_JUMP * len(last):
        return []
    return [
        f"another model goes on after step {last.info['step']}, so the energy jumps there by "
        f"{jump:+.4g} eV"
    ]


def _check_no_oracle_is_lacking(calc: UncertainCalculator, output: Output) -> None:
    """Refuse to go on with a model that the run has left behind."""
    folder = output.earlier_folder
    if folder is None:
        return
    models = sorted(folder.glob("rounds/*/model.uq"))
    is_behind = len(models) > 1 and _first_model(folder) == "#" + calc.potential.fingerprint
    if is_behind or output.last is None:
        way_out = (
            f"pass its latest model, {models[-1]}" if is_behind else f"delete {output.pending}"
        )
        raise InputError(
            f"this run learns from an oracle, in {folder}. Name the oracle again (--oracle). To go "
            f"on without one, {way_out}"
        )


def _first_model(folder: Path) -> str | None:
    return RunFolder(folder).section("learner").get("model")


@contextmanager
def _progress(settings: MDSettings, first_step: int) -> Iterator[Callable[[int], Any]]:
    total = max(settings.steps, first_step)
    with tqdm(total=total, initial=first_step, unit="step", disable=None, leave=False) as bar:
        yield lambda step: bar.update(step - bar.n)
