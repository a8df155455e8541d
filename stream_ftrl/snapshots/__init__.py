"""What a model stores: checkpoints to go on from, and weights to serve."""
