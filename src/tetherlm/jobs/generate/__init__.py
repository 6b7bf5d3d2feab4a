"""`tetherlm generate`."""
