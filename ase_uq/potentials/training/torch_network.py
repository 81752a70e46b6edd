"""What batches and tuning need of a pretrained torch network."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import Prediction
from ase_uq.potentials.pulay import PulayStress
from ase_uq.runtime.threads import lock_of
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.geometry import has_stress


class TorchOutputs(NamedTuple):
    """Tensors for S structures with A atoms in all."""

    energies: Any
    """(S,) in eV."""
    forces: Any
    """(A, 3) in eV/Å."""
    latents: Any
    """(A, D)."""
    virials: Any = None
    """(S, 3, 3) in eV: the energy's derivative by the strain, if the network has one."""
    atom_energies: Any = None
    """(A,) in eV, if its calculator gives them."""


class TorchNetwork(ABC):
    """A torch ``module``, with the way from structures to its inputs and from there to results."""

    learning_rate: ClassVar[float]
    """Of Adam, in tuning. It depends on how the weights are scaled."""
    batch_sizes: ClassVar[dict[str, int]]
    """The most that a batch holds, by `size`, on the ``"cpu"`` and on ``"cuda"``."""

    def __init__(self, module: Any) -> None:
        self.module, self.offsets = module, np.zeros(ELEMENTS)
        """eV for each atom, by atomic number, which `predictions` adds to `forward`'s energy."""
        self.pulay = PulayStress()
        """What `predictions` adds to the stress."""

    @abstractmethod
    def graph(self, atoms: Atoms) -> Any:
        """Return one structure as `forward` takes it, or raise `InputError`."""

    @abstractmethod
    def size(self, graph: Any) -> int:
        """Return what the memory for this graph grows with."""

    @abstractmethod
    def forward(self, graphs: Sequence[Any], training: bool = False) -> TorchOutputs:
        """Evaluate a batch. In ``training``, its forces can be differentiated by the weights."""

    def copy(self) -> Self:
        """Return a network with weights of its own, which are ready to be trained."""
        own = copy.copy(self)
        own.module = copy.deepcopy(self.module)
        tuned = own.tuned()
        for name, tensor in own.module.named_parameters():
            tensor.requires_grad_(name in tuned)
        return own

    @property
    def device(self) -> Any:
        return next(self.module.parameters()).device

    def weights(self) -> dict[str, np.ndarray]:
        """Return a copy of what tuning changes, with the offsets."""
        tuned = {name: own.detach().cpu().numpy().copy() for name, own in self.tuned().items()}
        return tuned | {"offsets": self.offsets.copy()}

    def load(self, weights: dict[str, np.ndarray]) -> None:
        """Take what `weights` gave."""
        self.offsets = np.array(weights["offsets"])
        for name, own in self.tuned().items():
            own.detach().copy_(own.new_tensor(weights[name]))

    def tuned(self) -> dict[str, Any]:
        """Return the tensors that tuning changes, by name."""
        return {name: own for name, own in self.module.named_parameters() if own.requires_grad}

    def rate_of(self, name: str) -> float:
        """Return the share of the learning rate that one of the `tuned` tensors gets."""
        return 1.0

    def predictions(self, frames: Sequence[Atoms]) -> list[Prediction]:
        """Evaluate structures in batches of bounded memory."""
        found: list[Prediction] = []
        for graphs in self._batches(frames):
            with lock_of(self.module):
                outputs = self.forward(graphs)
            energies, forces, latents, virials, atom_energies = (
                None if own is None else own.detach().cpu().double().numpy() for own in outputs
            )
            stop = 0
            for index, atoms in enumerate(frames[len(found) : len(found) + len(graphs)]):
                rows = slice(stop, stop := stop + len(atoms))
                stress = None
                if virials is not None and has_stress(atoms):
                    stress = voigt(virials[index]) / atoms.cell.volume + self.pulay.of(atoms)
                offsets = self.offsets[atoms.numbers]
                each = None if atom_energies is None else atom_energies[rows] + offsets
                own = float(energies[index] + offsets.sum()), latents[rows], forces[rows]  # type: ignore[index]
                found.append(Prediction(*own, each, stress))
        return found

    def _batches(self, frames: Sequence[Atoms]) -> Iterator[list[Any]]:
        most = self.batch_sizes.get(self.device.type, self.batch_sizes["cpu"])
        batch = list[Any]()
        total = 0
        for graph in map(self.graph, frames):
            if batch and total + self.size(graph) > most:
                yield batch
                batch = []
                total = 0
            batch.append(graph)
            total += self.size(graph)
        if batch:
            yield batch


def voigt(tensors: Any) -> Any:
    """Return the symmetric part (..., 6) of arrays or tensors (..., 3, 3)."""
    rows = [0, 1, 2, 1, 0, 0]
    columns = [0, 1, 2, 2, 2, 1]
    return (tensors[..., rows, columns] + tensors[..., columns, rows]) / 2
