"""What every training job shares: the loop, the learner, the optimizer, and resuming."""
