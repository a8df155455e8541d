"""Checkpoints for restarts and weights for serving."""
