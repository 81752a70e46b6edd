"""CHGNet's network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from ase import Atoms
from ase.units import GPa
from chgnet.model.model import BatchedGraph
from pymatgen.core import Structure

from ase_uq.errors import InputError
from ase_uq.potentials.pretrained.boxes import boxed
from ase_uq.potentials.training.torch_network import TorchNetwork, TorchOutputs
from ase_uq.structures.geometry import check_geometry


class CHGNet(TorchNetwork):
    learning_rate = 1e-3
    batch_sizes = {"cpu": 6000, "cuda": 150_000}  # noqa: RUF012

    @classmethod
    def inside(cls, calculator: Any) -> CHGNet | None:
        """Return the calculator's network, if its results are those of the network alone."""
        model = calculator.model
        usable = model.is_intensive and model.readout_norm is not None
        plain = calculator.stress_weight == GPa and not calculator.return_site_energies
        return cls(model) if usable and plain else None

    def tuned(self) -> dict[str, Any]:
        # The magnetic moments' head has no part in the energy.
        return {name: own for name, own in super().tuned().items() if "site_wise" not in name}

    def graph(self, atoms: Atoms) -> Any:
        check_geometry(atoms)
        known = self.module.atom_embedding.embedding.num_embeddings
        if len(unknown := atoms.symbols[(atoms.numbers < 1) | (atoms.numbers > known)]):
            raise InputError(f"this network does not know {unknown[0]}")
        own = boxed(atoms)
        structure = Structure(own.cell.array, own.numbers, own.positions, coords_are_cartesian=True)
        return self.module.graph_converter(structure).to(self.device)

    def size(self, graph: Any) -> int:
        return len(graph.atom_graph) + len(graph.bond_graph) + 4 * len(graph.atomic_number)

    def forward(self, graphs: Sequence[Any], training: bool = False) -> TorchOutputs:
        model = self.module.eval()
        seen = []
        hook = model.readout_norm.register_forward_hook(lambda _, __, output: seen.append(output))
        # The package's own call goes backwards twice, and always keeps what training would need.
        with hook, torch.enable_grad():
            bases = model.bond_basis_expansion, model.angle_basis_expansion
            batch = BatchedGraph.from_graphs(graphs, *bases, compute_stress=True)
            results = model._compute(batch)
            energies = results["e"].double() * results["atoms_per_graph"]
            slopes = torch.autograd.grad(
                energies.sum(),
                [*batch.atom_positions, *batch.strains],
                create_graph=training,
                materialize_grads=True,
            )
        if model.composition_model is not None:
            energies = (
                energies + model.composition_model(graphs).double() * results["atoms_per_graph"]
            )
        forces = -torch.cat(slopes[: len(graphs)])
        virials = torch.stack(slopes[len(graphs) :])
        return TorchOutputs(energies, forces, seen[-1], virials)
