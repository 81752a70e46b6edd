"""The torch networks inside pretrained calculators, in one form for batches and for tuning."""
