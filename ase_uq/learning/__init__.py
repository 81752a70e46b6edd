"""Active learning: choosing structures, buying their labels, and retraining."""
