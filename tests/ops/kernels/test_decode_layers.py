import pytest
import torch

from tests.ops.kernels.twins import DEVICE
from tests.ops.layer_cases import assert_step_as_plain


# Sizes are the model's width and its MLP's, the heads, the key heads and a head's width.
@pytest.mark.parametrize(
    ("dtype", "sizes", "ranks"),
    [
        (torch.float32, (37, 50, 2, 1, 20), [3, 0, 20, 4, 0, 5, 1]),
        (torch.bfloat16, (72, 80, 2, 1, 16), [0, 2, 0, 0, 16, 0, 0]),
    ],
)
def test_a_step_equals_the_plain_twin(kernels, dtype, sizes, ranks):
    assert_step_as_plain(kernels.decode_layers, dtype, [(5, [0, 4]), (2, [1])], sizes, ranks, DEVICE)


def test_products_of_more_rows_than_a_program_takes(kernels):
    from tests.ops import layer_cases, plain_layers
    from tetherlm.ops.kernels.decode_layers import _project

    torch.manual_seed(0)
    with DEVICE:
        layer = layer_cases.random_layer(torch.float32, (20, 40, 1, 1, 16), [2] * 7, True)
        inputs = torch.randn(35, 20)
    gate, up = (plain_layers.project(inputs, one) for one in (layer.gate, layer.up))
    torch.testing.assert_close(_project(inputs, layer.gate, up=layer.up)[0], gate * gate.sigmoid() * up)
