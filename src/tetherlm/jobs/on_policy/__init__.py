"""What `grpo` and `distill` share: both train on the samples of the model itself."""
