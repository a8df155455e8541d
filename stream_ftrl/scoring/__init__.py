"""Predictions from published weights. Nothing here learns."""
