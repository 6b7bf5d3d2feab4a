"""A checkpoint's tensors: whole in state-*.safetensors, or in parts in shard-*.safetensors."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tetherlm.distributed.world import World
from tetherlm.errors import InputError, RunError
from tetherlm.text import first_line

# They are written and read a file at a time, which bounds the memory that takes.
_FILE_BYTES = 2**26
_WEIGHT = "weight/"


def write(tensors: Mapping[str, Tensor], folder: Path) -> None:
    for number, keys in enumerate(_in_files(tensors), 1):
        save_file(
            {key: tensors[key].detach().cpu() for key in keys}, folder / f"state-{number:05d}.safetensors"
        )


def write_shards(tensors: Mapping[str, Tensor], folder: Path, world: World) -> None:
    """All processes call this together. As safetensors, since the default format is a pickle."""
    from torch.distributed import checkpoint

    numbers = {key: number for number, keys in enumerate(_in_files(tensors), 1) for key in keys}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
    try:
        with world.exchanging():
            checkpoint.save(dict(tensors), storage_writer=writer, process_group=world.host_group)
    except checkpoint.CheckpointException as error:
        cause = first_line(next(iter(error.failures.values()))[0])
        world.fail_together(
            RunError(f"Could not save the checkpoint in {folder.parent}: {cause}. Check the space there.")
        )


def read_into(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fills `tensors`, which may be divided in any way, however the checkpoint's were."""
    if all(type(values) is Tensor for values in tensors.values()) and _is_whole(folder):
        shapes = {}
        for key, values in _whole_tensors(folder):
            shapes[key] = values.shape
            if key in tensors and tensors[key].shape == values.shape:
                tensors[key].copy_(values)
        _refuse_misfit(folder, shapes, tensors)
    else:
        _refuse_misfit(folder, _shapes(folder), tensors)
        _read_parts(folder, tensors)


def trained_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """By their names in the model."""
    if _is_whole(folder):
        yield from (
            (key.removeprefix(_WEIGHT), one) for key, one in _whole_tensors(folder) if key.startswith(_WEIGHT)
        )
        return
    weights = {key: torch.empty(shape) for key, shape in _shapes(folder).items() if key.startswith(_WEIGHT)}
    _read_parts(folder, weights)
    while weights:
        key, values = weights.popitem()
        yield key.removeprefix(_WEIGHT), values


def _is_whole(folder: Path) -> bool:
    return not any(folder.glob("shard-*.safetensors"))


def _whole_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for file in sorted(folder.glob("state-*.safetensors")):
        yield from load_file(file).items()


def _shapes(folder: Path) -> dict[str, torch.Size]:
    from torch.distributed import checkpoint

    described = checkpoint.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    return {
        key: one.size for key, one in described.items() if isinstance(one, checkpoint.TensorStorageMetadata)
    }


def _read_parts(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    from torch.distributed import checkpoint

    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "torch.distributed is"
        )  # Each process reads on its own, on purpose.
        checkpoint.load(
            dict(tensors), storage_reader=checkpoint.HuggingFaceStorageReader(str(folder)), no_dist=True
        )


def _refuse_misfit(folder: Path, stored: Mapping[str, torch.Size], tensors: Mapping[str, Tensor]) -> None:
    misfits = [key for key, values in tensors.items() if stored.get(key) != values.shape]
    if misfits := misfits + [key for key in stored if key.startswith(_WEIGHT) and key not in tensors]:
        raise InputError(
            f"The model and {folder} differ in the trained weight {min(misfits).partition('/')[2]}. "
            "Freeze the same weights, and use the versions in run.json, or start again with --overwrite."
        )


def _in_files(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    files: list[list[str]] = []
    room = 0
    for key, values in tensors.items():
        if (size := values.numel() * values.itemsize) > room or not files:
            files.append([])
            room = _FILE_BYTES
        files[-1].append(key)
        room -= size
    return files
