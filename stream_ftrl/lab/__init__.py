"""Synthetic traffic, baseline optimisers and comparisons."""
