"""`fit` and `replay`, for Python and for the commands."""
