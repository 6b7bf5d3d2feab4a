"""Inputs for the kernels, and their comparison with the plain twins, which run in float32 on the CPU."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.bfloat16]


def on_device(*tensors):
    return [tensor.to(DEVICE, copy=True) for tensor in tensors]


def assert_equal_to_rounding(actual, expected):
    """`expected` is float32. A bfloat16 result may be off by a few of its own roundings."""
    tolerance = 2e-5 if actual.dtype == torch.float32 else 1e-2
    size = max(1.0, expected.abs().max().item())
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=tolerance * size)


@contextmanager
def flex_on_any_device():
    """Without a GPU, FlexAttention runs eagerly, which has a backward once its guard is lifted."""
    if DEVICE.type == "cuda":
        yield
        return
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch("tetherlm.ops.kernels.flex.compiled", lambda function, **_: function),
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),
    ):
        yield
