"""Judges each version of the weights before it is published. Optional."""
