"""`check`: samples a user's topics or files, reports on them, and drafts settings."""
