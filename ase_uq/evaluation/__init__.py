"""Holding a calculator's predictions and bars against labels."""

from ase_uq.evaluation.evaluation import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]
