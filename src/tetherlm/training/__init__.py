"""What every training job shares: the loop, recording and resuming."""
