"""Holding a calculator's predictions and bars against labels."""

from ase_uq.evaluation.measuring import evaluate
from ase_uq.evaluation.result import Evaluation

__all__ = ["Evaluation", "evaluate"]
