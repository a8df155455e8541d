"""From a feed to a model: the pipeline, the live loop, replays and operators' requests."""
