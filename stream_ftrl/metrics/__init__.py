"""How a model is doing: its quality, Prometheus metrics, logs and the terminal."""
