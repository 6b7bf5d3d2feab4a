"""`tetherlm dpo`."""
