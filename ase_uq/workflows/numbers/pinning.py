"""A model's melting point, by interface pinning (Pedersen, arXiv:1307.1581, cited from memory).

A crystal and its melt share a cell. A spring holds the solid's share f near an anchor, and its mean
force is the difference of the chemical potentials:

    μ_liquid − μ_solid = κ ⟨f − anchor⟩ / N = L (1 − T / T_m)

N counts the atoms, and L is the latent heat of one. The anchor makes one slow swing during the run.
That averages over the crystal's layers, and shows whether the interface moves at all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.constraints import FixAtoms

from ase_uq.uncertainty.conformal.series import sampling_error
from ase_uq.workflows.numbers.melting_cells import DensityWaves, SolidShare
from ase_uq.workflows.numbers.melting_runs import RUNS, Course, Pin, Runner
from ase_uq.workflows.numbers.small_phases import SMALL, Rung, SmallPhases
from ase_uq.workflows.numbers.stages import Stopped


@dataclass(frozen=True)
class PinningSettings:
    """How the two phases are prepared and judged. The values were set by hand."""

    bulk_steps: int = 1200
    """The length of the runs of each phase alone."""
    bulk_cut: float = 0.25
    """The share of those in which they equilibrate."""
    melting_heat: float = 1.2
    """Matter is melted at this factor on the temperature at which the small crystal melted."""
    melting_steps: int = 300
    """It is looked at after this many steps."""
    molten_order: float = 0.08
    """It has melted once no more than this share of its order is left."""
    most_melting_runs: int = 6
    """It is given up if it has not melted after this many such runs."""
    stiffness: float = 6.0
    """κ, in kT for each atom. The solid's share then stays within a few percent of the anchor."""
    middle: float = 0.38
    """The anchor's mean. The liquid gets more room, since it is layered next to the crystal, and a
    thin one freezes too early. With 0.45, three metals melted about 2% too high."""
    swing: float = 0.06
    """How far the anchor moves to each side of that."""
    trial_steps: int = 1000
    """The length of the run that tells whether a temperature is near the melting point."""
    nearness: float = 0.06
    """It is if they differ by less than this share."""
    largest_move: float = 0.2
    """The temperature changes by at most this share from one trial to the next."""
    retreat: float = 0.1
    """It changes by this share if one phase does not last there."""
    most_trials: int = 8
    """The most temperatures that are tried."""
    least_response: float = 0.4
    """The enthalpy must show that the interface has moved by this share of the anchor's swing."""
    least_share: float = 0.2
    """Each phase must keep this share of the cell. The enthalpy shows that of the liquid."""
    looks_per_block: int = 10
    """The spring's force is averaged over this many looks, which takes out the vibrations."""


PINNING = PinningSettings()


class Bulk(NamedTuple):
    """The runs of each phase alone, at a temperature in K."""

    temperature: float
    crystal: Course
    liquid: Course

    @property
    def latent_heat(self) -> float:
        """The liquid's enthalpy less the crystal's, in eV for each atom."""
        return float(self.liquid.enthalpies.mean() - self.crystal.enthalpies.mean())

    def melting_point(self, advantage: np.ndarray) -> np.ndarray:
        """Return T_m in K, if the solid's chemical potential is lower by this many eV."""
        return self.temperature / np.maximum(1 - advantage / self.latent_heat, 1e-3)


class Coexistence(NamedTuple):
    """The model's melting point, and the runs that have given it. Temperatures are in K."""

    temperature: float
    sampling_error: float
    size_error: float
    bulk: Bulk
    small_liquid: Atoms
    """The small cell, as it was after it had melted."""
    half_cell: np.ndarray
    """(3, 3) in Å: the cell that the crystal of the ``bulk`` had at rest."""
    cell_atoms: int
    times: np.ndarray
    """ps, at the end of each block of the pinned run."""
    estimates: np.ndarray
    """The melting point from each block alone, without the drag of the moving anchor."""
    solid_shares: np.ndarray
    """The solid's share of the atoms in each block."""


@dataclass
class Pinning:
    """Finds the melting point of one model. ``half`` is the crystal half of the two-phase cell."""

    small: SmallPhases
    half: Atoms
    waves: DensityWaves
    runner: Runner

    def coexistence(self, steps: int, alpha: float) -> Coexistence:
        """Find a temperature near the melting point, and run this many steps there."""
        *_, melted = self.small.heated(self.runner)
        temperature = melted.temperature / SMALL.superheating
        most_order = PINNING.molten_order * self.waves.order(self.half)
        melt = self._melted("melting", self.half, melted, self.waves, most_order)
        both = None
        problem = ""
        for _ in range(PINNING.most_trials):
            temperature = float(f"{temperature:.4g}")
            bulk = self._bulk(temperature, melt)
            problem, retreat = self._lost_phase(bulk)
            if problem:
                temperature *= 1 + retreat
                continue
            both = self._joined(bulk, melted) if both is None else self._fitted(both, bulk)
            pin = self._pin(both, bulk, 0, PINNING.trial_steps)
            trial = self._pinned("first look", both, bulk, PINNING.trial_steps, pin)
            both = trial.end
            advantages = self._advantages(trial, bulk, pin)
            found = float(bulk.melting_point(advantages[len(advantages) // 2 :].mean()))
            if abs(found / temperature - 1) < PINNING.nearness:
                result = self._measured(both, bulk, melted, steps, alpha)
                found = result.temperature
                if abs(found - temperature) < PINNING.nearness * found + result.sampling_error / 2:
                    return result
            problem = f"at {temperature:.0f} K it seemed to be {found:.0f} K"
            temperature *= np.clip(
                found / temperature, 1 - PINNING.largest_move, 1 + PINNING.largest_move
            )
        raise Stopped(f"{PINNING.most_trials} temperatures did not find it. At last, {problem}")

    def _melted(
        self, name: str, atoms: Atoms, melted: Rung, measure: DensityWaves | SolidShare, most: float
    ) -> Atoms:
        """Heat a structure until its order is under ``most``, and return it."""
        temperature = PINNING.melting_heat * melted.temperature
        cell = "held" if atoms.constraints else "volume"
        for index in range(PINNING.most_melting_runs):
            steps = PINNING.melting_steps
            course = self.runner.run(f"{name} {index}", atoms, temperature, steps, measure, cell)
            atoms = course.end
            if course.after(0.7).orders.mean() < most:
                return atoms
        raise Stopped(f"the large cell did not melt at {temperature:.0f} K")

    def _bulk(self, temperature: float, melt: Atoms) -> Bulk:
        def run(name: str, start: Atoms, cell: str) -> Course:
            name = f"{name} at {temperature:g} K"
            steps = PINNING.bulk_steps
            course = self.runner.run(
                name, start, temperature, steps, self.waves, cell, guarded=True
            )
            return course.after(PINNING.bulk_cut)

        return Bulk(temperature, run("crystal", self.half, "shape"), run("liquid", melt, "volume"))

    def _lost_phase(self, bulk: Bulk) -> tuple[str, float]:
        """Say if a phase has not lasted, and by what share the temperature should then change."""
        where = f"at {bulk.temperature:.0f} K"
        if bulk.crystal.flows and not self.small.has_order(bulk.crystal):
            return f"the crystal melted {where}", -PINNING.retreat
        if not bulk.liquid.is_liquid:
            return f"the liquid froze, or hardly flowed, {where}", PINNING.retreat
        if not self.small.has_order(bulk.crystal):
            raise Stopped(
                f"the crystal changes its structure {where}. Start from the phase that is stable "
                "just below the melting point"
            )
        if not bulk.latent_heat > 0:
            raise Stopped(f"the liquid has no more enthalpy than the crystal {where}")
        return "", 0.0

    def _joined(self, bulk: Bulk, melted: Rung) -> Atoms:
        """Return the two-phase cell. One half is melted while the other is held."""
        solid = bulk.crystal.frames[-1].copy()
        solid.set_cell(bulk.crystal.cells.mean(axis=0), scale_atoms=True)
        solid.wrap()
        liquid = solid.copy()
        volumes = [
            abs(np.linalg.det(course.cells)).mean() for course in (bulk.liquid, bulk.crystal)
        ]
        stretch = volumes[0] / volumes[1]
        liquid.set_cell(solid.cell.array * [[1], [1], [stretch]], scale_atoms=True)
        liquid.translate(solid.cell[2])
        both = solid + liquid
        both.cell[2] += liquid.cell[2]
        both.set_constraint(FixAtoms(range(len(solid))))
        share = SolidShare(self.waves, both, bulk.crystal.orders.mean())
        both = self._melted("melting one half", both, melted, share, 0.5 + PINNING.molten_order)
        steps = PINNING.melting_steps // 2
        both = self.runner.run("cooling", both, bulk.temperature, steps, share, "held").end
        del both.constraints
        return both

    def _fitted(self, both: Atoms, bulk: Bulk) -> Atoms:
        """Return the two-phase cell with the crystal's width at another temperature."""
        fitted = both.copy()
        cell = bulk.crystal.cells.mean(axis=0)
        cell[2] *= both.cell.lengths()[2] / np.linalg.norm(cell[2])
        fitted.set_cell(cell, scale_atoms=True)
        return fitted

    def _pin(self, both: Atoms, bulk: Bulk, swing: float, steps: int) -> Pin:
        """Return the spring whose anchor makes one swing in this many steps."""
        return Pin(
            SolidShare(self.waves, both, bulk.crystal.orders.mean()),
            PINNING.stiffness * len(both) * units.kB * bulk.temperature,
            lambda step: PINNING.middle + swing * math.sin(2 * math.pi * step / steps),
        )

    def _pinned(self, name: str, both: Atoms, bulk: Bulk, steps: int, pin: Pin) -> Course:
        name = f"two phases at {bulk.temperature:g} K, {name}"
        return self.runner.run(
            name, both, bulk.temperature, steps, pin.share, "length", guarded=True, pin=pin
        )

    def _advantages(self, course: Course, bulk: Bulk, pin: Pin) -> np.ndarray:
        """Return μ_liquid − μ_solid in eV, from the spring's force in each block of a run."""
        anchors = [pin.anchor(look * RUNS.look_interval) for look in range(len(course.orders))]
        forces = pin.stiffness * (course.orders - anchors)
        # The share of a bulk crystal is a little under 1, and that of a liquid a little over 0.
        share = SolidShare(self.waves, self.half, bulk.crystal.orders.mean())
        solid, liquid = (
            np.mean(list(map(share.order, phase.frames))) for phase in (bulk.crystal, bulk.liquid)
        )
        return _in_blocks(forces) * (solid - liquid) / len(course.end)

    def _measured(
        self, both: Atoms, bulk: Bulk, melted: Rung, steps: int, alpha: float
    ) -> Coexistence:
        """Make the long run, and return the melting point unless the run cannot support one."""
        pin = self._pin(both, bulk, PINNING.swing, steps)
        course = self._pinned(f"{steps} steps", both, bulk, steps, pin)
        enthalpies = _in_blocks(course.enthalpies) - bulk.crystal.enthalpies.mean()
        liquid_shares = enthalpies / bulk.latent_heat
        if min(liquid_shares.min(), course.orders.min()) < PINNING.least_share:
            raise Stopped(f"one phase did not last beside the other at {bulk.temperature:.0f} K")
        response = -_swing_of(liquid_shares)[0] / PINNING.swing
        if response < PINNING.least_response:
            raise Stopped(
                f"the interface followed only {max(response, 0):.0%} of its spring's swing at "
                f"{bulk.temperature:.0f} K, so this crystal grows too slowly. Run more steps"
            )
        advantages = self._advantages(course, bulk, pin)
        advantages -= _swing_of(advantages)[1]
        temperature = float(bulk.melting_point(advantages.mean()))
        per_energy = temperature**2 / (bulk.temperature * bulk.latent_heat)
        noise = per_energy * sampling_error(advantages[:, None], alpha)[0]
        # The free energy of a crystal of n atoms differs from the bulk's by about kT ln n.
        count = len(self.half)
        size_error = per_energy * units.kB * temperature * math.log(count) / count
        block_time = PINNING.looks_per_block * RUNS.look_interval * self.runner.timestep / 1000
        return Coexistence(
            temperature,
            noise,
            size_error,
            bulk,
            melted.course.end,
            self.half.cell.array,
            len(both),
            block_time * np.arange(1, len(advantages) + 1),
            temperature + per_energy * (advantages - advantages.mean()),
            _in_blocks(course.orders),
        )


def _in_blocks(series: np.ndarray) -> np.ndarray:
    return series.reshape(-1, PINNING.looks_per_block).mean(axis=1)


def _swing_of(series: np.ndarray) -> tuple[float, np.ndarray]:
    """Return a series' amplitude in step with the anchor, and its whole part of that period."""
    phases = 2 * np.pi * (np.arange(len(series)) + 0.5) / len(series)
    waves = np.array([np.sin(phases), np.cos(phases)])
    amplitudes = 2 * waves @ series / len(series)
    return float(amplitudes[0]), amplitudes @ waves
