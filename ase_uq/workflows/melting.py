"""`melting_point`: the temperature at which a crystal and its melt coexist.

``numbers/pinning.py`` finds the model's own melting point. A change Δ of the liquid's free energy
against the crystal's, for one atom, then moves it by T_m Δ / L, where L is the latent heat. Without
an oracle that gives the model's part of the bar, and with one it gives the correction.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from matplotlib.figure import Figure

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError, check_counts
from ase_uq.learning.storage.folder import TRAJECTORIES
from ase_uq.learning.work import Callback
from ase_uq.observables.crystal import standard_cell
from ase_uq.observables.differences import SumBars
from ase_uq.observables.energy_gaps import shift_of_state
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.oracles import Oracle
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike, replacing
from ase_uq.structures.supercells import supercell
from ase_uq.structures.vacuum import filled_axes
from ase_uq.uncertainty.estimate import Estimate
from ase_uq.workflows.building.cells import small_cells
from ase_uq.workflows.building.choices import BuildChoices
from ase_uq.workflows.numbers import common
from ase_uq.workflows.numbers.melting_cells import DensityWaves, half_cell
from ase_uq.workflows.numbers.melting_runs import Runner
from ase_uq.workflows.numbers.pinning import Coexistence, Pinning
from ase_uq.workflows.numbers.small_phases import SmallPhases
from ase_uq.workflows.numbers.stages import Stages, Stopped, check_is_known, name_of
from ase_uq.workflows.numbers.state_learning import StateLearner

TASK = "melting-point"
USUAL_LABELS = 120
"""The default budget of jobs."""
SMALL_ATOMS = 64
"""The default size of the cell that is heated, and that is labelled."""
FEWEST_SMALL_ATOMS = 30
"""A smaller cell cannot hold a liquid."""
CELL_ATOMS = (400, 20_000)
"""The least and the most atoms that the two-phase cell may be asked to have."""
FEWEST_STEPS = 4000
"""A shorter run is too short for the interface to move."""
LATENT_HEAT_ERROR = 0.15
"""The short runs of each phase give the latent heat within about this share. It scales the whole
way from the temperature of the run to the result, with the correction."""
LEAST_MOLTEN = 0.75
"""A small liquid that holds less than this share of the latent heat has partly frozen."""
CLASSICAL_HEAT = 1.5
"""The potential energy of an atom grows by about this many k for each kelvin."""
STEP_MULTIPLE = 100
"""The steps are rounded up to a multiple of this, so that they fill whole blocks."""


class ModelPart(NamedTuple):
    """The correction of the model's melting point and its bar in K, and what that rests on."""

    shift: float
    error: float
    reason: str


@dataclass(frozen=True)
class MeltingPoint:
    """The melting point of one crystal. It prints as a summary."""

    temperature: Estimate
    """In K. It is NaN if the runs cannot support a value."""
    pressure: float
    """GPa."""
    labels: int
    """The reference calculations."""
    calculator: UncertainCalculator = field(repr=False)
    """The model that was run. With an oracle, it is the one that was trained."""
    directory: Path
    """The folder whose ``trajectories`` holds the runs."""
    _found: Coexistence | None = field(repr=False)

    @property
    def notes(self) -> list[str]:
        """What the bar rests on, what it leaves out, and what would narrow it."""
        if self._found is None:
            return []
        estimate = self.temperature
        notes = [
            estimate.reason,
            "the bar leaves out other crystal structures, a melt of another composition, "
            "vacancies, nuclear quantum effects, and the DFT itself",
        ]
        if self._found.size_error > max(estimate.model_error, estimate.sampling_error):
            notes.append("a larger cell (--cell-atoms) would narrow the bar most")
        elif estimate.uncertainty < math.inf:
            errors = estimate.model_error, estimate.sampling_error
            notes.append(common.what_would_narrow(*errors, bool(self.labels)))
        return notes

    def __str__(self) -> str:
        name = f"melting point at {self.pressure:g} GPa"
        found = self._found
        rows = {name: str(self.temperature) if found else f"unknown: {self.temperature.reason}"}
        if found:
            rows["two-phase cell"] = (
                f"{found.cell_atoms} atoms for {found.times[-1]:.0f} ps at "
                f"{found.bulk.temperature:.0f} K; its size adds ± {found.size_error:.2g} K"
            )
        if found and self.labels:
            rows["correction"] = f"{self.temperature.value - found.temperature:+.1f} K"
        if self.labels:
            rows |= common.learned_rows(self.labels, self.directory)
        return common.table(rows, self.notes)

    def save(self, folder: PathLike) -> None:
        """Write the result and the course of the two-phase run, as tables and as a picture."""
        folder = Path(folder).expanduser()
        folder.mkdir(exist_ok=True)
        estimate = self.temperature
        columns = {
            "pressure_GPa": [self.pressure],
            "temperature_K": [estimate.value],
            "bar_K": [estimate.uncertainty],
        }
        common.write_csv(folder / "melting-point.csv", columns)
        times, estimates, shares = self._course()
        course = {"time_ps": times, "melting_point_K": estimates, "solid_share": shares}
        common.write_csv(folder / "two-phases.csv", course)
        with replacing(folder / "melting-point.png") as scratch:
            self._figure().savefig(scratch, dpi=130)

    def _course(self) -> np.ndarray:
        """Return the time, the corrected melting point and the solid's share, by block (3, B)."""
        found = self._found
        if found is None:
            return np.empty((3, 0))
        estimates = found.estimates + self.temperature.value - found.temperature
        return np.array([found.times, estimates, found.solid_shares])

    def _figure(self) -> Figure:
        figure = Figure(figsize=(6, 5), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        times, estimates, shares = self._course()
        level = np.ones(len(times))
        estimate = self.temperature
        top.plot(times, estimates, color="grey", lw=0.7, label="each part of the run alone")
        common.line_with_band(top, times, level * estimate.value, level * estimate.uncertainty)
        top.set_title(common.title_of_bars(estimate), fontsize="medium")
        top.set_ylabel("melting point (K)")
        top.legend(frameon=False)
        bottom.plot(times, shares, color="tab:orange", lw=1)
        bottom.set(xlabel="time (ps)", ylabel="solid share", ylim=(0, 1))
        return figure


def melting_point(
    calc: UncertainCalculator,
    crystal: Atoms,
    *,
    pressure: float = 0.0,
    steps: int = 10_000,
    cell_atoms: int = 640,
    oracle: Oracle | PathLike | None = None,
    max_labels: int | None = None,
    max_atoms: int | None = None,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> MeltingPoint:
    """Compute a crystal's melting point, from a guarded run of it beside its melt.

    The same call resumes. One with other ``steps`` repeats only the last run.

    Parameters
    ----------
    crystal, pressure
        Any cell of the phase that is stable just below the melting point, and the pressure in GPa.
    steps, cell_atoms
        The length of the two-phase run, and about how many atoms it has.
    oracle, max_labels, max_atoms, executor, time_limit, callback
        As for `build_potential`. A new model is then trained and run, and its melting point is
        corrected with further labels. The budget is 120 jobs of up to 64 atoms.
    directory
        Keeps the runs and any labels (``ase-uq-melting-point``).
    """
    start = _checked_start(calc, crystal, pressure, steps, cell_atoms)
    steps = STEP_MULTIPLE * math.ceil(steps / STEP_MULTIPLE)
    half = half_cell(start, cell_atoms)
    waves = DensityWaves.of(half)
    small_crystal = _small_crystal(start, max_atoms)
    small = SmallPhases(small_crystal, waves.moved(half, small_crystal), float(pressure))
    question = name_of(small_crystal, small.pressure)
    alpha = calc.settings.alpha

    def sample(folder: Path, model: UncertainCalculator) -> tuple[Coexistence, Runner]:
        check_is_known(model, small_crystal)
        name = name_of(half, question, model.potential.fingerprint, seed)
        runner = small.runner(model, Stages(folder / TRAJECTORIES / name, seed))
        return Pinning(small, half, waves, runner).coexistence(steps, alpha), runner

    learner = None
    if oracle is None:
        common.refuse_without_oracle(
            max_labels=max_labels, max_atoms=max_atoms, executor=executor, time_limit=time_limit
        )
        calc.model.require_calibration()
        folder = Path(directory or f"ase-uq-{TASK}").expanduser()
    else:
        labelling = Labelling(oracle, executor, time_limit, max_atoms or len(small_crystal))
        budget = max_labels, USUAL_LABELS
        learner = StateLearner(
            TASK, question, small, calc, labelling, directory, *budget, seed, callback
        )
        folder = learner.folder.path
    found = None
    try:
        if learner:
            found, runner = learner.run(small_crystal, partial(sample, folder))
            part = _correction(found, small, runner, learner, alpha)
        else:
            found, _ = sample(folder, UncertainCalculator.of(calc.model))
            part = _model_error(found, calc)
        estimate = _estimate(found, part, alpha if learner else common.stated_alpha(calc))
    except Stopped as stop:
        found = None
        estimate = common.unknown(stop, alpha, "K", has_oracle=bool(learner))
    labels = learner.labels if learner else 0
    model = learner.model if learner else calc
    return MeltingPoint(estimate, pressure, labels, model, folder, found)


def _estimate(found: Coexistence, part: ModelPart, alpha: float | None) -> Estimate:
    """Return the melting point, with the errors of the model, the sampling and the cell's size."""
    value = found.temperature + part.shift
    of_latent_heat = LATENT_HEAT_ERROR * (value - found.bulk.temperature)
    sampling = math.hypot(found.sampling_error, of_latent_heat)
    bar = math.hypot(part.error, sampling, found.size_error)
    return Estimate(value, bar, part.reason, alpha, "K", part.error, sampling)


def _checked_start(
    calc: UncertainCalculator, crystal: Atoms, pressure: float, steps: int, cell_atoms: int
) -> Atoms:
    start = common.checked_structure(calc, crystal)
    if not start.pbc.all() or not filled_axes(start).all():
        raise InputError("a melting point needs a crystal that fills a periodic cell")
    if start.constraints:
        raise InputError("the crystal has a constraint, and so could not melt. Remove it")
    supercell(start, (2, 1, 1))  # This refuses a cell with a charge or a spin.
    if not math.isfinite(pressure):
        raise InputError(f"the pressure must be a number of GPa, not {pressure}")
    check_sizes(steps=steps)
    if steps < FEWEST_STEPS:
        raise InputError(f"a melting point needs at least {FEWEST_STEPS} steps, and not {steps}")
    check_counts(cell_atoms=cell_atoms, most=CELL_ATOMS[1])
    if cell_atoms < CELL_ATOMS[0]:
        raise InputError(f"two phases need at least {CELL_ATOMS[0]} atoms, and not {cell_atoms}")
    return start


def _small_crystal(crystal: Atoms, max_atoms: int | None) -> Atoms:
    """Return the most compact supercell of up to ``max_atoms``."""
    check_sizes(max_atoms=max_atoms)
    primitive = standard_cell(crystal, primitive=True)
    limit = max_atoms or max(SMALL_ATOMS, len(primitive))
    small = small_cells(primitive, limit, BuildChoices())[0]
    if not FEWEST_SMALL_ATOMS <= len(small) <= limit:
        needed = len(primitive) * math.ceil(FEWEST_SMALL_ATOMS / len(primitive))
        raise InputError(f"a liquid needs labels of {needed} atoms, and max_atoms is {limit}")
    return small


def _model_error(found: Coexistence, calc: UncertainCalculator) -> ModelPart:
    """Return the bar that follows from the model's bar on the two phases' mean energies."""
    liquid = found.bulk.liquid.frames
    crystal = found.bulk.crystal.frames
    weights = np.r_[np.full(len(liquid), 1 / len(liquid)), np.full(len(crystal), -1 / len(crystal))]
    results = calc.model.predict(liquid + crystal)
    bar, basis = SumBars(calc.model, results).of(weights / len(liquid[0]))
    error = found.temperature * bar / found.bulk.latent_heat
    return ModelPart(0, error, common.model_reason(bar, basis))


def _correction(
    found: Coexistence, small: SmallPhases, runner: Runner, learner: StateLearner, alpha: float
) -> ModelPart:
    """Label frames of both phases in the small cell, for as long as they limit the bar."""
    temperature = float(f"{found.temperature:.3g}")
    crystal = small.crystal.copy()
    deformation = np.linalg.solve(found.half_cell, found.bulk.crystal.cells.mean(axis=0))
    crystal.set_cell(crystal.cell.array @ deformation, scale_atoms=True)
    starts = {"crystal": crystal, "liquid": found.small_liquid}

    of_latent_heat = LEAST_MOLTEN * found.bulk.latent_heat
    warming = CLASSICAL_HEAT * units.kB * (temperature - found.bulk.temperature)
    least_enthalpies = {"liquid": found.bulk.crystal.enthalpies.mean() + of_latent_heat + warming}

    def frames_of(phase: str) -> Iterator[Atoms]:
        for atoms in small.frames(runner, starts[phase], temperature, least_enthalpies.get(phase)):
            atoms.info["phase"] = phase
            yield atoms

    def draw(count: int, earlier: int, rng: np.random.Generator) -> list[Atoms]:
        rows = earlier // 2, (earlier + count) // 2
        return [atoms for phase in starts for atoms in islice(frames_of(phase), *rows)]

    thermal_energy = units.kB * temperature
    per_energy = found.temperature / found.bulk.latent_heat / len(crystal)
    gaps = learner.gaps(draw)
    while True:
        is_liquid = np.array([atoms.info["phase"] == "liquid" for atoms in gaps.frames])
        by_phase = gaps.values[is_liquid], gaps.values[~is_liquid]
        liquid, solid = (shift_of_state(values, thermal_energy, alpha) for values in by_phase)
        shift = per_energy * float(liquid.value - solid.value)
        # The next order in the shift is added, since the latent heat changes too.
        error = per_energy * math.hypot(liquid.error, solid.error) + shift**2 / found.temperature
        if not learner.can_buy_more or error < found.sampling_error:
            scatter = max(values.std(ddof=1) for values in by_phase) / thermal_energy
            return ModelPart(shift, error, gaps.described(scatter))
        gaps = learner.gaps(draw, more=True)
