"""The common base of the networks whose energy depends on pair vectors only: MACE and SevenNet.

This module builds the neighbour list and joins structures into a batch. It gets forces and virials
by differentiating the energy by the pair vectors, so a subclass gives only per-atom energies, and
the latent vectors (of D components) that describe the atoms for the error bars.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq.errors import InputError
from ase_uq.potentials.training.torch_network import TorchNetwork, TorchOutputs
from ase_uq.structures.neighbors import Pairs, check_separation, find_pairs

MIN_SEPARATION = 1e-6
"""Å. Closer atoms are refused, since their pair vector has no direction."""
GRAPH_SIZE_PER_ATOM = 4
"""An atom counts as this many pairs towards the size of a batch. It was set by hand."""


class Graph(NamedTuple):
    """One structure of N atoms, with its neighbour list."""

    kinds: np.ndarray
    """(N,): each atom's index among the network's elements."""
    pairs: Pairs


class GraphBatch(NamedTuple):
    """Tensors for A atoms and P pairs. Edge p is pair p, and edge P + p is its reverse."""

    kinds: Any
    """(A,): each atom's index among the network's elements."""
    owners: Any
    """(A,): the index of each atom's structure."""
    edges: Any
    """(2, 2P): where each edge starts and ends."""
    vectors: Any
    """(2P, 3): the vector of each edge in Å."""


class PairVectorNetwork(TorchNetwork):
    """A network that maps elements and pair vectors within ``cutoff`` Å to per-atom energies.

    ``kinds`` maps an atomic number to its index among the network's elements.
    """

    def __init__(self, module: Any, cutoff: float, kinds: Mapping[int, int]) -> None:
        super().__init__(module)
        self.cutoff = cutoff
        self.kinds = kinds

    @abstractmethod
    def energies(self, batch: GraphBatch) -> tuple[Any, Any]:
        """Return the atoms' energies (A,) in eV and their latents (A, D)."""

    def graph(self, atoms: Atoms) -> Graph:
        """Return the structure's elements and pairs, or refuse an unknown element."""
        unknown = set(atoms.numbers.tolist()) - self.kinds.keys()
        if unknown:
            raise InputError(f"this network does not know {chemical_symbols[min(unknown)]}")
        pairs = find_pairs(atoms, self.cutoff)
        check_separation(pairs, MIN_SEPARATION)
        return Graph(np.array([self.kinds[number] for number in atoms.numbers.tolist()]), pairs)

    def size(self, graph: Graph) -> int:
        """Return the number of pairs in the graph, plus a few for each atom."""
        return len(graph.pairs.ends) + GRAPH_SIZE_PER_ATOM * len(graph.kinds)

    def forward(self, graphs: Sequence[Graph], training: bool = False) -> TorchOutputs:
        """Evaluate a batch, and differentiate its energy for the forces and virials."""
        template = next(self.module.parameters())  # new tensors take its device and precision

        def indices(values: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(values, dtype=torch.long, device=template.device)

        sizes = [len(graph.kinds) for graph in graphs]
        starts = np.cumsum([0, *sizes[:-1]])
        ends = [graph.pairs.ends + start for graph, start in zip(graphs, starts, strict=True)]
        kinds = indices(np.concatenate([graph.kinds for graph in graphs]))
        owners = indices(np.repeat(np.arange(len(graphs)), sizes))
        pairs = indices(np.concatenate(ends).T)
        vectors = template.new_tensor(np.concatenate([graph.pairs.vectors for graph in graphs]))
        with torch.enable_grad():
            vectors.requires_grad_()
            edge_vectors = torch.cat([vectors, -vectors])
            edges = torch.cat([pairs, pairs.flip(0)], dim=1)
            atom_energies, latents = self.energies(GraphBatch(kinds, owners, edges, edge_vectors))
            (slopes,) = torch.autograd.grad(atom_energies.sum(), vectors, create_graph=training)
        forces = template.new_zeros(len(kinds), 3).index_add(0, pairs[0], slopes)
        pair_virials = vectors.detach()[:, :, None] * slopes[:, None]
        energies = atom_energies.new_zeros(len(graphs), dtype=torch.double)
        virials = template.new_zeros(len(graphs), 3, 3)
        return TorchOutputs(
            energies=energies.index_add(0, owners, atom_energies.double()),
            forces=forces.index_add(0, pairs[1], -slopes),
            latents=latents,
            virials=virials.index_add(0, owners[pairs[0]], pair_virials),
            atom_energies=atom_energies,
        )
