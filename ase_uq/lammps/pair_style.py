"""`attach`: the model as ML-IAP's unified pair style, and the guard as a ``fix halt``."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.writing import frame_writer
from ase_uq.errors import AseUqError, InputError, MissingPackageError, check_counts
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import Objection, Outcome, exceeded, objection, too_rough
from ase_uq.lammps.bars import GatheredCell
from ase_uq.lammps.domain import Domain
from ase_uq.potentials.base import REACH
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.storage.files import PathLike, check_folder, numbered, replacing
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.shipped import is_shipped

INSTALL = "conda-forge's lammps has all that is needed, on Linux"
STUDENT = "A fast student of it does: ase-uq train my_dft/ --base {base} --student"
COLUMNS = ("force_uncertainty", "novelty")
FILES = ("stopped", "last-trusted")
MOST_STEPS = 10**12


def attach(
    lmp: Any,
    model: PathLike | UncertainCalculator,
    elements: Sequence[str],
    *,
    guard: Guard | None = None,
    every: int | None = 10,
    directory: PathLike = ".",
    single_precision: bool = False,
) -> PairStyle:
    """Make a model the pair style of a `lammps` object that has its box. All ranks call this.

    Parameters
    ----------
    model
        A model file of the own potential, or its calculator.
    elements
        One symbol for each atom type.
    guard
        Ends a run where it objects, and writes ``stopped.extxyz`` and ``last-trusted.extxyz`` to
        ``directory``; later stops are numbered. The result's ``outcome`` then says why.
    every
        The steps between two sets of bars, which a dump can write as ``c_force_uncertainty`` and
        ``c_novelty``. None takes no bars.
    single_precision
        Saves about 40% of the time. Forces then differ from ASE's by some 10⁻⁵ eV/Å, which is too
        rough only for finite differences and very tight minimisations.
    """
    calculator = _opened(model)
    elements = elements.split() if isinstance(elements, str) else list(elements)
    _check_model(calculator, elements, guard, every)
    _check_lammps(lmp, elements)
    check_folder(Path(directory) / FILES[0])
    coupling = import_module("lammps.mliap")
    try:
        coupling.activate_mliappy(lmp)
    except ImportError as error:
        raise MissingPackageError(
            f"this LAMMPS has ML-IAP without its Python coupling; {INSTALL}"
        ) from error
    distinct, dtype = list(dict.fromkeys(elements)), np.float32 if single_precision else np.float64
    style = PairStyle(lmp, calculator, distinct, guard, every, Path(directory), dtype)
    coupling.load_unified(style)
    lmp.commands_list(["pair_style mliap unified EXISTS 0", f"pair_coeff * * {' '.join(elements)}"])
    if style.every and not lmp.has_id("fix", "ase_uq_bars"):
        lmp.command(
            f"fix ase_uq_bars all property/atom {' '.join('d_' + name for name in COLUMNS)}"
        )
        lmp.commands_list([f"compute {name} all property/atom d_{name}" for name in COLUMNS])
    lmp.command("variable ase_uq_stop internal 0")
    if guard:
        lmp.command("fix ase_uq_guard all halt 1 v_ase_uq_stop > 0 error continue message no")
    return style


class PairStyle:
    """What LAMMPS calls. It has the attributes and methods of ``MLIAPUnified``."""

    interface, ndescriptors, nparams = None, 1, 1

    def __init__(
        self,
        lmp: Any,
        calculator: UncertainCalculator,
        elements: list[str],
        guard: Guard | None,
        every: int | None,
        directory: Path,
        dtype: type,
    ) -> None:
        self._lmp, self._calculator = lmp, calculator
        self._guard, self._directory = guard, directory
        self._model = replace(calculator.potential.model, dtype=dtype)  # type: ignore[attr-defined]
        self.element_types, self.rcutfac = elements, calculator.potential.pair_range / 2
        self._numbers = np.array([atomic_numbers[symbol] for symbol in elements])
        self.every = every if calculator.calibrated else None
        self.outcome: Outcome | None = None
        """Why the guard ended the last run, if it did."""
        self.uncertainty: float | None = None
        """The energy bar in eV, when bars were last taken."""
        self._last: tuple[int, int] | None = None
        self._trusted: Atoms | None = None
        self._stopped: tuple[int, Atoms] | None = None

    def compute_gradients(self, data: Any) -> None:
        """LAMMPS wants this only for fitting."""

    def compute_descriptors(self, data: Any) -> None:
        """Nor does it need this."""

    def compute_forces(self, data: Any) -> None:
        try:
            self._compute(data)
        except Exception:  # the other ranks would wait for this one for ever
            if self._lmp.extract_setting("world_size") == 1:
                raise
            traceback.print_exc()
            self._lmp.get_mpi_comm().Abort(1)

    def _compute(self, data: Any) -> None:
        domain = Domain(data, self._numbers)
        energies, latents, gradients = self._model.pair_gradients(
            domain.numbers, domain.pairs, own=domain.own
        )
        energies = energies[: domain.count]
        if (stored := self._calculator.model.stored) is not None:
            energies = energies + stored.training.offsets[domain.numbers[: domain.count]]
        if domain.count and data.eflag:
            data.eatoms = energies
        data.energy = float(energies.sum())
        if domain.listed:
            data.update_pair_forces(domain.as_listed(gradients))
        step, atoms = self._lmp.extract_global("ntimestep"), self._lmp.get_natoms()
        before, self._last = self._last, (step, atoms)
        # A run begins by computing its first step again, and a new atom has no bar yet.
        if self.every and (step % self.every == 0 or before != (step - 1, atoms)):
            model = self._calculator.model
            cell = GatheredCell(self._lmp, domain, model, latents[: domain.count], gradients)
            bars = model.bars_of(cell)
            self.uncertainty = bars.uncertainty.item()
            for name in COLUMNS:
                known = name == "novelty" or bars.has_forces
                values = getattr(bars, name)[cell.here] if known else np.inf
                if domain.count:
                    self._lmp.numpy.extract_atom(f"d_{name}")[: domain.count] = values
            if self._guard:
                self._judge(self._guard, cell.atoms, bars, step)

    def _judge(self, guard: Guard, atoms: Atoms, bars: Bars, step: int) -> None:
        limits = guard.limits(self._calculator)
        if self._trusted and not np.array_equal(self._trusted.cell, atoms.cell):
            limits |= guard.cell_limits(self._calculator)
        stops = exceeded(bars, limits) is not None
        self._lmp.set_internal_variable("ase_uq_stop", float(stops))
        atoms.info = {"step": step, "trusted": not stops}
        if not stops:
            self._trusted, self.outcome = atoms, None
        elif self.outcome is None or self._stopped != (step, atoms):
            self._stopped = step, atoms.copy()
            self.outcome = self._stop(atoms, limits, step)

    def _stop(self, atoms: Atoms, limits: dict[str, float], step: int) -> Outcome:
        """Say why, and write the structures with their bars. That is worth a whole call in ASE."""
        frames = [atoms, self._trusted]
        try:
            atoms.calc = calculator = UncertainCalculator.of(self._calculator.model)
            found = objection(atoms, limits) or Objection("a bar is at its limit")
            for index, own in enumerate(frames):
                if own:
                    frames[index] = snapshot = calculator.snapshot(own)
                    snapshot.info |= own.info
        except AseUqError as error:
            found, atoms.calc = Objection(str(error)), None
        ends = frames[0] or atoms, frames[1], found.atom
        outcome = Outcome(True, step, found.cause, *ends, advice=found.advice)
        if self._lmp.extract_setting("world_rank") == 0:
            paths = _claim_files(self._directory)
            for path, own in zip(paths, frames, strict=True):
                if own:
                    with replacing(path) as scratch, frame_writer(scratch, append=True) as write:
                        write(own)
            place = paths[0]
            print(
                f"ase-uq: {outcome}. Atoms count from 0 in the order of their IDs; see {place}",
                file=sys.stderr,
            )
        return outcome


def _claim_files(directory: Path) -> tuple[Path, ...]:
    """Return a pair of names that no earlier stop has, nor one of a run beside this one."""
    pairs = zip(*(numbered(directory / name, ".extxyz") for name in FILES), strict=True)
    while True:
        stopped, trusted = next(pairs)
        if not trusted.exists():
            with suppress(FileExistsError):
                stopped.touch(exist_ok=False)
                return stopped, trusted


def _opened(model: PathLike | UncertainCalculator) -> UncertainCalculator:
    if isinstance(model, UncertainCalculator):
        return model
    if is_shipped(model):
        raise InputError(f"{model} does not run in LAMMPS. {STUDENT.format(base=model)}")
    return UncertainCalculator.load(model)


def _check_model(
    calculator: UncertainCalculator, elements: list[str], guard: Guard | None, every: int | None
) -> None:
    potential = calculator.potential
    if type(potential) is not GMPPotential:
        raise InputError(
            f"only a GMPPotential runs in LAMMPS, and this is a {type(potential).__name__}. "
            + STUDENT.format(base="MODEL")
        )
    if every is not None:
        check_counts(every=every, most=MOST_STEPS)
    if guard and every is None:
        raise InputError("a guard needs bars, so every cannot be None")
    if guard:
        calculator.model.require_calibration()
        if found := too_rough(calculator.model, guard.limits(calculator)):
            raise InputError(f"{found.cause}. {found.advice}")
    if every and calculator.calibrated and potential.pair_range < REACH:
        raise InputError(f"bars in LAMMPS need a cutoff of at least {REACH:g} Å; pass every=None")
    for symbol in elements:
        if symbol not in atomic_numbers:
            raise InputError(f"{symbol!r} is no element")
        if atomic_numbers[symbol] not in potential.model.elements:
            raise InputError(f"the model was not trained on {symbol}")


def _check_lammps(lmp: Any, elements: list[str]) -> None:
    if not lmp.has_package("ML-IAP"):
        raise MissingPackageError(f"this LAMMPS was built without ML-IAP; {INSTALL}")
    if (own := lmp.extract_global("units")) != "metal":
        raise InputError(f"the model is in eV and Å, so it needs 'units metal', not {own!r}")
    if not lmp.extract_setting("box_exist"):
        raise InputError("there is no box yet; attach after read_data or create_box")
    if (count := lmp.extract_setting("ntypes")) != len(elements):
        raise InputError(f"there are {count} atom types, and {len(elements)} elements are named")
    if not lmp.extract_setting("newton_pair"):
        raise InputError("the model needs 'newton on'")
    if lmp.extract_setting("world_size") > 1 and lmp.get_mpi_comm() is None:
        raise MissingPackageError("more than one rank needs mpi4py")
