"""`tetherlm sft`."""
