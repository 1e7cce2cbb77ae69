"""Carrying a model's own `train_step`, `compute_loss` and their like over to its twin."""
