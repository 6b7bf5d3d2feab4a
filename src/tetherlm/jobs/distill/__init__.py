"""`tetherlm distill`."""
