"""A run deletes or replaces some of what is in its folder, so it must read nothing from there."""

import os
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import nn

from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.models.io import stored_adapter
from tetherlm.models.io.adapters import saved_names
from tetherlm.models.io.loaders import InMemory
from tetherlm.models.io.loading import read_weights
from tetherlm.models.io.source import ModelSource
from tetherlm.prompts.prompt_set import files_in
from tetherlm.runs import model_folders
from tetherlm.runs.folder import REPLACEABLE
from tetherlm.settings import RunOptions, flag
from tetherlm.training import best
from tetherlm.training.identity import COMPARED_BY_CONTENT

_READ_FROM_DISK = (*COMPARED_BY_CONTENT, "eval_prompts", "eval_examples", "tokenizer")
_SPECS = ("reward", "tools", "environment_factory", "agent", "advantage_function")
# The loaded model that was last saved in each folder. It equals what is there, but did not come from there.
_SAVED_FROM = WeakValueDictionary[Path, nn.Module]()


def refuse_to_replace_inputs(settings: RunOptions) -> None:
    for name, value in settings:
        _refuse_to_replace(settings, _paths_in(name, value), f"which is its {flag(name)}")


def refuse_to_replace_model(settings: RunOptions, source: ModelSource, role: str) -> None:
    folders = source.folders
    if settings.overwrite and source.is_adapter and isinstance(source.loader, InMemory):
        run = expand_home(settings.output_dir).resolve()
        saved = (run / name for name in model_folders.NAMES)
        folders += [str(folder) for folder in saved if _came_from(source.loader.module, folder)]
    _refuse_to_replace(settings, folders, role)


def note_saved(source: ModelSource, folder: Path) -> None:
    if isinstance(source.loader, InMemory):
        _SAVED_FROM[folder.resolve()] = source.loader.module


def _came_from(adapted: nn.Module, folder: Path) -> bool:
    """A `PeftModel` does not remember its adapter's folder, so the weights are compared."""
    # Until a step beats it, best/ is only a copy of the start.
    is_start = folder.name == best.FOLDER and (best.stored_best(folder.parent) or {}).get("step") == 0
    if is_start or _SAVED_FROM.get(folder) is adapted or not (folder / stored_adapter.WEIGHTS).is_file():
        return False
    own, saved = adapted.state_dict(), read_weights(folder, adapted, False, False)
    return saved.keys() == saved_names(adapted).keys() and all(
        torch.equal(values.to(own[name]), own[name]) for name, values in saved.items()
    )


def _refuse_to_replace(settings: RunOptions, inputs: Sequence[str], role: str) -> None:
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
