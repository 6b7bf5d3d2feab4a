"""A job's settings as its run stores them."""

import re

from tetherlm.readers.addresses import redact
from tetherlm.settings import RunOptions

# Fingerprints of their content stand in for these, so that files may move.
COMPARED_BY_CONTENT = (
    "model",
    "reference",
    "teacher",
    "prompts",
    "examples",
    "corpus",
    "reward",
    "chat_template_path",
)
_MOST_PROMPTS_SHOWN = 100


def fixed_on_resume(settings: RunOptions) -> list[str]:
    is_steady = settings.lr_scheduler_type == "constant" and not settings.warmup_ratio
    free = {*COMPARED_BY_CONTENT, *["max_steps"] * is_steady}
    return [name for name, _ in settings if not settings.trait(name, "resumable") and name not in free]


def described(name: str, value: object) -> object:
    """A setting as run.json shows it: no passwords, and Python objects by their kind."""
    if isinstance(value, str) and name == "vllm_server_base_url":
        return re.sub("//.*@", "//", value)
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list) and all(isinstance(item, str | float) for item in value):
        is_data = name.endswith(("prompts", "examples")) and len(value) > _MOST_PROMPTS_SHOWN
        return "a list" if is_data else [described(name, item) for item in value]
    return value if value is None or isinstance(value, int | float | dict) else f"a {type(value).__name__}"
