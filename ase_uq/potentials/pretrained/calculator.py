"""`CalculatorPotential`: any ASE calculator as a potential, so that it can get error bars.

The energy and forces come from the calculator. The latents, which describe each atom for the error
bars, are read from one of its torch layers while it runs, or else computed separately as Gaussian
multipole (GMP) features. A "preset" names that layer for a known family of models. The models in
`PACKAGED` can be asked for by name, since their packages ship the weights.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.errors import InputError, ModelFileError
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.potentials.base import Potential, Prediction, State, Supplied
from ase_uq.potentials.pretrained import hooks
from ase_uq.potentials.pretrained.boxes import boxed, right_handed
from ase_uq.potentials.pretrained.presets import (
    PACKAGED,
    PRESETS,
    packaged_calculator,
    packaged_name,
)
from ase_uq.potentials.pretrained.state import pass_charge_and_spin
from ase_uq.potentials.training.torch_network import TorchNetwork
from ase_uq.runtime.threads import lock_of
from ase_uq.structures.geometry import changes_between, check_geometry, frozen_copy, has_stress

GMP = "gmp"
"""The value of ``layer`` that asks for GMP features as the latents."""


@dataclass(frozen=True)
class WrapperChecks:
    """The tests of a wrapped model in `check_latents`. The values were set by hand."""

    rotation_degrees: float = 97.0
    """The angle of the test rotation, which is no symmetry of a crystal."""
    rotation_axis: tuple[int, int, int] = (1, 2, 3)
    """Its axis."""
    rotation_rattle: float = 0.05
    """Å by which atoms are rattled first, since every vector feature of a perfect crystal is 0."""
    max_latent_change: float = 0.05
    """How far the rotation may move the latents, as a share of their spread between atoms."""
    min_latent_spread: float = 1e-3
    """That spread counts as at least this share of the largest latent value."""
    gradient_rattle: float = 0.03
    """Å by which atoms are rattled before the forces are compared with the energy's gradient."""
    gradient_directions: int = 3
    """The number of random directions in that comparison. Their median decides."""
    gradient_step: float = 0.01
    """Å. The step of the finite difference, which suits an energy in float32."""
    force_tolerance: float = 0.005
    """eV/Å by which a force may differ from the finite difference."""
    relative_force_tolerance: float = 0.01
    """The share of the forces' standard deviation that is allowed on top."""
    energy_rounding: float = 2e-7
    """The relative rounding error of a float32 energy, whose effect is allowed on top too."""


WRAPPER_CHECKS = WrapperChecks()


class CalculatorPotential(Potential):
    """Any ASE calculator as a potential. It gets the atoms' charges, moments, tags and ``info``.

    Parameters
    ----------
    calculator
        Any ASE calculator, or the name of packaged weights, such as ``"sevennet"``.
    layer
        The torch layer whose values, one row an atom, are the latents: the module itself, or its
        attribute path such as ``"model.readout_norm"``. CHGNet, SevenNet, MACE and UMA need none.
        For other calculators the default is ``"gmp"``, which uses GMP features instead.
    side
        Take the layer's ``"output"`` (the default) or its ``"input"``.
    descriptor
        The GMP features, if those are used.
    free_atoms_only
        The model was not trained on the forces of fixed atoms, so the error bars and the checks
        during MD ignore them.

    Examples
    --------
    >>> from ase.build import bulk
    >>> from ase.calculators.emt import EMT
    >>> CalculatorPotential(EMT()).latents(bulk("Cu", cubic=True)).shape
    (4, 32)
    """

    backend = "calculator"

    def __init__(
        self,
        calculator: Any,
        *,
        layer: Any = None,
        side: str | None = None,
        descriptor: GMPDescriptor | None = None,
        free_atoms_only: bool = False,
    ) -> None:
        if isinstance(calculator, str) and calculator in PACKAGED:
            calculator = packaged_calculator(calculator)
        if isinstance(calculator, type) or not hasattr(calculator, "get_property"):
            raise InputError(
                f"expected an ASE calculator object, {' or '.join(PACKAGED)}, not {calculator!r}"
            )
        if side not in (None, "input", "output"):
            raise InputError(f"side must be 'input' or 'output', not {side!r}")
        self.calculator = calculator
        self.packaged_name = packaged_name(calculator)
        """The name in `PACKAGED` of its weights, if it is known."""
        self.free_atoms_only = free_atoms_only
        self.preset = next((name for name in PRESETS if PRESETS[name].fits(calculator)), None)
        if self.preset and layer in (None, self.preset):
            layer = PRESETS[self.preset].layer
            side = side or PRESETS[self.preset].side
        self.side = side or "output"
        self.descriptor = None
        self._layer = None
        if layer in (None, GMP):
            self.layer = GMP
            self.descriptor = descriptor or GMPDescriptor(form="norm")
        else:
            self._layer = hooks.layer_at(calculator, layer) if isinstance(layer, str) else layer
            self.layer = hooks.path_of(calculator, self._layer) or ""
        self.properties = tuple(set(calculator.implemented_properties) - {"free_energy"})
        self._tensors: tuple[list[Any], dict[str, Any]] = ([], {})
        """The calculator's networks when last looked at, and their tensors."""
        self._hashed: tuple[object, str] = (None, "")
        """The cheap marks of change at the last hashing, and the fingerprint that it gave."""
        self._last: tuple[object, Atoms] | None = None
        """The fingerprint and revision at the calculator's last call, and its structure."""
        self._network: tuple[object, TorchNetwork | None] = (None, None)
        """What the calculator held when `tunable` last looked, and the result."""
        self._deep_tensors = hooks.tensors(hooks.inner_networks(calculator))
        """The tensors of all its networks, including those held through other objects."""

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        """A hash of the calculator's present weights and parameters.

        It is computed anew only after a change. torch counts the in-place changes of each tensor.
        """
        networks = list(hooks.networks(self.calculator).values())
        if not networks and self._layer is not None:
            networks = [self._layer]
        if networks != self._tensors[0]:
            self._tensors = (networks, hooks.tensors(networks))
            self._hashed = (None, "")
        tensors = self._tensors[1]
        changes = sum(tensor._version for tensor in tensors.values())
        marks = (hooks.settings_text(self.calculator), changes)
        if marks != self._hashed[0]:
            content = f"{hooks.description(self.calculator)} {hooks.weights_digest(tensors)}"
            self._hashed = (marks, hashlib.sha256(content.encode()).hexdigest())
        return self._hashed[1]

    @property
    def revision(self) -> object:  # type: ignore[override]
        """A value that changes with what the fingerprint misses, such as the model's ``head``."""
        changes = sum(tensor._version for tensor in self._deep_tensors.values())
        return hooks.text_attributes(self.calculator), changes

    def predict(self, atoms: Atoms) -> Prediction:
        """Run the calculator, and read the latents from its layer if one is used."""
        check_geometry(atoms)
        batch = self._batched([atoms])  # For SevenNet, this is several times as quick.
        if batch:
            return batch[0]
        with lock_of(self.calculator):
            energy, forces, layer_values = self._run_with_hook(atoms)
            if self._layer is not None and not layer_values and self.layer:
                # The layer never ran, so the calculator must have replaced its network.
                self._layer = hooks.layer_at(self.calculator, self.layer)
                energy, forces, layer_values = self._run_with_hook(atoms)
        if self._layer is None:
            return Prediction(energy, None, forces)
        return Prediction(energy, self._as_latents(layer_values, len(atoms)), forces)

    def _as_latents(self, layer_values: list[np.ndarray], atom_count: int) -> np.ndarray:
        """Return the values of the layer's last call with one row an atom, or raise an error."""
        if layer_values and layer_values[-1].ndim > 1:
            latents = layer_values[-1].reshape(len(layer_values[-1]), -1)
            if self.preset == "mace":
                latents = latents[:atom_count]  # a compiled model pads its rows
            if len(latents) == atom_count:
                return latents
        found = f"gave shape {layer_values[-1].shape}" if layer_values else "was never run"
        raise InputError(f"the layer must give one row for each of {atom_count} atoms, but {found}")

    def tunable(self) -> TorchNetwork | None:
        """Return the calculator's network, if it is one that can be run and tuned alone."""
        if not self.preset or type(self).predict is not CalculatorPotential.predict:
            return None
        held = (
            list(hooks.networks(self.calculator).values()),
            hooks.text_attributes(self.calculator),
        )
        if held != self._network[0]:
            self._network = held, PRESETS[self.preset].network_of(self.calculator)
        return self._network[1]

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        """Evaluate structures on the calculator's device, in batches where it can."""
        return self._batched(frames) or super().predict_all(frames)

    def has_complete_batches(self) -> bool:
        """Tell whether batches run the network directly, which gives the stress too."""
        return self._batch_network() is not None

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return the latents of each structure, in batches where it can."""
        predictions = None if self.descriptor else self._batched(frames)
        if not predictions:
            return super().all_latents(frames)
        return [np.asarray(prediction.latents) for prediction in predictions]

    def _batch_network(self) -> TorchNetwork | None:
        """Return the network, if it can be run without its calculator and give these latents."""
        network = self.tunable()
        if network and (self.descriptor or self._has_preset_layer()):
            return network
        return None

    def _has_preset_layer(self) -> bool:
        preset = PRESETS[str(self.preset)]
        if self.side != preset.side:
            return False
        return self._layer is hooks.layer_at(self.calculator, preset.layer)

    def _batched(self, frames: Sequence[Atoms]) -> list[Prediction] | None:
        """Return the predictions of `_batch_network`, or None if there is no such network."""
        network = self._batch_network()
        if network is None:
            return None
        for atoms in frames:  # to refuse what a single call would
            pass_charge_and_spin(self.calculator, atoms.copy())
        with lock_of(self.calculator):
            predictions = network.predictions(frames)
        if self.descriptor:
            return [replace(prediction, latents=None) for prediction in predictions]
        return predictions

    def _run_with_hook(self, atoms: Atoms) -> tuple[float, Any, list[np.ndarray]]:
        """Return the energy, the forces, and what passed through the layer meanwhile."""
        with hooks.watching(self._layer, self.side) as layer_values:
            prepared = self._prepare_call(atoms, afresh=self._layer is not None)
            forces = self._get_property("forces", prepared) if "forces" in self.properties else None
            energy = self._get_property("energy", prepared)
        return float(self.calculator.results.get("free_energy", energy)), forces, layer_values

    def extra_property(self, name: str, atoms: Atoms) -> Any:
        """Ask the calculator for a property such as the stress, or return None if it has none."""
        if name == "stress" and not has_stress(atoms):
            return None
        try:
            with lock_of(self.calculator):
                prepared = self._prepare_call(atoms)
                value = self._get_property(name, prepared)
        except PropertyNotImplementedError:  # some list what they give only with other settings
            return None
        if name != "stress":
            return value
        value = full_3x3_to_voigt_6_stress(value) if value.shape == (3, 3) else value
        # The calculator may have seen a larger box than the structure's cell.
        return value * prepared.cell.volume / atoms.cell.volume

    def check_latents(self, frames: Sequence[Atoms]) -> None:
        """Refuse a layer that is not invariant under rotation.

        For an unknown network, this also finds out whether its forces are `conservative`.
        """
        if self.preset not in PACKAGED and self._deep_tensors and "forces" in self.properties:
            self.conservative = self._forces_are_a_gradient(frames[0])
        if self._layer is None:
            return
        change = self._latent_change_under_rotation(frames)
        if change > WRAPPER_CHECKS.max_latent_change:
            raise InputError(
                f"the layer {self.layer!r} is not invariant: a rotation moves its latents "
                f"by {change:.0%} of their spread, so bars would depend on the orientation. "
                'Choose a layer of scalars, such as the input of the readout, or layer="gmp"'
            )

    def _latent_change_under_rotation(self, frames: Sequence[Atoms]) -> float:
        """Return the RMS change of the latents, in units of their spread between atoms."""
        checks = WRAPPER_CHECKS
        unrotated = []
        rotated = []
        for index, frame in enumerate(frames):
            atoms = frame.copy()
            atoms.rattle(checks.rotation_rattle, seed=index)
            unrotated.append(self.latents(atoms))
            atoms.rotate(checks.rotation_degrees, checks.rotation_axis, rotate_cell=True)
            rotated.append(self.latents(atoms))
        before = np.concatenate(unrotated)
        after = np.concatenate(rotated)
        min_spread = checks.min_latent_spread * abs(before).max() + 1e-12
        spread = np.maximum(before.std(axis=0), min_spread)
        return float(np.sqrt(np.mean(((after - before) / spread) ** 2)))

    def _forces_are_a_gradient(self, start: Atoms) -> bool:
        """Compare the forces with finite differences, as some networks predict them directly."""
        checks = WRAPPER_CHECKS
        step = checks.gradient_step
        rng = np.random.default_rng(0)
        atoms = start.copy()
        atoms.positions += rng.normal(0, checks.gradient_rattle, atoms.positions.shape)
        prediction = self.predict(atoms)
        forces = np.asarray(prediction.forces)
        gaps = []
        for displacement in rng.normal(size=(checks.gradient_directions, len(atoms), 3)):
            displacement *= step / np.linalg.norm(displacement)
            ahead = atoms.copy()
            ahead.positions += displacement
            behind = atoms.copy()
            behind.positions -= displacement
            rise = self.predict(ahead).energy - self.predict(behind).energy
            gaps.append(abs(rise / 2 + np.vdot(forces, displacement)) / step)
        tolerance = (
            checks.force_tolerance
            + checks.relative_force_tolerance * np.std(forces)
            + checks.energy_rounding * abs(prediction.energy) / step
        )
        return bool(np.median(gaps) <= tolerance)

    def latents(self, atoms: Atoms) -> np.ndarray:
        """Return the latents (atoms, components). GMP features need no call of the calculator."""
        return self.descriptor.features(atoms) if self.descriptor else super().latents(atoms)

    def supplied(self) -> Supplied:
        """Return the calculator, which a model file does not hold."""
        return Supplied(calculator=self.calculator)

    def state(self) -> State:
        """Return what identifies the calculator. Its weights are not saved."""
        if not self.layer:
            raise InputError(
                "cannot save: the layer is in no torch module that the calculator holds"
            )
        packaged = None
        if self.preset in PACKAGED:
            weights = PACKAGED[self.packaged_name or self.preset].weights
            packaged = f"{PRESETS[self.preset].package} {weights}"
        options = {"layer": self.layer, "side": self.side, "free_atoms_only": self.free_atoms_only}
        settings = {
            "calculator": type(self.calculator).__name__,
            "preset": self.preset,
            "packaged_weights": packaged,
            "sha256": self.fingerprint,
            "options": options,
            "conservative": self.conservative,
            "descriptor": self.descriptor.todict() if self.descriptor else None,
        }
        return settings, {}

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        """Wrap the supplied or packaged calculator whose hash is the stored one."""
        class_name = settings["calculator"]
        preset = settings["preset"]
        advice = "pass it as load(path, calculator=...) (--calculator)"
        descriptor = None
        if settings["descriptor"]:
            descriptor = GMPDescriptor.fromdict(settings["descriptor"])
        candidates = [
            candidate
            for candidate in supplied.calculators
            if type(candidate).__name__ == class_name
        ]
        weights = str(settings.get("packaged_weights")).rpartition(" ")[2]
        name = next((name for name in PACKAGED if PACKAGED[name].weights == weights), preset)
        if not candidates and name in PACKAGED:
            candidates = [packaged_calculator(name, supplied.device)]
        # Calculators that the hash cannot tell apart go to an ensemble's members in their order.
        for calculator in sorted(candidates, key=lambda candidate: id(candidate) in supplied.taken):
            potential = cls(calculator, descriptor=descriptor, **settings["options"])
            if potential.fingerprint == settings["sha256"]:
                supplied.taken.add(id(calculator))
                potential.conservative = bool(settings["conservative"])
                return potential
        offered = candidates or supplied.calculators
        if offered:
            fault = (
                f"was calibrated for a {class_name} with other weights or parameters than this "
                f"{type(offered[0]).__name__} (their hash differs)"
            )
        else:
            fault = f"wraps a {class_name} calculator, which it cannot rebuild"
        raise ModelFileError(f"{fault}; {advice}", fault=fault)

    def _prepare_call(self, atoms: Atoms, afresh: bool = False) -> Atoms:
        """Return the copy that the calculator gets, and empty its cache where that would mislead.

        ASE's cache sees no tags, ``info`` or parameters, and a cached result passes no layer.
        """
        version = (self.fingerprint, self.revision)
        last = self._last
        prepared = atoms.copy()
        pass_charge_and_spin(self.calculator, prepared)
        # False makes the comparison cover charges, moments, tags and ``info`` too.
        changes = changes_between(last[1], prepared, False) if last else []
        held = getattr(self.calculator, "atoms", None)
        if held:  # someone else may have used the calculator
            changes += changes_between(held, prepared, False)
        has_changed = not last or last[0] != version
        if afresh or has_changed or {"tags", "info"}.intersection(changes):
            _clear_cache(self.calculator)
        self._last = version, frozen_copy(prepared, False)
        if self.preset and PRESETS[self.preset].needs_box:
            prepared = boxed(prepared)
        return right_handed(prepared)

    def _get_property(self, name: str, atoms: Atoms) -> Any:
        """Return a float64 copy of one of the calculator's results."""
        return np.array(self.calculator.get_property(name, atoms), dtype=float)[()]


def _clear_cache(calculator: Any) -> None:
    """Make a calculator, and any inside it, forget its last structure and results."""
    calculator.atoms = None
    calculator.results = {}
    for part in hooks.parts(calculator):
        _clear_cache(part)
