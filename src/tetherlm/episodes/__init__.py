"""Samples and rewards episodes, with their tools, environments and agents."""
