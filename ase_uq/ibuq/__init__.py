"""IB-UQ: uncertainty from an information bottleneck (Guo et al., arXiv:2302.03271).

A network's latent code is replaced by noise for inputs that are unlike the training data, so that
its predictions spread there. `bottleneck.py` holds that mechanism. `IBUQRegressor` and
`IBUQDeepONet` apply it to tables and to operators, and `atomic.py` to the atoms of an interatomic
potential. Nothing here imports ASE.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ase_uq.ibuq.deeponet import IBUQDeepONet as IBUQDeepONet
    from ase_uq.ibuq.regressor import IBUQRegressor as IBUQRegressor

# These are imported on first use, so that a potential does not wait for scikit-learn to load.
_MODULE_OF = {"IBUQDeepONet": "deeponet", "IBUQRegressor": "regressor"}
__all__ = ["IBUQDeepONet", "IBUQRegressor"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ase_uq.ibuq' has no attribute {name!r}")
    return getattr(import_module(f"ase_uq.ibuq.{_MODULE_OF[name]}"), name)
