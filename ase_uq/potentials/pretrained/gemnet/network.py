"""GemNet-OC's network as a `TorchNetwork`, so that it can be run in batches and fine-tuned."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Self

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq.errors import GeometryError, InputError
from ase_uq.potentials.training.torch_network import TorchNetwork, TorchOutputs
from ase_uq.structures.geometry import fixed_atoms
from ase_uq.structures.neighbors import check_separation, find_pairs

MIN_SEPARATION = 0.01
"""Å. A structure with closer atoms is refused."""


class GemNet(TorchNetwork):
    """The model of a fairchem ``trainer``. Its latents are the last interaction block's output.

    ``converter`` turns a structure into fairchem's form. ``default_tag`` is given to the free atoms
    of a structure that has no tags. In the Open Catalyst data (OC20), the tag is 0 below the
    surface, 1 in it, and 2 in an adsorbate.
    """

    learning_rate = 5e-4
    # The most atoms in a batch. The learning rate above is the default for fine-tuning.
    batch_sizes = {"cpu": 150, "cuda": 1500}  # noqa: RUF012

    def __init__(self, trainer: Any, converter: Any, default_tag: int | None) -> None:
        super().__init__(trainer._unwrapped_model.eval())
        self.trainer = trainer
        self._converter = converter
        self.default_tag = default_tag

    @property
    def backbone(self) -> Any:
        """The GemNet-OC module itself, which newer checkpoints wrap together with their heads."""
        return getattr(self.module, "backbone", self.module)

    def copy(self) -> Self:
        """Return a trainable copy, with a trainer that points to the copied weights."""
        clone = super().copy()
        clone.trainer = copy.copy(self.trainer)
        clone.trainer.model = clone.module
        return clone

    def size(self, graph: Any) -> int:
        """Return the number of atoms in the graph."""
        return int(graph.natoms)

    def graph(self, atoms: Atoms) -> Any:
        """Return fairchem's form of a structure, after refusing what it would get wrong."""
        backbone = self.backbone
        pairs = find_pairs(atoms, self.backbone.cutoff)
        check_separation(pairs, MIN_SEPARATION)
        if not len(pairs.ends):
            raise GeometryError(
                f"GemNet-OC cannot evaluate lone atoms, and no two are within {backbone.cutoff:g} Å"
            )
        highest = backbone.atom_emb.embeddings.num_embeddings
        if not ((atoms.numbers > 0) & (atoms.numbers <= highest)).all():
            raise InputError(
                f"this GemNet-OC knows only the elements H to {chemical_symbols[highest]}"
            )
        if self.default_tag is not None and not atoms.get_tags().any():
            atoms = atoms.copy()
            atoms.set_tags(self.default_tag * ~fixed_atoms(atoms))
        # GemNet-OC computes its four-atom interactions only around atoms with the ``qint_tags``.
        if (
            backbone.quad_interaction
            and not np.isin(atoms.get_tags(), backbone.qint_tags.tolist()).any()
        ):
            raise InputError(
                f"this GemNet-OC needs atoms with the tags {backbone.qint_tags.tolist()}. Use "
                "atoms.set_tags (OC20: 0 below the surface, 1 surface, 2 adsorbate), "
                "or default_tag=1"
            )
        return self._converter.convert(atoms)

    def forward(self, graphs: Sequence[Any], training: bool = False) -> TorchOutputs:
        """Evaluate a batch through fairchem's trainer. GemNet-OC gives no virials."""
        import torch
        from fairchem.core.datasets import data_list_collater

        energies = []
        forces = []
        latents = []
        hook = self.backbone.int_blocks[-1].register_forward_hook(
            lambda _, __, output: latents.append(output[0])
        )
        self.module.train(training)
        try:
            # One of fairchem's batches must have the same periodic directions throughout.
            for _, alike in groupby(graphs, key=lambda graph: graph.pbc.tolist()):
                batch = data_list_collater(list(alike), otf_graph=True).to(self.device)
                with torch.set_grad_enabled(training or not self.backbone.direct_forces):
                    outputs = self.trainer._forward(batch)
                energies.append(
                    self.trainer._denorm_preds("energy", outputs["energy"], batch)[:, 0]
                )
                forces.append(self.trainer._denorm_preds("forces", outputs["forces"], batch))
        except (RuntimeError, IndexError, AssertionError) as error:
            is_about_empty_tensor = "0 elements" in str(error) or "numel() == 0" in str(error)
            if isinstance(error, RuntimeError) and not is_about_empty_tensor:
                raise
            raise GeometryError(
                f"GemNet-OC finds too few neighbours here, or none near a tagged atom ({error})"
            ) from error
        finally:
            hook.remove()
            self.module.eval()
        return TorchOutputs(torch.cat(energies), torch.cat(forces), torch.cat(latents))
