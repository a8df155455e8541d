"""From bytes to ids, times and hashed features."""
