"""Getting the model that a workflow starts from.

`open_model` reads a model file, `wrap_model` wraps a pretrained network or an ASE calculator by its
name, and `new_potential` makes an untrained potential. `source_of` tells which a name stands for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ase_uq.calculator import UncertainCalculator
from ase_uq.potentials.base import Potential
from ase_uq.potentials.combined.ensemble import ARCHITECTURES, EnsemblePotential
from ase_uq.potentials.gmp_snn.potential import GMPPotential, default_descriptor
from ase_uq.potentials.pretrained.calculator import CalculatorPotential
from ase_uq.potentials.pretrained.presets import PACKAGED, packaged_calculator
from ase_uq.potentials.registry import backend
from ase_uq.reference.oracles import NamedOracle
from ase_uq.storage.files import PathLike
from ase_uq.uncertainty.file import is_model_file
from ase_uq.uncertainty.shipped import is_shipped

ModelSource = Literal["model file", "GemNet-OC checkpoint", "pretrained model", "calculator"]
"""The kinds of model that a user can name. Messages quote these words."""


def source_of(name: PathLike) -> ModelSource:
    """Tell what kind of model a path or a name stands for."""
    path = Path(name)
    if is_model_file(path):
        return "model file"
    if path.is_file() or path.suffix == ".pt" or str(path).startswith("GemNet"):
        return "GemNet-OC checkpoint"
    # `PACKAGED` lists the pretrained models whose packages ship their weights.
    return "pretrained model" if str(path) in PACKAGED else "calculator"


def open_model(
    path: PathLike,
    *,
    calculator: Any = None,
    checkpoint: PathLike | None = None,
    device: str | None = None,
) -> UncertainCalculator:
    """Open a model file, or the pretrained model of this name with its shipped bars.

    ``calculator`` is the ASE calculator that the model wraps, or its name.
    """
    if isinstance(calculator, str):
        calculator = NamedOracle(calculator)()
    if is_shipped(path):
        return UncertainCalculator.pretrained(str(path), calculator=calculator, device=device)
    return UncertainCalculator.load(
        path, calculator=calculator, checkpoint=checkpoint, device=device
    )


def wrap_model(
    name: PathLike,
    *,
    device: str | None = None,
    layer: str | None = None,
    default_tag: int | None = None,
) -> UncertainCalculator:
    """Wrap the GemNet-OC checkpoint, pretrained model or calculator of this name, without bars."""
    source = source_of(name)
    if source == "GemNet-OC checkpoint":
        gemnet = backend("gemnet-oc")(str(name), device=device or "cpu", default_tag=default_tag)
        return UncertainCalculator(gemnet)
    if source == "pretrained model":
        calculator = packaged_calculator(str(name), device)
    else:
        calculator = NamedOracle(str(name))()
    return UncertainCalculator(CalculatorPotential(calculator, layer=layer))


def new_potential(
    name: str,
    seed: int,
    cutoff: float | None = None,
    hidden: Sequence[int] | None = None,
    reference_energies: Mapping[str, float] | None = None,
    size: str = "standard",
    **options: Any,
) -> Any:
    """Return an untrained potential of the backend "gmp", "ibuq", "ensemble" or "dropout".

    ``cutoff`` is in Å, and ``reference_energies`` are those of isolated atoms, in eV by symbol.
    The ``options`` go to `GMPPotential`.
    """
    descriptor = default_descriptor(size, cutoff=cutoff) if cutoff else None

    def network(kind: type[GMPPotential], index: int) -> GMPPotential:
        """Make member ``index`` of an ensemble. A single network is made like the first member."""
        return kind(
            descriptor,
            # The default members differ in the widths of their hidden layers.
            hidden=ARCHITECTURES[index] if hidden is None else hidden,
            reference_energies=reference_energies,
            seed=seed + index,
            size=size,
            **options,
        )

    if name == "ensemble":
        return EnsemblePotential(network(GMPPotential, i) for i in range(len(ARCHITECTURES)))
    return network(backend(name), 0)


def takes_checkpoint(potential: Potential) -> bool:
    """Tell whether the ``checkpoint`` of `open_model` can act on a file with this potential."""
    return any(
        part.backend == "gemnet-oc" or _is_from_another_package(part)
        for part in _nested_potentials(potential)
    )


def takes_device(potential: Potential, calculator_given: bool) -> bool:
    """Tell whether the ``device`` of `open_model` can act on a file with this potential.

    A calculator that the user hands over stays on the device that it was made for.
    """
    if takes_checkpoint(potential):
        return True
    wrappers = [
        part for part in _nested_potentials(potential) if isinstance(part, CalculatorPotential)
    ]
    if calculator_given and len(wrappers) == 1:
        return False
    return any(wrapper.preset in PACKAGED for wrapper in wrappers)


def _nested_potentials(potential: Potential) -> list[Potential]:
    """Return the potential and all that it contains: its base, its members, and theirs in turn."""
    inner = [getattr(potential, "base", None), *getattr(potential, "members", ())]
    parts = [potential]
    for part in inner:
        if isinstance(part, Potential):
            parts += _nested_potentials(part)
    return parts


def _is_from_another_package(potential: Potential) -> bool:
    """Tell whether another package defines the potential, which may then use any option."""
    return not type(potential).__module__.startswith("ase_uq.")
