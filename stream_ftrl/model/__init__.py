"""The FTRL factorization machine and its table."""
