"""`check`: samples a user's topics, reports on them, and drafts settings."""
