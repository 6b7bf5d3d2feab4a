"""Makes users' code repeat its random numbers in a resumed run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seeds the global generators of `random`, NumPy and torch, and then puts them back as they were."""
    states, seed = (random.getstate(), np.random.get_state(), torch.get_rng_state()), key % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
