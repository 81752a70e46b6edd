"""SevenNet's network as a `TorchNetwork`, so that it can be run in batches and fine-tuned."""

from __future__ import annotations

from typing import Any

import torch
from e3nn.o3 import TensorProduct
from sevenn import _keys as keys
from sevenn.nn.convolution import IrrepsConvolution

from ase_uq.potentials.pretrained.networks.convolution import Convolution
from ase_uq.potentials.pretrained.networks.pair_network import GraphBatch, PairVectorNetwork

READOUT_LAYER = "reduce_input_to_hidden"
"""The name of the layer whose input is taken as the latents, which describe each atom."""
ENERGY_LAYER = "rescale_atomic_energy"
"""The name of the layer that completes the per-atom energies. Later layers are not run."""
READOUT_RATE = 0.05
"""The factor on the learning rate for the readout, whose weights are that much smaller."""


class SevenNet(PairVectorNetwork):
    """The model inside a ``SevenNetCalculator``, with a faster convolution on the CPU."""

    learning_rate = 3e-3
    # About the most pairs in a batch. The learning rate above is the default for fine-tuning.
    batch_sizes = {"cpu": 2500, "cuda": 30_000}  # noqa: RUF012

    def __init__(self, module: Any, level: int | None = None) -> None:
        """``level`` is the index of the level of theory, in a model that has several."""
        super().__init__(module, float(module.cutoff), module.type_map)
        self._level = level
        self._convolutions: dict[str, Convolution] = {}

    @classmethod
    def inside(cls, calculator: Any) -> SevenNet | None:
        """Return the calculator's network, if it has the usual layers."""
        model = calculator.model
        if not {READOUT_LAYER, ENERGY_LAYER} <= dict(model.named_children()).keys():
            return None
        return cls(model, model.modal_map[calculator.modal] if model.modal_map else None)

    def tuned(self) -> dict[str, Any]:
        """Return all weights but those of the radial basis."""
        # The radial basis is shared by all layers, and a step of the usual size would upset it.
        return {
            name: tensor for name, tensor in super().tuned().items() if "edge_embedding" not in name
        }

    def rate_of(self, name: str) -> float:
        """Return the factor on the learning rate for the tensor of this name."""
        return READOUT_RATE if name.startswith("reduce_") else 1.0

    def energies(self, batch: GraphBatch) -> tuple[Any, Any]:
        """Run the layers in turn, and return per-atom energies (A,) in eV and latents (A, D)."""
        data = {
            keys.NODE_FEATURE: batch.kinds,
            keys.EDGE_IDX: batch.edges,
            keys.EDGE_VEC: batch.vectors,
            keys.BATCH: batch.owners,
        }
        if self._level is not None:
            data[keys.MODAL_TYPE] = batch.kinds.new_tensor(self._level)
        for name, layer in self.module.named_children():
            if name == READOUT_LAYER:
                latents = data[keys.NODE_FEATURE]
            if _is_standard_convolution(layer) and batch.vectors.is_cpu:
                data[layer.key_x] = self._convolved(name, layer, data)
            else:
                data = layer(data)
            if name == ENERGY_LAYER:
                break
        return data[keys.ATOMIC_ENERGY][:, 0], latents

    def _convolved(self, name: str, layer: Any, data: dict[str, Any]) -> torch.Tensor:
        """Return what a convolution layer would, computed by `Convolution`."""
        features = data[layer.key_x]
        pair_count = len(data[keys.EDGE_VEC]) // 2
        if name not in self._convolutions:
            self._convolutions[name] = Convolution(layer.convolution, features.dtype)
        weights = layer.weight_nn(data[layer.key_weight_input][:pair_count])
        ends = data[keys.EDGE_IDX][:, :pair_count].T.contiguous().numpy()
        summed = self._convolutions[name](features, data[layer.key_filter], weights, ends)
        return summed / layer.denominator


def _is_standard_convolution(layer: Any) -> bool:
    """Tell whether this is SevenNet's plain e3nn convolution, which `Convolution` can replace."""
    return type(layer) is IrrepsConvolution and type(layer.convolution) is TensorProduct
