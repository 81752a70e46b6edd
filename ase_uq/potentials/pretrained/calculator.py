"""`CalculatorPotential`: any ASE calculator as a potential."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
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
from ase_uq.potentials.pretrained.presets import PACKAGED, PRESETS, packaged_calculator
from ase_uq.potentials.pretrained.state import pass_state
from ase_uq.potentials.training.torch_network import TorchNetwork
from ase_uq.runtime.threads import lock_of
from ase_uq.structures.geometry import changes_between, check_geometry, frozen_copy, has_stress

GMP = "gmp"
INVARIANCE = 0.05
"""How far a rotation may move the latents, as a share of their spread between atoms."""
STEP = 0.01
"""Å, for a finite difference."""


class CalculatorPotential(Potential):
    """Any ASE calculator as a potential. It gets the atoms' charges, moments, tags and ``info``.

    Parameters
    ----------
    calculator
        Any ASE calculator, or ``"chgnet"`` or ``"sevennet"`` for their packaged weights.
    layer
        The torch layer whose values, one row an atom, are the latents: the module itself, or its
        attribute path such as ``"model.readout_norm"``. CHGNet, SevenNet, MACE and UMA need none.
        For other calculators the default is ``"gmp"``, which uses GMP features instead.
    side
        Take the layer's ``"output"`` (the default) or its ``"input"``.
    descriptor
        The GMP features, if those are used.
    free_atoms_only
        The model was not trained on the forces of fixed atoms, so bars and guard ignore them.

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
        self._tensors: tuple[list[Any], dict[str, Any]] = [], {}
        self._hashed: tuple[object, str] = None, ""
        self._last: tuple[object, Atoms] | None = None
        self._network: tuple[object, TorchNetwork | None] = None, None
        self._deep_tensors = hooks.tensors(hooks.inner_networks(calculator))

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        """Follows the calculator: torch counts the in-place changes of each tensor."""
        networks = list(hooks.networks(self.calculator).values()) or [self._layer] * (
            self._layer is not None
        )
        if networks != self._tensors[0]:
            self._tensors = (networks, hooks.tensors(networks))
            self._hashed = (None, "")
        tensors = self._tensors[1]
        marks = hooks.settings_text(self.calculator), sum(t._version for t in tensors.values())
        if marks != self._hashed[0]:
            content = f"{hooks.description(self.calculator)} {hooks.weights_digest(tensors)}"
            self._hashed = marks, hashlib.sha256(content.encode()).hexdigest()
        return self._hashed[1]

    @property
    def revision(self) -> object:  # type: ignore[override]
        """Follows what the fingerprint misses: a choice such as ``head``, or a deeper network."""
        versions = sum(tensor._version for tensor in self._deep_tensors.values())
        return hooks.choices(self.calculator), versions

    def predict(self, atoms: Atoms) -> Prediction:
        check_geometry(atoms)
        with lock_of(self.calculator):
            energy, forces, seen = self._watched(atoms)
            if self._layer is not None and not seen and self.layer:  # it has swapped its network
                self._layer = hooks.layer_at(self.calculator, self.layer)
                energy, forces, seen = self._watched(atoms)
        latents = None
        if self._layer is not None:
            latents = seen[-1].reshape(len(seen[-1]), -1) if seen and seen[-1].ndim > 1 else None
            if latents is not None and self.preset == "mace":
                latents = latents[: len(atoms)]  # a compiled model pads its rows
            if latents is None or len(latents) != len(atoms):
                found = f"gave shape {seen[-1].shape}" if seen else "was never run"
                raise InputError(
                    f"the layer must give one row for each of {len(atoms)} atoms, but {found}"
                )
        return Prediction(energy, latents, forces)

    def tunable(self) -> TorchNetwork | None:
        if not self.preset or type(self).predict is not CalculatorPotential.predict:
            return None
        held = list(hooks.networks(self.calculator).values()), hooks.choices(self.calculator)
        if held != self._network[0]:
            self._network = held, PRESETS[self.preset].network_of(self.calculator)
        return self._network[1]

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        """Evaluate structures, in batches where it can, on the calculator's own device."""
        return self._batched(frames) or super().predict_all(frames)

    def has_complete_batches(self) -> bool:
        return self._batch_network() is not None

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        found = None if self.descriptor else self._batched(frames)
        return [np.asarray(own.latents) for own in found] if found else super().all_latents(frames)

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
            pass_state(self.calculator, atoms.copy())
        with lock_of(self.calculator):
            predictions = network.predictions(frames)
        if self.descriptor:
            return [replace(prediction, latents=None) for prediction in predictions]
        return predictions

    def _watched(self, atoms: Atoms) -> tuple[float, Any, list[np.ndarray]]:
        with hooks.watching(self._layer, self.side) as seen:
            own = self._shown(atoms, afresh=self._layer is not None)
            forces = self._ask("forces", own) if "forces" in self.properties else None
            energy = self._ask("energy", own)
        return float(self.calculator.results.get("free_energy", energy)), forces, seen

    def extra_property(self, name: str, atoms: Atoms) -> Any:
        if name == "stress" and not has_stress(atoms):
            return None
        try:
            with lock_of(self.calculator):
                own = self._shown(atoms)
                value = self._ask(name, own)
        except PropertyNotImplementedError:  # some list what they give only with other settings
            return None
        if name != "stress":
            return value
        value = full_3x3_to_voigt_6_stress(value) if value.shape == (3, 3) else value
        return value * own.cell.volume / atoms.cell.volume

    def check_latents(self, frames: Sequence[Atoms]) -> None:
        if self.preset not in PACKAGED and self._deep_tensors and "forces" in self.properties:
            self.conservative = self._forces_are_a_gradient(frames[0])
        if self._layer is None:
            return
        before = []
        after = []
        for index, atoms in enumerate(frames):
            turned = atoms.copy()
            turned.rattle(0.05, seed=index)  # in a perfect crystal, every vector is zero
            before.append(self.latents(turned))
            turned.rotate(97, (1, 2, 3), rotate_cell=True)
            after.append(self.latents(turned))
        spread = np.concatenate(before).std(axis=0)
        spread = np.maximum(spread, 1e-3 * abs(np.concatenate(before)).max() + 1e-12)
        moved = np.sqrt(np.mean(((np.concatenate(after) - np.concatenate(before)) / spread) ** 2))
        if moved > INVARIANCE:
            raise InputError(
                f"the layer {self.layer!r} is not invariant: a rotation moves its latents "
                f"by {moved:.0%} of their spread, so bars would depend on the orientation. "
                'Choose a layer of scalars, such as the input of the readout, or layer="gmp"'
            )

    def _forces_are_a_gradient(self, start: Atoms) -> bool:
        """Some networks give forces as a direct output. The step suits an energy in float32."""
        atoms = start.copy()
        rng = np.random.default_rng(0)
        gaps = []
        atoms.positions += rng.normal(0, 0.03, atoms.positions.shape)
        own = self.predict(atoms)
        for way in rng.normal(size=(3, len(atoms), 3)):
            way *= STEP / np.linalg.norm(way)
            ends = [atoms.copy(), atoms.copy()]
            ends[0].positions += way
            ends[1].positions -= way
            rise = self.predict(ends[0]).energy - self.predict(ends[1]).energy
            gaps.append(abs(rise / 2 + np.vdot(np.asarray(own.forces), way)) / STEP)
        room = 0.005 + 0.01 * np.std(np.asarray(own.forces)) + 2e-7 * abs(own.energy) / STEP
        return bool(np.median(gaps) <= room)

    def latents(self, atoms: Atoms) -> np.ndarray:
        return self.descriptor.features(atoms) if self.descriptor else super().latents(atoms)

    def supplied(self) -> Supplied:
        return Supplied(calculator=self.calculator)

    def state(self) -> State:
        if not self.layer:
            raise InputError(
                "cannot save: the layer is in no torch module that the calculator holds"
            )
        preset = PRESETS.get(self.preset or "")
        packaged = preset and preset.weights and f"{preset.package} {preset.weights}"
        options = {"layer": self.layer, "side": self.side, "free_atoms_only": self.free_atoms_only}
        return {
            "calculator": type(self.calculator).__name__,
            "preset": self.preset,
            "packaged_weights": packaged,
            "sha256": self.fingerprint,
            "options": options,
            "conservative": self.conservative,
            "descriptor": self.descriptor and self.descriptor.todict(),
        }, {}

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        kind = settings["calculator"]
        preset = settings["preset"]
        hand_back = "pass it as load(path, calculator=...) (--calculator)"
        descriptor = settings["descriptor"] and GMPDescriptor.fromdict(settings["descriptor"])
        alike = [own for own in supplied.calculators if type(own).__name__ == kind]
        if not alike and preset in PACKAGED:
            alike = [packaged_calculator(preset, supplied.device)]
        # Calculators that the hash cannot tell apart go to an ensemble's members in their order.
        for calculator in sorted(alike, key=lambda own: id(own) in supplied.taken):
            potential = cls(calculator, descriptor=descriptor, **settings["options"])
            if potential.fingerprint == settings["sha256"]:
                supplied.taken.add(id(calculator))
                potential.conservative = bool(settings["conservative"])
                return potential
        offered = alike or supplied.calculators
        if offered:
            fault = (
                f"was calibrated for a {kind} with other weights or parameters than this "
                f"{type(offered[0]).__name__} (their hash differs)"
            )
        else:
            fault = f"wraps a {kind} calculator, which it cannot rebuild"
        raise ModelFileError(f"{fault}; {hand_back}", fault=fault)

    def _shown(self, atoms: Atoms, afresh: bool = False) -> Atoms:
        """Return the copy that the calculator gets, and empty its cache where that would mislead.

        ASE's cache sees no tags, ``info`` or parameters, and a cached result passes no layer.
        """
        version = (self.fingerprint, self.revision)
        last = self._last
        own = atoms.copy()
        pass_state(self.calculator, own)
        changes = changes_between(last[1], own, False) if last else []
        if held := getattr(self.calculator, "atoms", None):  # someone else may have used it
            changes += changes_between(held, own, False)
        if afresh or not last or last[0] != version or {"tags", "info"}.intersection(changes):
            _forget(self.calculator)
        self._last = version, frozen_copy(own, False)
        if self.preset and PRESETS[self.preset].needs_box:
            own = boxed(own)
        return right_handed(own)

    def _ask(self, name: str, atoms: Atoms) -> Any:
        return np.array(self.calculator.get_property(name, atoms), dtype=float)[()]


def _forget(calculator: Any) -> None:
    calculator.atoms = None
    calculator.results = {}
    for part in hooks.parts(calculator):
        _forget(part)
