"""`compare`: variants, baseline optimisers and plots."""
