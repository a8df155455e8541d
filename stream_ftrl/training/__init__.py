"""From a feed to a model: the pipeline and the learner."""
