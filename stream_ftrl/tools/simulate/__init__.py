"""Simulated traffic whose true click rates are known, and the demo."""
