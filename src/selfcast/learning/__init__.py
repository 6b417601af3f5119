"""Losses, gradients and the optimiser."""
