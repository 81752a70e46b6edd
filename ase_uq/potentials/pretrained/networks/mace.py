"""MACE's network as a `TorchNetwork`, so that it can be run in batches and fine-tuned."""

from __future__ import annotations

from typing import Any

import torch

from ase_uq.potentials.pretrained.networks.pair_network import GraphBatch, PairVectorNetwork


class Mace(PairVectorNetwork):
    """The model inside a ``MACECalculator``. Its latents are the input of the last readout.

    ``head`` is the index of the level of theory, among those that the model was trained on.
    """

    learning_rate = 4e-3
    # About the most pairs in a batch. The learning rate above is the default for fine-tuning.
    batch_sizes = {"cpu": 1500, "cuda": 20_000}  # noqa: RUF012

    def __init__(self, module: Any, head: int) -> None:
        kinds = {number: kind for kind, number in enumerate(module.atomic_numbers.tolist())}
        super().__init__(module, float(module.r_max), kinds)
        self.head = head

    @classmethod
    def inside(cls, calculator: Any) -> Mace | None:
        """Return the calculator's network, if it has one only, which reads nothing but geometry."""
        model, *others = calculator.models
        # ``joint_embedding`` is the part of a MACE that reads further inputs, such as the charge.
        usable = (
            type(model).__name__ in ("MACE", "ScaleShiftMACE")
            and not (others or hasattr(model, "joint_embedding"))
            and not getattr(calculator, "use_compile", False)
            and calculator.energy_units_to_eV == calculator.length_units_to_A == 1
        )
        if not usable:
            return None
        return cls(model, list(calculator.available_heads).index(calculator.head))

    def tuned(self) -> dict[str, Any]:
        """Return the weights of the embedding, the interactions, the products and the readouts."""
        parts = ("node_embedding", "interactions", "products", "readouts")
        named = self.module.named_parameters()  # the calculator has frozen them all
        return {name: tensor for name, tensor in named if name.startswith(parts) and tensor.numel()}

    def energies(self, batch: GraphBatch) -> tuple[Any, Any]:
        """Return the per-atom energies (A,) in eV and the latents (A, D) of A atoms."""
        vectors = batch.vectors
        sizes = batch.owners.bincount()
        latents = []
        data = {
            # With all atoms at the origin, the shifts are the vectors of the edges.
            "positions": vectors.new_zeros(len(batch.kinds), 3),
            "shifts": vectors,
            "cell": vectors.new_zeros(3 * len(sizes), 3),
            "edge_index": batch.edges,
            "node_attrs": torch.nn.functional.one_hot(batch.kinds, len(self.kinds)).to(
                vectors.dtype
            ),
            "batch": batch.owners,
            "ptr": torch.nn.functional.pad(sizes.cumsum(0), (1, 0)),
            "head": torch.full_like(sizes, self.head),
        }
        readout = self.module.readouts[-1]
        with readout.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0])):
            return self.module(data, compute_force=False)["node_energy"], latents[-1]
