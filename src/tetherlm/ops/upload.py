"""Copies from the host to a device that do not wait for the device."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: Tensor | ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values` on `device`. A plain `.to(device)` would first wait for all the work that a GPU has queued."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)
