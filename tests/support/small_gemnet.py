"""Real GemNet-OC checkpoints, made by fairchem's own trainer."""

import ase.db
import numpy as np

from ase_uq.potentials.pretrained.gemnet.loading import import_fairchem
from ase_uq.potentials.pretrained.isolation import undisturbed

SMALL = {
    **{
        "num_spherical": 3,
        "num_radial": 16,
        "num_blocks": 2,
        "emb_size_atom": 16,
        "emb_size_edge": 16,
    },
    **{f"emb_size_{part}_{side}": 8 for part in ("trip", "quad", "aint") for side in ("in", "out")},
    **{"emb_size_rbf": 8, "emb_size_cbf": 8, "emb_size_sbf": 8},
    **{
        f"num_{part}": 1
        for part in ("before_skip", "after_skip", "concat", "atom", "output_afteratom")
    },
    **{f"{part}_interaction": True for part in ("quad", "atom_edge", "edge_atom", "atom")},
    **{"cutoff": 5.0, "max_neighbors": 12, "max_neighbors_qint": 6, "num_global_out_layers": 1},
    **{"direct_forces": True, "otf_graph": True, "qint_tags": [1, 2]},
}
FULL_SIZE = SMALL | {
    **{
        "num_spherical": 7,
        "num_radial": 128,
        "num_blocks": 4,
        "emb_size_atom": 256,
        "emb_size_edge": 512,
    },
    **{
        f"emb_size_{part}_{side}": 32 if part == "quad" else 64
        for part in ("trip", "quad", "aint")
        for side in ("in", "out")
    },
    **{
        "emb_size_rbf": 16,
        "emb_size_cbf": 16,
        "emb_size_sbf": 32,
        "num_before_skip": 2,
        "num_after_skip": 2,
    },
    **{
        "num_atom": 3,
        "num_output_afteratom": 3,
        "num_atom_emb_layers": 2,
        "num_global_out_layers": 2,
    },
    **{"cutoff": 12.0, "max_neighbors": 30, "max_neighbors_qint": 8, "max_neighbors_aeaint": 20},
    **{"max_neighbors_aint": 1000, "sbf": {"name": "legendre_outer"}},
}


def make_checkpoint(folder, frames, model, epochs, seed=0):
    """Train for some epochs (none gives random weights); return the training-state checkpoint."""
    import_fairchem()
    from fairchem.core.modules.scaling import ScaleFactor
    from fairchem.core.trainers.ocp_trainer import OCPTrainer

    with ase.db.connect(folder / "train.db") as database:
        for atoms in frames:
            database.write(atoms)
    np.savez(folder / "metadata.npz", natoms=[len(atoms) for atoms in frames])
    energies = [atoms.get_potential_energy() for atoms in frames]
    scales = {
        "energy": {"mean": float(np.mean(energies)), "stdev": 0.5},
        "forces": {"mean": 0, "stdev": 0.7},
    }
    dataset = {
        "format": "ase_db",
        "src": str(folder / "train.db"),
        "a2g_args": {"r_energy": True, "r_forces": True},
        "transforms": {"normalizer": scales},
    }
    optimiser = {
        "batch_size": 4,
        "num_workers": 0,
        "lr_initial": 3e-3,
        "max_epochs": epochs,
        "ema_decay": 0.9,
    }
    optimiser |= {
        "scheduler": "Null",
        "clip_grad_norm": 10,
        "eval_every": 10**6,
        "checkpoint_every": -1,
    }
    with undisturbed():
        trainer = OCPTrainer(
            task={},
            model={"name": "gemnet_oc", **model},
            outputs={
                "energy": {"level": "system"},
                "forces": {
                    "level": "atom",
                    "train_on_free_atoms": True,
                    "eval_on_free_atoms": True,
                },
            },
            dataset={"train": dataset},
            optimizer=optimiser,
            loss_functions=[
                {"energy": {"fn": "mae", "coefficient": 1}},
                {"forces": {"fn": "l2mae", "coefficient": 30}},
            ],
            evaluation_metrics={"metrics": {"forces": ["mae"]}, "primary_metric": "forces_mae"},
            identifier="",
            local_rank=0,
            run_dir=str(folder),
            seed=seed,
            logger="tensorboard",
            cpu=True,
            is_debug=True,
        )
        for module in trainer.model.modules():
            if isinstance(module, ScaleFactor):
                module.set_(1.0 if model is SMALL else 0.1)
        trainer.train(disable_eval_tqdm=True)
        trainer.is_debug = False
        trainer.config["cmd"]["checkpoint_dir"] = str(folder)
        trainer.save(checkpoint_file="gemnet.pt", training_state=True)
    return folder / "gemnet.pt"
