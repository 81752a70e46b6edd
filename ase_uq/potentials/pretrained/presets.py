"""What `CalculatorPotential` knows about CHGNet, SevenNet, MACE and UMA.

A preset recognises the calculator, and says which of its layers gives the latents, the vectors that
describe each atom for the error bars. For CHGNet and SevenNet, whose packages ship their weights,
it can also build the calculator.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ase_uq.potentials.pretrained.isolation import undisturbed
from ase_uq.potentials.training.torch_network import TorchNetwork
from ase_uq.runtime.optional import locate


@dataclass(frozen=True)
class Preset:
    """The settings for one family of pretrained calculators."""

    package: str
    """The top-level package that defines the calculator."""
    class_name: str
    """The name of the calculator's class."""
    layer: str
    """The attribute path from the calculator to the layer of latents. ``*`` takes the last
    match."""
    side: str
    """Whether the latents are the layer's ``"input"`` or its ``"output"``."""
    needs_box: bool = False
    """Whether the model takes every structure to be periodic, so that molecules need a box."""
    network: str | None = None
    """The module and class in ``networks/`` that can run its network without the calculator."""

    def fits(self, calculator: Any) -> bool:
        """Tell whether the calculator is of this preset's class, or of a subclass."""
        names = {(_package_of(cls), cls.__name__) for cls in type(calculator).__mro__}
        return (self.package, self.class_name) in names

    def network_of(self, calculator: Any) -> TorchNetwork | None:
        """Return the calculator's network, unless a subclass may have changed its results."""
        cls = type(calculator)
        is_unchanged = (
            _package_of(cls.calculate) == self.package and cls.__name__ == self.class_name
        )
        if not (self.network and is_unchanged):
            return None
        module, name = self.network.split(".")
        network_class = getattr(import_module(f"{__package__}.networks.{module}"), name)
        return network_class.inside(calculator)


def _package_of(definition: Any) -> str:
    """Return the top-level package in which a class or function is defined."""
    return definition.__module__.partition(".")[0]


def _make_chgnet(weights: str, device: str) -> Any:
    from chgnet.model import CHGNet, CHGNetCalculator

    return CHGNetCalculator(CHGNet.load(model_name=weights, use_device=device), use_device=device)


def _make_sevennet(weights: str, device: str, **options: Any) -> Any:
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator(weights, device=device, **options)


PRESETS = {
    "chgnet": Preset(
        package="chgnet",
        class_name="CHGNetCalculator",
        layer="model.readout_norm",
        side="output",
        needs_box=True,
        network="chgnet.CHGNet",
    ),
    "sevennet": Preset(
        package="sevenn",
        class_name="SevenNetCalculator",
        layer="model.reduce_input_to_hidden",
        side="input",
        network="sevennet.SevenNet",
    ),
    "mace": Preset(
        package="mace",
        class_name="MACECalculator",
        layer="models.0.readouts.*",
        side="input",
        network="mace.Mace",
    ),
    "uma": Preset(
        package="fairchem",
        class_name="FAIRChemCalculator",
        layer="predictor.model.*.energy_block",
        side="input",
    ),
}


class Packaged(NamedTuple):
    """A model whose package ships its weights."""

    preset: str
    weights: str
    make: Callable[[str, str], Any]
    """Builds the calculator from the name of the weights and a device."""


PACKAGED = {
    "chgnet": Packaged("chgnet", "0.3.0", _make_chgnet),
    "sevennet": Packaged("sevennet", "7net-0", _make_sevennet),
    "sevennet-l3i5": Packaged("sevennet", "7net-l3i5", _make_sevennet),
    "sevennet-r2scan": Packaged("sevennet", "7net-mf-0", partial(_make_sevennet, modal="R2SCAN")),
}
"""The models that can be asked for by name alone."""
_NAMES: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""The name of each calculator that `packaged_calculator` has built."""


def packaged_calculator(name: str, device: str | None = None) -> Any:
    """Return the calculator of a name in `PACKAGED`."""
    preset, weights, make = PACKAGED[name]
    locate(PRESETS[preset].package, preset)
    # CHGNet converts its cell volumes in a way that newer torch warns about.
    warnings.filterwarnings("ignore", "Converting a tensor with requires_grad", module="chgnet")
    with undisturbed():
        calculator = make(weights, device or "cpu")
    _NAMES[calculator] = name
    return calculator


def packaged_name(calculator: Any) -> str | None:
    """Return the name by which a calculator was built, or None if its user has built it."""
    return _NAMES.get(calculator) if isinstance(calculator, Hashable) else None
