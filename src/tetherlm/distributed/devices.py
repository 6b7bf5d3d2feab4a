"""The device and precision that the settings mean on this machine."""

import torch

from tetherlm.errors import InputError


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or local_rank)
    if index >= torch.cuda.device_count():
        raise InputError(
            f"device (--device) is {name!r}, which needs GPU {index}, but PyTorch sees "
            f"{torch.cuda.device_count()} GPUs. Use --device cpu, or check the driver and the PyTorch build."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bfloat16" and device.type == "cuda" and not has_bfloat16:
        raise InputError(
            f"dtype (--dtype) is bfloat16, which needs a GPU of compute capability 8.0 or later, and the "
            f"{describe_device(device)} is older. Use --dtype float32."
        )
    if name != "auto":
        return getattr(torch, name)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU, {threads} thread{'s' * (threads > 1)}"
