"""The kernels run on the GPU if there is one, and otherwise in Triton's interpreter."""

import numpy as np
import pytest
import torch


@pytest.fixture(scope="session")
def kernels():
    pytest.importorskip("triton")
    from tetherlm.ops.kernels import GPU

    return GPU


@pytest.fixture(autouse=True)
def arithmetic_as_on_a_gpu(kernels, monkeypatch):
    """The interpreter multiplies bfloat16 as integers, truncates to it, and warns of infinities."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened(block):
        if block.dtype.scalar != tl.bfloat16:
            return block
        return TensorHandle((block.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(builder, block, to):
        if to.scalar != tl.bfloat16:
            return cast(builder, widened(block), to)
        return TensorHandle(torch.tensor(block.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )
    with np.errstate(all="ignore"):
        yield
