"""Holding a calculator's predictions and bars against labels."""
