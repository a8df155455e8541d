"""Simulated traffic with what tests and benchmarks plant in it."""

from stream_ftrl.tools.simulate.traffic import Traffic

__all__ = ["Traffic"]
