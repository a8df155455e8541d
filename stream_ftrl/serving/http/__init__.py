"""The server of `stream-ftrl serve`."""
