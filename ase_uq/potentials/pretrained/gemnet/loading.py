"""Finding a GemNet-OC checkpoint, reading it safely, and building fairchem's calculator from it.

A checkpoint is a pickle with a configuration that names classes to import, so either could run
code. Both are checked against a list of what is allowed before fairchem sees them.
"""

from __future__ import annotations

import copy
import pickle
import re
import shutil
import zipfile
from importlib import import_module, metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ase_uq.errors import InputError, MissingPackageError
from ase_uq.potentials.pretrained.isolation import undisturbed
from ase_uq.storage.files import PathLike, cache_folder

_INSTALL_HINT = (
    'in your clone of ase-uq, and best in a new environment, run: pip install ".[gemnet]"'
)
_ALLOWED_IN_PICKLE = re.compile(
    r"collections\.(OrderedDict|defaultdict|Counter)|_codecs\.encode"
    r"|(builtins|__builtin__)\.(set|list|dict|int|long|float)"
    r"|torch\.(Size|device|\w+Storage|float\d+)|torch\._utils\._rebuild_(tensor_v2|parameter)"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
)
"""The classes and functions that a checkpoint may refer to: containers, numbers and tensors."""
_GEMNET_CLASSES = re.compile(r"gemnet_oc\w*|fairchem\.core\.models\.gemnet_oc\.gemnet_oc\.\w+")
"""The model classes that a checkpoint's configuration may name."""


def import_fairchem() -> None:
    """Import the parts of fairchem that GemNet-OC needs, or say what to install."""
    try:
        version = metadata.version("fairchem-core")
    except metadata.PackageNotFoundError:
        raise MissingPackageError(
            f"GemNet-OC needs fairchem-core 1.10.0; {_INSTALL_HINT}"
        ) from None
    if not version.startswith("1."):
        raise MissingPackageError(
            f"fairchem-core {version} has no GemNet-OC, which needs 1.10.0; {_INSTALL_HINT}"
        )
    from ase_uq.potentials.pretrained.gemnet.extensions import supply_missing

    with undisturbed():
        supply_missing()
        for name in ("trainers.ocp_trainer", "models.gemnet_oc.gemnet_oc"):
            import_module(f"fairchem.core.{name}")


def find_checkpoint(source: PathLike) -> Path:
    """Return the file itself, or download the published model of that name into the cache."""
    from fairchem.core.models import model_registry

    if Path(source).expanduser().is_file():
        return Path(source).expanduser().resolve()
    names = [name for name in model_registry.available_pretrained_models if "GemNet-OC" in name]
    if source not in names:
        raise InputError(f"{source} is not a file, nor one of the published {', '.join(names)}")
    # Two names share a file name, so each gets a separate folder.
    folder = cache_folder() / "fairchem" / re.sub(r"[^\w+.-]", "_", str(source))
    try:
        with undisturbed():
            path = Path(model_registry.model_name_to_local_file(source, folder))
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise InputError(f"cannot download {source} ({error}); pass a checkpoint file") from error
    if not zipfile.is_zipfile(path):  # an error page, or half of the file
        path.unlink()
        raise InputError(f"the download of {source} is no checkpoint; try again, or pass a file")
    return path


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that accepts only `_ALLOWED_IN_PICKLE`.

    torch's ``weights_only`` cannot read NumPy scalars in 2.4, the version that fairchem pins.
    """

    def find_class(self, module: str, name: str) -> Any:
        """Return a class or function that the pickle names, or refuse it."""
        if not _ALLOWED_IN_PICKLE.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read tensors and plain values only, so that no code in the file is run."""
    import torch

    reader = SimpleNamespace(__name__="pickle", Unpickler=_RestrictedUnpickler)
    try:
        # torch would hand a TorchScript archive, or its pre-zip format, to other readers.
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")
        with undisturbed():
            checkpoint = torch.load(path, "cpu", reader, weights_only=False)
        _ = checkpoint["config"]["model"], checkpoint["state_dict"]  # raises if either is missing
    except Exception as error:  # a damaged file can raise any kind of error
        raise InputError(f"{path} is not a fairchem checkpoint of plain values: {error}") from error
    return checkpoint


def build_calculator(checkpoint: dict[str, Any], path: Path, device: Any) -> Any:
    """Return an ``OCPCalculator``, which upgrades old layouts, with this checkpoint loaded."""
    from fairchem.core import OCPCalculator
    from fairchem.core.common.registry import registry

    class FromMemory(OCPCalculator):
        """Takes the checkpoint that was read safely, instead of unpickling the file again."""

        def load_checkpoint(self, checkpoint_path: str, **_: Any) -> None:
            super().load_checkpoint(checkpoint_path, checkpoint)

    config = _inference_config(checkpoint, path) | {"local_rank": device.index or 0}
    # Without this flag fairchem imports all its models, and one of them fails with scipy 1.17.
    was_set_up = registry.get("imports_setup", no_warning=True)
    registry.register("imports_setup", True)
    try:
        with undisturbed():
            return FromMemory(config, path, trainer="ocp", cpu=device.type == "cpu")
    finally:
        registry.register("imports_setup", was_set_up)


def _inference_config(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the checkpoint's configuration, checked and changed to need no data set."""
    config = copy.deepcopy(checkpoint["config"])
    model = config.get("model_attributes", config["model"])
    name = config["model"] if "model_attributes" in config else model["name"]
    parts = [name]
    # "hydra" is fairchem's name for a model that is made of a backbone and output heads.
    if name == "hydra" and "backbone" in model and "finetune_config" not in model:
        parts = [model["backbone"]["model"], *(head["module"] for head in model["heads"].values())]
        model = model["backbone"]
    # fairchem imports whatever class a config names.
    if not all(_GEMNET_CLASSES.fullmatch(part) for part in parts):
        raise InputError(f"{path} holds {', '.join(parts)}, not GemNet-OC")
    # Without use_pbc, it needs pyg-lib. With it, molecules work too.
    model.update(use_pbc=True, otf_graph=True)
    if isinstance(model.get("scale_file"), str):
        model["scale_file"] = _find_scale_file(model["scale_file"], checkpoint, path)
    dataset = config["dataset"][0] if isinstance(config["dataset"], list) else config["dataset"]
    return config | {"dataset": [{"src": ""} | dataset], "is_debug": True, "slurm": {}}


def _find_scale_file(name: str, checkpoint: dict[str, Any], path: Path) -> str | None:
    """Return the file of GemNet-OC's scale factors, or None if the checkpoint holds them."""
    if checkpoint.get("scale_dict"):
        return None
    if any("scale_factor" in key for key in checkpoint["state_dict"]):
        return None
    for candidate in (Path(name), path.parent / name, path.parent / Path(name).name):
        if candidate.is_file():
            return str(candidate)
    raise InputError(f"{path} needs its scale file {name}; put that beside it")
