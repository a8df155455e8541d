"""Predictions and choices from published weights. It imports nothing that learns."""
