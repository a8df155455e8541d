"""Kafka's clients: reading input topics, and reading and writing a model's own."""
