"""Metrics, health checks, logs and the terminal view."""
