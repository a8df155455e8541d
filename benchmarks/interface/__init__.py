"""The time of every command and public call, with the default settings."""
