"""Loads, calls and checks reward functions, and has the built-in ones. Start at `reward_set.py`."""
