"""A chunked, checksummed log, and the checkpoints that are kept in it."""
