"""`GemNetOCPotential`: a GemNet-OC checkpoint as a potential that can also be fine-tuned.

A model file holds the checkpoint's path and hash, and the weights only if they were tuned. The
latents are the vectors that describe each atom for the error bars.
"""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from ase import Atoms

from ase_uq.data.composition import representative
from ase_uq.data.example import Example
from ase_uq.data.labels import naming, rows_among, training_examples
from ase_uq.data.theory import check_one_level
from ase_uq.errors import AseUqWarning, InputError, ModelFileError
from ase_uq.potentials.base import Potential, Prediction, State, Supplied, bypasses_predict
from ase_uq.potentials.offsets import OFFSET_SAMPLE, fitted_offsets
from ase_uq.potentials.pretrained.gemnet import loading
from ase_uq.potentials.pretrained.gemnet.network import GemNet
from ase_uq.potentials.training.batches import endless_draws
from ase_uq.potentials.training.budget import Budget, check_positive
from ase_uq.potentials.training.tuning import FINE_TUNING, TuningTarget, fine_tune
from ase_uq.runtime.devices import torch_device
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed
from ase_uq.storage.files import PathLike, file_digest
from ase_uq.structures.electronic_state import check_one_state
from ase_uq.structures.identity import structure_keys

DEFAULT_STEPS = 300
"""The length of a fit for which the user gives no budget. It was set by hand."""


class GemNetOCPotential(Potential):
    """GemNet-OC through fairchem-core 1.10.0. Its latents are the last interaction block's.

    Parameters
    ----------
    checkpoint
        A file, or a published name such as ``"GemNet-OC-S2EF-OC20-All"``, which is downloaded.
    device
        ``"cpu"``, ``"cuda"`` or ``"cuda:1"``.
    ema
        Use the averaged weights that a training-state checkpoint also holds. Like
        ``OCPCalculator``, the default does not, but it warns.
    default_tag
        The tag for the free atoms of a structure with no tags, where the model needs some. In the
        Open Catalyst data, 1 marks a surface atom.
    seed
        For the order of batches in `fit`.
    """

    backend = "gemnet-oc"
    # Its saved state determines all its results.
    stored_whole = True

    def __init__(
        self,
        checkpoint: PathLike,
        *,
        device: str = "cpu",
        ema: bool | None = None,
        default_tag: int | None = None,
        seed: int = 0,
    ) -> None:
        loading.import_fairchem()
        self.device = torch_device(device)
        self.ema = bool(ema)
        self.default_tag = default_tag
        self.seed = seed
        self.path = loading.find_checkpoint(checkpoint)
        self.name = None if Path(checkpoint).expanduser().is_file() else str(checkpoint)
        self.digest = file_digest(self.path)
        content = loading.read_checkpoint(self.path)
        calculator = loading.build_calculator(content, self.path, self.device)
        self._network = GemNet(calculator.trainer, calculator.a2g, default_tag)
        self.network = self._network.module
        self._apply_ema_weights(content.get("ema"), ema)
        outputs = calculator.config["outputs"]
        if not {"energy", "forces"} <= outputs.keys():
            raise InputError(f"{self.path} does not predict both energy and forces")
        self.free_atoms_only = bool(outputs["forces"].get("train_on_free_atoms"))
        self.conservative = not self._network.backbone.direct_forces
        ema_mark = "+ema" if self.ema else ""
        self.fingerprint = f"{self.digest}{ema_mark}/{default_tag}"

    def predict(self, atoms: Atoms) -> Prediction:
        """Return the energy, forces and latents of one structure."""
        return self._network.predictions([atoms])[0]

    def all_latents(self, frames: Sequence[Atoms]) -> list[np.ndarray]:
        """Return the latents of each structure, computed in batches."""
        return [prediction.latents for prediction in self.predict_all(frames)]  # type: ignore[misc]

    def predict_all(self, frames: Sequence[Atoms], device: str = "cpu") -> list[Prediction]:
        """Evaluate structures in batches, on the device that it was loaded on."""
        if bypasses_predict(self, "predict_all"):
            return super().predict_all(frames, device)
        return self._network.predictions(frames)

    def tunable(self) -> GemNet:
        """Return the network, of which `CorrectedPotential` can fine-tune a copy."""
        return self._network

    def fit(
        self,
        frames: Iterable[Atoms],
        *,
        max_steps: int | None = None,
        max_seconds: float | None = None,
        batch_size: int = 4,
        learning_rate: float = GemNet.learning_rate,
        emphasis: Iterable[int] = (),
        progress: bool | None = None,
    ) -> Self:
        """Fine-tune the present weights, for 300 steps unless told otherwise.

        Per-element energies are fitted before and after, so the data may have any energy zero.
        The arguments are those of `GMPPotential.fit`.
        """
        if max_steps is None and max_seconds is None:
            max_steps = DEFAULT_STEPS
        budget = Budget(max_steps, max_seconds, progress)
        check_positive(batch_size=batch_size, learning_rate=learning_rate)
        usable = training_examples(frames)
        examples = list(usable.values())
        check_one_state(training=[example.atoms for example in examples])
        level = check_one_level([example.atoms for example in examples], self.level_of_theory)
        targets = []
        for index, example in usable.items():
            with naming(f"training frame {index}"):
                judged = self.judged_atoms(example.atoms)
                targets.append(
                    TuningTarget.of(self._network, example, judged, FINE_TUNING.loss_weights)
                )
        self.level_of_theory = level
        keys = structure_keys(example.atoms for example in examples)
        rng = np.random.default_rng(self.seed)
        numbers = [example.atoms.numbers for example in examples]
        sample = [examples[index] for index in representative(numbers, OFFSET_SAMPLE, rng)]
        size = min(batch_size, len(examples))
        try:
            self._refit_offsets(sample)
            emphasised = [targets[row] for row in rows_among(usable, emphasis)]
            batches = endless_draws(targets, emphasised, size, rng)
            fine_tune(self._network, batches, budget, learning_rate)
            self._refit_offsets(sample)
        finally:
            # An interrupted fit has changed the weights too.
            if self.training_keys is not None:
                keys = np.union1d(keys, self.training_keys)
            self._mark_tuned(keys)
        return self

    def retrain(
        self, frames: Sequence[Atoms], new: Sequence[int], *, restart: bool = False, **options: Any
    ) -> None:
        """Fine-tune with emphasis on the ``new`` frames. ``restart`` has no effect."""
        self.fit(frames, emphasis=new, **options)

    def supplied(self) -> Supplied:
        """Return the checkpoint and the device that rebuilding this potential needs."""
        return Supplied(checkpoint=self.path, device=str(self.device))

    def state(self) -> State:
        """Return where the checkpoint is, and the weights if they were tuned."""
        settings = {
            "path": str(self.path),
            "name": self.name,
            "sha256": self.digest,
            "device": str(self.device),
            "level_of_theory": self.level_of_theory,
            "options": {"ema": self.ema, "default_tag": self.default_tag, "seed": self.seed},
        }
        if self.training_keys is None:
            return settings, {}
        return settings, self._tuned_arrays() | {"training_keys": self.training_keys}

    @classmethod
    def from_state(
        cls, settings: dict[str, Any], arrays: dict[str, np.ndarray], supplied: Supplied
    ) -> Self:
        """Load the checkpoint, after checking its hash, and then any tuned weights."""
        loading.import_fairchem()
        import torch

        source = _checkpoint_source(settings, supplied)
        if file_digest(loading.find_checkpoint(source)) != settings["sha256"]:
            raise ModelFileError(
                f"was calibrated for other weights than those in {source} (their hash differs)"
            )
        device = supplied.device or (settings["device"] if torch.cuda.is_available() else "cpu")
        potential = cls(source, device=device, **settings["options"])
        potential.name = settings["name"]
        potential.level_of_theory = settings["level_of_theory"]
        if arrays:
            with torch.no_grad():
                for name, weights in potential.network.named_parameters():
                    stored = checked(arrays, f"weights/{name}", weights.shape)
                    weights.copy_(torch.from_numpy(stored))
            potential._network.offsets = checked(arrays, "baseline", (ELEMENTS,))
            potential._mark_tuned(checked(arrays, "training_keys", (None,), "i"))
        return potential

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy it by way of its saved state."""
        return type(self).from_state, (*self.state(), Supplied())

    def _refit_offsets(self, examples: Sequence[Example]) -> None:
        self._network.offsets = self._network.offsets + fitted_offsets(self, examples)

    def _tuned_arrays(self) -> dict[str, np.ndarray]:
        weights = {
            name: tensor.detach().cpu().numpy() for name, tensor in self.network.named_parameters()
        }
        return prefixed("weights", weights) | {"baseline": self._network.offsets}

    def _mark_tuned(self, training_keys: np.ndarray) -> None:
        """Record the training set, and make the fingerprint follow the tuned weights."""
        digest = hashlib.sha256(f"{self.digest}/{self.default_tag}".encode())
        for values in self._tuned_arrays().values():
            digest.update(values.tobytes())
        self.fingerprint = digest.hexdigest()
        self.training_keys = training_keys

    def _apply_ema_weights(self, averages: dict[str, Any] | None, wanted: bool | None) -> None:
        """Use the checkpoint's moving average of the weights if wanted, or warn if undecided."""
        if wanted and not averages:
            raise InputError(f"{self.path} holds no separate averaged weights; leave out ema=")
        if averages and wanted:
            trained = [weights for weights in self.network.parameters() if weights.requires_grad]
            for weights, average in zip(trained, averages["shadow_params"], strict=True):
                weights.data.copy_(average)
        elif averages and wanted is None:
            warnings.warn(
                f"{self.path} also holds averaged (EMA) weights, which are usually better. Like "
                "OCPCalculator, this does not use them; pass ema=True or ema=False to choose",
                AseUqWarning,
                stacklevel=3,
            )


def _checkpoint_source(settings: dict[str, Any], supplied: Supplied) -> PathLike:
    """Return the checkpoint for a model file: as supplied, as recorded, beside it, or by name."""
    recorded = Path(settings["path"])
    if supplied.checkpoint:
        return supplied.checkpoint
    for path in (recorded, supplied.folder / recorded.name):
        if path.is_file():
            return path
    if settings["name"] is None:
        raise ModelFileError(
            f"needs the weights {recorded}, which are not there. "
            "Put them beside it, or pass checkpoint="
        )
    return settings["name"]
