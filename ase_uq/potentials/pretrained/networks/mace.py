"""MACE's network."""

from __future__ import annotations

from typing import Any

import torch

from ase_uq.potentials.pretrained.networks.pair_network import GraphBatch, PairVectorNetwork


class Mace(PairVectorNetwork):
    """``head`` is the place of the level of theory among those that the network has."""

    learning_rate = 4e-3
    batch_sizes = {"cpu": 1500, "cuda": 20_000}  # noqa: RUF012

    def __init__(self, module: Any, head: int) -> None:
        kinds = {number: kind for kind, number in enumerate(module.atomic_numbers.tolist())}
        super().__init__(module, float(module.r_max), kinds)
        self.head = head

    @classmethod
    def inside(cls, calculator: Any) -> Mace | None:
        """Return the calculator's network, if it has one only, which reads nothing but geometry."""
        model, *others = calculator.models
        usable = (
            type(model).__name__ in ("MACE", "ScaleShiftMACE")
            and not (others or hasattr(model, "joint_embedding"))
            and not getattr(calculator, "use_compile", False)
            and calculator.energy_units_to_eV == calculator.length_units_to_A == 1
        )
        return (
            cls(model, list(calculator.available_heads).index(calculator.head)) if usable else None
        )

    def tuned(self) -> dict[str, Any]:
        parts = "node_embedding", "interactions", "products", "readouts"
        named = self.module.named_parameters()  # the calculator has frozen them all
        return {name: own for name, own in named if name.startswith(parts) and own.numel()}

    def energies(self, batch: GraphBatch) -> tuple[Any, Any]:
        like = batch.vectors
        sizes = batch.owners.bincount()
        seen = []
        data = {
            # With all atoms at the origin, the shifts are the vectors of the edges.
            "positions": like.new_zeros(len(batch.kinds), 3),
            "shifts": batch.vectors,
            "cell": like.new_zeros(3 * len(sizes), 3),
            "edge_index": batch.edges,
            "node_attrs": torch.nn.functional.one_hot(batch.kinds, len(self.kinds)).to(like.dtype),
            "batch": batch.owners,
            "ptr": torch.nn.functional.pad(sizes.cumsum(0), (1, 0)),
            "head": torch.full_like(sizes, self.head),
        }
        readout = self.module.readouts[-1]
        with readout.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return self.module(data, compute_force=False)["node_energy"], seen[-1]
