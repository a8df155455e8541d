"""`check`: samples a user's topics, files or table, reports on them, and drafts settings."""
