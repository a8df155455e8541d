"""The weights format, its deltas and its log."""
