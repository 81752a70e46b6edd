"""SevenNet's network."""

from __future__ import annotations

from typing import Any

import torch
from e3nn.o3 import TensorProduct
from sevenn import _keys as keys
from sevenn.nn.convolution import IrrepsConvolution

from ase_uq.potentials.pretrained.networks.convolution import Convolution
from ase_uq.potentials.pretrained.networks.pair_network import GraphBatch, PairVectorNetwork

READOUT = "reduce_input_to_hidden"
LAST = "rescale_atomic_energy"


class SevenNet(PairVectorNetwork):
    learning_rate = 3e-3
    batch_sizes = {"cpu": 2500, "cuda": 30_000}  # noqa: RUF012

    def __init__(self, module: Any) -> None:
        super().__init__(module, float(module.cutoff), module.type_map)
        self._convolutions: dict[str, Convolution] = {}

    @classmethod
    def inside(cls, calculator: Any) -> SevenNet | None:
        """Return the calculator's network, unless it has several levels of theory."""
        model = calculator.model
        usable = not model.modal_map and {READOUT, LAST} <= dict(model.named_children()).keys()
        return cls(model) if usable else None

    def tuned(self) -> dict[str, Any]:
        # The radial basis is shared by all layers, and a step of the usual size would upset it.
        return {name: own for name, own in super().tuned().items() if "edge_embedding" not in name}

    def rate_of(self, name: str) -> float:
        return 0.05 if name.startswith("reduce_") else 1.0  # the readout's weights are that small

    def energies(self, batch: GraphBatch) -> tuple[Any, Any]:
        data = {
            keys.NODE_FEATURE: batch.kinds,
            keys.EDGE_IDX: batch.edges,
            keys.EDGE_VEC: batch.vectors,
            keys.BATCH: batch.owners,
        }
        for name, layer in self.module.named_children():
            if name == READOUT:
                latents = data[keys.NODE_FEATURE]
            if _is_plain(layer) and batch.vectors.is_cpu:
                data[layer.key_x] = self._convolved(name, layer, data)
            else:
                data = layer(data)
            if name == LAST:
                break
        return data[keys.ATOMIC_ENERGY][:, 0], latents

    def _convolved(self, name: str, layer: Any, data: dict[str, Any]) -> torch.Tensor:
        features = data[layer.key_x]
        count = len(data[keys.EDGE_VEC]) // 2
        if name not in self._convolutions:
            self._convolutions[name] = Convolution(layer.convolution, features.dtype)
        weights = layer.weight_nn(data[layer.key_weight_input][:count])
        ends = data[keys.EDGE_IDX][:, :count].T.contiguous().numpy()
        summed = self._convolutions[name](features, data[layer.key_filter], weights, ends)
        return summed / layer.denominator


def _is_plain(layer: Any) -> bool:
    return type(layer) is IrrepsConvolution and type(layer.convolution) is TensorProduct
