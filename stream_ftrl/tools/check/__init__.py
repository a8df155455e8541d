"""Surveys a sample of a user's events or table, and drafts settings for it."""
