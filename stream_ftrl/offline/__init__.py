"""One pass of `fit`, `replay` or `compare`, for Python and for the commands."""
