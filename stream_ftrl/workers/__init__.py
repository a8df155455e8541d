"""Join workers in a consumer group."""
