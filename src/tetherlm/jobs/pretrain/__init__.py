"""`tetherlm pretrain`."""
