"""`attach`, which makes a model the pair style of LAMMPS through ML-IAP's unified interface.

LAMMPS calls `PairStyle.compute_forces` on every MPI rank. That evaluates the built-in potential on
the rank's atoms, computes the error bars every few steps, and passes them to the guard. The guard
objects to a step whose bars exceed its limits. ML-IAP is LAMMPS's package for machine-learned
potentials.
"""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError, MissingPackageError, check_counts
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import Outcome, objection_to_model
from ase_uq.lammps.bars import DividedCell
from ase_uq.lammps.cell import (
    LocalAtoms,
    absent_atoms,
    check_no_pair_is_hidden,
    per_atom,
    total_charge,
)
from ase_uq.lammps.domain import Domain
from ase_uq.lammps.electrostatics import add_forces, coulomb_of_rank
from ase_uq.lammps.ghosts import DomainGhosts
from ase_uq.lammps.overflow import FIXED_IN_VERSION, add_spare_rows
from ase_uq.lammps.ranks import CollectiveError, communicator
from ase_uq.lammps.virial import FurtherVirial
from ase_uq.lammps.watch import STOP_FILE_STEMS, Watch
from ase_uq.potentials.base import REACH
from ase_uq.potentials.coulomb import Coulomb
from ase_uq.potentials.gmp_snn.charges import LearnedCharges
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.storage.files import PathLike, check_folder
from ase_uq.structures.electronic_state import State, spin_info
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.shipped import is_shipped

INSTALL = "conda-forge's lammps has all that is needed, on Linux"
"""The advice that ends each message about an unsuitable LAMMPS."""
# A student is a built-in potential that is trained to imitate a slower model.
STUDENT_ADVICE = "A fast student of it does: ase-uq train my_dft/ --base {base} --student"
"""The advice that ends each message about a model that does not run in LAMMPS."""
DUMP_COLUMNS = ("force_uncertainty", "novelty")
"""The per-atom bars that a dump can write, each as ``c_NAME``. The novelty is an atom's distance
from the training data, scaled so that nine in ten calibration atoms are under 1."""
OLDEST_VERSION = 20240829
"""The oldest version of LAMMPS that is accepted."""
OLDEST_RELEASE = "29 Aug 2024"
"""The same version, as LAMMPS prints it."""
LONGEST_BAR_INTERVAL = 10**12
"""The largest value of ``every`` that is accepted, in steps."""
LEARNING_LIMIT_FACTOR = 0.999
"""Learning aims at this factor times the guard's limits. It computes its bars in ASE, and those
differ from the bars in LAMMPS by rounding."""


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
        A model file of the built-in potential, or its calculator.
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
    calculator = opened(model)
    elements = elements.split() if isinstance(elements, str) else list(elements)
    check_model(calculator, elements, guard, every)
    check_accuracy(calculator, guard)
    check_folder(Path(directory) / STOP_FILE_STEMS[0])
    watch = Watch(guard, communicator(lmp), Path(directory)) if guard else None
    style = attach_checked_model(lmp, calculator, elements, watch, every, single_precision)
    if guard:
        # This ends the present run, but not the script, once the pair style sets the variable.
        lmp.command("fix ase_uq_guard all halt 1 v_ase_uq_stop > 0 error continue message no")
    return style


def attach_checked_model(
    lmp: Any,
    calculator: UncertainCalculator,
    elements: list[str],
    watch: Watch | None,
    every: int | None,
    single_precision: bool,
) -> PairStyle:
    """Do the work of `attach` for a model that has passed `check_model`, with a given `Watch`."""
    _check_lammps(lmp, elements)
    coupling = import_module("lammps.mliap")
    try:
        coupling.activate_mliappy(lmp)
    except ImportError as error:
        raise MissingPackageError(
            f"this LAMMPS has ML-IAP without its Python coupling; {INSTALL}"
        ) from error
    lmp.commands_list([f"variable ase_uq_{name} internal 0" for name in ("stop", "model")])
    distinct = list(dict.fromkeys(elements))
    dtype = np.float32 if single_precision else np.float64
    style = PairStyle(lmp, calculator, distinct, watch, every, dtype)
    coupling.load_unified(style)
    # EXISTS names the object just loaded, and 0 asks for no neighbour lists of ghost atoms.
    lmp.commands_list(["pair_style mliap unified EXISTS 0", f"pair_coeff * * {' '.join(elements)}"])
    lmp.command("special_bonds lj/coul 1 1 1")  # by default, LAMMPS hides bonded pairs
    if style.every and not lmp.has_id("fix", "ase_uq_bars"):
        columns = " ".join(f"d_{name}" for name in DUMP_COLUMNS)
        lmp.command(f"fix ase_uq_bars all property/atom {columns} writedata no")
        lmp.commands_list([f"compute {name} all property/atom d_{name}" for name in DUMP_COLUMNS])
    return style


class PairStyle:
    """The object that LAMMPS calls for energies and forces.

    It has the attributes and methods of LAMMPS's ``MLIAPUnified``, which dictates their names. The
    LAMMPS variable ``ase_uq_stop`` is set to 1 when the guard objects, and ``ase_uq_model`` to the
    round of learning that made the model in use.
    """

    interface = None
    ndescriptors = 1
    nparams = 1

    def __init__(
        self,
        lmp: Any,
        calculator: UncertainCalculator,
        elements: list[str],
        watch: Watch | None,
        every: int | None,
        dtype: type,
    ) -> None:
        self._lmp = lmp
        self._ranks = communicator(lmp)
        self._watch = watch
        self._dtype = dtype
        self.element_types = elements
        self.rcutfac = calculator.potential.pair_range / 2  # ML-IAP's cutoff is twice this
        self._numbers = np.array([atomic_numbers[symbol] for symbol in elements])
        self.every = every if calculator.calibrated else None
        self.uncertainty: float | None = None
        """The energy bar in eV, when bars were last taken."""
        self.error: Exception | None = None
        """What ended the last run, of which LAMMPS itself reports only that something did."""
        self._previous_step = -2  # so that step 0 does not look like a continuation
        self._previous_atom_count = 0
        self._may_overflow = lmp.version() < FIXED_IN_VERSION
        if watch and watch.learning:
            self._use_model(*watch.learning.latest_model())
        else:
            self._use_model(calculator, round_number=0)
        # A Pulay stress and a Coulomb sum each have a virial that no force carries. A model that
        # learns may come to have either in the middle of a run.
        needs_virial = self._model.pulay or self._model.charges or (watch and watch.learning)
        self._further_virial = FurtherVirial(lmp) if needs_virial else None

    @property
    def outcome(self) -> Outcome | None:
        """Why the guard ended the last run, if it did."""
        return self._watch.outcome if self._watch else None

    def compute_gradients(self, data: Any) -> None:
        """Do nothing. The interface requires this method, which only serves fitting."""

    def compute_descriptors(self, data: Any) -> None:
        """Do nothing. The interface requires this method, and the forces do not need it."""

    def compute_forces(self, data: Any) -> None:
        """Write this rank's energies and pair forces into ML-IAP's ``data``."""
        try:
            if self._may_overflow:
                add_spare_rows(data)
            self._compute(data)
        except Exception as error:
            self.error = error
            if self._ranks is None or isinstance(error, CollectiveError):
                raise
            traceback.print_exc()  # the other ranks would wait for this one for ever
            self._ranks.Abort(1)

    def _use_model(self, calculator: UncertainCalculator, round_number: int) -> None:
        obstacle = _why_not_in_lammps(calculator.potential)
        if obstacle:  # a model that learns may come to have one
            raise CollectiveError(obstacle)
        self._calculator = calculator
        self._model = replace(calculator.potential.model, dtype=self._dtype)  # type: ignore[attr-defined]
        self._lmp.set_internal_variable("ase_uq_model", float(round_number))

    def _compute(self, data: Any) -> None:
        lmp = self._lmp
        domain = Domain(data, self._numbers)
        cutoff = 2 * self.rcutfac
        step = lmp.extract_global("ntimestep")
        atom_count = lmp.get_natoms()
        steps_advanced = step - self._previous_step
        has_other_atoms = atom_count != self._previous_atom_count
        self._previous_step = step
        self._previous_atom_count = atom_count
        begins_run = steps_advanced not in (0, 1) or not lmp.get_thermo("elapsed")
        absent = absent_atoms(lmp, domain, cutoff)
        if begins_run:
            check_no_pair_is_hidden(lmp, self._ranks, domain, absent, cutoff)
        # Further calls in one step are trials, of Monte Carlo moves or of a line search.
        is_real_step = begins_run or steps_advanced > 0
        needs_bars_now = begins_run or has_other_atoms or self.outcome is not None
        with_bars = self.every is not None and (needs_bars_now or step % self.every == 0)
        results = self._evaluated(domain, absent, step, with_bars, is_real_step)
        energies, gradients, coulomb = results
        energies = energies[: domain.count]
        of_charges: np.ndarray | float = 0.0
        if coulomb:
            energies = energies + coulomb.energies
            of_charges = add_forces(lmp, self._ranks, coulomb)
        if self._further_virial:
            self._further_virial.set(self._model.pulay, of_charges)
        # ``stored`` is the calibration. Its offsets, in eV by element, move the energies to the
        # zero of the reference method.
        stored = self._calculator.model.stored
        if stored is not None:
            energies = energies + stored.training.offsets[domain.numbers[: domain.count]]
        energies[absent] = 0
        if domain.count and data.eflag:
            data.eatoms = energies
        data.energy = float(energies.sum())
        if domain.listed_pairs:
            data.update_pair_forces(domain.as_listed(gradients))

    def _evaluated(
        self,
        domain: Domain,
        absent: np.ndarray,
        step: int,
        with_bars: bool,
        guarded: bool,
        may_learn: bool = True,
    ) -> tuple[np.ndarray, np.ndarray, Coulomb | None]:
        """Return the atoms' energies in eV, the pair gradients (P, 3) in eV/Å and any Coulomb term.

        A step that has bars and is ``guarded`` goes before the guard. At an objection, the model
        learns and the step is evaluated once more, or else the run is stopped.
        """
        model = self._model
        ghosts = None
        if model.has_messages:
            ghosts = DomainGhosts(self._ranks, domain, per_atom(self._lmp, "id", domain.total))
        energies, latents, gradients = model.pair_gradients(
            domain.numbers, domain.pairs, atom_weights=domain.energy_weights, ghosts=ghosts
        )
        coulomb = None
        if model.charges:
            coulomb = coulomb_of_rank(self._lmp, self._ranks, domain, absent, model)
        results = energies, gradients, coulomb
        if not with_bars:
            return results
        local = LocalAtoms.of(self._lmp, domain, step)
        watch = self._watch
        local.atoms.info = self._electronic_state(domain)
        bars = self._bars(domain, local, latents[: domain.count], gradients, coulomb)
        if not (watch and guarded):
            return results
        passes = watch.passes(self._calculator, local, bars)
        if not passes and watch.learning and may_learn:
            limits = watch.limits(self._calculator, local)
            tighter = {name: LEARNING_LIMIT_FACTOR * limit for name, limit in limits.items()}
            watch.learning.learn_at(local, tighter)
            calculator, round_number = watch.learning.latest_model()
            if calculator.calibrated:
                self._use_model(calculator, round_number)
            return self._evaluated(
                domain, absent, step, with_bars=True, guarded=True, may_learn=False
            )
        self._lmp.set_internal_variable("ase_uq_stop", float(not passes))
        if not passes:
            watch.stop(self._calculator, local)
            if watch.ends_all_runs:
                self._lmp.force_timeout()
        return results

    def _electronic_state(self, domain: Domain) -> State:
        """Return ``info`` with the charge of the cell, and the spin of the model's data."""
        info: State = {}
        for state in self._calculator.calibration.states:
            info |= spin_info(state)
        charge = total_charge(self._lmp, self._ranks, domain)
        if charge:
            info["charge"] = charge
        return info

    def _bars(
        self,
        domain: Domain,
        local: LocalAtoms,
        latents: np.ndarray,
        gradients: np.ndarray,
        coulomb: Coulomb | None,
    ) -> Bars:
        """Compute the error bars, and store the per-atom ones in LAMMPS for its dumps."""
        model = self._calculator.model
        ids = per_atom(self._lmp, "id", domain.total)
        results = latents, gradients, coulomb.forces if coulomb else 0.0
        cell = DividedCell(self._ranks, domain, ids, local.atoms, model, *results)
        bars = model.bars_of(cell)
        self.uncertainty = bars.uncertainty.item()
        for name in DUMP_COLUMNS:
            values = getattr(bars, name) if name == "novelty" or bars.has_forces else np.inf
            if domain.count:
                per_atom(self._lmp, f"d_{name}", domain.count)[:] = values
        return bars


def opened(model: PathLike | UncertainCalculator) -> UncertainCalculator:
    """Return the calculator of a model file, or the calculator that was given."""
    if isinstance(model, UncertainCalculator):
        return model
    # A shipped model comes with ase-uq, and is given by its name and not by a path.
    if is_shipped(model):
        raise InputError(f"{model} does not run in LAMMPS. {STUDENT_ADVICE.format(base=model)}")
    return UncertainCalculator.load(model)


def check_accuracy(calculator: UncertainCalculator, guard: Guard | None) -> None:
    """Refuse a model that cannot meet the guard's tolerance as it is."""
    if not guard:
        return
    found = objection_to_model(calculator.model, guard.limits(calculator))
    if found:
        raise InputError(f"{found.cause}. {found.advice}")


def check_model(
    calculator: UncertainCalculator, elements: list[str], guard: Guard | None, every: int | None
) -> None:
    """Refuse a model that cannot run in LAMMPS with these elements and bars."""
    potential = calculator.potential
    if type(potential) is not GMPPotential:
        raise InputError(
            f"only a GMPPotential runs in LAMMPS, and this is a {type(potential).__name__}. "
            + STUDENT_ADVICE.format(base="MODEL")
        )
    obstacle = _why_not_in_lammps(potential)
    if obstacle:
        raise InputError(obstacle)
    if every is not None:
        check_counts(every=every, most=LONGEST_BAR_INTERVAL)
    if guard and every is None:
        raise InputError("a guard needs bars, so every cannot be None")
    if guard:
        calculator.model.require_calibration()
    # ``pair_range`` is the model's cutoff. The bars inspect the radius REACH around each atom.
    if every and calculator.calibrated and potential.pair_range < REACH:
        raise InputError(f"bars in LAMMPS need a cutoff of at least {REACH:g} Å; pass every=None")
    for symbol in elements:
        if symbol not in atomic_numbers:
            raise InputError(f"{symbol!r} is no element")
        if atomic_numbers[symbol] not in potential.model.elements:
            raise InputError(f"the model was not trained on {symbol}")


def _why_not_in_lammps(potential: Any) -> str:
    """Say which part of a built-in potential cannot run in LAMMPS, or return "" if all can."""
    if potential.model.states:
        return (
            "this model knows several charges or spins, and LAMMPS cannot tell it which is meant. "
            "Use ase-uq md, or train a model on the data of one state"
        )
    if isinstance(potential.model.charges, LearnedCharges):
        return (
            "this model has learned charges, which do not run in LAMMPS. Use ase-uq md, or train "
            "it with fixed charges or none (--charges)"
        )
    return ""


def check_version(lmp: Any) -> None:
    """Refuse a LAMMPS that is older than `OLDEST_VERSION`."""
    if lmp.version() < OLDEST_VERSION:
        raise MissingPackageError(f"this needs LAMMPS of {OLDEST_RELEASE} or later; {INSTALL}")


def _check_lammps(lmp: Any, elements: list[str]) -> None:
    """Refuse a LAMMPS whose build or present settings do not suit the pair style."""
    check_version(lmp)
    if not lmp.has_package("ML-IAP"):
        raise MissingPackageError(f"this LAMMPS was built without ML-IAP; {INSTALL}")
    unit_style = lmp.extract_global("units")
    if unit_style != "metal":
        raise InputError(f"the model is in eV and Å, so it needs 'units metal', not {unit_style!r}")
    if not lmp.extract_setting("box_exist"):
        raise InputError("there is no box yet; attach after read_data or create_box")
    count = lmp.extract_setting("ntypes")
    if count != len(elements):
        raise InputError(f"there are {count} atom types, and {len(elements)} elements are named")
    if not lmp.extract_setting("newton_pair"):
        raise InputError("the model needs 'newton on'")
    if lmp.extract_setting("world_size") > 1 and lmp.get_mpi_comm() is None:
        raise MissingPackageError("more than one rank needs mpi4py")
