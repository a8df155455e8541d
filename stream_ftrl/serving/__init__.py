"""Weights on their way to the ad server: their format, the gate, the publisher, the scorer."""
