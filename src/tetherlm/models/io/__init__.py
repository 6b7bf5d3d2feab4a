"""Finding, loading and saving models."""
