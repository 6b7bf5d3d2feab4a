"""`Trainer`, the one way to a model, with its micro-batches and its optimizer."""
