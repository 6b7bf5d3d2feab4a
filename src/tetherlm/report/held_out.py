"""Whether two evaluations were made on the same held-out prompts."""

from collections.abc import Mapping
from typing import Any


def same_prompts(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Of two lines of evals.jsonl. Older lines have no fingerprint, only a count and a few examples."""
    if first.get("prompts_fingerprint") and second.get("prompts_fingerprint"):
        return first["prompts_fingerprint"] == second["prompts_fingerprint"]
    return _outline(first) == _outline(second)


def _outline(evaluation: Mapping[str, Any]) -> list[object]:
    return [evaluation.get("prompts"), *(one.get("prompt") for one in evaluation.get("examples") or ())]
