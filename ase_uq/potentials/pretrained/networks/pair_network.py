"""Networks whose energy depends on the vectors between pairs of atoms."""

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


class Graph(NamedTuple):
    kinds: np.ndarray
    """(N,): each atom's place among the network's elements."""
    pairs: Pairs


class GraphBatch(NamedTuple):
    """Tensors for A atoms and P pairs. Edge p is pair p, and edge P + p is its reverse."""

    kinds: Any
    """(A,)."""
    owners: Any
    """(A,): each atom's structure."""
    edges: Any
    """(2, 2P): where each edge starts and ends."""
    vectors: Any
    """(2P, 3) in Å."""


class PairVectorNetwork(TorchNetwork):
    """``kinds`` maps an atomic number to its place among the network's elements."""

    def __init__(self, module: Any, cutoff: float, kinds: Mapping[int, int]) -> None:
        super().__init__(module)
        self.cutoff = cutoff
        self.kinds = kinds

    @abstractmethod
    def energies(self, batch: GraphBatch) -> tuple[Any, Any]:
        """Return the atoms' energies (A,) in eV and their latents (A, D)."""

    def graph(self, atoms: Atoms) -> Graph:
        if unknown := set(atoms.numbers.tolist()) - self.kinds.keys():
            raise InputError(f"this network does not know {chemical_symbols[min(unknown)]}")
        pairs = find_pairs(atoms, self.cutoff)
        check_separation(pairs, 1e-6)
        return Graph(np.array([self.kinds[number] for number in atoms.numbers.tolist()]), pairs)

    def size(self, graph: Graph) -> int:
        return len(graph.pairs.ends) + 4 * len(graph.kinds)

    def forward(self, graphs: Sequence[Graph], training: bool = False) -> TorchOutputs:
        like = next(self.module.parameters())
        sizes = [len(graph.kinds) for graph in graphs]
        starts = np.cumsum([0, *sizes[:-1]])
        ends = [graph.pairs.ends + start for graph, start in zip(graphs, starts, strict=True)]
        kinds, owners, pairs = (
            torch.as_tensor(own, dtype=torch.long, device=like.device)
            for own in (
                np.concatenate([graph.kinds for graph in graphs]),
                np.repeat(np.arange(len(graphs)), sizes),
                np.concatenate(ends).T,
            )
        )
        vectors = like.new_tensor(np.concatenate([graph.pairs.vectors for graph in graphs]))
        with torch.enable_grad():
            both = torch.cat([vectors.requires_grad_(), -vectors])
            batch = GraphBatch(kinds, owners, torch.cat([pairs, pairs.flip(0)], dim=1), both)
            each, latents = self.energies(batch)
            (slopes,) = torch.autograd.grad(each.sum(), vectors, create_graph=training)
        forces = like.new_zeros(len(kinds), 3).index_add(0, pairs[0], slopes)
        virials = vectors.detach()[:, :, None] * slopes[:, None]
        return TorchOutputs(
            each.new_zeros(len(graphs), dtype=torch.double).index_add(0, owners, each.double()),
            forces.index_add(0, pairs[1], -slopes),
            latents,
            like.new_zeros(len(graphs), 3, 3).index_add(0, owners[pairs[0]], virials),
            each,
        )
