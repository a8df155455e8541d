"""`serve`: a scorer behind HTTP. It needs the `serve` extra."""
