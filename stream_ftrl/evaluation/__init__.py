"""How good predictions are: quality, the served loss, slices and verdicts."""
