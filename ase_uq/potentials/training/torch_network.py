"""`TorchNetwork`: one interface to the torch networks inside pretrained calculators.

An ASE calculator evaluates one structure at a time and cannot be trained. Through this interface
its network is run in batches, and fine-tuned. The subclasses are under `pretrained`.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import Prediction
from ase_uq.potentials.chunks import atom_rows
from ase_uq.potentials.pulay import PulayStress
from ase_uq.runtime.threads import lock_of
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.geometry import has_stress


class TorchOutputs(NamedTuple):
    """A network's results as torch tensors, for S structures with A atoms in all."""

    energies: Any
    """(S,) in eV."""
    forces: Any
    """(A, 3) in eV/Å."""
    latents: Any
    """(A, D): each atom's latent vector, the hidden layer that describes it for the error bars."""
    virials: Any = None
    """(S, 3, 3) in eV: the energy's derivative by the strain, if the network has one."""
    atom_energies: Any = None
    """(A,): per-atom energies in eV, if the network's calculator gives them."""


class TorchNetwork(ABC):
    """A torch ``module``, with the conversion of structures to its inputs and of its outputs."""

    learning_rate: ClassVar[float]
    """Adam's default learning rate in fine-tuning. It depends on how the weights are scaled."""
    batch_sizes: ClassVar[dict[str, int]]
    """The largest total `size` of a batch, by device type: ``"cpu"`` or ``"cuda"``."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.offsets = np.zeros(ELEMENTS)
        """eV for each atom, by atomic number, which `predictions` adds to `forward`'s energy."""
        self.pulay = PulayStress()
        """The constant gap between the labels' stress and the slope of their energy, which
        `predictions` adds to the stress."""

    @abstractmethod
    def graph(self, atoms: Atoms) -> Any:
        """Convert one structure to the network's input, or raise `InputError`."""

    @abstractmethod
    def size(self, graph: Any) -> int:
        """Return a count, such as that of edges, that the memory for this graph grows with."""

    @abstractmethod
    def forward(self, graphs: Sequence[Any], training: bool = False) -> TorchOutputs:
        """Evaluate a batch. In ``training``, its forces can be differentiated by the weights."""

    def copy(self) -> Self:
        """Return a network with a separate copy of the weights, which are ready to be trained."""
        clone = copy.copy(self)
        clone.module = copy.deepcopy(self.module)
        tuned = clone.tuned()
        for name, tensor in clone.module.named_parameters():
            tensor.requires_grad_(name in tuned)
        return clone

    @property
    def device(self) -> Any:
        """The torch device that the weights are on."""
        return next(self.module.parameters()).device

    def weights(self) -> dict[str, np.ndarray]:
        """Return a copy of what tuning changes, with the offsets."""
        tuned = {
            name: tensor.detach().cpu().numpy().copy() for name, tensor in self.tuned().items()
        }
        return tuned | {"offsets": self.offsets.copy()}

    def load(self, weights: dict[str, np.ndarray]) -> None:
        """Overwrite the weights and the offsets with what `weights` returned."""
        self.offsets = np.array(weights["offsets"])
        for name, tensor in self.tuned().items():
            tensor.detach().copy_(tensor.new_tensor(weights[name]))

    def tuned(self) -> dict[str, Any]:
        """Return the tensors that tuning changes, by name."""
        return {
            name: tensor for name, tensor in self.module.named_parameters() if tensor.requires_grad
        }

    def rate_of(self, name: str) -> float:
        """Return the share of the learning rate that one of the `tuned` tensors gets."""
        return 1.0

    def predictions(self, frames: Sequence[Atoms]) -> list[Prediction]:
        """Evaluate structures in batches of bounded memory."""
        predictions: list[Prediction] = []
        for graphs in self._batches(frames):
            with lock_of(self.module):
                outputs = self.forward(graphs)
            start = len(predictions)
            predictions += self._split(frames[start : start + len(graphs)], outputs)
        return predictions

    def _split(self, frames: Sequence[Atoms], outputs: TorchOutputs) -> Iterator[Prediction]:
        """Yield each frame's part of a batch's outputs, with the offsets and the Pulay stress."""
        energies, forces, latents, virials, atom_energies = map(_as_array, outputs)
        for index, (atoms, rows) in enumerate(zip(frames, atom_rows(frames), strict=True)):
            stress = None
            if virials is not None and has_stress(atoms):
                stress = voigt(virials[index]) / atoms.cell.volume + self.pulay.of(atoms)
            offsets = self.offsets[atoms.numbers]
            yield Prediction(
                energy=float(energies[index] + offsets.sum()),
                latents=latents[rows],
                forces=forces[rows],
                energies=None if atom_energies is None else atom_energies[rows] + offsets,
                stress=stress,
            )

    def _batches(self, frames: Sequence[Atoms]) -> Iterator[list[Any]]:
        """Yield the graphs of the frames in order, in lists that stay within `batch_sizes`."""
        limit = self.batch_sizes.get(self.device.type, self.batch_sizes["cpu"])
        batch = list[Any]()
        total = 0
        for graph in map(self.graph, frames):
            if batch and total + self.size(graph) > limit:
                yield batch
                batch = []
                total = 0
            batch.append(graph)
            total += self.size(graph)
        if batch:
            yield batch


def _as_array(tensor: Any) -> Any:
    """Return a tensor as a float64 NumPy array. None stays None."""
    return None if tensor is None else tensor.detach().cpu().double().numpy()


def voigt(tensors: Any) -> Any:
    """Return the symmetric part, in Voigt form (..., 6), of arrays or tensors (..., 3, 3)."""
    rows = [0, 1, 2, 1, 0, 0]
    columns = [0, 1, 2, 2, 2, 1]
    return (tensors[..., rows, columns] + tensors[..., columns, rows]) / 2
