"""Holding a calculator's predictions and bars against labels."""

from ase_uq.evaluation.evaluation import evaluate
from ase_uq.evaluation.records import Evaluation

__all__ = ["Evaluation", "evaluate"]
