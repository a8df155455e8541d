"""Simulated traffic whose truth is known, and the demo that learns it."""
