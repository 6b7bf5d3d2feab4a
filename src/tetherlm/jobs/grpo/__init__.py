"""`tetherlm grpo`."""
