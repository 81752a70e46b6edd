"""Run MD that stops before the forces are wrong.

A stop is a result, not an error: the exit status is 0, and the last frame is the offending one.
With --oracle, the run labels and retrains where it would stop, and goes on.

examples:
  ase-uq md model.uq large.xyz --temperature 1800 --oracle my_dft:make --max-atoms 128
  ase-uq md model.uq start.xyz --temperature 300 --steps 100000 -o md.extxyz
  ase-uq md model.uq start.xyz --temperature 600 --tolerance 0.3
  ase-uq md model.uq warm.extxyz --thermostat nve
  ase-uq md model.uq crystal.xyz --pressure 0 --temperature 300 --final-temperature 1800
  ase-uq md model.uq start.xyz --steps 200000 -o md.extxyz --resume
"""

from __future__ import annotations

import argparse
import sqlite3
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ase_uq.cli import mending, models, options
from ase_uq.errors import AseUqWarning, InputError

if TYPE_CHECKING:
    from ase import Atoms

    from ase_uq import Guard
    from ase_uq.dynamics import Thermostat


class Setting(NamedTuple):
    """An argument that each frame states of its run, and a resume keeps."""

    name: str
    flag: str
    convert: Callable[[Any], Any]


SETTINGS = {
    "thermostat": Setting("thermostat", "--thermostat", str),
    "timestep_fs": Setting("timestep", "--timestep", float),
    "thermostat_K": Setting("temperature", "--temperature", float),
    "final_thermostat_K": Setting("final_temperature", "--final-temperature", float),
    "ramp_steps": Setting("ramp_steps", "--ramp-steps", int),
    "friction_per_fs": Setting("friction", "--friction", float),
    "barostat_GPa": Setting("pressure", "--pressure", float),
    "bar_alpha": Setting("alpha", "--alpha", float),
    "bar_coverage": Setting("force_coverage", "--force-coverage", str),
    "guard_tolerance": Setting("guard_tolerance", "--tolerance", float),
    "guard_max_uncertainty": Setting("max_uncertainty", "--max-uncertainty", float),
    "guard_max_force_bar": Setting("max_force_uncertainty", "--max-force-uncertainty", float),
    "guard_max_novelty": Setting("max_novelty", "--max-novelty", float),
    "frame_interval": Setting("interval", "--interval", int),
    "thermostat_seed": Setting("seed", "--seed", int),
}
"""By their keys in ``info``. A frame leaves out those that its run does not use."""
TEMPERATURE, INTERVAL = 300.0, 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help=models.MODEL)
    parser.add_argument("structure", type=Path, help="a file whose last frame is the start")
    options.add_output(
        parser, "the .extxyz, .traj, .db or .csv trajectory (md.extxyz)", default=Path("md.extxyz")
    )
    parser.add_argument("--interval", type=options.count, help="steps between saved frames (10)")
    parser.add_argument(
        "--resume",
        "--continue",
        action="store_true",
        help="go on from the output's last frame, with its settings; --steps counts from the start",
    )
    add_dynamics(parser)
    parser.add_argument("--seed", type=options.seed, help="for the thermostat (0)")
    mending.add_arguments(parser, "OUTPUT-labels")
    options.add_labels(parser)
    options.add_bars(parser)
    models.add_arguments(parser)


def add_dynamics(parser: argparse.ArgumentParser, tolerance: str = "--tolerance") -> None:
    group = parser.add_argument_group("dynamics")
    group.add_argument("--steps", type=options.count, default=10_000, help="at most (10000)")
    group.add_argument(
        "--thermostat",
        choices=("bussi", "langevin", "nve"),
        help="bussi (the default) leaves diffusion as it is, langevin slows it, and nve is none",
    )
    group.add_argument("--temperature", type=options.positive, help="in K (300)")
    group.add_argument(
        "--final-temperature", type=options.positive, metavar="K", help="ramp evenly to this"
    )
    group.add_argument("--ramp-steps", type=options.count, help="the ramp's length (all steps)")
    group.add_argument(
        "--pressure", type=options.finite, help="keep this pressure, in GPa (the cell is fixed)"
    )
    group.add_argument(
        "--timestep", type=options.positive, help="in fs (0.5 with hydrogen, otherwise 2)"
    )
    group.add_argument(
        "--friction", type=options.positive, help="the thermostat's rate, in 1/fs (0.01)"
    )
    add_guard(parser, tolerance)


def add_guard(parser: argparse.ArgumentParser, tolerance: str = "--tolerance") -> None:
    group = parser.add_argument_group("guard (with none of these, the tolerance is 1 eV/Å)")
    group.add_argument(
        tolerance,
        dest="guard_tolerance",
        type=options.positive,
        metavar="ERROR",
        help="stop before an atom's true force error passes this, in eV/Å",
    )
    group.add_argument("--max-uncertainty", type=options.positive, help="on the energy bar, in eV")
    group.add_argument("--max-force-uncertainty", type=options.positive, help="in eV/Å")
    group.add_argument("--max-novelty", type=options.positive, help="1 is the edge of the data")


def make_thermostat(arguments: argparse.Namespace) -> Thermostat:
    from ase_uq.dynamics import FRICTION, Thermostat

    final = arguments.final_temperature
    return Thermostat(
        temperature=arguments.temperature or TEMPERATURE,
        timestep=arguments.timestep,
        friction=arguments.friction or FRICTION,
        pressure=arguments.pressure,
        final_temperature=final,
        ramp_steps=arguments.ramp_steps or (final and arguments.steps),
        kind=arguments.thermostat,
    )


def make_guard(arguments: argparse.Namespace) -> Guard:
    from ase_uq import Guard

    limits = arguments.max_uncertainty, arguments.max_force_uncertainty, arguments.max_novelty
    return Guard(*limits, tolerance=arguments.guard_tolerance)


def run(arguments: argparse.Namespace) -> None:
    inputs = [arguments.model, arguments.structure, *mending.inputs(arguments)]
    if arguments.oracle and arguments.output.suffix == ".csv":
        raise InputError("--oracle needs a trajectory with positions, and a .csv holds none")
    options.check_output(
        arguments.output, arguments.force or arguments.resume, inputs, " or --resume"
    )

    from ase_uq.storage.lock import locked

    lock = arguments.output.with_name(f".{arguments.output.name}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(lock, patience=0.2))
        except TimeoutError:
            raise InputError(f"another running process is writing {arguments.output}") from None
        try:
            _run(arguments)
        finally:
            stack.close()  # Windows cannot delete a file that is open
            with suppress(PermissionError):  # the next run has opened it already
                lock.unlink(missing_ok=True)


def _run(arguments: argparse.Namespace) -> None:
    import numpy as np
    from ase import units
    from tqdm import tqdm

    from ase_uq.data.reading import read_structures
    from ase_uq.data.writing import unwritable_constraints
    from ase_uq.guard.trajectories import MODEL_ID, model_id

    start = read_structures(arguments.structure, arguments.elements)[-1].copy()
    calculator = models.load(arguments.model, arguments)
    last = _frame_to_go_on_from(arguments, start, model_id(calculator))
    atoms, first = start.copy(), int(last.info["step"]) if last else 0
    if last:
        _go_on(atoms, last)
    atoms.calc = calculator
    calculator.set(**options.bar_settings(arguments))
    if atoms.get_momenta().any() and not last:
        message = f"starting with the file's momenta, at {atoms.get_temperature():.0f} K"
        warnings.warn(message, AseUqWarning, stacklevel=1)
    if arguments.output.suffix.endswith("xyz") and (lost := unwritable_constraints(atoms)):
        message = f"{arguments.output} cannot hold the constraint {lost[0]}; a .traj can"
        warnings.warn(message, AseUqWarning, stacklevel=1)
    arguments.seed, arguments.interval = arguments.seed or 0, arguments.interval or INTERVAL
    thermostat, guard = make_thermostat(arguments), make_guard(arguments)
    dynamics = thermostat(atoms, np.random.default_rng([arguments.seed, first]))
    conditions = _conditions(arguments, thermostat, guard, dynamics)
    conditions[MODEL_ID] = model_id(calculator)
    start.info = atoms.info = {k: v for k, v in (atoms.info | conditions).items() if v is not None}
    dynamics.nsteps, steps = first, max(arguments.steps - first, 0)
    with tqdm(total=first + steps, initial=first, unit="step", disable=None, leave=False) as bar:

        def show(step: int) -> None:
            bar.update(step - bar.n)

        try:
            if arguments.oracle:
                results, text = mending.run_md(
                    arguments, calculator, thermostat, guard, start, last, show
                )
            else:
                dynamics.attach(lambda: show(dynamics.nsteps), interval=10)
                results, text = _guarded(arguments, guard, dynamics, steps, append=bool(last))
        except KeyboardInterrupt:
            raise KeyboardInterrupt(
                f"--resume goes on from the end of {arguments.output}"
            ) from None
        except (OSError, sqlite3.Error) as error:
            raise OSError(f"cannot write {arguments.output} ({error}); see --resume") from error
    steps = results["step"] if arguments.oracle else dynamics.nsteps
    results |= {"time_fs": steps * dynamics.dt / units.fs, "trajectory": str(arguments.output)}
    results["notes"] = models.notes(calculator)
    saved = f"Saved {results['time_fs']:g} fs in {arguments.output}"
    options.report(arguments, results, "\n".join([text, *results["notes"], saved]))


def _guarded(
    arguments: argparse.Namespace, guard: Guard, dynamics: Any, steps: int, append: bool
) -> tuple[dict[str, Any], str]:
    # The output has passed the command's own check, which knows of --force.
    outcome = guard.run(
        dynamics, steps, arguments.output, interval=arguments.interval, append=append, force=True
    )
    results = {name: getattr(outcome, name) for name in ("stopped", "step", "reason", "worst_atom")}
    text = f"MD {outcome}."
    if outcome.worst_atom is not None:
        stem = arguments.output.with_suffix("")
        files, note = mending.write_cells(arguments, dynamics.atoms.calc, outcome.atoms, stem)
        results["to_label"] = list(map(str, files))
        text += f"\n{note}" + " Then --resume takes the retrained model." * bool(files)
    return results, text


def _conditions(
    arguments: argparse.Namespace, thermostat: Thermostat, guard: Guard, dynamics: Any
) -> dict[str, Any]:
    """Return the `SETTINGS` of a run, with None for those not in use."""
    from ase import units

    from ase_uq.dynamics import KINDS

    atoms = dynamics.atoms
    has_bath = thermostat.kind != "nve"
    return {
        "thermostat": thermostat.kind or KINDS[0],
        "timestep_fs": round(dynamics.dt / units.fs, 9),
        "thermostat_K": thermostat.temperature if has_bath else None,
        "final_thermostat_K": thermostat.final_temperature,
        "ramp_steps": thermostat.ramp_steps,
        "friction_per_fs": thermostat.friction if has_bath else None,
        "barostat_GPa": thermostat.pressure,
        "bar_alpha": atoms.calc.settings.alpha,
        "bar_coverage": atoms.calc.settings.force_coverage,
        "guard_tolerance": guard.limits(atoms.calc).get("force_error"),
        "guard_max_uncertainty": guard.max_uncertainty,
        "guard_max_force_bar": guard.max_force_uncertainty,
        "guard_max_novelty": guard.max_novelty,
        "frame_interval": arguments.interval,
        "thermostat_seed": arguments.seed,
    }


def _stated_settings(frame: Atoms) -> dict[str, Any]:
    """Return the settings that a frame holds a resume to, with None for those not in use."""
    info = frame.info
    stated = {key: own.convert(info[key]) for key, own in SETTINGS.items() if key in info}
    if "thermostat" not in stated:  # earlier releases ran only Langevin, and stated less
        optional = ("final_thermostat_K", "ramp_steps", "barostat_GPa") * ("model_id" in info)
        return dict.fromkeys(optional) | stated | {"thermostat": "langevin"}
    # Without a thermostat, the temperature has done its work at the start.
    free = ("thermostat_K", "friction_per_fs") * (stated["thermostat"] == "nve")
    return {key: stated.get(key) for key in SETTINGS if key not in free}


def _keep_settings(arguments: argparse.Namespace, last: Atoms) -> None:
    """Put the run's own settings in the arguments, and refuse any that differ from them."""
    for key, before in _stated_settings(last).items():
        name, flag, _ = SETTINGS[key]
        given = getattr(arguments, name)
        if _as_text(given) not in (None, _as_text(before)):
            change = f"leave out {flag}" if before is None else f"pass {flag} {_as_text(before)}"
            raise InputError(f"to resume, {change}, as before, or start anew from the last frame")
        setattr(arguments, name, before)


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def _frame_to_go_on_from(arguments: argparse.Namespace, start: Atoms, model: str) -> Atoms | None:
    """Return the output's last frame, and put its settings in the arguments.

    The frame that stopped the run gives way, if another model or an oracle can get past it.
    """
    from ase_uq.data.writing import drop_last_frame
    from ase_uq.guard.trajectories import MODEL_ID

    if not arguments.resume or (last := _last_frame(arguments.output)) is None:
        return None
    if "step" not in last.info or list(last.numbers) != list(start.numbers):
        raise InputError("cannot resume: the output is no md run of these atoms")
    _keep_settings(arguments, last)
    can_pass = arguments.oracle or last.info.get(MODEL_ID, model) != model
    if can_pass and not last.info.get("trusted", True):
        drop_last_frame(arguments.output)
        return _last_frame(arguments.output)
    return last


def _last_frame(trajectory: Path) -> Atoms | None:
    from ase_uq.data.reading import stream_structures
    from ase_uq.data.writing import drop_torn_frame

    if trajectory.suffix == ".csv":
        raise InputError(f"cannot resume from {trajectory}: a .csv holds no positions")
    if trajectory.exists() and trajectory.suffix.endswith("xyz"):
        with trajectory.open("rb") as stream:
            written_by_md = b"timestep_fs=" in stream.readline(100) + stream.readline()
        if written_by_md:
            drop_torn_frame(trajectory)
    if not trajectory.exists() or not trajectory.stat().st_size:
        return None
    return deque(stream_structures([trajectory]), maxlen=1)[0]


def _go_on(atoms: Atoms, last: Atoms) -> None:
    """Move the atoms to the last frame of their trajectory."""
    atoms.positions, atoms.cell = last.positions, last.cell
    atoms.constraints = atoms.constraints or last.constraints
    atoms.set_momenta(last.get_momenta(), apply_constraint=False)
