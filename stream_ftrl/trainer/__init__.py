"""Learns a feed of examples, and runs the live loop that checkpoints and publishes."""
