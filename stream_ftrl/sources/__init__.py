"""Where records come from: Kafka topics and JSON Lines files."""
