"""The weights as they are served: their format, deltas and log."""
