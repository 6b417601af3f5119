"""What the sampler and the learner share: the model, its attention and its token distribution."""
