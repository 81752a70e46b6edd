"""Active learning: choosing structures, labelling them with the reference, and retraining."""
