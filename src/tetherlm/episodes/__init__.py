"""Prompts to played and rewarded episodes."""
