"""Opening the model that a command names."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ase_uq import UncertainCalculator

MODEL = "a model file, sevennet or chgnet"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("models that wrap another program")
    group.add_argument(
        "--calculator",
        metavar="NAME",
        help="emt, xtb or module:function, for a wrapped calculator that the file cannot rebuild",
    )
    group.add_argument("--checkpoint", type=Path, help="where GemNet-OC's weights have moved to")
    group.add_argument(
        "--device",
        help="cpu or cuda, for a pretrained model; in predict, for any",
    )


def load(path: Path, arguments: argparse.Namespace) -> UncertainCalculator:
    """Open a model file, or the pretrained model of this name with its shipped bars."""
    from ase_uq import UncertainCalculator
    from ase_uq.uncertainty.shipped import is_shipped

    calculator = arguments.calculator and named_calculator(arguments.calculator)()
    if is_shipped(path):
        return UncertainCalculator.pretrained(
            str(path), calculator=calculator, device=arguments.device
        )
    return UncertainCalculator.load(
        path, calculator=calculator, checkpoint=arguments.checkpoint, device=arguments.device
    )


def notes(calculator: UncertainCalculator) -> list[str]:
    """Return what a reader of this model's bars should know, in sentences."""
    caveats = calculator.calibration.caveats if calculator.calibrated else []
    return [f"Note that {caveat}." for caveat in caveats]


def load_or_wrap(path: Path, arguments: argparse.Namespace) -> UncertainCalculator:
    """Open a model file, or wrap the pretrained model or calculator of this name."""
    from ase_uq import CalculatorPotential, GemNetOCPotential, UncertainCalculator
    from ase_uq.potentials.pretrained.presets import PACKAGED, packaged_calculator
    from ase_uq.uncertainty.file import is_model_file

    name = str(path)
    if is_model_file(path):
        return load(path, arguments)
    if path.exists() or path.suffix == ".pt" or name.startswith("GemNet"):
        device = arguments.device or "cpu"
        return UncertainCalculator(
            GemNetOCPotential(name, device=device, default_tag=arguments.default_tag)
        )
    calculator = (
        packaged_calculator(name, arguments.device)
        if name in PACKAGED
        else named_calculator(name)()
    )
    return UncertainCalculator(CalculatorPotential(calculator, layer=arguments.layer))


def untrained(
    name: str,
    seed: int,
    cutoff: float | None = None,
    hidden: Sequence[int] | None = None,
    reference_energies: dict[str, float] | None = None,
    size: str = "standard",
) -> Any:
    """Return a new potential of one of the backends that train here."""
    from ase_uq import GMPPotential
    from ase_uq.potentials.combined.ensemble import ARCHITECTURES
    from ase_uq.potentials.gmp_snn.potential import default_descriptor
    from ase_uq.potentials.registry import backend

    descriptor = default_descriptor(size, cutoff=cutoff) if cutoff else None
    make = GMPPotential if name == "ensemble" else backend(name)
    members = [
        make(
            descriptor,
            hidden=hidden or own,
            reference_energies=reference_energies,
            seed=seed + i,
            size=size,
        )
        for i, own in enumerate(ARCHITECTURES)
    ]
    return backend(name)(members) if name == "ensemble" else members[0]


def named_calculator(name: str) -> Any:
    """Return the factory of this name. Modules are also looked for in the present folder."""
    from ase_uq.reference.oracles import NamedOracle

    if ":" in name and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return NamedOracle(name)
