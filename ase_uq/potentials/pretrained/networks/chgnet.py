"""CHGNet's network as a `TorchNetwork`, so that it can be run in batches and fine-tuned."""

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

GRAPH_SIZE_PER_ATOM = 4
"""An atom counts as this many edges towards the size of a batch. It was set by hand."""


class CHGNet(TorchNetwork):
    """The model inside a ``CHGNetCalculator``. Its latents are the output of ``readout_norm``."""

    learning_rate = 1e-3
    # The largest total `size` of a batch. The learning rate above is the default for fine-tuning.
    batch_sizes = {"cpu": 6000, "cuda": 150_000}  # noqa: RUF012

    @classmethod
    def inside(cls, calculator: Any) -> CHGNet | None:
        """Return the calculator's network, if its results are those of the network alone."""
        model = calculator.model
        # An intensive model predicts the energy per atom, as `forward` assumes.
        usable = model.is_intensive and model.readout_norm is not None
        plain = calculator.stress_weight == GPa and not calculator.return_site_energies
        return cls(model) if usable and plain else None

    def tuned(self) -> dict[str, Any]:
        """Return all weights but the magnetic moments' head, which has no part in the energy."""
        return {name: tensor for name, tensor in super().tuned().items() if "site_wise" not in name}

    def graph(self, atoms: Atoms) -> Any:
        """Return CHGNet's crystal graph. A molecule or slab is put in a periodic box first."""
        check_geometry(atoms)
        known = self.module.atom_embedding.embedding.num_embeddings
        unknown = atoms.symbols[(atoms.numbers < 1) | (atoms.numbers > known)]
        if len(unknown):
            raise InputError(f"this network does not know {unknown[0]}")
        periodic = boxed(atoms)
        structure = Structure(
            periodic.cell.array, periodic.numbers, periodic.positions, coords_are_cartesian=True
        )
        return self.module.graph_converter(structure).to(self.device)

    def size(self, graph: Any) -> int:
        """Return the number of bonds and angles in the graph, plus a few for each atom."""
        edge_count = len(graph.atom_graph) + len(graph.bond_graph)
        return edge_count + GRAPH_SIZE_PER_ATOM * len(graph.atomic_number)

    def forward(self, graphs: Sequence[Any], training: bool = False) -> TorchOutputs:
        """Evaluate a batch, with forces and virials from a single backward pass."""
        model = self.module.eval()
        latents = []
        hook = model.readout_norm.register_forward_hook(
            lambda _, __, output: latents.append(output)
        )
        # CHGNet's forward method goes backwards twice, and always keeps what training would need.
        with hook, torch.enable_grad():
            batch = BatchedGraph.from_graphs(
                graphs, model.bond_basis_expansion, model.angle_basis_expansion, compute_stress=True
            )
            results = model._compute(batch)
            energies = results["e"].double() * results["atoms_per_graph"]
            slopes = torch.autograd.grad(
                energies.sum(),
                [*batch.atom_positions, *batch.strains],
                create_graph=training,
                materialize_grads=True,
            )
        if model.composition_model is not None:
            reference_per_atom = model.composition_model(graphs).double()
            energies = energies + reference_per_atom * results["atoms_per_graph"]
        forces = -torch.cat(slopes[: len(graphs)])
        virials = torch.stack(slopes[len(graphs) :])
        return TorchOutputs(energies, forces, latents[-1], virials)
