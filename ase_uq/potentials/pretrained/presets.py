"""Ready settings for pretrained calculators, some of whose packages hold the weights."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ase_uq.errors import InputError
from ase_uq.potentials.pretrained.isolation import undisturbed
from ase_uq.potentials.training.torch_network import TorchNetwork
from ase_uq.runtime.optional import locate


@dataclass(frozen=True)
class Preset:
    package: str
    class_name: str
    layer: str
    """The attribute path from the calculator to the layer. A ``*`` is the last part that fits."""
    side: str
    """Whether the latents are the layer's ``"input"`` or its ``"output"``."""
    weights: str | None = None
    """The packaged weights that ``make`` loads, if there are any."""
    make: Callable[[str, str], Any] | None = None
    """From the weights' name and a device to a calculator."""
    needs_box: bool = False
    network: str | None = None
    """The module and class in ``networks/`` that can run its network without the calculator."""

    def fits(self, calculator: Any) -> bool:
        names = {(c.__module__.partition(".")[0], c.__name__) for c in type(calculator).__mro__}
        return (self.package, self.class_name) in names

    def network_of(self, calculator: Any) -> TorchNetwork | None:
        """Return the calculator's network, unless a subclass may have changed its results."""
        own = type(calculator).calculate.__module__.partition(".")[0] == self.package
        if not (self.network and own and type(calculator).__name__ == self.class_name):
            return None
        module, name = self.network.split(".")
        return getattr(import_module(f"{__package__}.networks.{module}"), name).inside(calculator)


def _chgnet(weights: str, device: str) -> Any:
    from chgnet.model import CHGNet, CHGNetCalculator

    return CHGNetCalculator(CHGNet.load(model_name=weights, use_device=device), use_device=device)


def _sevennet(weights: str, device: str) -> Any:
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator(weights, device=device)


PRESETS = {
    "chgnet": Preset(
        "chgnet",
        "CHGNetCalculator",
        "model.readout_norm",
        "output",
        "0.3.0",
        _chgnet,
        needs_box=True,
        network="chgnet.CHGNet",
    ),
    "sevennet": Preset(
        "sevenn",
        "SevenNetCalculator",
        "model.reduce_input_to_hidden",
        "input",
        "7net-0",
        _sevennet,
        network="sevennet.SevenNet",
    ),
    "mace": Preset("mace", "MACECalculator", "models.0.readouts.*", "input", network="mace.Mace"),
    "uma": Preset("fairchem", "FAIRChemCalculator", "predictor.model.*.energy_block", "input"),
}
PACKAGED = [name for name, preset in PRESETS.items() if preset.make]


def packaged_calculator(name: str, device: str | None = None) -> Any:
    """Return the calculator of a preset, with its packaged weights."""
    preset = PRESETS[name]
    if not (preset.make and preset.weights):
        raise InputError(f"{name} has no packaged weights; pass its calculator")
    locate(preset.package, name)
    # CHGNet converts its own cell volumes in a way that newer torch remarks on.
    warnings.filterwarnings("ignore", "Converting a tensor with requires_grad", module="chgnet")
    with undisturbed():
        return preset.make(preset.weights, device or "cpu")
