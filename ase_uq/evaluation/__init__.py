"""Holding a calculator's predictions and bars against labels."""

from ase_uq.evaluation.coverage import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]
