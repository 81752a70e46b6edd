"""What all training shares: batches, a budget, the loss and the optimiser."""
