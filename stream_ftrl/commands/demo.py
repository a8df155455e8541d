def demo() -> None:
    """Watch a model learn simulated traffic. Needs no Kafka and no settings."""
    from stream_ftrl.simulate.demo import run_demo

    run_demo()
