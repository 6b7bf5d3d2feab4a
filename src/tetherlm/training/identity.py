"""A job's settings as its run stores them, and the inputs that it must not replace."""

import os
import re
from collections.abc import Sequence

from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.prompts.prompt_set import files_in
from tetherlm.readers.addresses import redact
from tetherlm.runs.folder import REPLACEABLE
from tetherlm.settings import RunOptions, flag

# Fingerprints of their content stand in for these, so that files may move.
_COMPARED_BY_CONTENT = ("model", "reference", "prompts", "examples", "corpus", "reward", "chat_template_path")
_READ_FROM_DISK = (*_COMPARED_BY_CONTENT, "eval_prompts", "eval_examples", "tokenizer")
_SPECS = ("reward", "tools", "environment_factory", "agent", "advantage_function")
_MOST_PROMPTS_SHOWN = 100


def fixed_on_resume(settings: RunOptions) -> list[str]:
    is_steady = settings.lr_scheduler_type == "constant" and not settings.warmup_ratio
    free = {*_COMPARED_BY_CONTENT, *["max_steps"] * is_steady}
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


def refuse_to_replace_inputs(settings: RunOptions) -> None:
    for name, value in settings:
        refuse_to_replace(settings, _paths_in(name, value), f"which is its {flag(name)}")


def refuse_to_replace(settings: RunOptions, inputs: Sequence[str], role: str) -> None:
    """A run deletes or replaces some of what is in its folder, so it must read nothing from there."""
    folder = expand_home(settings.output_dir).resolve()
    for name in inputs:
        path = expand_home(name)
        if os.path.exists(path) and any(path.resolve().is_relative_to(folder / own) for own in REPLACEABLE):  # noqa: PTH110
            raise InputError(f"The run would replace {name}, {role}. Choose another --output-dir.")


def _paths_in(name: str, value: object) -> list[str]:
    """What in a setting may name a file."""
    if name not in (*_READ_FROM_DISK, *_SPECS):
        return []
    if name.endswith(("prompts", "examples")):
        return files_in(value)
    is_several = isinstance(value, list | tuple) and name in ("corpus", *_SPECS)
    values = value if isinstance(value, list | tuple) and is_several else [value]
    paths = [str(one) for one in values if isinstance(one, str | os.PathLike)]
    return [part for path in paths for part in path.split(":") if part] if name in _SPECS else paths
