"""Uncertainty from an information bottleneck (Guo et al., arXiv:2302.03271), free of ASE."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ase_uq.ibuq.deeponet import IBUQDeepONet as IBUQDeepONet
    from ase_uq.ibuq.regressor import IBUQRegressor as IBUQRegressor

# Imported on first use, so that the potential does not wait for scikit-learn.
_HOMES = {"IBUQDeepONet": "deeponet", "IBUQRegressor": "regressor"}
__all__ = ["IBUQDeepONet", "IBUQRegressor"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ase_uq.ibuq' has no attribute {name!r}")
    return getattr(import_module(f"ase_uq.ibuq.{_HOMES[name]}"), name)
