"""The FTRL factorization machine, its table and its evaluation."""
