"""Trains several variants on one pass, and compares them."""
