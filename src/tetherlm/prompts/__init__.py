"""Sets of prompts: which columns they come from, checked once and served in shuffled batches."""
