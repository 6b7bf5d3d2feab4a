"""`tetherlm eval`, and the evaluations of a GRPO run."""
