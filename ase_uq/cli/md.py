"""Run Langevin MD that stops before the forces are wrong.

A stop is a result, not an error: the exit status is 0, and the last frame is the offending one.

examples:
  ase-uq md model.uq start.xyz --temperature 300 --steps 100000 -o md.extxyz
  ase-uq md model.uq start.xyz --temperature 600 --tolerance 0.3
  ase-uq md model.uq crystal.xyz --pressure 0 --temperature 300 --final-temperature 1800
  ase-uq md model.uq start.xyz --temperature 300 --steps 200000 -o md.extxyz --resume
"""

from __future__ import annotations

import argparse
import sqlite3
import warnings
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase_uq.cli import models, options
from ase_uq.errors import AseUqWarning, InputError

if TYPE_CHECKING:
    from ase import Atoms

    from ase_uq import Guard
    from ase_uq.dynamics import Thermostat

FLAGS = {
    "timestep_fs": "--timestep",
    "thermostat_K": "--temperature",
    "final_thermostat_K": "--final-temperature",
    "ramp_steps": "--ramp-steps",
    "friction_per_fs": "--friction",
    "barostat_GPa": "--pressure",
    "bar_alpha": "--alpha",
}
"""What each frame states of its run, and a resume must keep."""
OPTIONAL = ("final_thermostat_K", "ramp_steps", "barostat_GPa")
"""A frame leaves these out if its run has no ramp or no barostat."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model file")
    parser.add_argument("structure", type=Path, help="a file whose last frame is the start")
    options.add_output(
        parser, "the .extxyz, .traj, .db or .csv trajectory (md.extxyz)", default=Path("md.extxyz")
    )
    parser.add_argument(
        "--interval", type=options.count, default=10, help="steps between saved frames (10)"
    )
    parser.add_argument(
        "--resume",
        "--continue",
        action="store_true",
        help="go on from the output's last frame, if it has one; --steps counts from the start",
    )
    add_dynamics(parser)
    parser.add_argument("--seed", type=options.seed, default=0, help="for the thermostat (0)")
    options.add_elements(parser)
    options.add_bars(parser)
    models.add_arguments(parser)


def add_dynamics(parser: argparse.ArgumentParser, tolerance: str = "--tolerance") -> None:
    group = parser.add_argument_group("dynamics")
    group.add_argument("--steps", type=options.count, default=10_000, help="at most (10000)")
    group.add_argument("--temperature", type=options.positive, default=300.0, help="in K (300)")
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
    group.add_argument("--friction", type=options.positive, default=0.01, help="in 1/fs (0.01)")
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
    from ase_uq.dynamics import Thermostat

    final = arguments.final_temperature
    own = arguments.temperature, arguments.timestep, arguments.friction, arguments.pressure
    return Thermostat(*own, final, arguments.ramp_steps or (final and arguments.steps))


def make_guard(arguments: argparse.Namespace) -> Guard:
    from ase_uq import Guard

    limits = arguments.max_uncertainty, arguments.max_force_uncertainty, arguments.max_novelty
    return Guard(*limits, tolerance=arguments.guard_tolerance)


def run(arguments: argparse.Namespace) -> None:
    inputs = [arguments.model, arguments.structure]
    options.check_output(
        arguments.output, arguments.force or arguments.resume, inputs, " or --resume"
    )

    from ase_uq.learning.storage.lock import locked

    lock = arguments.output.with_name(f".{arguments.output.name}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(lock, patience=0.2))
        except TimeoutError:
            raise InputError(f"another running process is writing {arguments.output}") from None
        stack.callback(lock.unlink, missing_ok=True)
        _run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    import numpy as np
    from ase import units
    from tqdm import tqdm

    from ase_uq.data.reading import read_structures
    from ase_uq.data.writing import unwritable_constraints

    atoms = read_structures(arguments.structure, arguments.elements)[-1].copy()
    last = _last_frame(arguments.output) if arguments.resume else None
    stated = _stated_conditions(last) if last else {}
    first, resume = _go_on(atoms, last) if last else 0, last is not None
    atoms.calc = models.load(arguments.model, arguments)
    atoms.calc.set(**options.bar_settings(arguments))
    if atoms.get_momenta().any() and not resume:
        message = f"starting with the file's momenta, at {atoms.get_temperature():.0f} K"
        warnings.warn(message, AseUqWarning, stacklevel=1)
    if arguments.output.suffix.endswith("xyz") and (lost := unwritable_constraints(atoms)):
        message = f"{arguments.output} cannot hold the constraint {lost[0]}; a .traj can"
        warnings.warn(message, AseUqWarning, stacklevel=1)
    rng = np.random.default_rng([arguments.seed, first])
    dynamics = (thermostat := make_thermostat(arguments))(atoms, rng)
    conditions = {
        "timestep_fs": round(dynamics.dt / units.fs, 9),
        "thermostat_K": thermostat.temperature,
        "final_thermostat_K": thermostat.final_temperature,
        "ramp_steps": thermostat.ramp_steps,
        "friction_per_fs": arguments.friction,
        "barostat_GPa": thermostat.pressure,
        "bar_alpha": atoms.calc.settings.alpha,
        "model_id": "#" + atoms.calc.potential.fingerprint[:12],
    }
    _check_conditions(conditions, conditions | stated)
    atoms.info = {k: v for k, v in (atoms.info | conditions).items() if v is not None}
    dynamics.nsteps, steps = first, max(arguments.steps - first, 0)
    with tqdm(total=first + steps, initial=first, unit="step", disable=None, leave=False) as bar:
        dynamics.attach(lambda: bar.update(dynamics.nsteps - bar.n), interval=10)
        try:
            outcome = make_guard(arguments).run(
                dynamics, steps, arguments.output, interval=arguments.interval, append=resume
            )
        except KeyboardInterrupt:
            raise KeyboardInterrupt(
                f"--resume goes on from the end of {arguments.output}"
            ) from None
        except (OSError, sqlite3.Error) as error:
            raise OSError(f"cannot write {arguments.output} ({error}); see --resume") from error
    results: dict[str, Any] = {
        name: getattr(outcome, name) for name in ("stopped", "step", "reason", "worst_atom")
    }
    results |= {"time_fs": dynamics.get_time() / units.fs, "trajectory": str(arguments.output)}
    text = f"MD {outcome}.\nSaved {results['time_fs']:g} fs in {arguments.output}"
    options.report(arguments, results, text)


def _stated_conditions(frame: Atoms) -> dict[str, Any]:
    """Return the conditions that a frame holds a resume to. An older frame states fewer."""
    stated = {name: frame.info[name] for name in (*FLAGS, "model_id") if name in frame.info}
    if "model_id" not in stated:  # the first release wrote only the time step
        return stated
    return dict.fromkeys(OPTIONAL) | stated


def _check_conditions(now: dict[str, Any], before: dict[str, Any]) -> None:
    if before["model_id"] != now["model_id"]:
        raise InputError("cannot resume: the run was made with another model; choose a new output")
    for name, flag in FLAGS.items():
        if (then := before[name]) != now[name]:
            change = f"leave out {flag}" if then is None else f"pass {flag} {then:g}"
            raise InputError(f"to resume, {change}, as before")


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


def _go_on(atoms: Atoms, last: Atoms) -> int:
    """Move the atoms to the last frame of their trajectory, and return its step."""
    if "step" not in last.info or list(last.numbers) != list(atoms.numbers):
        raise InputError("cannot resume: the output is no md run of these atoms")
    atoms.positions, atoms.cell = last.positions, last.cell
    atoms.constraints = atoms.constraints or last.constraints
    atoms.set_momenta(last.get_momenta(), apply_constraint=False)
    return int(last.info["step"])
