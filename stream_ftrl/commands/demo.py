def demo() -> None:
    """Watch a model learn simulated traffic and find a good new ad. Needs no Kafka."""
    from stream_ftrl.simulate.demo import run_demo

    run_demo()
